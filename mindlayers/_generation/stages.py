"""Splits an incremental program by how often each part has to run, and compiles the parts."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from mindlayers._backends import Backend
from mindlayers._compile.compact import keep_weights_compact
from mindlayers._compile.constants import fold_constants
from mindlayers._compile.engines import engine_of
from mindlayers._compile.executable import Executable, compile_program
from mindlayers._generation.incremental import Incremental
from mindlayers._generation.positions import COUNT, Uncacheable, has_length
from mindlayers._ir.dims import Dim, follows
from mindlayers._ir.program import Program, ProgramInput, Step, Value, values_in
from mindlayers._tree import leaves, map_leaves


class _Changes(IntEnum):
    """How often a value changes."""

    NEVER = 0
    WITH_PROMPT = 1  # such as an encoder's output
    WITH_LENGTH = 2
    WITH_POSITION = 3
    WITH_TOKEN = 4


class Stages(NamedTuple):
    """Each takes the free sizes after the inputs that are named here."""

    # From the encoder's inputs to the first states, and then the context.
    context: Executable
    # From the context to the tables.
    tables: Executable
    # From ids, positions, context, tables, buffers and states to logits, states and witnesses.
    step: Executable


def compile_stages(
    incremental: Incremental, given: Sequence[Value], sizes: Sequence[str], backend: Backend
) -> Stages:
    """`given` are the encoder's inputs, and `sizes` names all the free sizes."""
    states, new = incremental.states, [incremental.ids, incremental.positions]
    kept = [*(buffer.value for buffer in incremental.buffers), *(state.value for state in states)]
    outputs = [incremental.logits, *(state.next for state in states)]
    outputs += [witness.value for witness in incremental.witnesses]
    changes = dict.fromkeys(given, _Changes.WITH_PROMPT)
    changes |= dict.fromkeys([*new, *kept], _Changes.WITH_TOKEN)
    changes[incremental.positions] = _Changes.WITH_POSITION
    firsts = [state.first for state in states]
    steps = needed_steps(incremental.steps, [outputs, firsts], set(changes))
    for step in steps:
        changes |= dict.fromkeys(step.writes, _how_often(step, changes))
    if any(changes[value] > _Changes.WITH_PROMPT for value in values_in(firsts)):
        raise Uncacheable("a recurrent layer's first state depends on the length")

    def crossing(stage: _Changes) -> list[Value]:
        later = [x for step in steps if changes[step.writes[0]] > stage for x in step.reads]
        return [x for x in dict.fromkeys([*later, *outputs]) if changes[x] == stage]

    context, tables = crossing(_Changes.WITH_PROMPT), crossing(_Changes.WITH_LENGTH)
    # Steps that read no token come first, so that all the others form one stretch.
    steps.sort(key=lambda step: changes[step.writes[0]])

    def compiled(inputs: list[Value], wanted: list[Any]) -> Executable:
        program = fold_constants(keep_weights_compact(_program(steps, inputs, wanted)))
        for rewrite in engine_of(backend).passes:
            program = rewrite(program)
        return compile_program(program, backend, fixed_weights=True, numbers=sizes)

    return Stages(
        compiled([*given], [*firsts, *context]),
        compiled(context, tables),
        compiled([*new, *context, *tables, *kept], outputs),
    )


def _how_often(step: Step, changes: dict[Value, _Changes]) -> _Changes:
    if step.target.role != "pure":
        raise Uncacheable("the model draws random numbers")
    mentioned = leaves((step.args, step.kwargs, [value.spec.shape for value in step.writes]))
    sizes = [leaf for leaf in mentioned if type(leaf) is Dim]
    own = _Changes.WITH_PROMPT if sizes else _Changes.NEVER
    if any(follows(size, str(COUNT)) for size in sizes):
        own = _Changes.WITH_POSITION
    elif has_length(*sizes):
        own = _Changes.WITH_LENGTH
    return max([own, *(changes[value] for value in step.reads)])


def needed_steps(steps: Sequence[Step], outputs: Any, known: set[Value]) -> list[Step]:
    """The steps that lead from the known values to the outputs."""
    wanted, needed = set(values_in(outputs)) - known, []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.writes):
            wanted.update(value for value in step.reads if value not in known)
            needed.append(step)
    return needed[::-1]


def _program(steps: Sequence[Step], inputs: list[Value], outputs: list[Any]) -> Program:
    numbered: dict[Value, Value] = {}

    def renumber(leaf: Any) -> Any:
        if type(leaf) is not Value:
            return leaf
        return numbered.setdefault(leaf, Value(len(numbered), leaf.spec))

    declared = [ProgramInput(str(renumber(x).index), x.spec.shape, x.spec.dtype) for x in inputs]
    renumbered = []
    for step in needed_steps(steps, outputs, set(inputs)):
        args, kwargs = map_leaves(renumber, (step.args, step.kwargs))
        # An input may be one of a step's several results. It then keeps its own number.
        results = map_leaves(
            lambda y: renumber(Value(-1 - y.index, y.spec) if y in inputs else y), step.results
        )
        renumbered.append(step._replace(args=args, kwargs=kwargs, results=results))
    return Program(tuple(declared), tuple(renumbered), list(map(renumber, outputs)))

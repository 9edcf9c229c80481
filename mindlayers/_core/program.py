"""A straight-line list of calls: what a graph holds and what tracing gives."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mindlayers._core.dims import Dim, Shape, evaluate, expression_of
from mindlayers._core.structure import leaves, map_leaves
from mindlayers._core.symbolic import UNNAMED_AXIS, Node, Spec, is_symbolic
from mindlayers._core.tensor import Constant, Tensor
from mindlayers._errors import InputError, SettingError


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor of a running program. The inputs come first, then each step's results in order."""

    index: int


class Step(NamedTuple):
    """A call of an op or a layer.

    The leaves of `args` and `kwargs` are Values, Parameters, constant Tensors, Dims and plain data.
    """

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any  # Values, in the containers that the call returns


class ProgramInput(NamedTuple):
    name: str
    shape: Shape | None
    dtype: str


class Program(NamedTuple):
    inputs: tuple[ProgramInput, ...]
    steps: tuple[Step, ...]
    outputs: Any  # leaves as in a step's arguments, in any containers


class Trace(NamedTuple):
    """A program, with what was learnt while making it."""

    program: Program
    specs: list[Spec]  # for each value
    nodes: list[Node]  # for each step


def linearize(inputs: dict[str, Tensor], outputs: Any, updates: Sequence[Node] = ()) -> Trace:
    """The calls that lead from symbolic `inputs` to `outputs`, in the order they were made."""
    values: dict[Any, Value] = {id(tensor): Value(i) for i, tensor in enumerate(inputs.values())}
    if len(values) < len(inputs):
        raise SettingError("expected distinct inputs, found one tensor given twice")
    axes = _free_axes(inputs)
    specs = [
        Spec(map_leaves(lambda s: _renamed(s, axes), t._shape), t._dtype) for t in inputs.values()
    ]
    constants: dict[int, Tensor] = {}

    def refer(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return _renamed(leaf, axes)
        if id(leaf) in values or leaf._origin is not None:
            return values.get(id(leaf)) or values[leaf._origin]
        if is_symbolic(leaf):
            raise SettingError(f"the outputs depend on {leaf!r}, which is not among the inputs")
        if type(leaf) is Tensor and id(leaf) not in constants:
            constants[id(leaf)] = Constant(leaf)
        return constants.get(id(leaf), leaf)

    nodes = _reachable(outputs, updates, set(values))
    steps = []
    for node in nodes:
        args, kwargs = map_leaves(refer, (node.args, node.kwargs))
        first = len(specs)

        def number(result: Any, node: Node = node, first: int = first) -> Any:
            if not isinstance(result, Spec):
                return _renamed(result, axes)
            values[node, len(specs) - first] = value = Value(len(specs))
            specs.append(Spec(map_leaves(lambda s: _renamed(s, axes), result.shape), result.dtype))
            return value

        steps.append(Step(node.target, args, kwargs, map_leaves(number, node.results)))
    declared = tuple(ProgramInput(name, s.shape, s.dtype) for name, s in zip(inputs, specs))
    return Trace(Program(declared, tuple(steps), map_leaves(refer, outputs)), specs, nodes)


def _reachable(outputs: Any, updates: Sequence[Node], inputs: set[int]) -> list[Node]:
    found = set(updates)
    pending = [outputs, *((node.args, node.kwargs) for node in updates)]
    while pending:
        for leaf in leaves(pending.pop()):
            if isinstance(leaf, Tensor) and leaf._origin and id(leaf) not in inputs:
                node = leaf._origin[0]
                if node not in found:
                    found.add(node)
                    pending.append((node.args, node.kwargs))
    return sorted(found, key=lambda node: node.serial)


def _free_axes(inputs: dict[str, Tensor]) -> dict[str, Dim]:
    """The free axes, with the unnamed ones numbered in order so that equal graphs are equal."""
    axes: dict[str, Dim] = {}
    for tensor in inputs.values():
        for name in _axis_names([expression_of(size) for size in tensor._shape or ()]):
            unnamed = name.startswith(UNNAMED_AXIS)
            axes.setdefault(name, Dim(f"{UNNAMED_AXIS}{len(axes)}" if unnamed else name))
    return axes


def _axis_names(expressions: Sequence[Any]) -> Iterator[str]:
    for expression in expressions:
        if isinstance(expression, str):
            yield expression
        elif isinstance(expression, tuple):
            yield from _axis_names(expression[1:])


def _renamed(leaf: Any, axes: dict[str, Dim]) -> Any:
    return evaluate(leaf.expression, axes) if isinstance(leaf, Dim) else leaf


def bind_axes(program: Program, inputs: Sequence[Tensor]) -> dict[str, Any]:
    """Check the inputs' shapes, and give the size of each free axis."""
    sizes: dict[str, Any] = {}
    for declared, tensor in zip(program.inputs, inputs):
        if declared.shape is None or tensor._shape is None:
            continue
        fits = len(declared.shape) == len(tensor._shape)
        note = ""
        for wanted, found in zip(declared.shape, tensor._shape):
            if isinstance(wanted, Dim) and isinstance(wanted.expression, str):
                name, wanted = wanted, sizes.setdefault(wanted.expression, found)
                note = note if wanted == found else f" with {name} = {wanted}"
            if type(wanted) is int and type(found) is int and wanted != found:
                fits = False
        if not fits:
            raise InputError(
                f"expected input {declared.name!r} to have shape {declared.shape}{note}, "
                f"found {tensor._shape}"
            )
    return sizes


def last_uses(program: Program) -> list[list[int]]:
    """For each step, the values that nothing needs after it."""
    last: dict[int, int] = {}
    for position, step in enumerate(program.steps):
        for leaf in leaves(step[1:]):
            if isinstance(leaf, Value):
                last[leaf.index] = position
    for leaf in leaves(program.outputs):
        if isinstance(leaf, Value):
            last.pop(leaf.index, None)
    dying: list[list[int]] = [[] for _ in program.steps]
    for index, position in last.items():
        dying[position].append(index)
    return dying


def run(program: Program, inputs: Sequence[Tensor], dying: list[list[int]]) -> Any:
    """Make the calls on real or symbolic tensors, dropping each value after its last use."""
    sizes = bind_axes(program, inputs)
    values = dict(enumerate(inputs))

    def resolve(leaf: Any) -> Any:
        if type(leaf) is Value:
            return values[leaf.index]
        return evaluate(leaf.expression, sizes) if type(leaf) is Dim else leaf

    for step, dead in zip(program.steps, dying):
        kwargs = map_leaves(resolve, step.kwargs) if step.kwargs else step.kwargs
        _store(step, step.target(*map_leaves(resolve, step.args), **kwargs), values)
        for index in dead:
            del values[index]
    return map_leaves(resolve, program.outputs)


def _store(step: Step, found: Any, values: dict[int, Tensor]) -> None:
    if type(step.results) is Value and (found is None or isinstance(found, Tensor)):
        values[step.results.index] = found  # type: ignore[assignment]
        return
    wanted, given = list(leaves(step.results)), list(leaves(found))
    if len(wanted) != len(given):
        raise InputError(f"expected {len(wanted)} outputs of {step.target!r}, found {len(given)}")
    values.update((slot.index, leaf) for slot, leaf in zip(wanted, given) if type(slot) is Value)

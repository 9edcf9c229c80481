"""Sub-programs, and the ops that hold them: branches, loops and custom gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import Any, NamedTuple

from mindlayers._context import scope
from mindlayers._core.op import Op
from mindlayers._core.refcount import Counted
from mindlayers._core.symbolic import Node, held, is_symbolic, spec_of
from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError, TraceError
from mindlayers._ir.dims import Dim
from mindlayers._ir.program import UNKNOWN, Program, ProgramInput, Spec, Step, Value, last_uses
from mindlayers._tree import leaves, map_leaves
from mindlayers.serialization.fields import Referenced
from mindlayers.serialization.limits import BODY_DEPTH

_depth = ContextVar("body_depth", default=0)


class Body(Referenced):
    """A program inside a step. It holds no tensor, layer or free size: all those are its inputs.

    The step passes them in as operands. So whatever walks a graph finds a body's weights without
    looking inside it, and a step of a body calls a layer by the number of an input.
    """

    def __init__(
        self, inputs: Sequence[Spec], steps: Sequence[Step], outputs: Sequence[Any]
    ) -> None:
        declared = tuple(ProgramInput(str(i), x.shape, x.dtype) for i, x in enumerate(inputs))
        self.program = Program(declared, tuple(steps), tuple(outputs))

    @cached_property
    def _text(self) -> str:
        steps = [step[:4] for step in self.program.steps]
        return f"Body({len(self.program.inputs)}, {steps!r}, {self.program.outputs!r})"

    def __repr__(self) -> str:
        return self._text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Body) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __deepcopy__(self, memo: dict[int, Any]) -> Body:
        return self

    def __call__(self, *inputs: Any) -> list[Any]:
        """Run the body through ordinary calls, so that a tape or a trace sees each step."""
        return self.run(inputs, _call)

    def mapped(self, change: Callable[[Step], Step]) -> Body:
        """A copy of the body in which each of its own steps has been changed."""
        program = self.program
        inputs = [Spec(x.shape, x.dtype) for x in program.inputs]
        return Body(inputs, list(map(change, program.steps)), program.outputs)

    @cached_property
    def _dying(self) -> list[list[int]]:
        # The inputs stay, as one of them may be a layer that a later step calls.
        inputs = len(self.program.inputs)
        return [[i for i in dead if i >= inputs] for dead in last_uses(self.program)]

    def run(self, inputs: Sequence[Any], call: Callable[..., Any]) -> list[Any]:
        """Go through the steps. `call(step, target, args, kwargs)` gives each step's results."""
        if len(inputs) != len(self.program.inputs):
            wanted = len(self.program.inputs)
            raise InputError(f"expected {wanted} inputs for a sub-program, found {len(inputs)}")
        values = dict(enumerate(inputs))

        def resolve(leaf: Any) -> Any:
            return values[leaf.index] if type(leaf) is Value else leaf

        for step, dead in zip(self.program.steps, self._dying):
            args, kwargs = map_leaves(resolve, (step.args, step.kwargs))
            slots = list(leaves(step.results))
            found = list(leaves(call(step, resolve(step.target), args, kwargs)))
            if len(found) != len(slots):
                raise InputError(f"expected {len(slots)} results of a step, found {len(found)}")
            values.update((slot.index, y) for slot, y in zip(slots, found) if type(slot) is Value)
            for index in dead:
                del values[index]
        return list(map(resolve, self.program.outputs))


def calls_in(
    program: Program, given: Sequence[Any] = (), depth: int = 0
) -> Iterator[tuple[Any, int]]:
    """Each op and layer that a program calls, with the number of bodies around that call."""

    def resolve(leaf: Any) -> Any:
        return given[leaf.index] if type(leaf) is Value and leaf.index < len(given) else leaf

    for step in program.steps:
        yield resolve(step.target), depth
        for body in step.kwargs.values():
            if isinstance(body, Body):
                # A body's last inputs are the step's last operands.
                inputs = [None] * len(body.program.inputs) + list(map(resolve, step.args))
                yield None, depth + 1
                yield from calls_in(body.program, inputs[len(step.args) :], depth + 1)


def _is_layer(value: object) -> bool:
    return isinstance(value, Counted) and not isinstance(value, Tensor)


def _call(step: Step, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if not (isinstance(target, Op) or _is_layer(target)):
        raise InputError(f"expected a layer to call, found {type(target).__name__}")
    return target(*args, **kwargs)


class Traced(NamedTuple):
    """What a function did when it was given placeholders."""

    parameters: list[Tensor]
    result: Any
    nodes: list[Node]  # the calls that its outputs need, in order
    outputs: list[Any]
    outside: list[Any]  # the tensors, layers and free sizes that it took from around it

    def body(self, outside: Sequence[Any]) -> Body:
        """Make a body whose inputs are the parameters and then `outside`.

        `outside` must include everything that this function took from the code around it.
        """
        inputs = [*self.parameters, *outside]
        given = list(map(_spec_as_input, inputs))
        values = {_identity(v): Value(i, given[i]) for i, v in enumerate(inputs)}

        def refer(leaf: Any) -> Any:
            return values[_identity(leaf)] if _is_passed_in(leaf) else leaf

        steps, count = [], len(inputs)
        for node in self.nodes:
            target, args, kwargs = map_leaves(refer, (node.target, node.args, node.kwargs))
            specs = [leaf for leaf in leaves(node.results) if isinstance(leaf, Spec)]
            made = [Value(count + place, spec) for place, spec in enumerate(specs)]
            values.update(((node, place), value) for place, value in enumerate(made))
            steps.append(Step(target, args, kwargs, _numbered(node.results, made), node.dtype))
            count += len(made)
        return Body(given, steps, list(map(refer, self.outputs)))


def _spec_as_input(leaf: Any) -> Spec:
    if isinstance(leaf, Dim):
        return Spec((), "int64")
    return spec_of(leaf) if isinstance(leaf, Tensor) else UNKNOWN


def _numbered(results: Any, values: list[Value]) -> Any:
    each = iter(values)
    return map_leaves(lambda leaf: next(each) if isinstance(leaf, Spec) else None, results)


def _is_passed_in(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | Counted | Dim)


def _node_of(leaf: Any) -> Node | None:
    origin = leaf._origin if isinstance(leaf, Tensor) else None
    return origin[0] if origin is not None and isinstance(origin[0], Node) else None


def _identity(leaf: Any) -> Any:
    if isinstance(leaf, Dim):
        return str(leaf)
    return id(leaf) if _node_of(leaf) is None else leaf._origin


def distinct(*groups: Sequence[Any]) -> list[Any]:
    """The tensors, layers and sizes of all the groups, each once."""
    return list({_identity(leaf): leaf for group in groups for leaf in group}.values())


def trace_function(
    function: Callable[..., Any],
    parameters: Sequence[Tensor],
    outputs_of: Callable[[Any], list[Any]] = lambda result: list(leaves(result)),
) -> Traced:
    """Call `function(*parameters)`, and find the calls that lead to `outputs_of` its result."""
    if _depth.get() >= BODY_DEPTH:
        raise TraceError(
            f"expected branches and loops nested at most {BODY_DEPTH} deep, found more"
        )
    first, tracer = Node(print, (), {}, None).serial, scope.tracer.get()
    earlier = len(tracer.updates) if tracer else 0
    with scope.using(_depth, _depth.get() + 1):
        result = function(*parameters)
        outputs = outputs_of(result)
    found = set(tracer.updates[earlier:] if tracer else ())
    if found:
        del tracer.updates[earlier:]  # they belong to the body
    pending = [outputs, *((node.args, node.kwargs) for node in found)]
    while pending:
        for node in map(_node_of, leaves(pending.pop())):
            if node is not None and node.serial > first and node not in found:
                found.add(node)
                pending.append((node.args, node.kwargs))
    nodes, own = sorted(found, key=lambda node: node.serial), set(map(id, parameters))
    used = leaves([[(node.target, node.args, node.kwargs) for node in nodes], outputs])
    outside = [
        v for v in used if _is_passed_in(v) and id(v) not in own and _node_of(v) not in found
    ]
    return Traced(list(parameters), result, nodes, outputs, distinct(outside))


def is_recording(*values: Any) -> bool:
    """Whether a call on these values has to be recorded, as a trace or a graph is being made."""
    return scope.tracer.get() is not None or any(map(is_symbolic, leaves(values)))


Counts = tuple[int, int]  # of a body's inputs and outputs


class ControlOp(Op):
    """An op whose settings hold bodies.

    Its kernel gets each body compiled, as a function from arrays to a list of arrays. Any other
    call runs its `definition`, which hands the bodies to the same public function that users call.
    So on real tensors it is plain Python, which any tape follows, and on symbolic ones it records
    itself again.
    """

    def __init__(
        self,
        function: Callable[..., list[Tensor]],
        counts: Callable[..., dict[str, Counts]],
        is_private: bool = False,
    ) -> None:
        self.counts = counts
        super().__init__(
            function,
            shape=lambda *_, **__: None,
            domain="any",
            result=lambda _, /, *, dtypes, **__: list(dtypes),
            exact=range(2**31),  # each operand keeps its own type
            style="movement",
            is_control=True,
            is_private=is_private,
        )

    def check_step(self, operands: int, results: int, settings: dict[str, Any]) -> None:
        """Check that a step from a file has as many operands and results as its bodies need."""
        if any(
            type(leaf) is Value
            for name, value in settings.items()
            if name != "length"
            for leaf in leaves(value)
        ):
            raise InputError("expected fixed settings, found one that the model computes")
        if results != len(settings["dtypes"]):
            raise InputError(f"expected {len(settings['dtypes'])} results, found {results}")
        for name, wanted in self.counts(operands, results, **settings).items():
            program = settings[name].program
            if min(wanted) < 0 or (len(program.inputs), len(program.outputs)) != wanted:
                raise InputError(f"{name}: its numbers of inputs and outputs do not fit the step")

    def apply(self, inputs: Sequence[Any], settings: dict[str, Any], out: Any = None) -> Any:
        assert self.in_other_ops is not None
        return tuple(self.in_other_ops(*inputs, **self._checked(settings)[0]))

    def record(self, operands: Sequence[Any], specs: Sequence[Spec], **settings: Any) -> Any:
        """Give symbolic results that remember this call."""
        tracer = scope.tracer.get()
        kept = tuple(held(operand, tracer is not None) for operand in operands)
        settings["dtypes"] = tuple(spec.dtype for spec in specs)
        node = Node(self, kept, settings, tuple(specs))
        if tracer is not None and tracer.inline:
            node.dtype, node.layers = "float32", tracer.layers
            tracer.updates.append(node)  # its bodies may draw random numbers, or update buffers
        return list(node.outputs())


def control_op(
    counts: Callable[..., dict[str, Counts]], is_private: bool = False
) -> Callable[[Any], ControlOp]:
    """Declare a control op. `counts(operands, results, **settings)` is for `check_step`."""
    return lambda function: ControlOp(function, counts, is_private)

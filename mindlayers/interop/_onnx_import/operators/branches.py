"""If, which is decided on import where it can be, and otherwise becomes `ops.cond`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from mindlayers import ops
from mindlayers._core.cast import cast
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import larger
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.late_sizes import Outline
from mindlayers.interop._onnx_import.model import Body, Known, Unsupported, Value
from mindlayers.interop._onnx_import.operators import ragged

# For two sizes, a size that is not zero where the comparison holds.
_MARGINS: dict[str, Callable[[Any, Any], Any]] = {
    "Equal": lambda a, b: larger(1 - larger(a - b, b - a), 0),
    "Greater": lambda a, b: larger(a - b, 0),
    "GreaterOrEqual": lambda a, b: larger(a - b + 1, 0),
    "Less": lambda a, b: larger(b - a, 0),
    "LessOrEqual": lambda a, b: larger(b - a + 1, 0),
}


class RanksDiffer(Exception):
    """The branches of an If give different numbers of axes, which the later nodes need to know."""

    def __init__(self, call: Call) -> None:
        self.call = call


class _GivesSequences(Exception):
    """A branch gives a sequence, whose form depends on the other branch too."""


def in_body(
    call: Call, convert: Callable[[], Sequence[Value]], outlines: list[Outline]
) -> list[Tensor]:
    """What a branch or a loop's step gives. `outlines` gets the shapes, as seen from outside."""
    late_sizes = call.workspace.late_sizes
    with late_sizes.of_a_body():
        tensors = list(map(call.as_tensor, convert()))
        outlines[:] = map(late_sizes.outline, tensors)
        late_sizes.resolve(tensors)
    return tensors


def common_outline(first: Outline, second: Outline) -> Outline:
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second))


def _branch(call: Call, taken: bool) -> list[Value]:
    outputs = call.workspace.convert_body(call["then_branch" if taken else "else_branch"], ())
    if len(outputs) != len(call.node.outputs):
        raise Unsupported(f"expected {len(call.node.outputs)} outputs, found {len(outputs)}")
    return outputs


def _as_size(call: Call, condition: Value) -> Any:
    """A condition on sizes as one size, so that a plan for given sizes holds one branch only."""
    if made := call.source(condition, "Cast", "Not", "Reshape", "Squeeze", "Unsqueeze"):
        size = _as_size(call, made.input(0))
        return (
            larger(1 - larger(size, -size), 0)
            if made.operator == "Not" and size is not None
            else size
        )
    made = call.source(condition, *_MARGINS)
    sides = made.inputs if made else [condition]
    if not all(isinstance(v, Known) and not v.is_float and v.array.size == 1 for v in sides):
        return None
    numbers = [v.numbers()[0] for v in sides if isinstance(v, Known)]
    return _MARGINS[made.operator](*numbers) if made else numbers[0]


def _chosen(call: Call, convert: Callable[[bool], Sequence[Value]], may_fork: bool) -> list[Value]:
    first: list[Outline] = []
    second: list[Outline] = []
    size = _as_size(call, call.input(0))
    results = ops.cond(
        call.tensor() if size is None else size,
        partial(in_body, call, partial(convert, True), first),
        partial(in_body, call, partial(convert, False), second),
    )
    if not first or not second:  # the condition was a fixed number after all
        return list(map(call.workspace.late_sizes.shaped, results, first or second))
    pairs = list(zip(first, second))
    if may_fork and any(a is not None and b is not None and len(a) != len(b) for a, b in pairs):
        raise RanksDiffer(call)
    shaped = call.workspace.late_sizes.shaped
    return [shaped(y, common_outline(*pair)) for y, pair in zip(results, pairs)]


@operator("If", never_folds=True)
def _if(call: Call) -> Any:
    condition = call.input(0)
    if isinstance(condition, Known):
        return tuple(_branch(call, bool(call.number(0))))

    def of_tensors(taken: bool) -> list[Value]:
        if any(map(ragged.is_sequence, outputs := _branch(call, taken))):
            raise _GivesSequences
        return outputs

    try:
        return tuple(_chosen(call, of_tensors, may_fork=True))
    except _GivesSequences:
        return tuple(_with_sequences(call))


def _with_sequences(call: Call) -> list[Value]:
    """An If in which each sequence leaves the branches as two tensors."""
    with call.workspace.late_sizes.of_a_body():
        pairs = list(zip(_branch(call, True), _branch(call, False)))
        if any(ragged.is_sequence(a) != ragged.is_sequence(b) for a, b in pairs):
            raise Unsupported("expected both branches to give a sequence, found a tensor in one")
        kinds = {
            i: ragged.kind_of(call, pair)
            for i, pair in enumerate(pairs)
            if ragged.is_sequence(pair[0])
        }

    def parted(taken: bool) -> list[Value]:
        tensors: list[Value] = []
        for place, value in enumerate(_branch(call, taken)):
            if kind := kinds.get(place):
                sequence = ragged.as_ragged(call, value, kind)
                tensors += [sequence.values, sequence.shapes]
            elif place not in kinds:
                tensors.append(value)
        return tensors

    results: Any = iter(_chosen(call, parted, may_fork=False))

    def output(place: int) -> Any:
        if kind := kinds.get(place):
            return ragged.ragged_of(call, next(results), next(results), kind)
        return [] if place in kinds else next(results)

    return list(map(output, range(len(pairs))))


@dataclass
class Fork:
    """An If whose branches give different ranks, and the `rest` of its graph, which takes them.

    PyTorch writes one for `x.squeeze(axis)` on a free axis. Mostly the rest fits one branch only.
    """

    call: Call
    rest: Body

    def following(self, taken: bool) -> list[Value]:
        return self.call.workspace.convert_body(self.rest, _branch(self.call, taken))

    def both(self) -> list[Value]:
        return _chosen(self.call, self.following, may_fork=False)

    def with_unknown_ranks(self) -> list[Value]:
        results = _chosen(self.call, partial(_branch, self.call), may_fork=False)
        return self.call.workspace.convert_body(self.rest, results)

    def only(self, taken: bool) -> list[Value]:
        """One branch and the rest. An input that would take the other branch gets an error."""
        call, results = self.call, _branch(self.call, taken)
        if not call.source(results[0], "Squeeze") or not self._asks_for_length_1(taken, results[0]):
            truth = cast(ops.reshape(call.tensor(), ()), "int64")
            x = call.as_tensor(results[0])
            checked = ops.take(ops.expand_dims(x, 0), 1 - truth if taken else truth, 0)
            results[0] = call.workspace.late_sizes.shaped(checked, x._shape)
        return call.workspace.convert_body(self.rest, results)

    def _asks_for_length_1(self, taken: bool, squeezed: Value) -> bool:
        """Whether the condition is that the squeezed axis has length 1, which a squeeze checks."""
        squeeze, size = (
            self.call.source(squeezed, "Squeeze"),
            _as_size(self.call, self.call.input(0)),
        )
        axes = squeeze.numbers(1, "axes") if squeeze and taken and size is not None else None
        if squeeze is None or not axes or type(axes[0]) is not int:
            return False
        return bool(size == _MARGINS["Equal"](squeeze.tensor().shape[axes[0]], 1))

"""Branches and sequences, which are laid out on import: a graph is a straight line of calls."""

from itertools import accumulate
from typing import Any

from mindlayers import ops
from mindlayers._ir.shapes import checked_axis
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.model import FAILED, Known, Unsupported
from mindlayers.interop._onnx_import.operators.axes import fixed
from mindlayers.interop._onnx_import.operators.shaping import pieces


@operator("If")
def _if(call: Call) -> Any:
    run, condition = call.workspace.convert_body, call.input(0)
    if isinstance(condition, Known):
        return tuple(run(call["then_branch" if call.number(0) else "else_branch"]))
    # The condition is only known at run time, so both branches are computed and one is kept.
    branches = run(call["then_branch"]), run(call["else_branch"])
    return tuple(_either(call, *pair) for pair in zip(*branches, strict=True))


def _either(call: Call, first: Any, second: Any) -> Any:
    if first is FAILED or second is FAILED:
        return FAILED
    first, second = call.as_tensor(first), call.as_tensor(second)
    if first._shape is None or first._shape != second._shape:
        raise Unsupported(
            "branches of different shapes need a condition that follows from constants and fixed "
            f"sizes, found {first._shape} and {second._shape}"
        )
    return ops.where(ops.reshape(call.tensor(), ()), first, second)


def _items(call: Call) -> list[Any]:
    if not isinstance(call.input(0), list):
        raise Unsupported("expected a sequence, found a tensor")
    return list(call.input(0))


def _position(call: Call, position: int, default: int = 0) -> int:
    place = call.number(position, default=default)
    if not isinstance(place, int):
        raise Unsupported("the position in the sequence has to be a constant")
    return place


@operator("SequenceConstruct", "SequenceEmpty")
def _sequence(call: Call) -> Any:
    return list(call.inputs)


@operator("SequenceAt")
def _sequence_at(call: Call) -> Any:
    return _items(call)[_position(call, 1)]


@operator("SequenceInsert")
def _sequence_insert(call: Call) -> Any:
    items = _items(call)
    items.insert(_position(call, 2, len(items)), call.input(1))
    return items


@operator("SequenceErase")
def _sequence_erase(call: Call) -> Any:
    items = _items(call)
    del items[_position(call, 1, -1)]
    return items


@operator("SequenceLength")
def _sequence_length(call: Call) -> Any:
    return Known.of(len(_items(call)), "int64")


@operator("ConcatFromSequence")
def _concatenate_sequence(call: Call) -> Any:
    join = ops.stack if call["new_axis"] else ops.concatenate
    return join(list(map(call.as_tensor, _items(call))), call["axis"])


@operator("SplitToSequence")
def _split_to_sequence(call: Call) -> Any:
    x = call.tensor()
    axis = checked_axis(call["axis"], x.shape)
    if call.has(1) and call.input(1).ndim:
        return list(pieces(x, axis, list(accumulate(call.numbers(1) or ()))[:-1]))
    step, length = call.number(1, default=1), x.shape[axis]
    if not fixed(step, length):
        raise Unsupported("the number of pieces has to follow from constants and fixed sizes")
    parts = pieces(x, axis, list(range(step, length, step))) if length else ()
    return [p if call.has(1) or call["keepdims"] else ops.squeeze(p, axis) for p in parts]

"""Sequences and optional values, which are laid out on import: a graph holds only tensors."""

from itertools import accumulate
from typing import Any

import numpy as np

from mindlayers import ops
from mindlayers._ir.shapes import checked_axis
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.model import Known, Stacked, Unsupported
from mindlayers.interop._onnx_import.operators.axes import as_first_axis, fixed, with_first_axis_at
from mindlayers.interop._onnx_import.operators.shaping import pieces


def _items(call: Call) -> list[Any]:
    if isinstance(call.input(0), Stacked):
        raise Unsupported("the length of the sequence has to follow from constants and fixed sizes")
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
    if isinstance(sequence := call.input(0), Stacked):
        return ops.take(sequence.tensor, ops.reshape(call.tensor(1), ()), 0)
    if not isinstance(call.number(1), int):
        return ops.take(ops.stack(list(map(call.as_tensor, _items(call)))), call.number(1), 0)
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
    if isinstance(sequence := call.input(0), Stacked):
        return Known.of(np.array(sequence.tensor.shape[0], object))
    return Known.of(len(_items(call)), "int64")


@operator("ConcatFromSequence")
def _concatenate_sequence(call: Call) -> Any:
    if isinstance(sequence := call.input(0), Stacked):
        x = sequence.tensor
        axis = checked_axis(call["axis"], x.shape if call["new_axis"] else x.shape[1:])
        moved = with_first_axis_at(x, axis)
        return moved if call["new_axis"] else ops.flatten(moved, axis, axis + 1)
    join = ops.stack if call["new_axis"] else ops.concatenate
    return join(list(map(call.as_tensor, _items(call))), call["axis"])


@operator("SplitToSequence")
def _split_to_sequence(call: Call) -> Any:
    x = call.tensor()
    axis = checked_axis(call["axis"], x.shape)
    if call.has(1) and call.input(1).ndim:
        return list(pieces(x, axis, list(accumulate(call.numbers(1) or ()))[:-1]))
    step, length = call.number(1, default=1), x.shape[axis]
    if fixed(step) and step == 1 and not fixed(length):
        items = as_first_axis(x, axis)
        return Stacked(
            ops.expand_dims(items, axis + 1) if call.has(1) or call["keepdims"] else items
        )
    if not fixed(step, length):
        raise Unsupported("the number of pieces has to follow from constants and fixed sizes")
    parts = pieces(x, axis, list(range(step, length, step))) if length else ()
    return [p if call.has(1) or call["keepdims"] else ops.squeeze(p, axis) for p in parts]


@operator("Optional", "OptionalGetElement", never_folds=True)
def _optional(call: Call) -> Any:
    return call.input(0)


@operator("OptionalHasElement")
def _has_element(call: Call) -> Any:
    return Known.of(np.bool_(call.has(0)))

"""Sequences and optional values, which are laid out on import: a graph holds only tensors."""

from itertools import accumulate
from typing import Any

import numpy as np

from mindlayers import ops
from mindlayers._ir.shapes import checked_axis
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.model import Known, Ragged, Stacked, Unsupported
from mindlayers.interop._onnx_import.operators import ragged
from mindlayers.interop._onnx_import.operators.axes import as_first_axis, fixed, with_first_axis_at
from mindlayers.interop._onnx_import.operators.shaping import pieces


def _items(call: Call) -> list[Any]:
    if not isinstance(call.input(0), list):
        raise Unsupported("expected a sequence, found a tensor")
    return list(call.input(0))


def _is_left_open(call: Call, place: Any) -> bool:
    """Whether the sequence's length, or the place in it, is known only when the model runs."""
    return isinstance(call.input(0), Stacked | Ragged) or not isinstance(place, int | None)


@operator("SequenceConstruct", "SequenceEmpty")
def _sequence(call: Call) -> Any:
    return list(call.inputs)


@operator("SequenceAt")
def _sequence_at(call: Call) -> Any:
    if isinstance(sequence := call.input(0), Stacked):
        return ops.take(sequence.tensor, ops.reshape(call.tensor(1), ()), 0)
    if not _is_left_open(call, place := call.number(1)):
        return _items(call)[place]
    if isinstance(sequence, list) and len({call.as_tensor(x).shape for x in sequence}) == 1:
        return ops.take(ops.stack(list(map(call.as_tensor, sequence))), place, 0)
    return ragged.item_at(call, ragged.spliced(call, sequence, None, 0, []), place)


@operator("SequenceInsert")
def _sequence_insert(call: Call) -> Any:
    if _is_left_open(call, place := call.number(2)):
        return ragged.spliced(call, call.input(0), place, 0, [call.input(1)])
    items = _items(call)
    items.insert(len(items) if place is None else place, call.input(1))
    return items


@operator("SequenceErase")
def _sequence_erase(call: Call) -> Any:
    if _is_left_open(call, place := call.number(1, default=-1)):
        return ragged.spliced(call, call.input(0), place, 1, [])
    items = _items(call)
    del items[place]
    return items


@operator("SequenceLength")
def _sequence_length(call: Call) -> Any:
    if isinstance(sequence := call.input(0), Stacked | Ragged):
        rows = sequence.tensor if isinstance(sequence, Stacked) else sequence.shapes
        return Known.of(np.array(rows.shape[0], object))
    return Known.of(len(_items(call)), "int64")


@operator("ConcatFromSequence")
def _concatenate_sequence(call: Call) -> Any:
    if isinstance(sequence := call.input(0), Stacked):
        x = sequence.tensor
        axis = checked_axis(call["axis"], x.shape if call["new_axis"] else x.shape[1:])
        moved = with_first_axis_at(x, axis)
        return moved if call["new_axis"] else ops.flatten(moved, axis, axis + 1)
    if isinstance(sequence, Ragged):
        return ragged.concatenated(call, sequence, call["axis"], bool(call["new_axis"]))
    join = ops.stack if call["new_axis"] else ops.concatenate
    return join(list(map(call.as_tensor, _items(call))), call["axis"])


@operator("SplitToSequence")
def _split_to_sequence(call: Call) -> Any:
    x = call.tensor()
    axis = checked_axis(call["axis"], x.shape)
    filled = call.source(call.input(1), "ConstantOfShape")
    if filled and filled["value"] and filled["value"].is_all(1):  # as in repeat_interleave
        return Stacked(ops.expand_dims(as_first_axis(x, axis), axis + 1))
    if call.has(1) and call.input(1).ndim:
        if not fixed(call.input(1).shape[0]):
            return ragged.split_at_run_time(call, x, axis, call.tensor(1))
        return list(pieces(x, axis, list(accumulate(call.numbers(1) or ()))[:-1]))
    step, length = call.number(1, default=1), x.shape[axis]
    is_single = fixed(step) and step == 1
    # The standard ignores keepdims beside a length. PyTorch's unbind and ONNX Runtime do not.
    keeps_axis = call["keepdims"] or not is_single
    if is_single and not fixed(length):
        items = as_first_axis(x, axis)
        return Stacked(ops.expand_dims(items, axis + 1) if keeps_axis else items)
    if not fixed(step, length):
        starts = call.workspace.late_sizes.shaped(ops.arange(0, length, step), [None])
        return ragged.split_at_run_time(
            call, x, axis, ops.minimum(ops.subtract(length, starts), step)
        )
    parts = pieces(x, axis, list(range(step, length, step))) if length else ()
    return [p if keeps_axis else ops.squeeze(p, axis) for p in parts]


@operator("Optional", "OptionalGetElement", never_folds=True)
def _optional(call: Call) -> Any:
    return call.input(0)


@operator("OptionalHasElement")
def _has_element(call: Call) -> Any:
    return Known.of(np.bool_(call.has(0)))

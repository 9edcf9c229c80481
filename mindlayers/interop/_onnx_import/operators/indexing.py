"""Reading and writing parts of a tensor."""

from typing import Any

from mindlayers import layers, ops
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import larger
from mindlayers._ir.shapes import checked_axis
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.model import Known, Unsupported
from mindlayers.interop._onnx_import.operators.axes import (
    fixed,
    for_every_axis,
    lined_up,
    positions,
)
from mindlayers.interop._onnx_metadata import PADDING
from mindlayers.ops._axes import along

# Exporters write the largest integer of 32 or 64 bits for a slice with no end.
_ENDLESS = 2**31 - 1
_REDUCTIONS = {
    "none": "replace",
    "add": "add",
    "mul": "multiply",
    "max": "maximum",
    "min": "minimum",
}


@operator("Slice", moves=True)
def _slice(call: Call) -> Any:
    x = call.tensor()
    starts, ends = call.numbers(1, "starts") or [], call.numbers(2, "ends") or []
    axes, steps = call.numbers(3, "axes"), call.numbers(4) or [1] * len(starts)
    if x._shape is None and (axes is None or fixed(*axes)):
        for axis, *bounds in zip(axes or range(len(starts)), starts, ends, steps, strict=True):
            x = x[along(axis, _plain_slice(*bounds))]
        return x
    spread = (
        for_every_axis(values, axes, x.shape, default)
        for values, default in ((starts, 0), (ends, _ENDLESS), (steps, 1))
    )
    key = [_plain_slice(*bounds) for bounds in zip(*spread, x.shape)]
    while key and all(bound is None for bound in (key[-1].start, key[-1].stop, key[-1].step)):
        del key[-1]
    return x[tuple(key)] if key else x


def _plain_slice(start: Any, stop: Any, step: Any, size: Any = None) -> slice:
    """The slice as a person would write it."""
    may_go_back = not fixed(step) or step < 0
    if fixed(step):
        sign = 1 if step > 0 else -1
        if fixed(start) and (start == min(sign, 0) or start * sign <= -_ENDLESS):
            start = None
        if fixed(stop) and stop * sign >= _ENDLESS:
            stop = None
        step = None if step == 1 else step
    if may_go_back and start is not None and size is not None and not (fixed(start) and start >= 0):
        # Going back from before the first item, ONNX takes that item, and Python none.
        start = ops.maximum(start, -size) if isinstance(start, Tensor) else larger(start, -size)
    return slice(start, stop, step)


@operator("Gather", moves=True)
def _gather(call: Call) -> Any:
    table, indices, axis = call.input(0), call.input(1), call["axis"]
    if isinstance(indices, Known) and not indices.ndim:
        return call.tensor()[along(axis, call.number(1))]
    ids = call.tensor(1)
    if call.weights(0) and table.is_weight and table.ndim == 2 and axis in (0, -2):
        rows, width = table.shape
        padding = call.node.notes.get(PADDING)
        embed = call.layer(
            layers.Embedding,
            num_embeddings=rows,
            embedding_dim=width,
            padding_idx=padding and int(padding),
            weight=table,
        )
        if not _never_negative(call, indices):
            ids = ops.where(ops.less(ids, 0), ids + rows, ids)  # ONNX counts these from the end
        return embed(ids)
    return ops.take(call.tensor(), ids, axis)


def _never_negative(call: Call, indices: Any) -> bool:
    if isinstance(indices, Known):
        return not indices.is_free and bool((indices.array >= 0).all())
    if made := call.source(indices, "Slice", "Expand", "Reshape", "Unsqueeze"):
        return _never_negative(call, made.input(0))
    made = call.source(indices, "Range")
    return made is not None and all(_never_negative(call, made.input(i)) for i in (0, 2))


@operator("GatherElements")
def _gather_elements(call: Call) -> Any:
    return ops.gather(call.tensor(), call.tensor(1), call["axis"])


def _coordinates(indices: Tensor) -> list[Tensor]:
    """An array of indices for each axis, from one whose last axis lists them."""
    if not fixed(indices.shape[-1]):
        raise Unsupported("the last axis of the indices has to have a fixed size")
    return [indices[..., axis] for axis in range(indices.shape[-1])]


@operator("GatherND")
def _gather_nd(call: Call) -> Any:
    x, indices = call.tensor(), call.tensor(1)
    batch = [positions(x.shape[a], a, indices.ndim - 1) for a in range(call["batch_dims"] or 0)]
    return x[(*batch, *_coordinates(indices))]


@operator("ScatterND", allowed={"reduction": _REDUCTIONS})
def _scatter_nd(call: Call) -> Any:
    reduction: Any = _REDUCTIONS[call["reduction"] or "none"]
    return ops.scatter(
        call.tensor(), tuple(_coordinates(call.tensor(1))), call.tensor(2), reduction
    )


@operator("Scatter", "ScatterElements", allowed={"reduction": _REDUCTIONS})
def _scatter_elements(call: Call) -> Any:
    reduction: Any = _REDUCTIONS[call["reduction"] or "none"]
    x, indices, values = map(call.tensor, range(3))
    return ops.scatter_along_axis(x, indices, values, call["axis"], reduction)


@operator("NonZero")
def _non_zero(call: Call) -> Any:
    return ops.transpose(ops.argwhere(call.tensor()))


@operator("Compress")
def _compress(call: Call) -> Any:
    return ops.take(call.tensor(), ops.argwhere(call.tensor(1))[:, 0], call["axis"])


@operator("TopK")
def _top_k(call: Call) -> Any:
    return ops.top_k(call.tensor(), call.number(1, "k"), call["axis"], largest=call["largest"] != 0)


@operator("ReverseSequence")
def _reverse_sequence(call: Call) -> Any:
    x = call.tensor()
    time = checked_axis(call["time_axis"], x.shape)
    steps = positions(x.shape[time], time, x.ndim)
    lengths = lined_up(call.tensor(1), call["batch_axis"], x.ndim)
    sources = ops.where(ops.less(steps, lengths), lengths - 1 - steps, steps)
    return ops.take_along_axis(x, sources, time)


@operator("TensorScatter", allowed={"mode": ("linear", "circular")})
def _write_to_cache(call: Call) -> Any:
    cache, update = call.tensor(), call.tensor(1)
    axis = checked_axis(call["axis"], cache.shape)
    places = positions(update.shape[axis], axis, cache.ndim)
    if call.has(2):
        places = places + lined_up(call.tensor(2), 0, cache.ndim)
    if call["mode"] == "circular":
        places = ops.remainder(places, cache.shape[axis])
    return ops.scatter_along_axis(cache, ops.broadcast_to(places, update.shape), update, axis)

"""The same values in another shape or order."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import Dim, larger, smaller
from mindlayers._ir.shapes import broadcast, checked_axis
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.model import Known, Unsupported
from mindlayers.interop._onnx_import.operators.axes import brief, fixed, for_every_axis
from mindlayers.ops._axes import along

_REARRANGES = {"moves": True, "keeps_weight": True}
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


@operator("Reshape", **_REARRANGES)
def _reshape(call: Call) -> Any:
    x, sizes = call.tensor(), call.numbers(1) or []
    for axis, size in enumerate(sizes):
        # A zero stands for the size that the input has there.
        if call["allowzero"] or isinstance(size, Dim) or (fixed(size) and size):
            continue
        if fixed(size):
            sizes[axis] = ops.shape(x)[axis] if x._shape is None else x.shape[axis]
        elif x._shape is None:
            old = ops.pad(ops.shape(x), [(0, len(sizes))])[axis]
            sizes[axis] = ops.where(ops.equal(size, 0), old, size)
        elif axis < x.ndim:
            sizes[axis] = ops.where(ops.equal(size, 0), x.shape[axis], size)
    y = ops.reshape(x, tuple(sizes))
    return x if x._shape is not None and y._shape == x._shape else y


@operator("Flatten", **_REARRANGES)
def _flatten(call: Call) -> Any:
    x, axis = call.tensor(), call["axis"]
    if axis == 1 and (x._shape is None or x.ndim > 1):
        return ops.flatten(x, 1)
    if abs(axis) > x.ndim:
        raise Unsupported(f"expected an axis of an array of shape {x.shape}, found {axis}")
    return ops.reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


@operator("Transpose", **_REARRANGES)
def _transpose(call: Call) -> Any:
    x, order = call.tensor(), call["perm"]
    return ops.transpose(x) if order is None else transposed(call, x, order)


def transposed(call: Call, x: Tensor, order: Sequence[int]) -> Tensor:
    """`x` with its axes in `order`, in one step even if it was transposed just before."""
    before = call.source(x, "Transpose")
    if before is not None and before["perm"] and sorted(before["perm"]) == sorted(order):
        return transposed(call, before.tensor(), [before["perm"][axis] for axis in order])
    unchanged = list(order) == list(range(len(order))) and len(x._shape or ()) == len(order)
    return x if unchanged else ops.transpose(x, tuple(order))


@operator("Squeeze", **_REARRANGES)
def _squeeze(call: Call) -> Any:
    axes = call.numbers(1, "axes")
    return ops.squeeze(call.tensor(), tuple(axes) if axes else None)


@operator("Unsqueeze", **_REARRANGES)
def _unsqueeze(call: Call) -> Any:
    return ops.expand_dims(call.tensor(), tuple(call.numbers(1, "axes") or ()))


@operator("Concat", moves=True)
def _concatenate(call: Call) -> Any:
    # Exporters join an empty list, of whatever rank, to start a cache.
    filled = [v for v in call.inputs if not (isinstance(v, Known) and v.shape == (0,))]
    parts = list(map(call.as_tensor, filled or call.inputs))
    return parts[0] if len(parts) == 1 else ops.concatenate(parts, call["axis"])


@operator("Split", moves=True)
def _split(call: Call) -> Any:
    x, axis, count = call.tensor(), call["axis"], len(call.node.outputs)
    sizes = call.numbers(1, "split")
    if not sizes:
        length = x.shape[checked_axis(axis, x.shape)]
        if call["num_outputs"] is None and fixed(length) and length % count:
            raise Unsupported(f"expected a length that divides by {count}, found {length}")
        sizes = [(length + count - 1) // count] * count
    elif x._shape is not None:
        length = x.shape[checked_axis(axis, x.shape)]
        if fixed(*sizes, length) and sum(sizes) != length:
            raise Unsupported(f"expected sizes that add up to {length}, found {sizes}")
    if len(sizes) != count:
        raise Unsupported(f"expected a size for each of {count} outputs, found {len(sizes)}")
    return pieces(x, axis, list(accumulate(sizes))[:-1])


def pieces(x: Tensor, axis: int, cuts: list[Any]) -> tuple[Tensor, ...]:
    return tuple(x[along(axis, slice(*ends))] for ends in pairwise([None, *cuts, None]))


@operator("Expand", moves=True)
def _expand(call: Call) -> Any:
    x, sizes = call.tensor(), tuple(call.numbers(1) or ())
    if x._shape is None:
        return ops.where(ops.ones(sizes, "bool"), x, x)
    rank = max(x.ndim, len(sizes))
    pairs = zip((1,) * (rank - x.ndim) + x.shape, (1,) * (rank - len(sizes)) + sizes)
    shape = tuple(_expanded(old, new) for old, new in pairs)
    same = len(shape) == x.ndim and all(a is b or _same(a, b) for a, b in zip(shape, x.shape))
    return x if same else ops.broadcast_to(x, shape)


def _same(first: Any, second: Any) -> bool:
    return not isinstance(first, Tensor) and bool(first == second)


def _expanded(old: Any, new: Any) -> Any:
    if isinstance(new, Tensor):
        return new if old == 1 else ops.where(ops.equal(new, 1), old, new)
    return broadcast((old,), (new,))[0]


@operator("Tile", moves=True)
def _tile(call: Call) -> Any:
    return ops.tile(call.tensor(), tuple(call.numbers(1) or ()))


@operator("Pad", allowed={"mode": _PAD_MODES})
def _pad(call: Call) -> Any:
    x, amounts, axes = call.tensor(), call.numbers(1, "pads") or [], call.numbers(3)
    half = len(amounts) // 2
    sides = amounts[:half], amounts[half:]
    if axes is not None or x._shape is not None:
        everywhere = range(x.ndim) if axes is None else axes
        sides = tuple(for_every_axis(side, everywhere, x.shape, 0) for side in sides)
    pads = list(zip(*sides, strict=True))
    while pads and fixed(*pads[0]) and pads[0] == (0, 0):
        del pads[0]
    mode: Any = _PAD_MODES[call["mode"]]
    if not pads:
        return x
    if mode == "constant":
        return ops.pad(x, pads, mode, call.number(2, "value", 0))
    # What is cropped is gone before the rest is repeated.
    crops, growth = ([tuple(_limited(n, sign) for n in pair) for pair in pads] for sign in (-1, 1))
    if brief([n for pair in crops for n in pair]) != 0:
        x = ops.pad(x, crops)
    return ops.pad(x, growth, mode)


def _limited(amount: Any, sign: int) -> Any:
    """The positive or the negative part of an amount."""
    if isinstance(amount, Tensor):
        return (ops.maximum if sign > 0 else ops.minimum)(amount, 0)
    return (larger if sign > 0 else smaller)(amount, 0)


@operator("Trilu")
def _triangle(call: Call) -> Any:
    return (ops.triu if call["upper"] else ops.tril)(call.tensor(), call.number(1, default=0))

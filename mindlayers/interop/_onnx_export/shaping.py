"""Rules for ops that make, rearrange, join and pad arrays."""

from itertools import pairwise
from typing import Any

from mindlayers._core.op import OPS
from mindlayers._ir.dims import count, known, larger
from mindlayers.compat.reference.windows import Pads
from mindlayers.interop._onnx_export.wires import (
    ENDLESS,
    Rules,
    Wire,
    concatenate,
    rules_for,
)
from mindlayers.ops._axes import as_tuple, checked_axes, replaced
from mindlayers.ops._joining import _edges, _paired


def _flatten(x: Wire, *, start_dim: int, end_dim: int) -> Wire:
    shape: Any = OPS["flatten"].shape(x.shape, start_dim=start_dim, end_dim=end_dim)
    if len(shape) == x.ndim:
        return x
    if len(shape) == 2 and start_dim % x.ndim == 1:
        return x.op("Flatten", axis=1)
    return x.reshape(shape)


def _squeeze(x: Wire, *, axis: Any) -> Wire:
    if axis is not None:
        return x.squeeze(*checked_axes(axis, x.shape))
    if not known(*x.shape):  # each free size may be 1
        fixed = [size for size in x.shape if known(size)]
        least, most = len(fixed) - fixed.count(1), x.ndim - fixed.count(1)
        return x.op("Squeeze").of_rank_among(set(range(least, most + 1)))
    return x.squeeze(*(place for place, size in enumerate(x.shape) if size == 1))


def _transpose(x: Wire, *, axes: Any) -> Wire:
    return x.transpose(*checked_axes(axes, x.shape)[:: -1 if axes is None else 1])


def _flip(x: Wire, *, axis: Any) -> Wire:
    axes = checked_axes(axis, x.shape)
    back = [-1] * len(axes)
    return x.op("Slice", back, [-ENDLESS] * len(axes), axes, back) if axes else x


def _arange(zero: Wire, *, start: Any, stop: Any, step: Any, dtype: str | None) -> Any:
    inexact = any(isinstance(number, float | Wire) for number in (start, stop, step))
    first, last, by = (
        zero.graph.scalar(number, "float64" if inexact else "int64")
        for number in (start, stop, step)
    )
    if not inexact:
        return first.op("Range", last, by).shaped(None if known(step) else (None,))
    # Range adds up its steps, and with them their rounding errors.
    values = zero.graph.count_to(((last - first) / by).op("Ceil"), "float64") * by + first
    fixed = all(isinstance(number, int | float) for number in (start, stop, step))
    return values if fixed else values.shaped((None,))


def _split(x: Wire, *, sections: Any, axis: int) -> list[Wire]:
    edges = list(pairwise(_edges(x.shape, sections, axis)))
    if isinstance(sections, tuple) and not known(*sections):  # they may count from the end
        return [x.cut(axis, start, stop) for start, stop in edges]
    return x.several("Split", [x.dtype] * len(edges), [b - a for a, b in edges], axis=axis)


def _tile(x: Wire, *, reps: Any) -> Wire:
    times = [times for times, _ in _paired(x.shape, reps)]
    return x.unsqueeze(*range(len(times) - x.ndim)).op("Tile", times) if times else x


def _repeat(x: Wire, *, repeats: Any, axis: int) -> Wire:
    axis %= x.ndim
    copies = x.unsqueeze(axis + 1).expand(replaced(x.shape, axis, x.shape[axis], repeats))
    return copies.reshape(replaced(x.shape, axis, x.shape[axis] * repeats))


def _roll(x: Wire, *, shift: Any, axis: Any) -> Wire:
    shape = x.shape
    if axis is None:
        return _roll(x.reshape([-1]).shaped((count(shape),)), shift=shift, axis=0).reshape(shape)
    axes = as_tuple(axis)
    for place, by in zip(axes, shift if isinstance(shift, tuple) else [shift] * len(axes)):
        edge = -by % larger(shape[place], 1)
        x = concatenate([x.cut(place, edge, ENDLESS), x.cut(place, 0, edge)], place)
    return x


def pad_node(x: Wire, pads: Pads, value: Any = 0, mode: str = "constant") -> Wire:
    """ONNX's Pad, with a `(before, after)` for every axis."""
    amounts = [pair[side] for side in (0, 1) for pair in pads]
    if all(amount == 0 for amount in amounts):
        return x
    return x.op("Pad", amounts, value if mode == "constant" else None, mode=mode)


def _pad(x: Wire, *, pads: Pads, mode: str, value: Any) -> Wire:
    pads = ((0, 0),) * (x.ndim - len(pads)) + pads
    shape, graph = x.shape, x.graph
    value = value.to(x.dtype) if isinstance(value, Wire) else value
    amounts = [(amount, size) for pair, size in zip(pads, shape) for amount in pair]
    grows = all(known(amount) and amount >= 0 for amount, _ in amounts)
    if mode == "constant":
        # Growing comes first, since more may be cut from one side than the input has.
        x = pad_node(x, tuple((larger(a, 0), larger(b, 0)) for a, b in pads), value)
        return pad_node(x, tuple((-larger(-a, 0), -larger(-b, 0)) for a, b in pads))
    if grows and mode == "replicate":
        return pad_node(x, pads, mode="edge")
    if grows and mode == "reflect" and all(not known(n) or amount < n for amount, n in amounts):
        return pad_node(x, pads, mode="reflect")
    for axis, ((before, after), size) in enumerate(zip(pads, shape)):
        if (before, after) != (0, 0):
            places = graph.count_to(size + before + after) - before
            x = x.op("Gather", _source(places, size, mode), axis=axis)
            if mode == "mirror":
                near = (places >= -size) & (places < 2 * size)
                x = near.trailed(len(shape) - axis - 1).where(x, value)
    return x


def _source(places: Wire, size: Any, mode: str) -> Any:
    """The input that each place, within the input or beyond it, shows."""
    if mode == "replicate":
        return places.at_least(0).at_most(size - 1)
    if mode == "circular":
        return places % size
    period = larger(2 * size - 2, 1) if mode == "reflect" else 2 * size
    phase = places % period
    return phase.at_most(phase.like(period - (mode != "reflect")) - phase)


RULES: Rules = rules_for(
    {
        "reshape": lambda x, shape: x.reshape(as_tuple(shape)),
        "flatten": _flatten,
        "unflatten": lambda x, axis, sizes: x.reshape(replaced(x.shape, axis, *as_tuple(sizes))),
        "squeeze": _squeeze,
        "expand_dims": lambda x, axis: x.unsqueeze(*as_tuple(axis)),
        "transpose": _transpose,
        "broadcast_to": lambda x, shape: x.expand(as_tuple(shape)),
        "flip": _flip,
        "full": lambda value, shape, dtype: value.expand(as_tuple(shape)),
        "full_like": lambda x, value, dtype: value.expand(x.shape),
        "arange": _arange,
        "shape": lambda x: x.op("Shape", dtype="int64"),
        "tril": lambda x, diagonal: x.op("Trilu", x.graph.scalar(diagonal), upper=0),
        "triu": lambda x, diagonal: x.op("Trilu", x.graph.scalar(diagonal), upper=1),
        "concatenate": lambda *arrays, axis: concatenate(arrays, axis),
        "stack": lambda *arrays, axis: concatenate([x.unsqueeze(axis) for x in arrays], axis),
        "split": _split,
        "tile": _tile,
        "repeat": _repeat,
        "roll": _roll,
        "pad": _pad,
    }
)

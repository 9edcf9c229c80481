"""Rules for slicing, picking, sorting and assignment by index."""

from typing import Any

from mindlayers._ir.dims import count, known, larger, smaller
from mindlayers._ir.shapes import broadcast
from mindlayers.interop._onnx_export.wires import ENDLESS, Rules, Wire, concatenate, rules_for
from mindlayers.interop._onnx_metadata import PADDING, to_notes
from mindlayers.ops._axes import replaced
from mindlayers.ops._indexing import _spelt_out

_COMBINATIONS = {
    "replace": "none",
    "add": "add",
    "multiply": "mul",
    "maximum": "max",
    "minimum": "min",
}


def _slice(x: Wire, *, key: tuple[Any, ...]) -> Wire:
    used = sum(item is not None and not isinstance(item, str) for item in key)
    items = _spelt_out(key, x.shape, used)
    indexing = list(enumerate(item for item in items if item is not None))
    ranges = [
        (axis, *_bounds(x.shape[axis], *item))
        for axis, item in indexing
        if isinstance(item, tuple) and item != (None, None, None)
    ]
    if ranges:
        axes, starts, stops, steps = zip(*ranges)
        x = x.op("Slice", starts, stops, axes, steps)
    for axis, item in reversed(indexing):
        if not isinstance(item, tuple):
            x = x.op("Gather", x.graph.scalar(item), axis=axis)
    remaining = [item for item in items if item is None or isinstance(item, tuple)]
    y = x.unsqueeze(*(place for place, item in enumerate(remaining) if item is None))
    return y if known(*(step for *_, step in ranges)) else y.shaped((None,) * len(remaining))


def _bounds(size: Any, start: Any, stop: Any, step: Any) -> tuple[Any, Any, Any]:
    step = 1 if step is None else step
    if not known(step):  # its sign chooses between the bounds of the two directions
        goes_back = smaller(larger(-step, 0), 1)
        forwards = _bounds(size, start, size if stop is None else stop, 1)
        pairs = zip(forwards, _bounds(size, start, stop, -1)[:2])
        first, last = (ahead + (back - ahead) * goes_back for ahead, back in pairs)
        return first, last, step
    if step > 0:
        return 0 if start is None else start, ENDLESS if stop is None else stop, step
    start, stop = -1 if start is None else start, -size - 1 if stop is None else smaller(stop, size)
    if known(start) and start >= -1:
        return start, stop, step
    # Going backwards from before the first entry gives nothing, where ONNX gives that entry.
    too_early = smaller(larger(-start - size, 0), 1)
    return start, stop + (size - stop) * too_early, step


def _embedding(ids: Wire, weight: Wire, *, padding_idx: int | None) -> Wire:
    notes = {} if padding_idx is None else {PADDING: str(padding_idx)}
    return weight.op("Gather", ids.to("int64"), doc_string=to_notes(notes))


def _index(x: Wire, *indices: Wire) -> Wire:
    shape = broadcast(*(index.shape for index in indices))
    columns = [index.to("int64").expand(shape).trailed(1) for index in indices]
    return x.op("GatherND", concatenate(columns, -1))


def _take_along_axis(x: Wire, indices: Wire, *, axis: int) -> Wire:
    shape = broadcast(replaced(x.shape, axis, 1), indices.shape)
    spread = x.expand(replaced(shape, axis, x.shape[axis]))
    return spread.op("GatherElements", indices.to("int64").expand(shape), axis=axis)


def _argwhere(x: Wire) -> Wire:
    found = x.to("bool").unsqueeze(*[0] * (not x.ndim)).op("NonZero", dtype="int64")
    return (found if x.ndim else found.cut(0, 0, 0)).transpose(1, 0).shaped((None, x.ndim))


def _masked(x: Wire, mask: Wire, *, axis: int) -> Wire:
    axis %= x.ndim
    before, after = x.shape[:axis], x.shape[axis + mask.ndim :]
    places = mask.to("bool").reshape([-1]).op("NonZero", dtype="int64").squeeze(0)
    rows = x if mask.ndim == 1 else x.reshape((*before, count(mask.shape), *after))
    return rows.op("Gather", places, axis=axis).shaped((*before, None, *after))


def _argsort(x: Wire, *, axis: int, descending: bool, first: Any) -> Wire:
    wanted = [x.shape[axis] if first is None else first]
    return x.several("TopK", [x.dtype, "int64"], wanted, axis=axis, largest=int(descending))[1]


def _scatter_along_axis(x: Wire, values: Wire, indices: Wire, *, axis: int, reduction: str) -> Wire:
    places, how = indices.to("int64"), _COMBINATIONS[reduction]
    return x.op("ScatterElements", places, values.expand(indices.shape), axis=axis, reduction=how)


def _scatter(x: Wire, values: Wire, *indices: Wire, reduction: str) -> Wire:
    """Scatter with ScatterElements, since ScatterND may write repeated indices in any order."""
    picked, rest = broadcast(*(index.shape for index in indices)), x.shape[len(indices) :]
    flat = x.graph.scalar(0)
    for size, index in zip(x.shape, indices):
        flat = flat * size + index.to("int64") % larger(size, 1)
    shape = count(picked), count(rest)
    places = flat.reshape((shape[0], 1)).expand(shape)
    rows = values.expand((*picked, *rest)).reshape(shape)
    table = x.reshape((count(x.shape[: len(indices)]), shape[1]))
    how = _COMBINATIONS[reduction]
    return table.op("ScatterElements", places, rows, axis=0, reduction=how).reshape(x.shape)


RULES: Rules = rules_for(
    {
        "slice": _slice,
        "index": _index,
        "take": lambda x, indices, axis: x.op("Gather", indices.to("int64"), axis=axis),
        "embedding": _embedding,
        "gather": lambda x, indices, axis: x.op("GatherElements", indices.to("int64"), axis=axis),
        "take_along_axis": _take_along_axis,
        "argwhere": _argwhere,
        "masked": _masked,
        "argsort": _argsort,
        "scatter": _scatter,
        "scatter_along_axis": _scatter_along_axis,
    }
)

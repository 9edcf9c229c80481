"""Rules for sums, extremes, statistics and running totals."""

import math
from collections.abc import Callable
from typing import Any

from onnx import helper

from mindlayers._dtypes import FLOATS
from mindlayers._ir.dims import count, known
from mindlayers.interop._onnx_export.shaping import pad_node
from mindlayers.interop._onnx_export.wires import Rules, Wire, element_type, rules_for
from mindlayers.ops._axes import checked_axes
from mindlayers.ops._reductions import reduced_shape, total_type

Axes = tuple[int, ...]


def _over_axes(rule: Callable[..., Any]) -> Callable[..., Any]:
    """`rule` gets the axes in order, counted from the front."""
    return lambda x, axis, **settings: rule(
        x, tuple(sorted(checked_axes(axis, x.shape))), **settings
    )


def _plain(kind: str, dtype: Callable[[str], str] = str) -> Callable[..., Any]:
    return lambda x, axes, keepdims: x.to(dtype(x.dtype)).reduce(kind, axes, keepdims)


def _truth(kind: str) -> Callable[..., Any]:
    return lambda x, axes, keepdims: x.to("bool").to("int32").reduce(kind, axes, keepdims) > 0


def _position(name: str) -> Callable[..., Any]:
    def rule(x: Wire, axes: Axes, keepdims: bool) -> Wire:
        if len(axes) == 1:
            return x.op(name, dtype="int64", axis=axes[0], keepdims=int(keepdims))
        others = [axis for axis in range(x.ndim) if axis not in axes]
        sizes = [count(tuple(x.shape[axis] for axis in group)) for group in (others, axes)]
        found = x.transpose(*others, *axes).reshape(sizes).op(name, dtype="int64", axis=1)
        return found.reshape(reduced_shape(x.shape, axis=axes, keepdims=keepdims))

    return rule


def _logsumexp(x: Wire, axes: Axes, keepdims: bool) -> Any:
    largest = x.reduce("Max", axes)
    top = (abs(largest) < math.inf).where(largest, 0)
    result = (x - top).op("Exp").reduce("Sum", axes).op("Log") + top
    return result if keepdims else result.squeeze(*axes)


def _var(x: Wire, axes: Axes, keepdims: bool, ddof: float) -> Any:
    centred = x - x.reduce("Mean", axes)
    freedom = (x.like(count(tuple(x.shape[axis] for axis in axes))) - ddof).at_least(0)
    return (centred * centred).reduce("Sum", axes, keepdims) / freedom


def _norm(x: Wire, axes: Axes, keepdims: bool, ord: float) -> Any:
    if ord in (1, 2) and axes:
        return x.reduce(f"L{ord:.0f}", axes, keepdims)
    if ord == math.inf:
        return abs(x).reduce("Max", axes, keepdims)
    return (abs(x) ** ord).reduce("Sum", axes, keepdims) ** (1 / ord)


def _cumsum(x: Wire, *, axis: Any) -> Wire:
    return x.to(total_type(x.dtype)).op("CumSum", x.graph.scalar(axis))


def _cumprod(x: Wire, *, axis: int) -> Wire:
    x, axis = x.to(x.dtype if x.dtype in FLOATS else "int64"), axis % x.ndim
    length, rank = x.shape[axis], x.ndim
    if not known(length):
        return _scanned_product(x, axis)
    for reach in (2**power for power in range(max(length - 1, 0).bit_length())):
        pads = tuple((reach, 0) if place == axis else (0, 0) for place in range(rank))
        x *= pad_node(x.cut(axis, 0, length - reach), pads, 1)
    return x


def _scanned_product(x: Wire, axis: int) -> Wire:
    before, entry, after, shown = (
        helper.make_tensor_value_info(f"/cumprod/{name}", element_type(x.dtype), None)
        for name in ("before", "entry", "after", "shown")
    )
    nodes = [
        helper.make_node("Mul", [before.name, entry.name], [after.name]),
        helper.make_node("Identity", [after.name], [shown.name]),
    ]
    body = helper.make_graph(nodes, "cumprod", [before, entry], [after, shown])
    ones = x.like(1).expand(x.shape[:axis] + x.shape[axis + 1 :])
    axes = {"scan_input_axes": [axis], "scan_output_axes": [axis]}
    return ones.several("Scan", [x.dtype] * 2, x, body=body, num_scan_inputs=1, **axes)[1]


_REDUCTIONS: Rules = rules_for(
    {
        "sum": _plain("Sum", total_type),
        "prod": _plain("Prod", total_type),
        "mean": _plain("Mean"),
        "max": _plain("Max"),
        "min": _plain("Min"),
        "any": _truth("Max"),
        "all": _truth("Min"),
        "argmax": _position("ArgMax"),
        "argmin": _position("ArgMin"),
        "logsumexp": _logsumexp,
        "var": _var,
        "std": lambda x, axes, **settings: _var(x, axes, **settings).op("Sqrt"),
        "norm": _norm,
    }
)
RULES: Rules = {
    **{op: _over_axes(rule) for op, rule in _REDUCTIONS.items()},
    **rules_for({"cumsum": _cumsum, "cumprod": _cumprod}),
}

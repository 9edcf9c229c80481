"""Reductions and running totals."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mindlayers import ops
from mindlayers._core.cast import cast
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import INTEGERS
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.operators.axes import fixed, for_every_axis


def _extreme(largest: bool, x: Tensor, *, axis: Any, keepdims: bool) -> Tensor:
    if x.dtype == "bool":
        return (ops.any if largest else ops.all)(x, axis, keepdims=keepdims)
    if 0 not in (x._shape or ()):
        return (ops.max if largest else ops.min)(x, axis, keepdims=keepdims)
    # The extreme of nothing is the opposite end of the type.
    limits = np.iinfo(x.dtype) if x.dtype in INTEGERS else None
    low, high = (limits.min, limits.max) if limits else (-math.inf, math.inf)
    return ops.full_like(ops.sum(x, axis, keepdims=keepdims), low if largest else high, x.dtype)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "ReduceL1": partial(ops.norm, ord=1),
    "ReduceL2": partial(ops.norm, ord=2),
    "ReduceLogSum": lambda x, **how: ops.log(ops.sum(x, **how)),
    "ReduceLogSumExp": ops.logsumexp,
    "ReduceMax": partial(_extreme, True),
    "ReduceMean": ops.mean,
    "ReduceMin": partial(_extreme, False),
    "ReduceProd": ops.prod,
    "ReduceSum": ops.sum,
    "ReduceSumSquare": lambda x, **how: ops.sum(ops.square(x), **how),
}


def reduced_axes(call: Call) -> tuple[Any, ...] | None:
    """The axes that a call reduces, or None for all."""
    axes = call.numbers(1, "axes")
    return tuple(axes) if axes else () if call["noop_with_empty_axes"] else None


@operator(*_REDUCTIONS)
def _reduce(call: Call) -> Any:
    x = source = call.tensor()
    if x.dtype in INTEGERS and call.operator in ("ReduceL1", "ReduceL2", "ReduceMean"):
        source = cast(x, "float64")
    how = {"axis": reduced_axes(call), "keepdims": bool(call["keepdims"])}
    return cast(_REDUCTIONS[call.operator](source, **how), x.dtype)


@operator("ArgMax", "ArgMin")
def _position_of_extreme(call: Call) -> Any:
    x, axis, keepdims = call.tensor(), call["axis"], bool(call["keepdims"])
    find = ops.argmax if call.operator == "ArgMax" else ops.argmin
    if not call["select_last_index"]:
        return find(x, axis, keepdims=keepdims)
    return ops.subtract(x.shape[axis] - 1, find(ops.flip(x, axis), axis, keepdims=keepdims))


@operator("CumSum", "CumProd")
def _running_total(call: Call) -> Any:
    x, axis, is_sum = call.tensor(), call.number(1), call.operator == "CumSum"
    y = ops.flip(x, axis) if call["reverse"] else x
    if call["exclusive"]:
        shifts = for_every_axis([1], [axis], x.shape, 0)
        pads: Any = [(n, -n if fixed(n) else ops.negative(n)) for n in shifts]
        y = ops.pad(y, pads, value=0 if is_sum else 1)
    y = cast((ops.cumsum if is_sum else ops.cumprod)(y, axis), x.dtype)
    return ops.flip(y, axis) if call["reverse"] else y

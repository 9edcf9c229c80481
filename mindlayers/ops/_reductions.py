"""Sums, extremes and statistics over any axes. An `axis` of None means all of them."""

import builtins
import math
from collections.abc import Callable
from typing import Any, Protocol

from mindlayers._core.op import Op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import INEXACT, Array
from mindlayers._errors import InputError
from mindlayers._ir.dims import Shape, count
from mindlayers.compat import reductions as kernels
from mindlayers.compat.kernel import Context
from mindlayers.ops._axes import Axes, Integers, checked_axes
from mindlayers.ops._elementwise import publish

__all__ = [
    "all",
    "any",
    "argmax",
    "argmin",
    "logsumexp",
    "max",
    "mean",
    "min",
    "prod",
    "sum",
]


class Reduction(Protocol):
    def __call__(
        self,
        x: TensorLike,
        axis: Integers | None = None,
        *,
        keepdims: bool = False,
        out: TensorLike | None = None,
    ) -> Tensor: ...


def reduced_shape(x: Shape, *, axis: Axes, keepdims: bool, **settings: Any) -> Shape:
    axes = checked_axes(axis, x)
    if keepdims:
        return tuple(1 if place in axes else size for place, size in enumerate(x))
    return tuple(size for place, size in enumerate(x) if place not in axes)


def _extreme_shape(x: Shape, *, axis: Axes, keepdims: bool) -> Shape:
    if builtins.any(x[place] == 0 for place in checked_axes(axis, x)):
        raise InputError(f"expected at least one value to choose from, found shape {x}")
    return reduced_shape(x, axis=axis, keepdims=keepdims)


def total_type(dtype: str, /, **settings: Any) -> str:
    return dtype if dtype in INEXACT else "uint64" if dtype.startswith("u") else "int64"


def reduce(
    k: Context, x: Array, axis: Axes, keepdims: bool, rule: Callable[..., Any], *settings: Any
) -> Any:
    """Run `rule(k, x, axes)`. Its result, and the `g` of its gradient, keep every axis."""
    y, gradient = rule(k, x, tuple(sorted(checked_axes(axis, x.shape))), *settings)
    kept = y.shape
    y = y.reshape(reduced_shape(x.shape, axis=axis, keepdims=keepdims))
    return y, gradient and [lambda g: gradient(g.reshape(kept))]


def _reduction(name: str, doc: str, rule: Callable[..., Any], **rules: Any) -> Reduction:
    def compute(k: Context, x: Array, *, axis: Axes, keepdims: bool) -> Any:
        return reduce(k, x, axis, keepdims, rule)

    compute.__name__ = name
    declared = Op(compute, **{"shape": reduced_shape, "domain": "any", **rules})

    def public(
        x: TensorLike,
        axis: Integers | None = None,
        *,
        keepdims: bool = False,
        out: TensorLike | None = None,
    ) -> Tensor:
        return declared(x, axis=axis, keepdims=keepdims, out=out)

    return publish(public, name, doc)


def _sum(k: Context, x: Array, axes: tuple[int, ...]) -> Any:
    shape = x.shape
    return kernels.total(k, x, axes), lambda g: k.xp.broadcast_to(g, shape)


def _mean(k: Context, x: Array, axes: tuple[int, ...]) -> Any:
    shape, terms = x.shape, math.prod(x.shape[axis] for axis in axes)
    return kernels.total(k, x, axes) / terms, lambda g: k.xp.broadcast_to(g / terms, shape)


def _prod(k: Context, x: Array, axes: tuple[int, ...]) -> Any:
    def gradient(g: Array) -> Array:
        # The product of the others: dividing by a zero factor would give NaN.
        zero = x == 0
        safe = x + zero
        others_zero = zero.sum(axes, keepdims=True) > zero
        return k.xp.where(others_zero, 0, g * safe.prod(axes, keepdims=True) / safe)

    return x.prod(axes, keepdims=True), gradient


def shared_among(k: Context, g: Array, winners: Array, axes: tuple[int, ...]) -> Array:
    return k.xp.where(winners, g / winners.sum(axes, g.dtype, keepdims=True), 0)


def _extreme(name: str) -> Callable[..., Any]:
    def rule(k: Context, x: Array, axes: tuple[int, ...]) -> Any:
        y = getattr(x, name)(axes, keepdims=True)
        return y, lambda g: shared_among(k, g, (x == y) | (x != x), axes)

    return rule


def _position(name: str) -> Callable[..., Any]:
    def rule(k: Context, x: Array, axes: tuple[int, ...]) -> Any:
        others = [axis for axis in range(x.ndim) if axis not in axes]
        kept = reduced_shape(x.shape, axis=axes, keepdims=True)
        rows = x.transpose(*others, *axes) if x.ndim else x
        rows = rows.reshape(count(kept), math.prod(x.shape[axis] for axis in axes))
        return getattr(rows, name)(1).reshape(kept), None

    return rule


def _truth(name: str) -> Callable[..., Any]:
    return lambda k, x, axes: (getattr(x != 0, name)(axes, keepdims=True), None)


def _logsumexp(k: Context, x: Array, axes: tuple[int, ...]) -> Any:
    xp, top = k.xp, 0
    if x.size:
        largest = x.max(axes, keepdims=True)
        top = xp.where(xp.isfinite(largest), largest, 0)
    total = kernels.total(k, xp.exp(x - top), axes)
    return xp.log(total) + top, lambda g: g / total * xp.exp(x - top)


_CHOICE: dict[str, Any] = {"shape": _extreme_shape, "domain": "real"}

sum = _reduction(
    "sum", "The sum. Integers are added in 64 bits.", _sum, result=total_type, grows=True
)
prod = _reduction("prod", "The product.", _prod, result=total_type, grows=True)
mean = _reduction("mean", "The average.", _mean, domain="inexact")
max = _reduction("max", "The largest value. Ties share the gradient.", _extreme("max"), **_CHOICE)
min = _reduction("min", "The smallest value. Ties share the gradient.", _extreme("min"), **_CHOICE)
argmax = _reduction(
    "argmax",
    "The first position of the largest value, counted row by row over several axes.",
    _position("argmax"),
    result="int64",
    **_CHOICE,
)
argmin = _reduction(
    "argmin",
    "The first position of the smallest value, counted row by row over several axes.",
    _position("argmin"),
    result="int64",
    **_CHOICE,
)
any = _reduction("any", "Whether any value is non-zero.", _truth("any"), result="bool")
all = _reduction("all", "Whether every value is non-zero.", _truth("all"), result="bool")
logsumexp = _reduction(
    "logsumexp", "`log(sum(exp(x)))`, without overflow.", _logsumexp, domain="float"
)

"""Sums, extremes and statistics over any axes. An `axis` of None means all of them."""

import builtins
import math
from collections.abc import Callable
from typing import Any, Protocol

from mindlayers._core.fused import backward_of
from mindlayers._core.op import Op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import INEXACT, Array
from mindlayers._errors import InputError
from mindlayers._ir import batching
from mindlayers._ir.dims import Shape, count
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import reductions as kernels
from mindlayers.ops._axes import Axes, Integers, checked_axes
from mindlayers.ops._elementwise import publish
from mindlayers.ops._joining import concatenate
from mindlayers.ops._logic import equal, isfinite, isnan, where
from mindlayers.ops._shaping import broadcast_to, moveaxis, reshape
from mindlayers.ops._transforms import exp, stop_gradient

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
        raise InputError(f"expected at least one value along the reduced axes, found shape {x}")
    return reduced_shape(x, axis=axis, keepdims=keepdims)


def total_type(dtype: str, /, **settings: Any) -> str:
    return dtype if dtype in INEXACT else "uint64" if dtype.startswith("u") else "int64"


def sorted_axes(axis: Axes, shape: Shape) -> tuple[int, ...]:
    return tuple(sorted(checked_axes(axis, shape)))


def reduce(
    k: Context, x: Array, axis: Axes, keepdims: bool, kernel: Callable[..., Array], *settings: Any
) -> Array:
    """Run `kernel(k, x, axes)`, whose result keeps every axis, and drop them unless `keepdims`."""
    y = kernel(k, x, sorted_axes(axis, x.shape), *settings)
    return y.reshape(reduced_shape(x.shape, axis=axis, keepdims=keepdims))


def with_axes_kept(rule: Callable[..., Callable[[Tensor], Tensor]]) -> Callable[..., Any]:
    """Build a reduction's gradient rule from `rule(y, x, axes)`, which assumes `keepdims`."""

    def gradient(y: Tensor, x: Tensor, *, axis: Axes, keepdims: bool, **settings: Any) -> Any:
        kept = reduced_shape(x.shape, axis=axis, keepdims=True)
        pull = rule(lambda: reshape(y, kept), x, sorted_axes(axis, x.shape), **settings)
        return [lambda g: pull(g if keepdims or not g.ndim else reshape(g, kept))]

    return gradient


def _declare(name: str, kernel: Callable[..., Array], **rules: Any) -> Op:
    def compute(k: Context, x: Array, *, axis: Axes, keepdims: bool) -> Array:
        return reduce(k, x, axis, keepdims, kernel)

    compute.__name__ = name
    facts = {"shape": reduced_shape, "domain": "any", "batch": batching.along_another_axis}
    return Op(compute, **{**facts, **rules})


def _public(declared: Op, doc: str) -> Reduction:
    def public(
        x: TensorLike,
        axis: Integers | None = None,
        *,
        keepdims: bool = False,
        out: TensorLike | None = None,
    ) -> Tensor:
        return declared(x, axis=axis, keepdims=keepdims, out=out)

    return publish(public, declared.name, doc)


def term_count(shape: Shape, axes: tuple[int, ...]) -> Any:
    return math.prod(shape[axis] for axis in axes)


def shared_among(g: Tensor, winners: Tensor, axes: tuple[int, ...]) -> Tensor:
    return where(winners, g / sum(winners, axes, keepdims=True), 0)


def _sum_gradient(y: Any, x: Tensor, axes: tuple[int, ...]) -> Any:
    shape = x.shape
    return lambda g: broadcast_to(g, shape)


def _average(k: Context, x: Array, axes: tuple[int, ...]) -> Array:
    return kernels.total(k, x, axes) / term_count(x.shape, axes)


def _mean_gradient(y: Any, x: Tensor, axes: tuple[int, ...]) -> Any:
    shape = x.shape
    return lambda g: broadcast_to(g / term_count(shape, axes), shape)


def _extreme_gradient(y: Any, x: Tensor, axes: tuple[int, ...]) -> Any:
    return lambda g: shared_among(g, equal(x, y()) | isnan(x), axes)


def _method(name: str) -> Callable[..., Array]:
    return lambda k, x, axes: getattr(x, name)(axes, keepdims=True)


def _position(name: str) -> Callable[..., Any]:
    def rule(k: Context, x: Array, axes: tuple[int, ...]) -> Array:
        others = [axis for axis in range(x.ndim) if axis not in axes]
        kept = reduced_shape(x.shape, axis=axes, keepdims=True)
        rows = x.transpose(*others, *axes) if x.ndim else x
        rows = rows.reshape(count(kept), math.prod(x.shape[axis] for axis in axes))
        return getattr(rows, name)(1).reshape(kept)

    return rule


def _truth(name: str) -> Callable[..., Any]:
    return lambda k, x, axes: getattr(x != 0, name)(axes, keepdims=True)


def _log_of_sum(k: Context, x: Array, axes: tuple[int, ...]) -> Array:
    xp, top = k.xp, 0
    if x.size:
        largest = x.max(axes, keepdims=True)
        top = xp.where(xp.isfinite(largest), largest, 0)
    return xp.log(kernels.total(k, xp.exp(x - top), axes)) + top


def _logsumexp_gradient(y: Any, x: Tensor, axes: tuple[int, ...]) -> Any:
    def gradient(g: Tensor) -> Tensor:
        if 0 in x.shape:
            return x * g
        largest = max(stop_gradient(x), axes, keepdims=True)
        terms = exp(x - where(isfinite(largest), largest, 0))
        return g / sum(terms, axes, keepdims=True) * terms

    return gradient


_CHOICE: dict[str, Any] = {"shape": _extreme_shape, "domain": "real"}

_sum = _declare("sum", kernels.total, result=total_type, grows=True)
_mean = _declare("mean", _average, domain="inexact")
_max = _declare("max", _method("max"), **_CHOICE)
_min = _declare("min", _method("min"), **_CHOICE)
_logsumexp = _declare("logsumexp", _log_of_sum, domain="float")
_prod = _declare("prod", _method("prod"), result=total_type, grows=True)

_sum.gradient(with_axes_kept(_sum_gradient))
_mean.gradient(with_axes_kept(_mean_gradient))
_max.gradient(with_axes_kept(_extreme_gradient))
_min.gradient(with_axes_kept(_extreme_gradient))
_logsumexp.gradient(with_axes_kept(_logsumexp_gradient))


@backward_of(_prod)
def _prod_backward(k: Context, g: Array, x: Array, *, axis: Axes) -> Array:
    # Each factor gets the product of the others. Dividing by a zero factor would give NaN.
    axes, zero = sorted_axes(axis, x.shape), x == 0
    g, safe = g.reshape(reduced_shape(x.shape, axis=axis, keepdims=True)), x + zero
    others_zero = zero.sum(axes, keepdims=True) > zero
    return k.xp.where(others_zero, 0, g * safe.prod(axes, keepdims=True) / safe)


@_prod.definition
def _(x: Tensor, *, axis: Axes, keepdims: bool) -> Tensor:
    """Multiply halves together until one value is left, which is exact at zeros too."""
    axes, shape = sorted_axes(axis, x.shape), reduced_shape(x.shape, axis=axis, keepdims=keepdims)
    if not x.size:
        return sum(x, axis, keepdims=keepdims) + 1
    rows = reshape(moveaxis(x, axes, tuple(range(len(axes)))), (term_count(x.shape, axes), *shape))
    while (half := len(rows) // 2) > 0:
        rows = concatenate([rows[:half] * rows[half : 2 * half], rows[2 * half :]])
    return reshape(rows, shape)


sum: Reduction = _public(_sum, "The sum. Integers are added in 64 bits.")
prod = _public(_prod, "The product.")
mean = _public(_mean, "The average.")
max: Reduction = _public(_max, "The largest value. Ties share the gradient.")
min = _public(_min, "The smallest value. Ties share the gradient.")
logsumexp = _public(_logsumexp, "`log(sum(exp(x)))`, without overflow.")
argmax = _public(
    _declare("argmax", _position("argmax"), result="int64", **_CHOICE),
    "The first position of the largest value, counted row by row over several axes.",
)
argmin = _public(
    _declare("argmin", _position("argmin"), result="int64", **_CHOICE),
    "The first position of the smallest value, counted row by row over several axes.",
)
any = _public(_declare("any", _truth("any"), result="bool"), "Whether any value is non-zero.")
all = _public(_declare("all", _truth("all"), result="bool"), "Whether every value is non-zero.")

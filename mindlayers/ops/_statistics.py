"""Spread, norms and distances over any axes. An `axis` of None means all of them."""

import math
from typing import Annotated, Any

from mindlayers._core.op import op
from mindlayers._core.operands import as_operand, common_dtype
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import HALVES, INEXACT, Array
from mindlayers._ir import batching
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import statistics as kernels
from mindlayers.ops import _reductions as reductions
from mindlayers.ops._arithmetic import add, divide, multiply, subtract
from mindlayers.ops._axes import Axes, Integers
from mindlayers.ops._complex import conjugated
from mindlayers.ops._creation import zeros_like
from mindlayers.ops._elementwise import real_part_type
from mindlayers.ops._logic import equal, isfinite, less_equal, logical_and, logical_or, where
from mindlayers.ops._reductions import (
    reduce,
    reduced_shape,
    shared_among,
    term_count,
    total_type,
    with_axes_kept,
)
from mindlayers.ops._transforms import abs, astype, copy, sign
from mindlayers.serialization.fields import Above, Min

__all__ = [
    "cosine_similarity",
    "euclidean_distance",
    "isclose",
    "manhattan_distance",
    "norm",
    "std",
    "var",
    "vecdot",
]

_statistic = op(
    shape=reduced_shape, domain="inexact", result=real_part_type, batch=batching.along_another_axis
)
Correction = Annotated[float, Min(0)]


def _over(x: Tensor, y: Tensor) -> Tensor:
    """`x / y`, but 0 where `y` is 0. That is the gradient that a norm of zero gets."""
    tip = equal(y, 0)
    return where(tip, 0, x / where(tip, 1, y))


def _centred(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    # Dividing first keeps the sum of huge values in range.
    return x - reductions.sum(x / term_count(x.shape, axes), axes, keepdims=True)


def _freedom(x: Tensor, axes: tuple[int, ...], ddof: float) -> Any:
    return max(term_count(x.shape, axes) - ddof, 0) if ddof else term_count(x.shape, axes)


@op(
    shape=reduced_shape,
    domain="inexact",
    result=real_part_type,
    grows=True,
    batch=batching.along_another_axis,
)
def _var(k: Context, x: Array, *, axis: Axes, keepdims: bool, ddof: Correction) -> Array:
    return reduce(k, x, axis, keepdims, kernels.spread, ddof, False)


@_var.gradient
@with_axes_kept
def _(y: Any, x: Tensor, axes: tuple[int, ...], ddof: float) -> Any:
    return lambda g: 2 * g / _freedom(x, axes, ddof) * _centred(x, axes)


def var(
    x: TensorLike,
    axis: Integers | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    out: TensorLike | None = None,
) -> Tensor:
    """The variance: the sum of squared deviations, divided by `count - ddof`.

    `ddof=1` gives the unbiased sample variance.
    """
    return _var(x, axis=axis, keepdims=keepdims, ddof=ddof, out=out)


@_statistic
def _std(k: Context, x: Array, *, axis: Axes, keepdims: bool, ddof: Correction) -> Array:
    return reduce(k, x, axis, keepdims, kernels.spread, ddof, True)


@_std.gradient
@with_axes_kept
def _(y: Any, x: Tensor, axes: tuple[int, ...], ddof: float) -> Any:
    return lambda g: g / _freedom(x, axes, ddof) * _over(_centred(x, axes), y())


def std(
    x: TensorLike,
    axis: Integers | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    out: TensorLike | None = None,
) -> Tensor:
    """The standard deviation: the square root of `var`."""
    return _std(x, axis=axis, keepdims=keepdims, ddof=ddof, out=out)


@_statistic
def _norm(
    k: Context, x: Array, *, axis: Axes, keepdims: bool, ord: Annotated[float, Above(0)]
) -> Array:
    return reduce(k, x, axis, keepdims, kernels.length, ord)


@_norm.gradient
@with_axes_kept
def _(y: Any, x: Tensor, axes: tuple[int, ...], ord: float) -> Any:
    def gradient(g: Tensor) -> Tensor:
        if ord == 2:
            return g * _over(x, y())
        if ord == 1 or 0 in x.shape:
            return g * sign(x)
        if ord == math.inf:
            return shared_among(g, equal(abs(x), y()), axes) * sign(x)
        return g * sign(x) * where(equal(x, 0), 1, _over(abs(x), y())) ** (ord - 1)

    return gradient


def norm(
    x: TensorLike,
    ord: float = 2,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    out: TensorLike | None = None,
) -> Tensor:
    """The vector norm `sum(abs(x) ** ord) ** (1 / ord)`.

    With `ord=math.inf` it is the largest magnitude.
    """
    return _norm(x, axis=axis, keepdims=keepdims, ord=ord, out=out)


def vecdot(
    a: TensorLike,
    b: TensorLike,
    axis: Integers | None = -1,
    *,
    keepdims: bool = False,
    out: TensorLike | None = None,
) -> Tensor:
    """The dot product `sum(conj(a) * b)`, by default along the last axis."""
    # Products are made as wide as their sum, or they could overflow where it does not.
    dtype = _common_dtype(a, b)
    wide = "float32" if dtype in HALVES else total_type(dtype)
    if wide != dtype:
        a, b = astype(a, wide), astype(b, wide)
    y = reductions.sum(multiply(conjugated(a), b), axis, keepdims=keepdims)
    y = astype(y, dtype) if dtype in HALVES else y
    return y if out is None else copy(y, out=out)


def _common_dtype(a: TensorLike, b: TensorLike) -> str:
    return common_dtype([as_operand(a), as_operand(b)], (), "any")


def euclidean_distance(
    a: TensorLike,
    b: TensorLike,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    out: TensorLike | None = None,
) -> Tensor:
    """`norm(a - b, 2)`."""
    return norm(_difference(a, b), 2, axis, keepdims=keepdims, out=out)


def manhattan_distance(
    a: TensorLike,
    b: TensorLike,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    out: TensorLike | None = None,
) -> Tensor:
    """`norm(a - b, 1)`."""
    return norm(_difference(a, b), 1, axis, keepdims=keepdims, out=out)


def _difference(a: TensorLike, b: TensorLike) -> Tensor:
    # Integers become floats first, as a difference of unsigned ones would wrap around.
    return subtract(a if _common_dtype(a, b) in INEXACT else multiply(a, 1.0), b)


def cosine_similarity(
    a: TensorLike,
    b: TensorLike,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    out: TensorLike | None = None,
) -> Tensor:
    """`vecdot(a, b) / (norm(a) * norm(b))`, or 0 where either is all zeros."""
    # Each is spread to the shape and type of the pair, so that `axis` means the same in both.
    nothing = zeros_like(multiply(a, b))
    first, second = (_unit(add(x, nothing), axis) for x in (a, b))
    return vecdot(first, second, axis, keepdims=keepdims, out=out)


def _unit(x: Tensor, axis: Integers | None) -> Tensor:
    if x.dtype == "float16":  # a length may overflow where no value does
        return _unit(x.astype("float32"), axis).astype("float16")
    length = norm(x, 2, axis, keepdims=True)
    return divide(x, add(length, equal(length, 0)))


def isclose(
    a: TensorLike,
    b: TensorLike,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    *,
    out: TensorLike | None = None,
) -> Tensor:
    """`abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself."""
    same = equal(a, b)
    if add(a, b).dtype not in INEXACT:  # a difference of integers could wrap around
        a, b = astype(a, "float64"), astype(b, "float64")
    near = less_equal(abs(subtract(a, b)), add(multiply(abs(b), rtol), atol))
    return logical_or(same, logical_and(near, isfinite(b)), out=out)

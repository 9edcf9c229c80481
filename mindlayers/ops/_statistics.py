"""Spread, norms and distances over any axes. An `axis` of None means all of them."""

import math
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

from mindlayers._core.op import op
from mindlayers._core.operands import as_operand, common_dtype
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import HALVES, INEXACT, Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reductions import total
from mindlayers.ops import _reductions as reductions
from mindlayers.ops._arithmetic import add, divide, multiply, subtract
from mindlayers.ops._axes import Axes, Integers
from mindlayers.ops._complex import conjugated
from mindlayers.ops._creation import zeros_like
from mindlayers.ops._elementwise import real_part_type
from mindlayers.ops._logic import equal
from mindlayers.ops._reductions import reduce, reduced_shape, shared_among, total_type
from mindlayers.ops._transforms import astype, copy
from mindlayers.serialization.fields import Above, Min

__all__ = [
    "cosine_similarity",
    "euclidean_distance",
    "manhattan_distance",
    "norm",
    "std",
    "var",
    "vecdot",
]

_statistic = op(shape=reduced_shape, domain="inexact", result=real_part_type)
Correction = Annotated[float, Min(0)]


def _squares(x: Array) -> Array:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x


def _over(k: Context, g: Array, y: Array) -> Array:
    """`g / y`, but 0 at the tip of a cone, where there is no slope."""
    return k.xp.where(y == 0, 0, g / y)


def _in_range(
    k: Context,
    x: Array,
    axes: tuple[int, ...],
    rule: Callable[[Array], Any],
    power: float,
    root: bool = True,
) -> Any:
    """`rule(x)`, rescaled where the powers that it sums would overflow or vanish.

    With `root` the result grows as `x` does, and otherwise as its square. A GPU always rescales,
    as it would have to pause to find out.
    """
    limits = np.finfo(x.dtype)
    if k.on_host or not x.size:
        y, gradient = rule(x)
        least = float(limits.tiny / limits.eps) ** (1 / power if root else 1)
        if not x.size or (least <= y.min() and y.max() < math.inf):
            return y, gradient
    unit = k.xp.clip(abs(x).max(axes, keepdims=True), limits.tiny, limits.max)
    if power == 2:
        unit = unit / (2 * k.xp.frexp(unit)[0])  # a power of two divides without rounding
    y, gradient = rule(x / unit)
    return (y * unit, gradient) if root else (y * unit * unit, lambda g: gradient(g) * unit)


def _spread(k: Context, x: Array, axes: tuple[int, ...], ddof: float, root: bool) -> Any:
    return _in_range(k, x, axes, lambda x: _plain_spread(k, x, axes, ddof, root), 2, root)


def _plain_spread(k: Context, x: Array, axes: tuple[int, ...], ddof: float, root: bool) -> Any:
    terms = math.prod(x.shape[axis] for axis in axes)
    freedom = max(terms - ddof, 0)
    centred = x - total(k, x, axes) / terms
    variance = total(k, _squares(centred), axes) / freedom
    if not root:
        return variance, lambda g: 2 * g / freedom * centred
    deviation = k.xp.sqrt(variance)
    return deviation, lambda g: _over(k, g, deviation) / freedom * centred


@op(shape=reduced_shape, domain="inexact", result=real_part_type, grows=True)
def _var(k: Context, x: Array, *, axis: Axes, keepdims: bool, ddof: Correction) -> Any:
    return reduce(k, x, axis, keepdims, _spread, ddof, False)


def var(
    x: TensorLike,
    axis: Integers | None = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    out: TensorLike | None = None,
) -> Tensor:
    """The variance: squared deviations over `count - ddof`. `ddof=1` is Bessel's correction."""
    return _var(x, axis=axis, keepdims=keepdims, ddof=ddof, out=out)


@_statistic
def _std(k: Context, x: Array, *, axis: Axes, keepdims: bool, ddof: Correction) -> Any:
    return reduce(k, x, axis, keepdims, _spread, ddof, True)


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


def _length(k: Context, x: Array, axes: tuple[int, ...], order: float) -> Any:
    if 1 < order < math.inf:
        return _in_range(k, x, axes, lambda x: _plain_length(k, x, axes, order), order)
    return _plain_length(k, x, axes, order)


def _plain_length(k: Context, x: Array, axes: tuple[int, ...], order: float) -> Any:
    xp = k.xp
    if order == 2:
        y = xp.sqrt(total(k, _squares(x), axes))
        return y, lambda g: _over(k, g, y) * x
    if order == 1 or not x.size:
        return total(k, abs(x), axes), lambda g: g * xp.sign(x)
    if order == math.inf:
        y = abs(x).max(axes, keepdims=True)
        return y, lambda g: shared_among(k, g, abs(x) == y, axes) * xp.sign(x)
    y = total(k, abs(x) ** order, axes) ** (1 / order)
    return y, lambda g: xp.where(x == 0, 0, g * xp.sign(x) * (abs(x) / y) ** (order - 1))


@_statistic
def _norm(
    k: Context, x: Array, *, axis: Axes, keepdims: bool, ord: Annotated[float, Above(0)]
) -> Any:
    return reduce(k, x, axis, keepdims, _length, ord)


def norm(
    x: TensorLike,
    ord: float = 2,
    axis: Integers | None = None,
    *,
    keepdims: bool = False,
    out: TensorLike | None = None,
) -> Tensor:
    """The vector norm `sum(abs(x) ** ord) ** (1 / ord)`; the largest magnitude for `math.inf`."""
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

"""Variances and norms that neither overflow nor vanish. Reduced axes stay, with size 1."""

import math
from collections.abc import Callable

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, kernel
from mindlayers.compat.reference.reductions import total


def _squares(x: Array) -> Array:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x


def _rescaled(
    k: Context, x: Array, axes: tuple[int, ...], formula: Callable[[Array], Array], power: float
) -> tuple[Array, Array]:
    """`formula(x / unit)` and `unit`, which keeps the powers that the formula sums in range."""
    if not x.size:
        return formula(x), 1
    limits = np.finfo(x.dtype)
    unit = k.xp.clip(abs(x).max(axes, keepdims=True), limits.tiny, limits.max)
    if power == 2:
        unit = unit / (2 * k.xp.frexp(unit)[0])  # a power of two divides without rounding
    return formula(x / unit), unit


def plain_spread(k: Context, x: Array, axes: tuple[int, ...], ddof: float, root: bool) -> Array:
    """`spread` by its formula, whose squares may overflow or vanish."""
    terms = math.prod(x.shape[axis] for axis in axes)
    centred = x - total(k, x, axes) / terms
    variance = total(k, _squares(centred), axes) / max(terms - ddof, 0)
    return k.xp.sqrt(variance) if root else variance


def plain_length(k: Context, x: Array, axes: tuple[int, ...], order: float) -> Array:
    """`length` by its formula, whose powers may overflow or vanish."""
    if order == 2:
        return k.xp.sqrt(total(k, _squares(x), axes))
    if order == 1 or not x.size:
        return total(k, abs(x), axes)
    if order == math.inf:
        return abs(x).max(axes, keepdims=True)
    return total(k, abs(x) ** order, axes) ** (1 / order)


@kernel
def spread(k: Context, x: Array, axes: tuple[int, ...], ddof: float, root: bool) -> Array:
    """The variance, or with `root` the standard deviation."""
    y, unit = _rescaled(k, x, axes, lambda x: plain_spread(k, x, axes, ddof, root), 2)
    return y * unit if root else y * unit * unit


@kernel
def length(k: Context, x: Array, axes: tuple[int, ...], order: float) -> Array:
    """The vector norm of this order."""
    if not 1 < order < math.inf:
        return plain_length(k, x, axes, order)
    y, unit = _rescaled(k, x, axes, lambda x: plain_length(k, x, axes, order), order)
    return y * unit

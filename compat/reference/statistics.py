"""Variances and norms that neither overflow nor vanish. Reduced axes stay, with size 1."""

import math
from collections.abc import Callable

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, kernel
from mindlayers.compat.reference.reductions import total


def _squares(x: Array) -> Array:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x


def _in_range(
    k: Context,
    x: Array,
    axes: tuple[int, ...],
    formula: Callable[[Array], Array],
    power: float,
    root: bool = True,
) -> Array:
    """`formula(x)`, rescaled where the powers that it sums would overflow or vanish.

    With `root` the result grows as `x` does, and otherwise as its square. A GPU always rescales,
    as it would have to pause to find out.
    """
    limits = np.finfo(x.dtype)
    if k.on_host or not x.size:
        y = formula(x)
        least = float(limits.tiny / limits.eps) ** (1 / power if root else 1)
        if not x.size or (least <= y.min() and y.max() < math.inf):
            return y
    unit = k.xp.clip(abs(x).max(axes, keepdims=True), limits.tiny, limits.max)
    if power == 2:
        unit = unit / (2 * k.xp.frexp(unit)[0])  # a power of two divides without rounding
    y = formula(x / unit) * unit
    return y if root else y * unit


@kernel
def spread(k: Context, x: Array, axes: tuple[int, ...], ddof: float, root: bool) -> Array:
    """The variance, or with `root` the standard deviation."""
    terms = math.prod(x.shape[axis] for axis in axes)

    def formula(x: Array) -> Array:
        centred = x - total(k, x, axes) / terms
        variance = total(k, _squares(centred), axes) / max(terms - ddof, 0)
        return k.xp.sqrt(variance) if root else variance

    return _in_range(k, x, axes, formula, 2, root)


@kernel
def length(k: Context, x: Array, axes: tuple[int, ...], order: float) -> Array:
    """The vector norm of this order."""

    def formula(x: Array) -> Array:
        if order == 2:
            return k.xp.sqrt(total(k, _squares(x), axes))
        if order == 1 or not x.size:
            return total(k, abs(x), axes)
        if order == math.inf:
            return abs(x).max(axes, keepdims=True)
        return total(k, abs(x) ** order, axes) ** (1 / order)

    return _in_range(k, x, axes, formula, order) if 1 < order < math.inf else formula(x)

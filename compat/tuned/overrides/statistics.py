"""Variances and norms that skip the rescaling where the result shows that none was needed."""

import math

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import statistics
from mindlayers.compat.tuned.overrides.registry import overrides


def _if_in_range(y: Array, power: float) -> Array:
    """`y` if `y ** power`, which was summed to make it, has neither overflowed nor vanished."""
    limits = np.finfo(y.dtype)
    lowest = float(limits.tiny / limits.eps) ** (1 / power)
    return y if lowest <= y.min() and y.max() < math.inf else NotImplemented


@overrides(statistics.spread)
def spread(k: Context, x: Array, axes: tuple[int, ...], ddof: float, root: bool) -> Array:
    if not x.size:
        return NotImplemented
    return _if_in_range(statistics.plain_spread(k, x, axes, ddof, root), 2 if root else 1)


@overrides(statistics.length)
def length(k: Context, x: Array, axes: tuple[int, ...], order: float) -> Array:
    if not x.size or not 1 < order < math.inf:
        return NotImplemented
    return _if_in_range(statistics.plain_length(k, x, axes, order), order)

"""A costly float32 function as a table of short straight lines, for large arrays on the host.

A value's leading bits pick its line, so each power of two has 512 of them. That keeps a function
as smooth as GELU to float32's own rounding, in 5 passes where a polynomial takes 24.
"""

import math
from collections.abc import Callable

import numpy as np

from mindlayers._dtypes import Array

_DROPPED_BITS = 14
# A line through the function at these shares of a cell strays least from it.
_NODES = (0.5 - 0.5**1.5, 0.5 + 0.5**1.5)


class Tabulated:
    """`formula` is elementwise and takes float64. The table, of 2 MiB, is made on first use."""

    def __init__(self, formula: Callable[[Array], Array]) -> None:
        self.formula = formula
        self.lines: tuple[Array, Array] | None = None  # `cached_property` could hang after a fork

    def _tabulate(self) -> tuple[Array, Array]:
        lines = [self._fit(cells) for cells in np.arange(1 << (32 - _DROPPED_BITS)).reshape(32, -1)]
        slopes, intercepts = np.concatenate(lines, axis=1)
        return slopes, intercepts

    def _fit(self, cells: Array) -> Array:
        left, right = (
            ((cells + share) * (1 << _DROPPED_BITS)).astype(np.uint32).view(np.float32)
            for share in _NODES
        )
        left, right = left.astype(np.float64), right.astype(np.float64)
        start = self.formula(left)
        slopes = (self.formula(right) - start) / (right - left)
        return np.array([slopes, start - slopes * left], np.float32)

    def __call__(self, x: Array, out: Array | None = None) -> Array:
        slopes, intercepts = self.lines = self.lines or self._tabulate()
        cells = (x.view(np.uint32) >> _DROPPED_BITS).astype(np.intp)
        y = slopes.take(cells, out=out, mode="wrap")  # the default mode copies `out`
        y *= x
        y += intercepts.take(cells, mode="wrap")
        if math.isnan(y.max()):
            endless = np.isinf(x)
            y[endless] = self.formula(x[endless].astype(np.float64))
        return y

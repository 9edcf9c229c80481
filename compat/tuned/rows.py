"""Sums along the last axis through BLAS, which is many times faster than `sum`."""

import functools
from typing import Any

import numpy as np

from mindlayers._dtypes import Array

_LONGEST_KEPT = 4096


def repeated(value: float, count: int, dtype: np.dtype[Any]) -> Array:
    """A vector of `value`, to be read only. Short ones are kept for the next call."""
    return (_kept_full if count <= _LONGEST_KEPT else np.full)(count, value, dtype)


@functools.lru_cache(128)
def _kept_full(count: int, value: float, dtype: np.dtype[Any]) -> Array:
    return np.full(count, value, dtype)


def row_sums(x: Array, factor: float = 1.0) -> Array:
    """Each row's sum times `factor`, which is applied first so that a mean cannot overflow."""
    factors = repeated(factor, x.shape[-1], x.dtype)
    if x.ndim < 2 or not x.size or not x.flags.c_contiguous:
        return x @ factors
    # Unlike `@`, `dot` lets other threads run even when there are few rows.
    if x.ndim == 2:
        return x.dot(factors)
    return x.reshape(-1, x.shape[-1]).dot(factors).reshape(x.shape[:-1])


def row_dots(a: Array, b: Array) -> Array:
    """The dot product of each pair of rows."""
    if a.shape[-1] >= 32 and a.strides[-1] == b.strides[-1] == a.itemsize:
        return np.vecdot(a, b)
    return np.einsum("...i,...i->...", a, b)


def wide_row_dots(a: Array, b: Array) -> Array:
    """Like `row_dots`, in float64, for products that may be too large for float32."""
    dots = row_dots(a, b).astype(np.float64)
    if np.isfinite(dots.sum()):
        return dots
    return row_dots(a.astype(np.float64, copy=False), b.astype(np.float64, copy=False))

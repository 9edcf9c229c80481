"""Sums along the last axis. On the host they go through BLAS, many times faster than `sum`."""

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context


def row_sums(k: Context, x: Array, factor: float = 1.0) -> Array:
    """Each term is multiplied by `factor` first, so that a mean cannot overflow."""
    if not k.on_host:
        return (x if factor == 1 else x * factor).sum(axis=-1)
    factors = np.full(x.shape[-1], factor, x.dtype)
    if x.ndim > 1 and x.size and x.flags.c_contiguous:
        # Unlike `@`, `dot` lets other threads run even when there are few rows.
        return x.reshape(-1, x.shape[-1]).dot(factors).reshape(x.shape[:-1])
    return x @ factors


def row_dots(k: Context, a: Array, b: Array) -> Array:
    if not k.on_host:
        return (a * b).sum(axis=-1)
    if a.shape[-1] >= 32 and a.strides[-1] == b.strides[-1] == a.itemsize:
        return np.vecdot(a, b)
    return np.einsum("...i,...i->...", a, b)


def wide_row_dots(k: Context, a: Array, b: Array) -> Array:
    """Like `row_dots`, in float64, for products that may be too large for float32."""
    if k.on_host:
        dots = row_dots(k, a, b).astype(np.float64)
        if np.isfinite(dots.sum()):
            return dots
    return row_dots(k, a.astype(np.float64, copy=False), b.astype(np.float64, copy=False))

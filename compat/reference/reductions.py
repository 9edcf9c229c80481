"""Sums that stay accurate, ordering, and Fourier transforms."""

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, host_kernel, kernel
from mindlayers.compat.reference.linear import sum_over


@kernel
def total(k: Context, x: Array, axes: tuple[int, ...]) -> Array:
    """The sum over `axes`, given in order from 0, which stay with size 1."""
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    return sum_over(k, x, axes).reshape(kept)


@kernel
def running_total(k: Context, x: Array, axis: int) -> Array:
    if x.dtype == np.float32:
        return x.cumsum(axis, np.float64).astype(np.float32)
    return x.cumsum(axis)


@host_kernel
def sort_order(k: Context, x: Array, axis: int) -> Array:
    """The positions that put an axis in ascending order. Ties keep theirs, and NaN comes last."""
    return np.argsort(x, axis, kind="stable")


@host_kernel
def fourier(k: Context, x: Array, length: int, axis: int, inverse: bool) -> Array:
    """The discrete Fourier transform of an axis, cut or padded with zeros to `length`."""
    return (np.fft.ifft if inverse else np.fft.fft)(x, length, axis)

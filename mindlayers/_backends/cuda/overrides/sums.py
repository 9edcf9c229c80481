"""Sums of floats that stay accurate however long they are."""

import math

import cupy
import numpy as np

from mindlayers._backends.cuda.launch import accumulator, each_row, each_slice, launch, packed
from mindlayers._backends.cuda.overrides.registry import overrides
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import convolution, linear, reductions

# CuPy gives a sum to one block, whose threads add their shares term by term.
_MOST_TERMS_IN_ONE_PASS = 4096


@overrides(linear.sum_over)
def sum_over(k: Context, x: Array, axes: tuple[int, ...], keepdims: bool = False) -> Array:
    if x.dtype.char not in "Eefd":  # "E" is bfloat16
        return NotImplemented
    if not is_long(x, axes):
        return x.sum(axes, accumulator(x.dtype), keepdims=keepdims)
    sums = long_sums(x, axes)
    return sums if keepdims else sums.squeeze(axes)


def is_long(x: Array, axes: tuple[int, ...]) -> bool:
    return bool(x.size) and math.prod(x.shape[axis] for axis in axes) > _MOST_TERMS_IN_ONE_PASS


def long_sums(x: Array, axes: tuple[int, ...], divisor: int = 1) -> Array:
    """The sums over `axes`, which stay with size 1. They are made and divided in float64."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    # The summed axes go before or after the kept ones, as they lie in memory, to spare a copy.
    widest = max((x.strides[axis] for axis in kept if x.shape[axis] > 1), default=0)
    summed = sorted(axes, key=lambda axis: -x.strides[axis])
    before = [axis for axis in summed if x.strides[axis] > widest > 0]
    groups = before, kept, summed[len(before) :]
    sizes = samples, columns, positions = [math.prod(x.shape[n] for n in each) for each in groups]
    ordered = packed(x.transpose([axis for group in groups for axis in group]))
    grid, slice_length = each_slice(columns, samples * positions, positions < 8 <= columns)
    parts = cupy.empty((columns, grid.blocks[1]), np.float64)
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    sums = cupy.empty(shape, accumulator(x.dtype))
    launch("sums.cu:sum_slices", grid, ordered, parts, *sizes, slice_length, T=x.dtype)
    arguments = parts, sums, *parts.shape, np.float64(divisor)
    launch("sums.cu:add_slices", each_row(*parts.shape), *arguments, T=x.dtype)
    return sums


@overrides(reductions.total)
def total(k: Context, x: Array, axes: tuple[int, ...]) -> Array:
    return sum_over(k, x, axes, keepdims=True)


@overrides(convolution.convolve_bias_gradient)
def convolve_bias_gradient(k: Context, gradient: Array) -> Array:
    return sum_over(k, gradient, (0, *range(2, gradient.ndim)))

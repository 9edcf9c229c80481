"""Sums of floats that stay accurate however long they are."""

import math
from typing import Any

import numpy as np

from mindlayers._backends.cuda.launch import accumulator
from mindlayers._backends.cuda.overrides.registry import overrides
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import convolution, linear, reductions

# CuPy gives a sum to one block, whose threads add their shares term by term.
_MOST_FLOAT32_TERMS = 4096


def sum_type(x: Array, axes: tuple[int, ...]) -> np.dtype[Any]:
    """The type in which a sum over `axes` does not drift."""
    terms = math.prod(x.shape[axis] for axis in axes)
    return np.dtype(np.float64) if terms > _MOST_FLOAT32_TERMS else accumulator(x.dtype)


@overrides(linear.sum_over)
def sum_over(k: Context, x: Array, axes: tuple[int, ...], keepdims: bool = False) -> Array:
    if x.dtype.kind != "f":
        return NotImplemented
    sums = x.sum(axes, sum_type(x, axes), keepdims=keepdims)
    return sums.astype(accumulator(x.dtype), copy=False)


@overrides(reductions.total)
def total(k: Context, x: Array, axes: tuple[int, ...]) -> Array:
    return sum_over(k, x, axes, keepdims=True)


@overrides(convolution.convolve_bias_gradient)
def convolve_bias_gradient(k: Context, gradient: Array) -> Array:
    return sum_over(k, gradient, (0, *range(2, gradient.ndim)))

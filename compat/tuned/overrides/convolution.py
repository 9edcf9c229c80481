"""Chooses between the host's own convolution and unrolling in small pieces."""

import math

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.reference import columns, convolution
from mindlayers.compat.reference.windows import Sizes, Window
from mindlayers.compat.tuned import host_convolution
from mindlayers.compat.tuned.overrides.pooling import channel_sums
from mindlayers.compat.tuned.overrides.registry import overrides

WORKSPACE = 1 << 19  # elements that are unrolled at once


@overrides(convolution.convolve)
def convolve(
    k: Context, x: Array, weight: Array, bias: Array | None, window: Window, groups: int
) -> Array:
    prepare = host_convolution.PreparedConvolution
    return prepare(widen(weight), widen(bias), window, groups, reused=False)(widen(x))


@overrides(convolution.convolve_input_gradient)
def convolve_input_gradient(
    k: Context, gradient: Array, weight: Array, size: Sizes, window: Window, groups: int
) -> Array:
    channels = weight.shape[1] * groups
    if not gradient.size or 0 in (channels, *size):
        return NotImplemented
    gradient, weight = widen(gradient), widen(weight)
    # It is cheaper to scatter a few channels, or from a few pixels, than to unroll the many.
    few_channels = channels <= 8 and len(weight) > 4 * channels
    reached = math.prod(gradient.shape[2:]) * math.prod(window.stride)
    if few_channels or math.prod(size) > 8 * reached:
        return columns.input_gradient(k, gradient, weight, size, window, groups, WORKSPACE)
    return host_convolution.input_gradient(gradient, weight, size, window, groups)


@overrides(convolution.convolve_weight_gradient)
def convolve_weight_gradient(
    k: Context, gradient: Array, x: Array, window: Window, groups: int
) -> Array:
    if not gradient.size or not x.size:
        return NotImplemented
    return host_convolution.weight_gradient(widen(gradient), widen(x), window, groups)


@overrides(convolution.convolve_bias_gradient)
def convolve_bias_gradient(k: Context, gradient: Array) -> Array:
    return channel_sums(gradient).sum(0, np.float64).astype(gradient.dtype)

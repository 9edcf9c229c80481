"""Convolution (as cross-correlation) in 1 to 3 dimensions, and its gradients.

`x` is (batch, channels, *size) and `weight` is (out channels, channels / groups, *kernel).
The gradient for the input is also the transposed convolution.
"""

import math

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, exact_kernel, kernel, widen
from mindlayers.compat.reference import columns
from mindlayers.compat.reference.pooling import channel_sums
from mindlayers.compat.reference.windows import Sizes, Window
from mindlayers.compat.tuned import host_convolution


@exact_kernel
def convolve(
    k: Context, x: Array, weight: Array, bias: Array | None, window: Window, groups: int
) -> Array:
    if k.on_host:
        prepare = host_convolution.PreparedConvolution
        return prepare(widen(weight), widen(bias), window, groups, reused=False)(widen(x))
    if not x.size:
        y = k.xp.zeros((len(x), len(weight), *window.output_size(x.shape[2:])), x.dtype)
    else:
        y = columns.forward(k, x, weight, window, groups)
    return y if bias is None else y + bias.reshape(-1, *(1,) * (x.ndim - 2))


@exact_kernel
def convolve_input_gradient(
    k: Context, gradient: Array, weight: Array, size: Sizes, window: Window, groups: int
) -> Array:
    """The gradient for an input of spatial `size`."""
    shape = (len(gradient), weight.shape[1] * groups, *size)
    if not gradient.size or 0 in shape:
        return k.xp.zeros(shape, gradient.dtype)
    if k.on_host:
        gradient, weight = widen(gradient), widen(weight)
        # It is cheaper to scatter a few channels, or from a few pixels, than to unroll the many.
        few_channels = shape[1] <= 8 and len(weight) > 4 * shape[1]
        reached = math.prod(gradient.shape[2:]) * math.prod(window.stride)
        if not few_channels and math.prod(size) <= 8 * reached:
            return host_convolution.input_gradient(gradient, weight, size, window, groups)
    return columns.input_gradient(k, gradient, weight, size, window, groups)


@exact_kernel
def convolve_weight_gradient(
    k: Context, gradient: Array, x: Array, window: Window, groups: int
) -> Array:
    if not gradient.size or not x.size:
        return k.xp.zeros((gradient.shape[1], x.shape[1] // groups, *window.kernel), x.dtype)
    if k.on_host:
        return host_convolution.weight_gradient(widen(gradient), widen(x), window, groups)
    return columns.weight_gradient(k, gradient, x, window, groups)


@kernel
def convolve_bias_gradient(k: Context, gradient: Array) -> Array:
    if not k.on_host:
        return gradient.sum((0, *range(2, gradient.ndim)))
    return channel_sums(k, gradient).sum(0, np.float64).astype(gradient.dtype)

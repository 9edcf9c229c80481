"""Convolution (as cross-correlation) in 1 to 3 dimensions, and its gradients.

`x` is (batch, channels, *size) and `weight` is (out channels, channels / groups, *kernel).
The gradient for the input is also the transposed convolution.
"""

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, exact_kernel, kernel
from mindlayers.compat.reference import columns
from mindlayers.compat.reference.linear import sum_over
from mindlayers.compat.reference.windows import Sizes, Window


@exact_kernel
def convolve(
    k: Context, x: Array, weight: Array, bias: Array | None, window: Window, groups: int
) -> Array:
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
    return columns.input_gradient(k, gradient, weight, size, window, groups)


@exact_kernel
def convolve_weight_gradient(
    k: Context, gradient: Array, x: Array, window: Window, groups: int
) -> Array:
    if not gradient.size or not x.size:
        return k.xp.zeros((gradient.shape[1], x.shape[1] // groups, *window.kernel), x.dtype)
    return columns.weight_gradient(k, gradient, x, window, groups)


@kernel
def convolve_bias_gradient(k: Context, gradient: Array) -> Array:
    return sum_over(k, gradient, (0, *range(2, gradient.ndim)))

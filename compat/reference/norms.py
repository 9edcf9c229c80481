"""Normalisation of each row of a matrix, and across neighbouring channels."""

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, kernel


@kernel
def layer_norm(
    k: Context, x: Array, weight: Array | None, bias: Array | None, eps: float, centred: bool
) -> tuple[Array, Array, Array]:
    """The normalised rows, their means, and the reciprocals of their deviations.

    Unless `centred`, the means are taken as zero, which makes this RMS normalisation.
    """
    wide, width = x.astype(np.float64), max(1, x.shape[1])
    mean = wide.sum(1) / width if centred else k.xp.zeros(len(x))
    y = wide - mean[:, None]
    rstd = 1 / k.xp.sqrt((y * y).sum(1) / width + eps)
    y *= rstd[:, None]
    if weight is not None:
        y *= weight
    if bias is not None:
        y += bias
    return y.astype(x.dtype), mean.astype(x.dtype), rstd.astype(x.dtype)


@kernel
def layer_norm_backward(
    k: Context, grad: Array, x: Array, weight: Array | None, mean: Array, rstd: Array, centred: bool
) -> tuple[Array, Array, Array]:
    """Gradients of the input, the weight and the bias."""
    width, grad = max(1, x.shape[1]), grad.astype(np.float64)
    normal = (x.astype(np.float64) - mean[:, None]) * rstd[:, None]
    d_normal = grad if weight is None else grad * weight
    d_x = d_normal - normal * (d_normal * normal).sum(1, keepdims=True) / width
    if centred:
        d_x -= d_normal.sum(1, keepdims=True) / width
    d_x *= rstd[:, None]
    return d_x.astype(x.dtype), (grad * normal).sum(0).astype(x.dtype), grad.sum(0).astype(x.dtype)


def _channel_window_sums(x: Array, before: int, after: int) -> Array:
    sums = x.copy(order="K")
    for distance in range(1, min(before, x.shape[1] - 1) + 1):
        sums[:, distance:] += x[:, :-distance]
    for distance in range(1, min(after, x.shape[1] - 1) + 1):
        sums[:, :-distance] += x[:, distance:]
    return sums


def _response(x: Array, size: int, alpha: float, offset: float) -> Array:
    return offset + alpha / size * _channel_window_sums(x * x, size // 2, (size - 1) // 2)


@kernel
def local_response_norm(
    k: Context, x: Array, size: int, alpha: float, beta: float, offset: float
) -> Array:
    return x * _response(x, size, alpha, offset) ** -beta


@kernel
def local_response_norm_backward(
    k: Context, grad: Array, x: Array, size: int, alpha: float, beta: float, offset: float
) -> Array:
    response = _response(x, size, alpha, offset)
    direct = grad * response**-beta
    through = _channel_window_sums(direct * x / response, (size - 1) // 2, size // 2)
    return direct - 2 * alpha * beta / size * x * through

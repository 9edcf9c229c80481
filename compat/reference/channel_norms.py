"""Batch and group normalisation of (batch, channels, ...) arrays, with statistics in float64."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, kernel


class Pool(NamedTuple):
    """Joins the parts of a batch that several processes hold."""

    values: int  # of each channel, in all the parts together
    add: Callable[[list[Array]], list[Array]]  # adds up float64 arrays over the processes


def _alone(x: Array) -> Pool:
    return Pool(len(x) * math.prod(x.shape[2:]), list)


def _channel_sums(x: Array) -> Array:
    return x.sum((0, *range(2, x.ndim)), np.float64)


def _along_channels(vector: Array, x: Array) -> Array:
    return vector.reshape(len(vector), *(1,) * (x.ndim - 2))


def _by_group(x: Array, groups: int) -> Array:
    """(batch, groups, values of a group), in float64."""
    return x.astype(np.float64).reshape(len(x), groups, math.prod(x.shape[1:]) // groups)


def _group_means(grouped: Array) -> Array:
    return grouped.sum(2, keepdims=True) / max(1, grouped.shape[2])


def _scaled_and_shifted(x: Array, weight: Array | None, bias: Array | None) -> Array:
    y = x if weight is None else x * _along_channels(weight, x)
    return y if bias is None else y + _along_channels(bias, x)


def _normalised(k: Context, x: Array, mean: Array, variance: Array, eps: float) -> Array:
    return (x - _along_channels(mean, x)) / _along_channels(k.xp.sqrt(variance + eps), x)


@kernel
def pooled_batch_norm(
    k: Context, x: Array, weight: Array | None, bias: Array | None, eps: float, pool: Pool
) -> tuple[Array, Array, Array]:
    """`batch_norm_training` of one part of a batch, by the statistics of all its parts."""
    count = max(1, pool.values)
    mean = pool.add([_channel_sums(x)])[0] / count
    variance = pool.add([_channel_sums((x - _along_channels(mean, x)) ** 2)])[0] / count
    y = _scaled_and_shifted(_normalised(k, x, mean, variance, eps), weight, bias)
    return y.astype(x.dtype), mean, variance


@kernel
def pooled_batch_norm_backward(
    k: Context,
    grad: Array,
    x: Array,
    weight: Array | None,
    mean: Array,
    variance: Array,
    eps: float,
    pool: Pool,
) -> tuple[Array, Array, Array]:
    """Gradients of this part of the input, and of the weight and the bias over all the parts."""
    normal = _normalised(k, x, mean, variance, eps)
    d_weight, d_bias = pool.add([_channel_sums(grad * normal), _channel_sums(grad)])
    through_statistics = _scaled_and_shifted(normal, d_weight, d_bias) / max(1, pool.values)
    gain = (1 if weight is None else weight) / k.xp.sqrt(variance + eps)
    d_x = (grad - through_statistics) * _along_channels(gain, x)
    return d_x.astype(x.dtype), d_weight.astype(x.dtype), d_bias.astype(x.dtype)


@kernel
def batch_norm_training(
    k: Context, x: Array, weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, Array, Array]:
    """The normalised array, and each channel's mean and biased variance."""
    return pooled_batch_norm(k, x, weight, bias, eps, _alone(x))


@kernel
def batch_norm_training_backward(
    k: Context,
    grad: Array,
    x: Array,
    weight: Array | None,
    mean: Array,
    variance: Array,
    eps: float,
) -> tuple[Array, Array, Array]:
    """Gradients of the input, the weight and the bias."""
    return pooled_batch_norm_backward(k, grad, x, weight, mean, variance, eps, _alone(x))


@kernel
def group_norm(
    k: Context, x: Array, weight: Array | None, bias: Array | None, groups: int, eps: float
) -> tuple[Array, Array, Array]:
    """The normalised array, and the (samples, groups) means and biased variances."""
    grouped = _by_group(x, groups)
    mean = _group_means(grouped)
    variance = _group_means((grouped - mean) ** 2)
    normal = ((grouped - mean) / k.xp.sqrt(variance + eps)).reshape(x.shape)
    y = _scaled_and_shifted(normal, weight, bias)
    return y.astype(x.dtype), mean[..., 0], variance[..., 0]


@kernel
def group_norm_backward(
    k: Context,
    grad: Array,
    x: Array,
    weight: Array | None,
    mean: Array,
    variance: Array,
    eps: float,
) -> tuple[Array, Array, Array]:
    """Gradients of the input, the weight and the bias."""
    groups, deviation = mean.shape[1], k.xp.sqrt(variance + eps)[..., None]
    normal = (_by_group(x, groups) - mean[..., None]) / deviation
    d_normal = _by_group(_scaled_and_shifted(grad, weight, None), groups)
    d_x = (d_normal - _group_means(d_normal) - normal * _group_means(d_normal * normal)) / deviation
    d_weight, d_bias = _channel_sums(grad * normal.reshape(x.shape)), _channel_sums(grad)
    return d_x.reshape(x.shape).astype(x.dtype), d_weight.astype(x.dtype), d_bias.astype(x.dtype)


@kernel
def batch_norm_inference(
    k: Context,
    x: Array,
    mean: Array,
    variance: Array,
    weight: Array | None,
    bias: Array | None,
    eps: float,
) -> Array:
    """The array normalised by the given statistics."""
    return _scaled_and_shifted(_normalised(k, x, mean, variance, eps), weight, bias).astype(x.dtype)


@kernel
def batch_norm_inference_sums(
    k: Context, grad: Array, x: Array, mean: Array
) -> tuple[Array, Array]:
    """Each channel's sum of `grad`, and of `grad * (x - mean)`, in float64."""
    centred = x - _along_channels(mean.astype(np.float64), x)
    return _channel_sums(grad), _channel_sums(grad * centred)

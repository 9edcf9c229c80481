"""Norms and softmax."""

from typing import Any

import numpy as np

from mindlayers._backends.native.kernels.products import NO_LIMITS
from mindlayers._backends.native.kernels.registry import replaces
from mindlayers._backends.native.machine import Machine, need, need_floats
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import channel_norms, norms, softmax

Three = tuple[Array, Array, Array]


@replaces(norms.layer_norm)
def layer_norm(
    m: Machine, k: Context, x: Array, weight: Array, bias: Array, eps: float, centred: bool
) -> Three:
    need_floats(x, weight, bias)
    results = m.empty(x.shape), m.empty(x.shape[:1]), m.empty(x.shape[:1])
    m.run("layer_norm", (*results, x, weight, bias), (centred,), (eps,))
    return results


@replaces(norms.layer_norm_backward)
def layer_norm_backward(
    m: Machine,
    k: Context,
    grad: Array,
    x: Array,
    weight: Array | None,
    mean: Array,
    rstd: Array,
    centred: bool,
) -> Three:
    need_floats(grad, x, weight, mean, rstd)
    results = m.empty(x.shape), m.empty(x.shape[1:]), m.empty(x.shape[1:])
    m.run("layer_norm_backward", (*results, grad, x, mean, rstd, weight), (centred,))
    return results


@replaces(channel_norms.group_norm)
def group_norm(
    m: Machine, k: Context, x: Array, weight: Array, bias: Array, groups: int, eps: float
) -> Three:
    """With no groups, this is batch norm."""
    need_floats(x, weight, bias)
    shape = (x.shape[0], groups) if groups else x.shape[1:2]
    results = m.like(x), m.empty(shape, np.float64), m.empty(shape, np.float64)
    m.run("channel_norm", (*results, x, weight, bias), (groups,), (*NO_LIMITS, eps))
    return results


@replaces(channel_norms.batch_norm_training)
def batch_norm_training(
    m: Machine, k: Context, x: Array, weight: Array, bias: Array, eps: float
) -> Three:
    return group_norm(m, k, x, weight, bias, 0, eps)


@replaces(channel_norms.batch_norm_training_backward)
@replaces(channel_norms.group_norm_backward)
def channel_norm_backward(
    m: Machine,
    k: Context,
    grad: Array,
    x: Array,
    weight: Array | None,
    mean: Array,
    variance: Array,
    eps: float,
) -> Three:
    need_floats(grad, x, weight)
    need(mean.dtype == variance.dtype == np.float64)
    results = m.like(x), m.empty(x.shape[1:2]), m.empty(x.shape[1:2])
    groups = mean.shape[1] if mean.ndim == 2 else 0
    m.run(
        "channel_norm_backward",
        (*results, grad, x, mean, variance, weight),
        (groups,),
        (*NO_LIMITS, eps),
    )
    return results


@replaces(channel_norms.batch_norm_inference)
def batch_norm_inference(m: Machine, k: Context, x: Array, *vectors_and_eps: Any) -> Array:
    *vectors, eps = vectors_and_eps
    need_floats(x, *vectors)
    y = m.like(x)
    m.run("fixed_norm", (y, x, *vectors), (), (*NO_LIMITS, eps))
    return y


def _along_axis(m: Machine, name: str, logs: bool, axis: int, *arrays: Array) -> Array:
    need_floats(*arrays)
    need(arrays[-1].ndim)
    y = m.like(arrays[-1])
    arrays = y, *arrays
    if axis % y.ndim != y.ndim - 1:
        arrays = tuple(array.swapaxes(axis, -1) for array in arrays)
    m.run(name, arrays, (logs,))
    return y


@replaces(softmax.softmax)
def plain_softmax(m: Machine, k: Context, x: Array, axis: int) -> Array:
    return _along_axis(m, "softmax", False, axis, x)


@replaces(softmax.log_softmax)
def log_softmax(m: Machine, k: Context, x: Array, axis: int) -> Array:
    return _along_axis(m, "softmax", True, axis, x)


@replaces(softmax.softmax_backward)
def softmax_backward(m: Machine, k: Context, grad: Array, y: Array, axis: int) -> Array:
    return _along_axis(m, "softmax_backward", False, axis, grad, y)


@replaces(softmax.log_softmax_backward)
def log_softmax_backward(m: Machine, k: Context, grad: Array, y: Array, axis: int) -> Array:
    return _along_axis(m, "softmax_backward", True, axis, grad, y)

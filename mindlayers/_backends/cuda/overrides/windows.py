"""Sliding windows: the two halves of convolution that are not a product, and pooling."""

import math
from typing import Any

import cupy
import numpy as np

from mindlayers._backends.cuda.fusion import Fused
from mindlayers._backends.cuda.launch import accumulator, each_element, launch, packed, steps
from mindlayers._backends.cuda.overrides.elementwise import as_result
from mindlayers._backends.cuda.overrides.registry import overrides
from mindlayers._backends.cuda.overrides.sums import is_long, long_sums
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import columns, convolution, pooling
from mindlayers.compat.reference.windows import Sizes, Window

_AXES = 3
_UNUSED_AXIS = (1, 1, 1, 1, 1, 0, 0)

_add_bias = Fused(lambda k, y, bias: as_result(k, y + bias, bias), "add_bias")


@overrides(convolution.convolve)
def convolve(
    k: Context, x: Array, weight: Array, bias: Array | None, window: Window, groups: int
) -> Array:
    """Convolve, and then add the bias, round, and put the batch axis first in a single pass."""
    if bias is None or not x.size or (bias.dtype != x.dtype and k.precision != "bfloat16"):
        return NotImplemented
    y = columns.forward(k, x, weight, window, groups)
    return _add_bias(k, y, bias.reshape(-1, *(1,) * (x.ndim - 2)))


@overrides(columns.im2col)
def im2col(k: Context, x: Array, window: Window) -> Array:
    if not _suits(x, window):
        return NotImplemented
    samples, channels, *size = x.shape
    shape = (channels, *window.kernel, samples, *window.output_size(size))
    pointwise = max(*window.kernel, *window.stride) == 1 and not any(map(any, window.pads))
    if pointwise and x.swapaxes(0, 1).flags.c_contiguous:
        return x.swapaxes(0, 1).reshape(shape)
    result = cupy.empty(shape, x.dtype)
    grid = each_element(result.size // math.prod(window.kernel))
    arguments = x, result, _steps(x), _struct(window, x.shape[2:]), samples, channels
    launch("columns.cu:im2col", grid, *arguments, T=x.dtype)
    return result


@overrides(columns.col2im)
def col2im(k: Context, unrolled: Array, size: Sizes, window: Window) -> Array:
    if not _suits(unrolled, window):
        return NotImplemented
    samples, channels = unrolled.shape[len(size) + 1], len(unrolled)
    x = cupy.empty((samples, channels, *size), accumulator(unrolled.dtype))
    arguments = packed(unrolled), x, _struct(window, size), samples, channels
    launch("columns.cu:col2im", each_element(x.size), *arguments, T=unrolled.dtype)
    return x


@overrides(pooling.max_pool)
def max_pool(k: Context, x: Array, window: Window) -> Array:
    if not _suits(x, window):
        return NotImplemented
    if _is_global(x, window):
        return x.max(tuple(range(2, x.ndim)), keepdims=True)
    y = _empty_output(x, window, x.dtype)
    _pool("max_pool", window, y, x, y, None, *_reading(x, window), y.size)
    return y


@overrides(pooling.max_pool_winners)
def max_pool_winners(k: Context, x: Array, y: Array, window: Window) -> Array:
    if not _suits(x, window):
        return NotImplemented
    winners = _empty_output(x, window, _winner_type(window))
    _pool("max_pool", window, winners, x, None, winners, *_reading(x, window), winners.size)
    return winners


@overrides(pooling.max_pool_backward)
def max_pool_backward(
    k: Context, gradient: Array, winners: Array, size: Sizes, window: Window
) -> Array:
    if not _suits(gradient, window):
        return NotImplemented
    result = cupy.empty((*gradient.shape[:2], *size), gradient.dtype)
    arrays = packed(gradient), packed(winners, _winner_type(window)), result
    _pool("max_pool_backward", window, result, *arrays, _struct(window, size), result.size)
    return result


@overrides(pooling.avg_pool)
def avg_pool(
    k: Context, x: Array, window: Window, count_padding: bool, divisor: int | None
) -> Array:
    if not _suits(x, window):
        return NotImplemented
    if _is_global(x, window) and divisor is None:
        axes = tuple(range(2, x.ndim))
        if is_long(x, axes):
            return long_sums(x, axes, math.prod(window.kernel))
        return x.mean(axes, accumulator(x.dtype), keepdims=True)
    y = _empty_output(x, window, x.dtype)
    _pool("avg_pool", window, y, x, y, *_reading(x, window), y.size, count_padding, divisor or 0)
    return y


@overrides(pooling.avg_pool_backward)
def avg_pool_backward(
    k: Context,
    gradient: Array,
    size: Sizes,
    window: Window,
    count_padding: bool,
    divisor: int | None,
) -> Array:
    if not _suits(gradient, window):
        return NotImplemented
    result = cupy.empty((*gradient.shape[:2], *size), gradient.dtype)
    settings = _struct(window, size), result.size, count_padding, divisor or 0
    _pool("avg_pool_backward", window, result, packed(gradient), result, *settings)
    return result


def _pool(name: str, window: Window, result: Array, source: Array, *arguments: Any) -> None:
    types = {"T": source.dtype, "Winner": _winner_type(window)}
    launch(f"pooling.cu:{name}", each_element(result.size), source, *arguments, **types)


def _suits(array: Array, window: Window) -> bool:
    return array.dtype.char in "Eefd" and len(window.kernel) <= _AXES


def _is_global(x: Array, window: Window) -> bool:
    """Whether one window covers the whole input. Many threads can share such a reduction."""
    whole = window.kernel == x.shape[2:] and not any(map(any, window.pads))
    return bool(whole and max(window.dilation) == 1 and x.size)


def _winner_type(window: Window) -> np.dtype[Any]:
    return np.dtype(np.uint8 if math.prod(window.kernel) < 256 else np.int32)


def _empty_output(x: Array, window: Window, dtype: np.dtype[Any]) -> Array:
    return cupy.empty((*x.shape[:2], *window.output_size(x.shape[2:])), dtype)


def _reading(x: Array, window: Window) -> tuple[Sizes, Sizes, int]:
    return _steps(x), _struct(window, x.shape[2:]), x.shape[1]


def _steps(x: Array) -> Sizes:
    sample, channel, *spatial = steps(x)
    return sample, channel, *(0,) * (_AXES - len(spatial)), *spatial


def _struct(window: Window, size: Sizes) -> Sizes:
    axes = zip(size, window.output_size(size), window.kernel, window.stride, window.dilation)
    fields = [field for axis, pads in zip(axes, window.pads) for field in (*axis, *pads)]
    return (*_UNUSED_AXIS * (_AXES - len(size)), *fields)

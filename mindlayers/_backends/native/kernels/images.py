"""Convolution, pooling, resizing and padding. Convolution and pooling put the channels last."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from mindlayers._backends.native.kernels.elementwise import formula
from mindlayers._backends.native.kernels.products import NO_LIMITS, total
from mindlayers._backends.native.kernels.registry import replaces
from mindlayers._backends.native.machine import FLOAT32, Machine, channels_last, need, need_floats
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.reference import convolution, padding, pooling, resampling
from mindlayers.compat.reference.windows import Pads, Sizes, Window

_FEWEST_CHANNELS = 4  # for pooling, as NumPy's passes beat vectors that are nearly empty
_MAX, _AVERAGE = 0, 1
_PAD_MODES = "constant", "reflect", "replicate", "circular", "symmetric", "mirror"


def _numbers(window: Window) -> list[Any]:
    """The window as the engine takes it, with three axes."""
    need(len(window.kernel) <= 3)
    numbers = [1, 1, 1, 0, 0] * (3 - len(window.kernel))
    for *steps, pads in zip(window.kernel, window.stride, window.dilation, window.pads):
        numbers += [*steps, *pads]
    return numbers


def _image(m: Machine, batch: Any, channels: Any, size: Sizes, dtype: Any = FLOAT32) -> Array:
    return m.empty((batch, channels, *size), dtype, channels_last(len(size) + 2))


@replaces(convolution.convolve)
def convolve(
    m: Machine, k: Context, x: Array, weight: Array, bias: Array | None, window: Window, groups: int
) -> Array:
    x, weight, bias = widen(x), widen(weight), widen(bias)
    need_floats(x, weight, bias)
    y = _image(m, x.shape[0], weight.shape[0], window.output_size(x.shape[2:]))
    arrays = y, x, weight, bias, None, m.store_of(weight)
    m.run("convolve", arrays, (*_numbers(window), groups), NO_LIMITS)
    return y


@replaces(convolution.convolve_input_gradient)
def convolve_input_gradient(
    m: Machine, k: Context, gradient: Array, weight: Array, size: Sizes, window: Window, groups: int
) -> Array:
    gradient, weight = widen(gradient), widen(weight)
    need_floats(gradient, weight)
    y = _image(m, gradient.shape[0], weight.shape[1] * groups, size)
    arrays = y, gradient, weight, None, None, m.store_of(weight)
    m.run("convolve_input_gradient", arrays, (*_numbers(window), groups), NO_LIMITS)
    return y


@replaces(convolution.convolve_weight_gradient)
def convolve_weight_gradient(
    m: Machine, k: Context, gradient: Array, x: Array, window: Window, groups: int
) -> Array:
    gradient, x = widen(gradient), widen(x)
    need_floats(gradient, x)
    y = m.empty((gradient.shape[1], x.shape[1] // groups, *window.kernel))
    m.run("convolve_weight_gradient", (y, gradient, x), (*_numbers(window), groups))
    return y


def _pooling(x: Array, window: Window, kind: int, divisor: int | None = None) -> list[Any]:
    need_floats(x)
    need(x.shape[1] >= _FEWEST_CHANNELS)
    return [*_numbers(window), kind, divisor or 0]


def _pooled(m: Machine, x: Array, window: Window, dtype: Any = FLOAT32) -> Array:
    return _image(m, x.shape[0], x.shape[1], window.output_size(x.shape[2:]), dtype)


@replaces(pooling.max_pool)
def max_pool(m: Machine, k: Context, x: Array, window: Window) -> Array:
    numbers, y = _pooling(x, window, _MAX), _pooled(m, x, window)
    m.run("pool", (y, None, x), numbers)
    return y


@replaces(pooling.max_pool_and_winners)
def max_pool_and_winners(m: Machine, k: Context, x: Array, window: Window) -> tuple[Array, Array]:
    need(math.prod(window.kernel) < 256)
    numbers = _pooling(x, window, _MAX)
    results = _pooled(m, x, window), _pooled(m, x, window, np.uint8)
    m.run("pool", (*results, x), numbers)
    return results


@replaces(pooling.max_pool_backward)
def max_pool_backward(
    m: Machine, k: Context, gradient: Array, winners: Array, size: Sizes, window: Window
) -> Array:
    need(winners.dtype == np.uint8)
    numbers, result = (
        _pooling(gradient, window, _MAX),
        _image(m, gradient.shape[0], gradient.shape[1], size),
    )
    m.run("pool_backward", (result, winners, gradient), numbers)
    return result


def _covers(window: Window, size: Sizes) -> bool:
    is_plain = set(window.dilation) == {1} and all(pads == (0, 0) for pads in window.pads)
    return is_plain and window.kernel == size


def _share(xp: Any, gradient: Any, count: int) -> Any:
    return gradient / count


@replaces(pooling.avg_pool)
def avg_pool(
    m: Machine, k: Context, x: Array, window: Window, count_padding: bool, divisor: int | None
) -> Array:
    if _covers(window, x.shape[2:]):
        return total(m, k, x, tuple(range(2, x.ndim)), divisor or math.prod(window.kernel))
    numbers, y = _pooling(x, window, _AVERAGE + count_padding, divisor), _pooled(m, x, window)
    m.run("pool", (y, None, x), numbers)
    return y


@replaces(pooling.avg_pool_backward)
def avg_pool_backward(
    m: Machine,
    k: Context,
    gradient: Array,
    size: Sizes,
    window: Window,
    count_padding: bool,
    divisor: int | None,
) -> Array:
    numbers = _pooling(gradient, window, _AVERAGE + count_padding, divisor)
    result = _image(m, gradient.shape[0], gradient.shape[1], size)
    if _covers(window, size):
        shares = m.map(formula(_share, 1, divisor or math.prod(size)), m.like(gradient), gradient)
        m.run("copy", (result, shares))
        return result
    m.run("pool_backward", (result, None, gradient), numbers)
    return result


@replaces(resampling.apply_tables)
def apply_tables(m: Machine, k: Context, x: Array, tables: Mapping[int, resampling.Table]) -> Array:
    if not tables:
        return x
    need_floats(x)
    # Gathering along a later axis costs more, so that is done while the array is small.
    grows = {axis: table.sources.shape[1] > x.shape[axis] for axis, table in tables.items()}
    for axis in sorted(tables, key=lambda axis: -axis if grows[axis] else axis):
        sources, weights = tables[axis]
        y = m.like(x, shape=(*x.shape[:axis], sources.shape[1], *x.shape[axis + 1 :]))
        weights = None if weights is None else weights.astype(FLOAT32)
        m.run("resample", (y, x, sources, weights), (axis,))
        x = y
    return x


def _padded(m: Machine, x: Array, pads: Pads, mode: str, sign: int, value: float) -> Array:
    need_floats(x)
    y = m.like(x, shape=[n + sign * (before + after) for n, (before, after) in zip(x.shape, pads)])
    numbers = int(sign < 0), _PAD_MODES.index(mode), *(before for before, _ in pads)
    m.run("pad", (y, x), numbers, (value,))
    return y


@replaces(padding.pad)
def pad(m: Machine, k: Context, x: Array, pads: Pads, mode: str, value: float) -> Array:
    return _padded(m, x, pads, mode, 1, value)


@replaces(padding.pad_backward)
def pad_backward(m: Machine, k: Context, gradient: Array, pads: Pads, mode: str) -> Array:
    return _padded(m, gradient, pads, mode, -1, 0.0)

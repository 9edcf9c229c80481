"""Max and average pooling, in blocks over the host's cores.

Both are separable, so they go one axis at a time, and they skip the padding rather than store it.
"""

import math
from typing import Any

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import pooling
from mindlayers.compat.reference.windows import Sizes, Window
from mindlayers.compat.tuned.overrides.registry import overrides
from mindlayers.compat.tuned.products import product
from mindlayers.compat.tuned.tiles import channels_last, empty_as, in_blocks, is_channels_last

_SUMMED_AT_ONCE = 1024


@overrides(pooling.max_pool)
def max_pool(k: Context, x: Array, window: Window) -> Array:
    if _is_global(window, x.shape[2:]):
        return x.max(tuple(range(2, x.ndim)), keepdims=True)
    lowest = pooling.lowest_value(x.dtype)
    y = empty_as(x, (*x.shape[:2], *window.output_size(x.shape[2:])))
    in_blocks(lambda x, y: _reduce(np.maximum, lowest, x, y, window), x, y)
    return y


@overrides(pooling.max_pool_winners)
def max_pool_winners(k: Context, x: Array, y: Array, window: Window) -> Array:
    count = math.prod(window.kernel)
    dtype = np.uint8 if count < 256 else np.int32
    if _is_coarse_grid(window, x.shape[2:]):
        cells = x.reshape(*x.shape[:2], *_interleaved(y.shape[2:], window.kernel))
        cells = cells.transpose(0, 1, *range(2, cells.ndim, 2), *range(3, cells.ndim, 2))
        return cells.reshape(*y.shape, count).argmax(-1).astype(dtype)
    taps = list(window.taps(x.shape[2:]))

    def count_misses(x: Array, y: Array, winners: Array) -> None:
        has_nan = np.isnan(y.max())
        searching = np.ones_like(y, bool)
        winners.fill(0)
        for outputs, inputs in taps[:-1]:
            values, still = x[inputs], searching[outputs]
            still &= values != y[outputs]
            if has_nan:
                still &= values == values
            winners += searching.view(np.uint8)

    winners = empty_as(y, y.shape, dtype)
    in_blocks(count_misses, x, y, winners)
    return winners


@overrides(pooling.max_pool_backward)
def max_pool_backward(
    k: Context, gradient: Array, winners: Array, size: Sizes, window: Window
) -> Array:
    if _is_coarse_grid(window, size):
        ones = (1,) * len(size)
        cells = (*winners.shape[:2], *_interleaved(winners.shape[2:], ones))
        numbers = np.arange(math.prod(window.kernel)).reshape(_interleaved(ones, window.kernel))
        shares = np.where(numbers == winners.reshape(cells), gradient.reshape(cells), 0)
        return shares.reshape(*winners.shape[:2], *size)
    taps = list(window.taps(size))
    disjoint = all(window.span(axis) <= stride for axis, stride in enumerate(window.stride))
    covered = _is_grid(window, size)
    # Masking the bits rather than the values keeps an infinite gradient from turning into NaN.
    bits = np.dtype(f"i{gradient.itemsize}")

    def scatter(result: Array, gradient: Array, winners: Array) -> None:
        if gradient.strides != tuple(step * bits.itemsize for step in winners.strides):
            gradient, scattered = empty_as(winners, winners.shape, gradient.dtype), gradient
            gradient[...] = scattered
        if not covered:
            result.fill(0)
        for tap, (outputs, inputs) in enumerate(taps):
            share = (gradient.view(bits) * (winners == tap)).view(gradient.dtype)[outputs]
            if disjoint:
                result[inputs] = share
            else:
                total = result[inputs]
                total += share

    result = empty_as(winners, (*gradient.shape[:2], *size), gradient.dtype)
    in_blocks(scatter, result, gradient, winners)
    return result


@overrides(pooling.avg_pool)
def avg_pool(
    k: Context, x: Array, window: Window, count_padding: bool, divisor: int | None
) -> Array:
    counts = pooling.divisors(k, x.shape[2:], window, count_padding, divisor, x.dtype)
    if _is_global(window, x.shape[2:]):
        return (
            (channel_sums(x) / counts).astype(x.dtype).reshape(*x.shape[:2], *(1,) * (x.ndim - 2))
        )

    def average(x: Array, y: Array) -> None:
        _reduce(np.add, 0, x, y, window)
        y /= counts

    y = empty_as(x, (*x.shape[:2], *window.output_size(x.shape[2:])))
    in_blocks(average, x, y)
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
    counts = pooling.divisors(k, size, window, count_padding, divisor, gradient.dtype)
    if _is_global(window, size):
        result = empty_as(gradient, (*gradient.shape[:2], *size))
        result[...] = gradient / counts
        return result

    def spread(result: Array, gradient: Array) -> None:
        source = gradient / counts
        for axis in reversed(range(len(size))):
            shape = (*source.shape[: 2 + axis], *size[axis:])
            target = result if axis == 0 else empty_as(result, shape)
            target.fill(0)
            for tap in range(window.kernel[axis]):
                outputs, inputs = window.reach(axis, tap, size[axis])
                total = target[_at(axis, inputs)]
                total += source[_at(axis, outputs)]
            source = target

    result = empty_as(gradient, (*gradient.shape[:2], *size))
    in_blocks(spread, result, gradient)
    return result


def channel_sums(x: Array) -> Array:
    """(batch, channels, ...) summed to (batch, channels), in at least the precision of `x`."""
    if not x.size or not is_channels_last(x):
        return x.sum(tuple(range(2, x.ndim)))
    # NumPy would add up pixel after pixel, which is slow and loses digits on a large image.
    pixels = channels_last(x).reshape(len(x), -1, x.shape[1])
    ones = np.ones((1, _SUMMED_AT_ONCE), x.dtype)
    total = np.zeros(x.shape[:2], np.float64)
    for start in range(0, pixels.shape[1], _SUMMED_AT_ONCE):
        part = pixels[:, start : start + _SUMMED_AT_ONCE]
        total += product(ones[:, : part.shape[1]], part)[:, 0]
    return total


def _is_global(window: Window, size: Sizes) -> bool:
    return window.kernel == size and max(window.dilation) == 1 and not any(map(any, window.pads))


def _is_grid(window: Window, size: Sizes) -> bool:
    """Whether every input lies in exactly one window, and no window reaches outside."""
    return (
        window.kernel == window.stride
        and max(window.dilation) == 1
        and not any(map(any, window.pads))
        and not any(n % kernel for n, kernel in zip(size, window.kernel))
    )


def _is_coarse_grid(window: Window, size: Sizes) -> bool:
    """Whether the windows are a reshaping of the input, and too large to go through tap by tap."""
    return _is_global(window, size) or (math.prod(window.kernel) > 64 and _is_grid(window, size))


def _interleaved(first: Sizes, second: Sizes) -> Sizes:
    return tuple(n for pair in zip(first, second) for n in pair)


def _reduce(combine: Any, identity: float, x: Array, y: Array, window: Window) -> None:
    """Fill `y` with the windows of `x`, each folded by the ufunc `combine`."""
    for axis in range(x.ndim - 2):
        shape = (*y.shape[: 3 + axis], *x.shape[3 + axis :])
        target = y if axis == x.ndim - 3 else empty_as(y, shape)
        whole = slice(0, shape[2 + axis])
        reaches = [window.reach(axis, tap, x.shape[2 + axis]) for tap in range(window.kernel[axis])]
        reaches.sort(key=lambda reach: reach[0] != whole)
        # Taps that every output has can start the result off, which saves a pass.
        starts = [x[_at(axis, inputs)] for outputs, inputs in reaches[:2] if outputs == whole]
        if len(starts) == 2:
            combine(*starts, out=target)
        else:
            target[...] = starts[0] if starts else identity
        for outputs, inputs in reaches[len(starts) :]:
            part = target[_at(axis, outputs)]
            combine(part, x[_at(axis, inputs)], out=part)
        x = target


def _at(axis: int, part: slice) -> tuple[slice, ...]:
    return (*(slice(None),) * (2 + axis), part)

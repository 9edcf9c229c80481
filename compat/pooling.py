"""Max and average pooling over the axes after batch and channels.

Both are separable, so they go one axis at a time, and they skip the padding rather than store it.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, kernel
from mindlayers.compat.threads import run_parallel, split_evenly
from mindlayers.compat.tiles import empty_as, is_channels_last
from mindlayers.compat.windows import Sizes, Window

_BLOCK = 1 << 18  # elements that the host works on at once, so that later passes hit the cache


@kernel
def max_pool(k: Context, x: Array, window: Window) -> Array:
    """The largest value of each window. A NaN wins and padding never does."""
    lowest = -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min
    y = empty_as(k.xp, x, (*x.shape[:2], *window.output_size(x.shape[2:])))
    _in_blocks(k, lambda x, y: _reduce(k, k.xp.maximum, lowest, x, y, window), x, y)
    return y


@kernel
def max_pool_winners(k: Context, x: Array, y: Array, window: Window) -> Array:
    """For each output, the row-major number of the first tap that holds its maximum `y`.

    The result is uint8 for windows of fewer than 256 taps, and otherwise int32.
    """
    taps = list(window.taps(x.shape[2:]))

    def count_misses(x: Array, y: Array, winners: Array) -> None:
        has_nan = not k.on_host or np.isnan(y.max())
        searching = k.xp.ones_like(y, bool)
        winners.fill(0)
        for outputs, inputs in taps[:-1]:
            values, still = x[inputs], searching[outputs]
            still &= values != y[outputs]
            if has_nan:
                still &= values == values
            winners += searching.view(np.uint8)

    winners = empty_as(k.xp, y, y.shape, np.uint8 if len(taps) < 256 else np.int32)
    _in_blocks(k, count_misses, x, y, winners)
    return winners


@kernel
def max_pool_backward(
    k: Context, gradient: Array, winners: Array, size: Sizes, window: Window
) -> Array:
    """Send each output's gradient to its winner, in an input of spatial `size`."""
    taps = list(window.taps(size))
    disjoint = all(window.span(axis) <= stride for axis, stride in enumerate(window.stride))
    covered = disjoint and all(
        window.kernel[axis] * winners.shape[2 + axis] == n
        and window.pads[axis][0] == 0
        and window.kernel[axis] == window.stride[axis]
        for axis, n in enumerate(size)
    )
    # Masking the bits rather than the values keeps an infinite gradient from turning into NaN.
    bits = np.dtype(f"i{gradient.itemsize}")

    def scatter(result: Array, gradient: Array, winners: Array) -> None:
        if gradient.strides != tuple(step * bits.itemsize for step in winners.strides):
            gradient, scattered = empty_as(k.xp, winners, winners.shape, gradient.dtype), gradient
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

    result = empty_as(k.xp, winners, (*gradient.shape[:2], *size), gradient.dtype)
    _in_blocks(k, scatter, result, gradient, winners)
    return result


def max_pool_positions(k: Context, winners: Array, size: Sizes, window: Window) -> Array:
    """Winners as row-major int64 positions within their own channel of the input."""
    positions, taps = 0, winners.astype(np.int64)
    for axis in reversed(range(len(size))):
        outputs = _along(k.xp.arange(winners.shape[2 + axis]), axis, len(size))
        start = outputs * window.stride[axis] - window.pads[axis][0]
        place = start + taps % window.kernel[axis] * window.dilation[axis]
        positions = positions + place * math.prod(size[axis + 1 :])
        taps = taps // window.kernel[axis]
    return positions


@kernel
def avg_pool(
    k: Context, x: Array, window: Window, count_padding: bool, divisor: int | None
) -> Array:
    """The sum of each window over `divisor`, or else over the number of its taps that count.

    Taps in the input count, those in the padding if `count_padding`, and those beyond it never.
    """
    counts = _counts(k, x.shape[2:], window, count_padding, divisor, x.dtype)

    def average(x: Array, y: Array) -> None:
        _reduce(k, k.xp.add, 0, x, y, window)
        y /= counts

    y = empty_as(k.xp, x, (*x.shape[:2], *window.output_size(x.shape[2:])))
    _in_blocks(k, average, x, y)
    return y


@kernel
def avg_pool_backward(
    k: Context,
    gradient: Array,
    size: Sizes,
    window: Window,
    count_padding: bool,
    divisor: int | None,
) -> Array:
    """The transpose of `avg_pool`, for an input of spatial `size`."""
    counts = _counts(k, size, window, count_padding, divisor, gradient.dtype)

    def spread(result: Array, gradient: Array) -> None:
        source = gradient / counts
        for axis in reversed(range(len(size))):
            shape = (*source.shape[: 2 + axis], *size[axis:])
            target = result if axis == 0 else empty_as(k.xp, result, shape)
            target.fill(0)
            for tap in range(window.kernel[axis]):
                outputs, inputs = window.reach(axis, tap, size[axis])
                total = target[_at(axis, inputs)]
                total += source[_at(axis, outputs)]
            source = target

    result = empty_as(k.xp, gradient, (*gradient.shape[:2], *size))
    _in_blocks(k, spread, result, gradient)
    return result


def _in_blocks(k: Context, work: Callable[..., None], large: Array, *others: Array) -> None:
    """Call `work` on matching blocks of the arrays, cut by sample and, if need be, by channel."""
    if not large.size:
        return
    if not k.on_host or large.size <= _BLOCK:
        return work(large, *others)
    per_sample = math.ceil(large[0].size / _BLOCK)
    blocks = [
        (samples, channels)
        for samples in split_evenly(len(large), math.ceil(large.size / _BLOCK))
        for channels in split_evenly(large.shape[1], 1 if is_channels_last(large) else per_sample)
    ]
    run_parallel(lambda block: work(large[block], *(array[block] for array in others)), blocks)


def _reduce(k: Context, combine: Any, identity: float, x: Array, y: Array, window: Window) -> None:
    """Fill `y` with the windows of `x`, each folded by the ufunc `combine`."""
    for axis in range(x.ndim - 2):
        shape = (*y.shape[: 3 + axis], *x.shape[3 + axis :])
        target = y if axis == x.ndim - 3 else empty_as(k.xp, y, shape)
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


def _counts(
    k: Context, size: Sizes, window: Window, count_padding: bool, divisor: int | None, dtype: Any
) -> Any:
    """What to divide each output by: a number, or an array that broadcasts."""
    if divisor is not None:
        return divisor
    counts: Any = 1
    for axis, length in enumerate(size):
        before, after = window.pads[axis]
        low, high = (-before, length + after) if count_padding else (0, length)
        outputs, stride = window.output_length(axis, length), window.stride[axis]
        if -before >= low and (outputs - 1) * stride - before + window.span(axis) <= high:
            counts = counts * window.kernel[axis]
            continue
        taps = k.xp.arange(window.kernel[axis]) * window.dilation[axis] - before
        places = (k.xp.arange(outputs) * stride)[:, None] + taps
        inside = k.xp.maximum(((places >= low) & (places < high)).sum(1), 1)
        counts = counts * _along(inside.astype(dtype), axis, len(size))
    return counts


def _at(axis: int, part: slice) -> tuple[slice, ...]:
    return (*(slice(None),) * (2 + axis), part)


def _along(vector: Array, axis: int, rank: int) -> Array:
    return vector.reshape(-1, *(1,) * (rank - 1 - axis))

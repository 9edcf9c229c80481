"""Max and average pooling over the axes after batch and channels.

Both are separable, so they go one axis at a time, and they skip the padding rather than store it.
"""

import math
from typing import Any

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, kernel
from mindlayers.compat.reference.windows import Sizes, Window
from mindlayers.compat.tuned.products import product
from mindlayers.compat.tuned.tiles import channels_last, empty_as, in_blocks, is_channels_last

_SUMMED_AT_ONCE = 1024


@kernel
def max_pool(k: Context, x: Array, window: Window) -> Array:
    """The largest value of each window. A NaN wins and padding never does."""
    if _is_global(window, x.shape[2:]):
        return x.max(tuple(range(2, x.ndim)), keepdims=True)
    kind = x.dtype.kind
    lowest = -np.inf if kind == "f" else 0 if kind == "b" else np.iinfo(x.dtype).min
    y = empty_as(k.xp, x, (*x.shape[:2], *window.output_size(x.shape[2:])))
    in_blocks(k, lambda x, y: _reduce(k, k.xp.maximum, lowest, x, y, window), x, y)
    return y


@kernel
def max_pool_winners(k: Context, x: Array, y: Array, window: Window) -> Array:
    """For each output, the row-major number of the first tap that holds its maximum `y`.

    The result is uint8 for windows of fewer than 256 taps, and otherwise int32.
    """
    count = math.prod(window.kernel)
    dtype = np.uint8 if count < 256 else np.int32
    if _is_coarse_grid(window, x.shape[2:]):
        cells = x.reshape(*x.shape[:2], *_interleaved(y.shape[2:], window.kernel))
        cells = cells.transpose(0, 1, *range(2, cells.ndim, 2), *range(3, cells.ndim, 2))
        return cells.reshape(*y.shape, count).argmax(-1).astype(dtype)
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

    winners = empty_as(k.xp, y, y.shape, dtype)
    in_blocks(k, count_misses, x, y, winners)
    return winners


@kernel
def max_pool_backward(
    k: Context, gradient: Array, winners: Array, size: Sizes, window: Window
) -> Array:
    """Send each output's gradient to its winner, in an input of spatial `size`."""
    if _is_coarse_grid(window, size):
        ones = (1,) * len(size)
        cells = (*winners.shape[:2], *_interleaved(winners.shape[2:], ones))
        numbers = k.xp.arange(math.prod(window.kernel)).reshape(_interleaved(ones, window.kernel))
        shares = k.xp.where(numbers == winners.reshape(cells), gradient.reshape(cells), 0)
        return shares.reshape(*winners.shape[:2], *size)
    taps = list(window.taps(size))
    disjoint = all(window.span(axis) <= stride for axis, stride in enumerate(window.stride))
    covered = _is_grid(window, size)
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
    in_blocks(k, scatter, result, gradient, winners)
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
    if _is_global(window, x.shape[2:]):
        return (
            (channel_sums(k, x) / counts)
            .astype(x.dtype)
            .reshape(*x.shape[:2], *(1,) * (x.ndim - 2))
        )

    def average(x: Array, y: Array) -> None:
        _reduce(k, k.xp.add, 0, x, y, window)
        y /= counts

    y = empty_as(k.xp, x, (*x.shape[:2], *window.output_size(x.shape[2:])))
    in_blocks(k, average, x, y)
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
    if _is_global(window, size):
        result = empty_as(k.xp, gradient, (*gradient.shape[:2], *size))
        result[...] = gradient / counts
        return result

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
    in_blocks(k, spread, result, gradient)
    return result


def channel_sums(k: Context, x: Array) -> Array:
    """(batch, channels, ...) summed to (batch, channels), in at least the precision of `x`."""
    if not k.on_host or not x.size or not is_channels_last(x):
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

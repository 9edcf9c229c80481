"""Max and average pooling over the axes after batch and channels, one tap at a time."""

import math
from typing import Any

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, exact_kernel, kernel
from mindlayers.compat.reference.formulas import kept
from mindlayers.compat.reference.windows import Sizes, Window


@kernel
def max_pool(k: Context, x: Array, window: Window) -> Array:
    """The largest value of each window. A NaN wins and padding never does."""
    y = k.xp.full((*x.shape[:2], *window.output_size(x.shape[2:])), lowest_value(x.dtype), x.dtype)
    for outputs, inputs in window.taps(x.shape[2:]):
        y[outputs] = k.xp.maximum(y[outputs], x[inputs])
    return y


@kernel
def max_pool_winners(k: Context, x: Array, y: Array, window: Window) -> Array:
    """For each output, the row-major number of the first tap that holds its maximum `y`.

    The result is uint8 for windows of fewer than 256 taps, and otherwise int32.
    """
    taps = list(window.taps(x.shape[2:]))
    winners = k.xp.full(y.shape, len(taps) - 1, np.uint8 if len(taps) < 256 else np.int32)
    for tap, (outputs, inputs) in reversed(list(enumerate(taps))):
        wins = (x[inputs] == y[outputs]) | (x[inputs] != x[inputs])
        winners[outputs] = k.xp.where(wins, winners.dtype.type(tap), winners[outputs])
    return winners


@exact_kernel
def max_pool_and_winners(k: Context, x: Array, window: Window) -> tuple[Array, Array]:
    y = max_pool(k, x, window)
    return y, max_pool_winners(k, x, y, window)


@kernel
def max_pool_backward(
    k: Context, gradient: Array, winners: Array, size: Sizes, window: Window
) -> Array:
    """Send each output's gradient to its winner, in an input of spatial `size`."""
    result = k.xp.zeros((*gradient.shape[:2], *size), gradient.dtype)
    for tap, (outputs, inputs) in enumerate(window.taps(size)):
        result[inputs] += kept(k.xp, gradient[outputs], winners[outputs] == tap)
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
    size = x.shape[2:]
    sums = k.xp.zeros((*x.shape[:2], *window.output_size(size)), np.float64)
    for outputs, inputs in window.taps(size):
        sums[outputs] += x[inputs]
    return (sums / divisors(k, size, window, count_padding, divisor, x.dtype)).astype(x.dtype)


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
    shares = gradient / divisors(k, size, window, count_padding, divisor, gradient.dtype)
    result = k.xp.zeros((*gradient.shape[:2], *size), gradient.dtype)
    for outputs, inputs in window.taps(size):
        result[inputs] += shares[outputs]
    return result


def lowest_value(dtype: np.dtype[Any]) -> float:
    """The value of this type that no other is below."""
    return -np.inf if dtype.kind == "f" else 0 if dtype.kind == "b" else np.iinfo(dtype).min


def divisors(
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


def _along(vector: Array, axis: int, rank: int) -> Array:
    return vector.reshape(-1, *(1,) * (rank - 1 - axis))

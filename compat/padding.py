"""Padding and cropping: a gather forward, and its transpose backward.

On each axis, output `j` reads input `s = j - before`. Where `s` is outside `0..n-1`:

    constant    `value`
    replicate   the nearest edge
    circular    `s mod n`
    reflect     mirrored about the edge pixels, over and over:  c b | a b c | b a
    symmetric   mirrored about the edges, over and over:        b a | a b c | c b
    mirror      as symmetric within `n` of the input, and `value` beyond
"""

import itertools
from collections.abc import Iterator
from typing import Any, Literal, TypeAlias

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, exact_kernel, kernel
from mindlayers.compat.tiles import empty_as
from mindlayers.compat.windows import Pads

PadMode: TypeAlias = Literal["constant", "reflect", "replicate", "circular", "symmetric", "mirror"]


@exact_kernel
def pad(k: Context, x: Array, pads: Pads, mode: str, value: float) -> Array:
    """Pad every axis of `x` by its `(before, after)`."""
    y = empty_as(k.xp, x, tuple(n + before + after for n, (before, after) in zip(x.shape, pads)))
    if mode in ("constant", "mirror"):
        reach = [n if mode == "mirror" else 0 for n in x.shape]
        for axis, (before, after) in enumerate(pads):
            leading = (slice(None),) * axis
            if before > reach[axis]:
                y[(*leading, slice(before - reach[axis]))] = value
            if after > reach[axis]:
                y[(*leading, slice(reach[axis] - after, None))] = value
    for target, source in _blocks(x.shape, pads, mode):
        y[target] = x[source]
    return y


@kernel
def pad_backward(k: Context, gradient: Array, pads: Pads, mode: str) -> Array:
    """Add each element of `gradient` onto the input element that it was read from."""
    shape = tuple(n - before - after for n, (before, after) in zip(gradient.shape, pads))
    if mode == "constant":
        return pad(k, gradient, tuple((-before, -after) for before, after in pads), mode, 0)
    result = empty_as(k.xp, gradient, shape)
    result.fill(0)
    for target, source in _blocks(shape, pads, mode):
        part, total = gradient[target], result[source]
        repeated = tuple(i for i in range(part.ndim) if part.shape[i] != total.shape[i])
        total += part.sum(repeated, keepdims=True) if repeated else part
    return result


def _blocks(shape: tuple[int, ...], pads: Pads, mode: str) -> Iterator[tuple[Any, Any]]:
    """Each block of the output that is one slice of the input, and that slice."""
    runs = [list(_runs(n, before, after, mode)) for n, (before, after) in zip(shape, pads)]
    for pairs in itertools.product(*runs):
        yield (*(pair[0] for pair in pairs), ...), (*(pair[1] for pair in pairs), ...)


def _runs(n: int, before: int, after: int, mode: str) -> Iterator[tuple[slice, slice]]:
    start, stop = -before, n + after
    if mode in ("constant", "mirror") or n == 0:
        reach = n if mode == "mirror" else 0
        start, stop = max(start, -reach), min(stop, n + reach)
    while start < stop:
        if n == 1 or (mode == "replicate" and not 0 <= start < n):
            end = min(stop, 0) if start < 0 < n - 1 else stop
            source = slice(0, 1) if start < 0 else slice(n - 1, n)
        else:
            period = {"reflect": 2 * n - 2, "symmetric": 2 * n, "mirror": 2 * n}.get(mode, n)
            phase = start % period
            end = min(stop, start + (n if phase < n else period) - phase)
            if phase < n:
                source = slice(phase, phase + end - start)
            else:
                first = period - phase - (mode != "reflect")
                last = first - (end - start)
                source = slice(first, last if last >= 0 else None, -1)
        yield slice(start + before, end + before), source
        start = end

"""Padding and cropping: a gather forward, and its transpose backward.

On each axis, output `j` reads input `s = j - before`. Where `s` is outside `0..n-1`:

    constant    `value`
    replicate   the nearest edge
    circular    `s mod n`
    reflect     mirrored about the edge pixels, over and over:  c b | a b c | b a
    symmetric   mirrored about the edges, over and over:        b a | a b c | c b
    mirror      as symmetric within `n` of the input, and `value` beyond
"""

from typing import Any, Literal, TypeAlias

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, exact_kernel, kernel
from mindlayers.compat.reference.windows import Pads

PadMode: TypeAlias = Literal["constant", "reflect", "replicate", "circular", "symmetric", "mirror"]


@exact_kernel
def pad(k: Context, x: Array, pads: Pads, mode: str, value: float) -> Array:
    """Pad every axis of `x` by its `(before, after)`."""
    xp = k.xp
    shape = tuple(n + before + after for n, (before, after) in zip(x.shape, pads))
    if not x.size:
        return xp.full(shape, value, x.dtype)
    for axis, (before, after) in enumerate(pads):
        sources, reads = _sources(xp, x.shape[axis], before, after, mode)
        reads = reads.reshape(len(reads), *(1,) * (x.ndim - 1 - axis))
        x = xp.where(reads, x.take(sources, axis), xp.full((), value, x.dtype))
    return x


@kernel
def pad_backward(k: Context, gradient: Array, pads: Pads, mode: str) -> Array:
    """Add each element of `gradient` onto the input element that it was read from."""
    for axis, (before, after) in enumerate(pads):
        rows = gradient.swapaxes(0, axis)
        length = len(rows) - before - after
        totals = k.xp.zeros((length, *rows.shape[1:]), gradient.dtype)
        if length:
            sources, reads = _sources(np, length, before, after, mode)
            for output in np.flatnonzero(reads).tolist():
                totals[int(sources[output])] += rows[output]
        gradient = totals.swapaxes(0, axis)
    return gradient


def _sources(xp: Any, n: int, before: int, after: int, mode: str) -> tuple[Array, Array]:
    """For each output along an axis of `n`: its input, and whether it reads that or is `value`."""
    places = xp.arange(-before, n + after)
    if mode == "circular":
        sources = places % n
    elif mode == "reflect":
        period = max(2 * n - 2, 1)
        sources = xp.minimum(places % period, -places % period)
    elif mode in ("symmetric", "mirror"):
        sources = xp.minimum(places % (2 * n), (-1 - places) % (2 * n))
    else:
        sources = xp.clip(places, 0, n - 1)
    reach = {"constant": 0, "mirror": n}.get(mode, max(before, after, 0))
    return sources, (places >= -reach) & (places < n + reach)

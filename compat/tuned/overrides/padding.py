"""Padding and cropping as copies of whole blocks, over the host's cores."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import padding
from mindlayers.compat.reference.windows import Pads
from mindlayers.compat.tuned.overrides.registry import overrides
from mindlayers.compat.tuned.tiles import empty_as, in_blocks


@overrides(padding.pad)
def pad(k: Context, x: Array, pads: Pads, mode: str, value: float) -> Array:
    if stages := _stages(x.shape, pads, mode):
        return functools.reduce(lambda x, stage: pad(k, x, stage, mode, value), stages, x)
    y = empty_as(x, tuple(n + before + after for n, (before, after) in zip(x.shape, pads)))
    blocks = list(_blocks(x.shape, pads, mode))

    def copy(x: Array, y: Array) -> None:
        for axis, (before, after) in enumerate(pads if mode in ("constant", "mirror") else ()):
            leading, reach = (slice(None),) * axis, x.shape[axis] if mode == "mirror" else 0
            if before > reach:
                y[(*leading, slice(before - reach))] = value
            if after > reach:
                y[(*leading, slice(reach - after, None))] = value
        for target, source in blocks:
            y[target] = x[source]

    _run(copy, x, y, pads)
    return y


@overrides(padding.pad_backward)
def pad_backward(k: Context, gradient: Array, pads: Pads, mode: str) -> Array:
    shape = tuple(n - before - after for n, (before, after) in zip(gradient.shape, pads))
    if mode == "constant":
        return pad(k, gradient, tuple((-before, -after) for before, after in pads), mode, 0)
    if stages := _stages(shape, pads, mode):
        return functools.reduce(lambda g, stage: pad_backward(k, g, stage, mode), stages, gradient)
    blocks = list(_blocks(shape, pads, mode))

    def add_up(gradient: Array, result: Array) -> None:
        result.fill(0)
        for target, source in blocks:
            part, total = gradient[target], result[source]
            repeated = tuple(i for i in range(part.ndim) if part.shape[i] != total.shape[i])
            total += part.sum(repeated, keepdims=True) if repeated else part

    result = empty_as(gradient, shape)
    _run(add_up, gradient, result, pads)
    return result


def _stages(shape: tuple[int, ...], pads: Pads, mode: str) -> list[Pads]:
    """Pads for one axis at a time, where several axes wrap around often and blocks multiply."""
    often = [n for n, pair in zip(shape, pads) if max(pair) > 2 * n]
    if len(often) < 2 or mode not in ("reflect", "symmetric", "circular"):
        return []
    padded = [axis for axis, pair in enumerate(pads) if any(pair)]
    return [tuple(pads[a] if a == axis else (0, 0) for a in range(len(pads))) for axis in padded]


def _run(work: Callable[..., None], source: Array, target: Array, pads: Pads) -> None:
    if pads[:2] == ((0, 0), (0, 0)):
        in_blocks(work, source, target)
    else:
        work(source, target)


def _blocks(shape: tuple[int, ...], pads: Pads, mode: str) -> Iterator[tuple[Any, Any]]:
    """Each block of the output that is one slice of the input, and that slice."""
    runs = [list(_runs(n, before, after, mode)) for n, (before, after) in zip(shape, pads)]
    for pairs in itertools.product(*runs):
        yield (*(pair[0] for pair in pairs), ...), (*(pair[1] for pair in pairs), ...)


def _runs(n: int, before: int, after: int, mode: str) -> Iterator[tuple[slice, slice]]:
    if before == after == 0:
        yield slice(None), slice(None)
        return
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

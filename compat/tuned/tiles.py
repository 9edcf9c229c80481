"""Cutting a batch of images into pieces of bounded size, and scratch memory to work in."""

import math
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mindlayers._dtypes import Array
from mindlayers._host.threads import run_parallel, split_evenly

CACHE = 1 << 18  # elements to work on at once, so that later passes find them in the cache
_LARGEST_KEPT = 16 << 20  # bytes; a larger piece of scratch is not held between calls
_ALIGNMENT = 64
_local = threading.local()


class Tile(NamedTuple):
    """An index into a channels-last array: whole samples, or a band of one sample's rows."""

    samples: slice
    rows: slice


def cut(batch: int, height: int, rows_per_tile: int, multiple: int = 1) -> list[Tile]:
    """Even tiles of about `rows_per_tile` rows at most. Bands start at multiples of `multiple`."""
    if rows_per_tile >= height:
        parts = split_evenly(batch, math.ceil(batch / (rows_per_tile // height)))
        return [Tile(samples, slice(0, height)) for samples in parts]
    steps = math.ceil(height / multiple)
    bands = split_evenly(steps, math.ceil(steps / max(1, rows_per_tile // multiple)))
    return [
        Tile(slice(n, n + 1), slice(band.start * multiple, min(band.stop * multiple, height)))
        for n in range(batch)
        for band in bands
    ]


def in_blocks(work: Callable[..., None], *arrays: Array) -> None:
    """Call `work` on matching blocks of (batch, channels, ...) arrays, over the cores.

    They are cut by sample and, where that is not enough and the layout suits, by channel.
    """
    large = max(arrays, key=lambda array: array.size)
    if not large.size:
        return
    if large.size <= CACHE:
        return work(*arrays)
    per_sample = 1 if is_channels_last(large) else math.ceil(large[0].size / CACHE)
    blocks = [
        (samples, channels)
        for samples in split_evenly(len(large), math.ceil(large.size / CACHE))
        for channels in split_evenly(large.shape[1], per_sample)
    ]
    run_parallel(lambda block: work(*(array[block] for array in arrays)), blocks)


def scratch(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Uninitialised host memory, which is this thread's until it next asks for `name`."""
    size = math.prod(shape) * dtype.itemsize
    if size > _LARGEST_KEPT:
        return np.empty(shape, dtype)
    held = _local.__dict__.get(name)
    if held is None or held.size < size:
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        held = _local.__dict__[name] = raw[-raw.ctypes.data % _ALIGNMENT :]
    return np.ndarray(shape, dtype, held)


def channels_last(x: Array) -> Array:
    """(batch, channels, ...) viewed as (batch, ..., channels)."""
    return x.transpose(0, *range(2, x.ndim), 1)


def channels_first(x: Array) -> Array:
    """(batch, ..., channels) viewed as (batch, channels, ...)."""
    return x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))


def is_channels_last(x: Array) -> bool:
    """Whether the channels of one pixel of a (batch, channels, ...) array are neighbours."""
    return bool(x.ndim > 2 and x.shape[1] > 1 and x.strides[1] == x.itemsize)


def empty_as(x: Array, shape: tuple[int, ...], dtype: Any = None) -> Array:
    """An uninitialised array whose channels lie where those of `x` do, so that loops are long."""
    dtype = x.dtype if dtype is None else dtype
    if is_channels_last(x):
        return channels_first(np.empty((shape[0], *shape[2:], shape[1]), dtype))
    return np.empty(shape, dtype)


def strided(x: Array, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    """A view of a contiguous host array, whose bounds NumPy checks."""
    return np.ndarray(shape, x.dtype, x, 0, strides)


def gather(name: str, x: Array, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    """A `strided` view of `x`, copied into scratch."""
    copy = scratch(name, shape, x.dtype)
    # NumPy's inner loop is slow to start, so each contiguous run is moved as one opaque item.
    axes, run = len(shape), x.itemsize
    while axes and strides[axes - 1] == run:
        axes -= 1
        run *= shape[axes]
    item = np.dtype((np.void, run))
    np.ndarray(shape[:axes], item, copy)[...] = np.ndarray(shape[:axes], item, x, 0, strides[:axes])
    return copy

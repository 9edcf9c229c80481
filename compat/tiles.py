"""Cutting a batch of images into pieces of bounded size, and scratch memory to work in."""

import math
import threading
from typing import Any, NamedTuple

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.threads import split_evenly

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


def empty_as(xp: Any, x: Array, shape: tuple[int, ...], dtype: Any = None) -> Array:
    """An uninitialised array whose channels lie where those of `x` do, so that loops are long."""
    dtype = x.dtype if dtype is None else dtype
    if xp is np and is_channels_last(x):
        return channels_first(np.empty((shape[0], *shape[2:], shape[1]), dtype))
    return xp.empty(shape, dtype)


def strided(x: Array, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    """A view of a contiguous host array, whose bounds NumPy checks."""
    return np.ndarray(shape, x.dtype, x, 0, strides)

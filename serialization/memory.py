"""Memory for loaded tensors: quick to fill, and returned tensor by tensor."""

import mmap
import sys
import weakref
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from mindlayers.serialization.tensors import HostArray

_HUGE_PAGE = 2 << 20
_WORTH_RETURNING = 16 * mmap.PAGESIZE


def allocate(sizes: Sequence[int]) -> list[HostArray]:
    """Byte arrays of these sizes.

    Touching fresh memory costs more than decoding into it, unless the pages are huge. So the
    arrays share one mapping, in which each gives its own pages back when it dies.
    """
    padded = [_round_up(size, mmap.PAGESIZE) for size in sizes]
    if sys.platform != "linux" or sum(padded) < 2 * _HUGE_PAGE:
        return [np.empty(size, np.uint8) for size in sizes]
    region = mmap.mmap(-1, _round_up(sum(padded), _HUGE_PAGE), mmap.MAP_PRIVATE)
    with suppress(OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    offsets = np.cumsum([0, *padded]).tolist()
    return [_part_of(region, offset, size) for offset, size in zip(offsets, sizes)]


def _part_of(region: mmap.mmap, offset: int, size: int) -> HostArray:
    """Bytes of a private mapping, whose pages are returned when the last view of them goes."""
    part = np.frombuffer(region, np.uint8, size, offset)
    if sys.platform == "linux" and size >= _WORTH_RETURNING:
        start = _round_up(offset, mmap.PAGESIZE)
        length = (offset + size - start) // mmap.PAGESIZE * mmap.PAGESIZE
        weakref.finalize(part, _give_back, region, start, length).atexit = False
    return part


def _give_back(region: mmap.mmap, start: int, length: int) -> None:
    if sys.platform == "linux":
        with suppress(OSError):
            region.madvise(mmap.MADV_DONTNEED, start, length)
            region.madvise(mmap.MADV_NOHUGEPAGE)  # or the kernel would fill the gap again


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit

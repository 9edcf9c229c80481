"""Keeps glibc from handing a step's memory back to the system, only to fault it in again."""

import sys
from functools import cache

_BELOW_GLIBCS_CEILING = 31 << 20  # bytes


@cache
def keep_freed_memory() -> None:
    """Allocate and free one large block, whose pages are never touched. Later calls do nothing.

    glibc keeps free memory up to twice the largest block that it has unmapped. Without this, a
    small network's gradients are unmapped after each step, which takes a tenth of the step's time.
    A process that has set glibc's thresholds itself, or has another allocator, is not affected.
    """
    if sys.platform == "linux":
        import ctypes

        libc = ctypes.CDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        libc.free(ctypes.c_void_p(libc.malloc(ctypes.c_size_t(_BELOW_GLIBCS_CEILING))))

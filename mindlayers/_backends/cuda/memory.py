"""Memory on the card: what mindlayers keeps for itself, and the error for having none left."""

from contextlib import AbstractContextManager
from typing import Any

import cupy

from mindlayers._errors import DeviceError

# Flags and small tables belong to no model, so they stay out of the pool that shows models' use.
_own_pool = cupy.cuda.MemoryPool()


class OutOfMemoryError(DeviceError, MemoryError):
    """The GPU has no room for an array."""


def from_own_pool() -> AbstractContextManager[Any]:
    block: AbstractContextManager[Any] = cupy.cuda.using_allocator(_own_pool.malloc)
    return block


def trim(card: int) -> None:
    with cupy.cuda.Device(card):
        cupy.get_default_memory_pool().free_all_blocks()
        _own_pool.free_all_blocks()
    cupy.get_default_pinned_memory_pool().free_all_blocks()


def explained(error: MemoryError, card: int) -> BaseException:
    if not isinstance(error, cupy.cuda.memory.OutOfMemoryError):
        return error
    error.__traceback__ = None  # its frames hold the arrays of the work that failed
    return OutOfMemoryError(
        f"GPU {card} is out of memory ({str(error).rstrip('.')}). No weight has changed. "
        "Use a smaller batch or float16, free other models, or call use_device('cpu')."
    )

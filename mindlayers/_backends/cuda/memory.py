"""Memory on the card: what mindlayers keeps for itself, and the error for having none left."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import cupy

from mindlayers._backends.cuda.probe import lacks_memory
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


def with_room(queue: Callable[..., object], *arguments: Any) -> None:
    """Queue work that may need memory from outside the pool, which may be hoarding all there is.

    Loading a kernel does, and so does a thread's first use of cuBLAS.
    """
    for trimmed in False, True:
        try:
            queue(*arguments)
            return
        except RuntimeError as error:
            if not lacks_memory(error):
                raise
            card = cupy.cuda.runtime.getDevice()
            if trimmed:
                raise _out_of_memory(error, card) from None
        trim(card)


def explained(error: MemoryError, card: int) -> BaseException:
    if not isinstance(error, cupy.cuda.memory.OutOfMemoryError):
        return error
    error.__traceback__ = None  # its frames hold the arrays of the work that failed
    return _out_of_memory(error, card)


def _out_of_memory(error: Exception, card: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"GPU {card} is out of memory ({str(error).rstrip('.')}). No weight has changed. "
        "Use a smaller batch or float16, free other models, or call use_device('cpu')."
    )

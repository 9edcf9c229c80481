"""Memory on the card: what mindlayers keeps for itself, and the error for having none left."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import cupy

from mindlayers._backends.cuda import cards
from mindlayers._backends.cuda.status import lacks_memory
from mindlayers._errors import DeviceError

T = TypeVar("T")

# Flags and small tables belong to no model, so they stay out of the pool that shows models' use.
_own_pool = cupy.cuda.MemoryPool()


class OutOfMemoryError(DeviceError, MemoryError):
    """The GPU has no room for an array."""


def from_own_pool() -> AbstractContextManager[Any]:
    block: AbstractContextManager[Any] = cupy.cuda.using_allocator(_own_pool.malloc)
    return block


def trim(card: int) -> None:
    cards.select(card)
    cupy.get_default_memory_pool().free_all_blocks()
    _own_pool.free_all_blocks()
    cupy.get_default_pinned_memory_pool().free_all_blocks()


def with_room(queue: Callable[..., T], *arguments: Any) -> T:
    """Call `queue`. If the card is full, return the pool's spare memory to CUDA and try once more.

    Loading a kernel needs memory from outside the pool, and so does a thread's first use of cuBLAS.
    """
    try:
        return queue(*arguments)
    except RuntimeError as error:
        if not lacks_memory(error):
            raise
    trim(card := cupy.cuda.runtime.getDevice())
    try:
        return queue(*arguments)
    except RuntimeError as error:
        if not lacks_memory(error):
            raise
        raise _out_of_memory(error, card) from None


def raise_if_exhausted(error: Exception, card: int) -> None:
    """Raise `OutOfMemoryError` if `error` says that CuPy's pool or CUDA has no memory left."""
    outside_pool = lacks_memory(error)
    if outside_pool or isinstance(error, cupy.cuda.memory.OutOfMemoryError):
        error.__traceback__ = None  # its frames hold the arrays of the work that failed
        if outside_pool:
            trim(card)  # or a smaller batch would fail in the same way
        raise _out_of_memory(error, card) from None


def _out_of_memory(error: Exception, card: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"GPU {card} is out of memory ({str(error).rstrip('.')}). This step changed no weight. "
        "Use a smaller batch, call set_precision('float16'), free other models, or call "
        "use_device('cpu')."
    )

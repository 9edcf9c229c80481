"""Sends the next batch to the card while the present one is worked on."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from mindlayers._backends.base import Batch
from mindlayers._backends.cuda.status import lacks_memory
from mindlayers._dtypes import IN_MEMORY, Array

_FLOATS = [dtype for dtype in IN_MEMORY.values() if dtype.kind == "f"]


def prefetch(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Yield the batches with their floats on the card. Integers stay on the host to be checked.

    No batch is read before its turn, as the user's code that makes it may depend on the step
    before. Only its room is set aside early, so that its upload need not wait for that step.
    """
    stream = _copy_stream()
    room: _Room | None = None
    for batch in batches:
        forms = [(a.shape, a.dtype) if _travels(a) else None for a in batch]
        if room is None or room.forms != forms:
            room = None  # frees its memory first
            room = _Room(forms)
        arrived, room = room.filled(batch, stream), _Room(forms)
        yield arrived


def _copy_stream() -> Any:
    runtime = cupy.cuda.runtime
    try:
        # Tried bare, because a Stream that fails to be made prints a traceback as it is dropped.
        runtime.streamDestroy(runtime.streamCreate())
    except runtime.CUDARuntimeError:
        return cupy.cuda.get_current_stream()  # no overlap then, but still no waiting
    return cupy.cuda.Stream(non_blocking=True)


class _Room:
    """Empty arrays on the card for one batch. Each form is a shape and a type, or None."""

    def __init__(self, forms: Sequence[tuple[Any, Any] | None]) -> None:
        self.forms = forms
        self._arrays = [form and cupy.empty(*form) for form in forms]
        # The pool's blocks may still be in use by kernels that are already queued.
        self._is_free = _event_after(cupy.cuda.get_current_stream())

    def filled(self, batch: Batch, stream: Any) -> Batch:
        """Send the batch on `stream`. Later kernels wait for it, but the host does not."""
        stream.wait_event(self._is_free)
        try:
            for source, target in zip(batch, self._arrays):
                if target is not None:
                    send(source, target, stream)
        finally:  # or the pool could hand out memory that is still being written
            cupy.cuda.get_current_stream().wait_event(_event_after(stream))
        return tuple(given if own is None else own for given, own in zip(batch, self._arrays))


def _event_after(stream: Any) -> Any:
    return stream.record(cupy.cuda.Event(disable_timing=True))


def send(source: Array, target: Array, stream: Any) -> None:
    """Queue the copy of a host array, which the caller may change at once."""
    try:
        pinned = cupy.cuda.alloc_pinned_memory(source.nbytes)
    except RuntimeError as error:
        if not lacks_memory(error):
            raise
        target.set(source, stream)  # slower, but it needs no pinned memory
        stream.synchronize()
        return
    np.frombuffer(pinned, source.dtype, source.size).reshape(source.shape)[...] = source
    target.data.copy_from_host_async(pinned.ptr, source.nbytes, stream)
    # CuPy holds the pinned block until the event has passed.
    cupy.cuda.pinned_memory._add_to_watch_list(_event_after(stream), pinned)


def _travels(array: Array) -> bool:
    return isinstance(array, np.ndarray) and array.dtype in _FLOATS and array.size > 0

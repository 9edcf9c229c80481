"""Sends the next batch to the card while the present one is worked on."""

from collections.abc import Iterable, Iterator
from typing import Any

import cupy
import numpy as np

from mindlayers._backends.base import Batch
from mindlayers._backends.cuda.status import lacks_memory
from mindlayers._dtypes import IN_MEMORY, Array

_FLOATS = [dtype for dtype in IN_MEMORY.values() if dtype.kind == "f"]


def prefetch(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Yield the batches with their floats on the card. Integers stay on the host to be checked."""
    stream = _copy_stream()
    ahead: _Upload | None = None
    source = iter(batches)
    try:
        while True:
            try:
                following = _Upload(next(source), stream)
            except StopIteration:
                break
            except Exception:
                # As on the CPU, a batch that cannot be made fails only once its turn has come.
                if ahead is not None:
                    yield ahead.arrive()
                raise
            present, ahead = ahead, following
            if present is not None:
                yield present.arrive()
        if ahead is not None:
            yield ahead.arrive()
    finally:
        if ahead is not None:
            ahead.arrive()  # or the pool could hand out memory that is still being written


def _copy_stream() -> Any:
    runtime = cupy.cuda.runtime
    try:
        # Tried bare, because a Stream that fails to be made prints a traceback as it is dropped.
        runtime.streamDestroy(runtime.streamCreate())
    except runtime.CUDARuntimeError:
        return cupy.cuda.get_current_stream()  # no overlap then, but still no waiting
    return cupy.cuda.Stream(non_blocking=True)


class _Upload:
    def __init__(self, batch: Batch, stream: Any) -> None:
        self._stream = stream
        self._done: Any = None
        self._batch = tuple(cupy.empty(a.shape, a.dtype) if _travels(a) else a for a in batch)
        working = cupy.cuda.get_current_stream()
        if stream != working:
            # The pool's blocks may still be in use by kernels that are already queued.
            stream.wait_event(working.record(cupy.cuda.Event(disable_timing=True)))
        for source, target in zip(batch, self._batch):
            if target is not source:
                send(source, target, stream)
        if stream != working:
            self._done = stream.record(cupy.cuda.Event(disable_timing=True))

    def arrive(self) -> Batch:
        """Give the batch. Later kernels wait for its upload, but the host does not."""
        if self._done is not None:
            cupy.cuda.get_current_stream().wait_event(self._done)
        batch, self._batch, self._done = self._batch, (), None
        return batch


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
    event = stream.record(cupy.cuda.Event(disable_timing=True))
    cupy.cuda.pinned_memory._add_to_watch_list(event, pinned)


def _travels(array: Array) -> bool:
    return isinstance(array, np.ndarray) and array.dtype in _FLOATS and array.size > 0

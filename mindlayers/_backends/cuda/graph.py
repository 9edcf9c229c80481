"""One CUDA graph: the launches of a function for one set of sizes, and the memory that they use."""

from contextlib import suppress
from typing import Any

import cupy
import numpy as np

from mindlayers._backends.base import Backend, Work
from mindlayers._backends.cuda import faults, recording
from mindlayers._backends.cuda.launch import packed
from mindlayers._backends.cuda.overrides.copies import copy_each
from mindlayers._backends.cuda.prefetch import send
from mindlayers._dtypes import Array

_MOST_SLACK = 8  # a spare block may be at most this many times as large as the array that it holds


class Graph:
    """A recording of the launches of one piece of work. Making it runs none of them.

    It has input and output arrays of its own, which every replay overwrites.
    """

    def __init__(self, backend: Backend, work: Work, most_bytes: int) -> None:
        function, inputs = work.function, work.inputs
        self.is_trusted = False  # whether a replay has agreed with plain launches
        self._backend, self._memory = backend, _Memory(most_bytes)
        pending = faults.Pending()
        with cupy.cuda.using_allocator(self._memory.allocate):
            self._inputs = [cupy.empty(x.shape, x.dtype) for x in inputs]
            from_host = {
                id(own): n
                for n, own in enumerate(self._inputs)
                if isinstance(inputs[n], np.ndarray)
            }
            self._scalars = cupy.empty(1 + len(work.numbers), np.uint64)  # the step comes first
            step, numbers = self._scalars[:1], self._scalars.view(np.float64)[1:]
            self._notes = recording.Recording(
                from_host, work.step, step, pending, work.numbers, numbers
            )
            with recording.into(self._notes), cupy.cuda.Stream(non_blocking=True) as stream:
                stream.begin_capture()
                try:
                    self.outputs = [packed(backend.adopt(y)) for y in function(*self._inputs)]
                    if self._notes.numbers_read != len(work.numbers):
                        recording.refuse("a changing number that is passed by value")
                except BaseException:
                    with suppress(RuntimeError):
                        stream.end_capture()
                    raise
                self._graph = stream.end_capture()

    @property
    def size(self) -> int:
        """The bytes that it holds on the card."""
        return self._memory.size

    def replay(self, work: Work) -> list[Array]:
        """Queue the work for this call's inputs. A bad index in a host array raises first."""
        notes, inputs, on_card = self._notes, work.inputs, []
        for position, allowed in notes.host_checks:
            self._backend.check_indices(inputs[position], allowed)
        for given, own in zip(inputs, self._inputs):
            if not isinstance(given, np.ndarray):
                on_card.append((given, own))
            elif given.size:
                send(given, own, cupy.cuda.get_current_stream())
        if on_card:
            copy_each(self._backend.contexts["float32", False], *zip(*on_card))
        if work.numbers:
            scalars = np.array([0, *work.numbers], np.float64).view(np.uint64)
            scalars[0] = work.step or 0
            send(scalars, self._scalars, cupy.cuda.get_current_stream())
        elif notes.draws_noise:
            notes.step_on_card.fill(work.step)
        self._graph.launch()
        faults.expect(notes.faults)
        return self.outputs


class _Memory:
    """Gives out blocks of the pool while a graph is recorded, and keeps all until the graph goes.

    When the recorded work frees a block, only later work of the same graph may reuse it.
    """

    def __init__(self, most_bytes: int) -> None:
        self.size, self._most_bytes = 0, most_bytes
        self._from_pool = cupy.cuda.get_allocator()
        self._spare: list[Any] = []

    def allocate(self, size: int) -> Any:
        if not size:
            return self._from_pool(0)
        fitting = [block for block in self._spare if size <= block.mem.size <= _slack(size)]
        if fitting:
            block = min(fitting, key=lambda block: block.mem.size)
            self._spare.remove(block)
        elif self.size + size > self._most_bytes:
            raise recording.Unrecordable("its arrays would hold too much of the card's memory")
        else:
            with cupy.cuda.Stream.null:  # the pool keeps blocks by stream, and graphs run on this
                block = self._from_pool(size)
            self.size += block.mem.size
        loan = _Loan(block, self._spare)
        return cupy.cuda.MemoryPointer(
            cupy.cuda.UnownedMemory(block.ptr, size, loan, block.device_id), 0
        )


def _slack(size: int) -> int:
    return max(size * _MOST_SLACK, 512)  # the pool has no smaller blocks


class _Loan:
    """Lives as long as the arrays in a block do, and then makes the block spare."""

    def __init__(self, block: Any, spare: list[Any]) -> None:
        self._block, self._spare = block, spare

    def __del__(self) -> None:
        self._spare.append(self._block)

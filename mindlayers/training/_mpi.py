"""Ranks under MPI.

A rank that fails must never leave the others waiting. Every piece of shared work starts with a
roll call, which a rank that is exiting answers too; an error in the middle of collective calls, or
one that nobody catches, aborts the job.
"""

import atexit
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import numpy as np

from mindlayers._backends import current_backend, current_device, to_host, use_device
from mindlayers._compact import map_arrays
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array
from mindlayers._errors import DeviceError, InputError, MindLayersError, SettingError
from mindlayers._host import threads
from mindlayers.serialization.fields import checked_argument
from mindlayers.training._divergence import DivergedError
from mindlayers.training._job import (
    abort,
    abort_on_uncaught_errors,
    end_job_on_uncaught_errors,
    launched_count,
)
from mindlayers.training._launcher import watching_for_lost_ranks
from mindlayers.training._ranks import ALONE, Ranks

T = TypeVar("T")

BUCKET = 1 << 22  # elements in one all-reduce
_EXIT = "has exited"
_ROLL_CALL = -1  # in place of a step, in the first rank's notices


def _library() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise DeviceError(
            f"distributed work needs mpi4py and an MPI library ({str(error).splitlines()[0]}): "
            "pip install 'mindlayers[mpi]' mpich"
        ) from error
    if not MPI.Is_initialized() or MPI.Is_finalized():  # any other call would kill the process
        raise DeviceError(
            "expected MPI to be running, found it finalized or not yet initialized: "
            "with mpi4py.rc.initialize = False, call MPI.Init() first"
        )
    return MPI


@cache
@watching_for_lost_ranks()
def world() -> Ranks:
    end_job_on_uncaught_errors()
    count = _library().COMM_WORLD.size
    if count == 1 and launched_count() > 1:
        raise DeviceError(
            f"mpiexec started {launched_count()} ranks, but MPI sees 1: "
            "use the mpiexec of the MPI library that mpi4py loads"
        )
    return ALONE if count == 1 else _World()


class _World(Ranks):
    def __init__(self) -> None:
        from mpi4py.util import pkl5

        self._mpi = library = _library()
        abort_on_uncaught_errors()
        self._comm = library.COMM_WORLD.Dup()  # apart from the user's own messages
        self._objects = pkl5.Intracomm(self._comm)  # carries results of over 2 GB
        self.rank, self.count = self._comm.rank, self._comm.size
        self._machine = self._comm.Split_type(library.COMM_TYPE_SHARED)
        self._cores_each = self._count_cores_each()
        self._notices: list[Any] = []
        self._roll_call_heard = False
        self._placed_on: object = None
        self._nccl: Any = None
        self._announce_exit()

    def _announce_exit(self) -> None:
        """Arrange for this rank to tell the others when it exits or finalizes MPI."""
        library, set_abort_status = self._mpi, self._mpi._set_abort_status
        # `MPI.Finalize` begins by deleting the attributes of COMM_SELF, while messages still work.
        key = library.Comm.Create_keyval(delete_fn=lambda *_: self._leave())
        library.COMM_SELF.Set_attr(key, True)

        @atexit.register
        def leave_at_exit() -> None:
            if not library.Is_finalized():  # mpi4py finalizes it when Python can no longer run
                library.COMM_SELF.Delete_attr(key)

        def abort_at_exit(status: int) -> None:
            # `python -m mpi4py` aborts the job when a rank exits with an error, but only after
            # Python's exit hooks. Ours would wait for ranks that are in the user's own MPI calls.
            atexit.unregister(leave_at_exit)
            set_abort_status(status)

        library._set_abort_status = abort_at_exit

    def _count_cores_each(self) -> int:
        """An even share of the cores that this machine's ranks may use between them."""
        own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
        cores = len(set().union(*self._machine.allgather(own))) or os.cpu_count() or 1
        quota = threads.container_quota() or cores
        return int(max(1, min(cores, quota) // self._machine.size))

    def together(self, purpose: str, work: Callable[[], T]) -> list[T]:
        for rank, other in enumerate(self._roll_call(f"called {purpose}")):
            if other != f"called {purpose}":
                raise SettingError(
                    f"expected every rank to call {purpose}, but rank {rank} {other}"
                )
        result = failure = None
        with self.in_lockstep():
            self._place()
            try:
                result = work()
            except Exception as error:
                failure = error
            report = failure and (
                isinstance(failure, InputError),
                type(failure).__name__,
                str(failure),
            )
            gathered = self._objects.allgather((result, report))
        if failure is not None:
            raise failure
        for rank, (_, report) in enumerate(gathered):
            if report is not None:
                kind = InputError if report[0] else MindLayersError
                raise kind(f"rank {rank} failed with {report[1]}: {report[2]}")
        return [result for result, _ in gathered]

    @contextmanager
    def in_lockstep(self) -> Iterator[None]:
        # Ranks that each used all of a machine's cores would only hold one another up.
        chosen = threads._chosen
        threads.set_threads(chosen or min(threads.get_threads(), self._cores_each))
        try:
            with threads.limited_blas():
                yield
        except DivergedError:
            raise  # on every rank at once
        except BaseException as error:
            traceback.print_exception(error)
            abort(error)
            raise
        finally:
            threads.set_threads(chosen)

    def gather(self, value: T) -> list[T]:
        return list(self._objects.allgather(value))

    def add_numbers(self, numbers: list[float]) -> list[float]:
        total = np.array(numbers, np.float64)
        self._comm.Allreduce(self._mpi.IN_PLACE, total)
        return list(total.tolist())

    def add_arrays(self, arrays: Sequence[Array], gains: Sequence[float]) -> list[Array]:
        backend = current_backend()
        sums: list[Array] = [None] * len(arrays)
        for bucket in _buckets(arrays):
            flat = backend.xp.empty(sum(arrays[i].size for i in bucket), arrays[bucket[0]].dtype)
            start = 0
            for i in bucket:
                sums[i] = flat[start : start + arrays[i].size].reshape(arrays[i].shape)
                with np.errstate(all="ignore"):
                    backend.xp.multiply(arrays[i], gains[i], out=sums[i])
                if not gains[i]:
                    sums[i].fill(0)  # also where the array is not finite
                start += arrays[i].size
            if self._nccl is not None:
                self._nccl.add_in_place(flat)
                continue
            staged = to_host(flat)
            self._comm.Allreduce(self._mpi.IN_PLACE, staged)
            if staged is not flat:
                flat[...] = backend.adopt(staged)
        return sums

    def copy_from_first(self, tensors: Sequence[Tensor]) -> None:
        def broadcast(array: Array) -> Array:
            values = np.array(to_host(array), order="C")
            raw = values.reshape(-1).view(np.uint8)
            for start in range(0, raw.size, 1 << 30):
                self._comm.Bcast(raw[start : start + (1 << 30)])
            return values

        for tensor in tensors:
            values = map_arrays(broadcast, tensor._data)
            if self.rank:
                tensor._overwritten()
                tensor._data = values
                tensor._overwritten()

    def write_once(self, step: int, write: Callable[[], object]) -> None:
        # Notices in place of a barrier, so that the first rank may also save on its own.
        if self.rank == 0:
            try:
                write()
            except Exception as error:
                self._announce(step, str(error))
                raise
            self._announce(step, None)
            return
        while not self._roll_call_heard:
            number, failure = self._next_notice()
            if number == step and failure is not None:
                raise MindLayersError(f"rank 0 could not save: {failure}")
            if number == step:
                return
        raise SettingError(f"rank {self.rank} called save, but rank 0, which writes, did not")

    def _announce(self, step: int, failure: str | None) -> None:
        self._notices = [request for request in self._notices if not request.Test()]
        self._notices += [self._comm.isend((step, failure), r) for r in range(1, self.count)]

    def _next_notice(self) -> tuple[int, str | None]:
        step, failure = self._comm.recv(source=0)
        self._roll_call_heard = step == _ROLL_CALL
        return step, failure

    def _roll_call(self, doing: str) -> list[str]:
        if self.rank == 0:
            self._announce(_ROLL_CALL, None)
        while self.rank and not self._roll_call_heard:
            self._next_notice()
        self._roll_call_heard = False
        return list(self._comm.allgather(doing))  # `gather` no longer works in `MPI.Finalize`

    def _leave(self) -> None:
        """Answer each roll call by saying that this rank has exited, until all of them have."""
        while set(self._roll_call(_EXIT)) != {_EXIT}:
            pass
        self._mpi.Request.Waitall(self._notices)

    def _place(self) -> None:
        """Give each rank on a machine its own GPU, and join them by NCCL if all of them can."""
        devices = self.gather(str(current_device()))
        if devices == self._placed_on:
            return
        self._nccl = None
        nccl = current_backend().interconnect()
        if all(self.gather(nccl is not None)):

            def cards_here() -> set[str]:
                return set(self._machine.allgather(nccl.card_address(current_device().index or 0)))

            if len(cards_here()) == 1 and self._machine.size > 1 and nccl.card_count() > 1:
                index = self._machine.rank % nccl.card_count()
                use_device(f"cuda:{index}", tf32=current_device().tf32)
            apart = len(cards_here()) == self._machine.size  # NCCL refuses two ranks on one card
            if all(self.gather(apart and nccl.available())):
                token = self._comm.bcast(nccl.new_token() if self.rank == 0 else None)
                self._nccl = nccl.Ring(current_device().index or 0, self.count, token, self.rank)
        self._placed_on = self.gather(str(current_device()))


def _buckets(arrays: Sequence[Array]) -> Iterator[list[int]]:
    """Positions of arrays of one type that together fill about one bucket."""
    for dtype in (np.float32, np.float64):
        bucket: list[int] = []
        size = 0
        for position, array in enumerate(arrays):
            if array.dtype == dtype:
                if bucket and size + array.size > BUCKET:
                    yield bucket
                    bucket, size = [], 0
                bucket.append(position)
                size += array.size
        if bucket:
            yield bucket


def ranks_for(distributed: bool) -> Ranks:
    return world() if checked_argument("distributed", distributed, bool) else ALONE


def rank() -> int:
    """Give this process's number in its MPI job, counted from 0. Outside a job it is 0.

    If this process has made no distributed call yet, this call joins the job and waits for the
    other ranks. So every rank must call it.
    """
    if launched_count() == 1 and "mpi4py.MPI" not in sys.modules and "PMIX_RANK" not in os.environ:
        return 0
    return ranks_for(distributed=True).rank

"""Spreading work over cores.

NumPy lets go of the interpreter lock inside its loops, so Python threads that each use a
single-threaded BLAS keep every core busy, and not only during matrix products.
"""

from __future__ import annotations

import contextvars
import itertools
import math
import numbers
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, partial
from queue import SimpleQueue
from typing import NamedTuple, TypeVar

from mindlayers._errors import SettingError
from mindlayers._host.blas import BlasLimit, ThreadLimit, held_limit

T = TypeVar("T")
R = TypeVar("R")

_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))

_chosen: int | None = None


class _Local(threading.local):
    working = False
    blas_limit: ThreadLimit | None = None


_local = _Local()


def set_threads(count: int | None) -> None:
    """Set how many cores the CPU back end uses. `None` restores the default.

    The default is the smallest of `OMP_NUM_THREADS`, the process's CPU affinity and its container's
    quota.
    """
    global _chosen
    whole = isinstance(count, numbers.Integral) and not isinstance(count, bool)
    if count is not None and (not whole or count < 1):
        raise SettingError(f"expected a thread count of at least 1, or None, found {count!r}")
    _chosen = None if count is None else int(count)


def get_threads() -> int:
    """How many cores the CPU back end uses."""
    return _chosen or _default_threads()


def among_threads() -> bool:
    """Whether this code is work of `run_parallel`, with other threads busy beside it."""
    return _local.working


def available_threads() -> int:
    """How many threads `run_parallel` would use if it were called here: 1 inside its work."""
    return 1 if _local.working else _chosen or _default_threads()


def split_evenly(length: int, parts: int) -> list[slice]:
    """Cut `range(length)` into at most `parts` slices that differ in length by 1 at most."""
    parts = min(parts, length)
    return [slice(length * i // parts, length * (i + 1) // parts) for i in range(parts)]


def run_parallel(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """`[work(item) for item in items]`, over the cores, with a single-threaded BLAS.

    The work sees the caller's context variables. A nested call runs in its own thread alone.
    """
    count = min(available_threads(), len(items))
    if count <= 1:
        with limited_blas():
            return [work(item) for item in items]
    with single_blas():
        return _share(work, items, count, _limit_own_blas)


def run_in_threads(work: Callable[[T], R], items: Sequence[T], most_threads: int) -> list[R]:
    """Like `run_parallel`, on at most `most_threads`, for work that multiplies no matrices.

    It sets no limit on BLAS, which spares the search for the libraries on first use.
    """
    count = min(available_threads(), len(items), most_threads)
    return [work(item) for item in items] if count <= 1 else _share(work, items, count, None)


def _limit_own_blas() -> None:
    """Keep a helper's BLAS to one thread for good, in libraries with a limit for each thread."""
    if _local.blas_limit is None:
        _local.blas_limit = ThreadLimit(1)
        _local.blas_limit.__enter__()


def _share(
    work: Callable[[T], R], items: Sequence[T], count: int, prepare: Callable[[], None] | None
) -> list[R]:
    """Work through the items on this thread and `count - 1` helpers, which call `prepare` first."""
    results: dict[int, R] = {}
    errors: dict[int, BaseException] = {}
    tickets = itertools.count()

    def take_items(prepare: Callable[[], None] | None = None) -> None:
        index = -1
        try:
            _local.working = True
            if prepare is not None:
                prepare()
            while not errors and (index := next(tickets)) < len(items):
                results[index] = work(items[index])
        except BaseException as error:
            errors[index if isinstance(error, Exception) else -1] = error  # Ctrl-C comes first
        finally:
            _local.working = False

    turns = [threading.RLock() for _ in range(count - 1)]
    try:
        _helpers.offer(partial(take_items, prepare), turns)
        take_items()
        _wait_for(turns)
    except BaseException as interrupt:  # no helper may go on writing after Ctrl-C is raised
        errors[-1] = interrupt
        _wait_for(turns)
    if errors:
        raise errors[min(errors)]
    return [results.pop(index) for index in range(len(items))]


def _wait_for(turns: list[threading.RLock]) -> None:
    """Wait for the helpers that are at work, and turn away those that have not begun."""
    for turn in turns:
        turn.acquire()


def limited_blas() -> AbstractContextManager[None]:
    """A block in which BLAS uses at most `get_threads()` threads. BLAS itself ignores quotas."""
    threads = get_threads()
    settled = threads in (_blas_default(), held_limit()) or among_threads()
    return nullcontext() if settled else BlasLimit(threads)


def single_blas() -> AbstractContextManager[None]:
    """A block in which BLAS keeps to the calling thread."""
    return nullcontext() if held_limit() == 1 or among_threads() else BlasLimit(1)


@cache
def _blas_default() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(cores or 1, int(asked)) if asked.isdecimal() and int(asked) else cores or 1


@cache
def _default_threads() -> int:
    return min(_blas_default(), container_quota() or _blas_default())


def container_quota(root: str = "/sys/fs/cgroup") -> int | None:
    """The cores that a control group allows, of either version, or None without a limit."""
    for names in _QUOTA_FILES:
        try:
            words: list[str] = []
            for name in names:
                with open(os.path.join(root, name), encoding="ascii") as file:
                    words += file.read().split()
            quota, period = map(int, words)
        except (OSError, ValueError):
            continue
        if quota > 0 and period > 0:
            return math.ceil(quota / period)
    return None


class _Job(NamedTuple):
    turn: threading.RLock
    context: contextvars.Context
    work: Callable[[], None]

    def run(self) -> None:
        if self.turn.acquire(blocking=False):
            try:
                self.context.run(self.work)
            finally:
                self.turn.release()


class _Helpers:
    """The threads that all callers share. A queue and bare locks hand over faster than futures."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.jobs: SimpleQueue[_Job] = SimpleQueue()
        self.count = 0

    def offer(self, work: Callable[[], None], turns: list[threading.RLock]) -> None:
        """Offer `work` to one helper for each lock, which it holds for as long as it works."""
        if self.count < len(turns):
            self._grow(len(turns))
        for turn in turns[: self.count]:
            self.jobs.put(_Job(turn, contextvars.copy_context(), work))

    def _grow(self, count: int) -> None:
        with self.lock, suppress(RuntimeError):  # no thread starts while Python shuts down
            while self.count < count:
                threading.Thread(target=self._serve, name="mindlayers", daemon=True).start()
                self.count += 1

    def _serve(self) -> None:
        while True:
            self.jobs.get().run()


def _start_afresh() -> None:
    """Reset the pool in a forked child, which has none of its parent's threads."""
    global _helpers
    _helpers = _Helpers()
    _blas_default.cache_clear()
    _default_threads.cache_clear()


_helpers = _Helpers()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)

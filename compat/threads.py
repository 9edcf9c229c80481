"""Spreading work over cores.

NumPy lets go of the interpreter lock inside its loops, so Python threads that each use a
single-threaded BLAS keep every core busy, and not only during matrix products.
"""

import contextvars
import itertools
import math
import numbers
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

from mindlayers._errors import SettingError

T = TypeVar("T")
R = TypeVar("R")

_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))

_chosen: int | None = None
_local = threading.local()


def set_threads(count: int | None) -> None:
    """Set how many cores the CPU back end uses. `None` restores the default.

    The default is the least of `OMP_NUM_THREADS`, the process's CPU affinity and its container's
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


def available_threads() -> int:
    """How many threads `run_parallel` would use if it were called here: 1 inside its work."""
    return 1 if getattr(_local, "working", False) else get_threads()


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
        with nullcontext() if getattr(_local, "working", False) else limited_blas():
            return [work(item) for item in items]
    results: dict[int, R] = {}
    errors: dict[int, BaseException] = {}
    tickets = itertools.count()

    def take_items() -> None:
        _local.working = True
        try:
            while not errors and (index := next(tickets)) < len(items):
                try:
                    results[index] = work(items[index])
                except BaseException as error:
                    errors[index] = error
        finally:
            _local.working = False

    with single_blas():
        helpers = _shared.start(take_items, count - 1)
        take_items()
        for helper in helpers:
            # A helper still queued behind another caller's work has nothing left to do.
            if not helper.cancel():
                helper.result()
    if errors:
        raise errors[min(errors)]
    return [results.pop(index) for index in range(len(items))]


def limited_blas() -> AbstractContextManager[None]:
    """A block in which BLAS keeps to `get_threads()`: it knows of no setting or quota itself."""
    threads = get_threads()
    return nullcontext() if threads == _blas_default() else _shared.blas_limit(threads)


def single_blas() -> AbstractContextManager[None]:
    """A block in which BLAS keeps to the calling thread."""
    return _shared.blas_limit(1)


@cache
def _blas_default() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    return min(cores or 1, int(asked)) if asked.isdecimal() and int(asked) else cores or 1


@cache
def _default_threads() -> int:
    return min(_blas_default(), container_quota("/sys/fs/cgroup") or _blas_default())


def container_quota(root: str) -> int | None:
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


@cache
def _blas_libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


class _Shared:
    """The helper threads and the BLAS setting, which all callers in a process have in common."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.pool: Any = None
        self.pool_size = 0
        self.limits: list[int] = []
        self.original: list[tuple[Any, int]] = []

    def start(self, job: Callable[[], None], count: int) -> list[Any]:
        with self.lock:
            try:
                if count > self.pool_size:
                    from concurrent.futures import ThreadPoolExecutor

                    self.pool, self.pool_size = ThreadPoolExecutor(count, "mindlayers"), count
                return [self.pool.submit(contextvars.copy_context().run, job) for _ in range(count)]
            except RuntimeError:  # no thread starts once the interpreter is shutting down
                return []

    @contextmanager
    def blas_limit(self, threads: int) -> Iterator[None]:
        """The lowest limit of all open blocks holds, and the last to close restores BLAS."""
        with self.lock:
            if not self.limits:
                self.original = [(library, library.num_threads) for library in _blas_libraries()]
            self.limits.append(threads)
            self.apply_limits()
        try:
            yield
        finally:
            with self.lock:
                self.limits.remove(threads)
                self.apply_limits()

    def apply_limits(self) -> None:
        for library, threads in self.original:
            library.set_num_threads(min(self.limits, default=threads))


def _start_afresh() -> None:
    """A forked child has none of its parent's threads, and may be given other cores."""
    global _shared
    inherited, _shared = _shared, _Shared()
    if inherited.limits:
        for library, threads in inherited.original:
            library.set_num_threads(threads)
    _blas_default.cache_clear()
    _default_threads.cache_clear()


_shared = _Shared()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)

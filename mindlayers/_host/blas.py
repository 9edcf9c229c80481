"""Limiting the threads of the process's BLAS for the length of a block."""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from mindlayers._context.blocks import Block


class _Library(NamedTuple):
    get_threads: Callable[[], int]
    set_threads: Callable[[int], object]


class _Libraries(NamedTuple):
    """The BLAS libraries, grouped by whether a limit holds for one thread or the whole process."""

    process_wide: list[_Library]
    per_thread: list[_Library]


class ThreadLimit(Block):
    """Limits the libraries that keep a separate limit for each thread, such as MKL."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.before = [(library, library.get_threads()) for library in _libraries().per_thread]

    def __enter__(self) -> None:
        for library, _ in self.before:
            library.set_threads(self.threads)

    def _undo(self) -> None:
        for library, threads in self.before:
            library.set_threads(threads)


class BlasLimit(ThreadLimit):
    """Limits every library. The lowest limit of all open blocks holds until the last one ends."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.holds, self.holder, self.outer = _holds, threading.get_ident(), held_limit()

    def __enter__(self) -> None:
        super().__enter__()
        self.holds.set(self.holder, min(self.threads, self.outer or self.threads))

    def _undo(self) -> None:
        self.holds.set(self.holder, self.outer)
        super()._undo()


def held_limit() -> int | None:
    """The limit of the `BlasLimit` blocks that this thread is inside, if any."""
    return _holds.limits.get(threading.get_ident())


class _Holds:
    """Each thread's limit on the process-wide libraries, and what those were set to before."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.limits: dict[int, int] = {}
        self.before: list[tuple[_Library, int]] = []

    def set(self, holder: int, limit: int | None) -> None:
        with self.lock:
            if not self.before:
                self.before = [(each, each.get_threads()) for each in _libraries().process_wide]
            if limit is None:
                self.limits.pop(holder, None)
            else:
                self.limits[holder] = limit
            for library, threads in self.before:
                library.set_threads(min(self.limits.values(), default=threads))
            if not self.limits:
                self.before = []


@cache
def _libraries() -> _Libraries:
    from threadpoolctl import ThreadpoolController

    found = _Libraries([], [])
    for blas in ThreadpoolController().select(user_api="blas").lib_controllers:
        openblas = blas.internal_api == "openblas"
        if openblas and blas.threading_layer != "openmp":
            found.process_wide.append(_own_switches(blas))
        else:
            local = openblas or "MKL_Set_Num_Threads_Local" in getattr(blas, "check_symbols", ())
            kind = found.per_thread if local else found.process_wide
            kind.append(_Library(blas.get_num_threads, blas.set_num_threads))
    if sys.platform == "darwin":
        found.per_thread.extend(_accelerate())
    return found


def _accelerate() -> list[_Library]:
    """Apple's BLAS, which threadpoolctl cannot limit. It uses either one thread or every core."""
    try:
        blas = ctypes.CDLL("/System/Library/Frameworks/Accelerate.framework/Accelerate")
        is_single, set_single = blas.BLASGetThreading, blas.BLASSetThreading
    except (OSError, AttributeError):  # the switch came with macOS 15
        return []
    cores = os.cpu_count() or 1
    return [_Library(lambda: 1 if is_single() else cores, lambda n: set_single(int(n < cores)))]


def _own_switches(openblas: Any) -> _Library:
    """threadpoolctl 3.8 would ignore every thread but the first to set a limit."""
    for name in openblas.check_symbols:
        if "get_num_threads" in name and hasattr(openblas.dynlib, name):
            setter = getattr(openblas.dynlib, name.replace("_get_", "_set_"))
            return _Library(getattr(openblas.dynlib, name), setter)
    return _Library(openblas.get_num_threads, openblas.set_num_threads)


def _start_afresh() -> None:
    """Reset the limits in a forked child, which lacks the threads that would have ended them."""
    global _holds
    inherited, _holds = _holds, _Holds()
    for library, threads in inherited.before:
        library.set_threads(threads)


_holds = _Holds()
if hasattr(os, "register_at_fork"):
    # OpenBLAS takes a lock to set its limit, which a child forked just then would wait on for ever.
    os.register_at_fork(
        before=lambda: _holds.lock.acquire(),
        after_in_parent=lambda: _holds.lock.release(),
        after_in_child=_start_afresh,
    )

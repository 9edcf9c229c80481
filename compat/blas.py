"""Limiting the threads of the process's BLAS for the length of a block."""

import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple


class _Library(NamedTuple):
    get_threads: Callable[[], int]
    set_threads: Callable[[int], object]


class _Libraries(NamedTuple):
    """By how far a limit reaches."""

    process_wide: list[_Library]
    per_thread: list[_Library]


class ThreadLimit:
    """For the libraries that keep a limit for each thread, such as MKL."""

    def __init__(self, threads: int) -> None:
        self.threads = threads

    def __enter__(self) -> None:
        self.before = [(library, library.get_threads()) for library in _libraries().per_thread]
        for library, _ in self.before:
            library.set_threads(self.threads)

    def __exit__(self, *_: object) -> None:
        for library, threads in self.before:
            library.set_threads(threads)


class BlasLimit(ThreadLimit):
    """For every library. The lowest limit of all open blocks holds, and the last one restores."""

    def __enter__(self) -> None:
        super().__enter__()
        self.blocks = _blocks
        self.blocks.open(self.threads)

    def __exit__(self, *_: object) -> None:
        self.blocks.close(self.threads)
        super().__exit__()


class _OpenBlocks:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.limits: list[int] = []
        self.before: list[tuple[_Library, int]] = []

    def open(self, limit: int) -> None:
        with self.lock:
            if not self.limits:
                self.before = [(each, each.get_threads()) for each in _libraries().process_wide]
            self.limits.append(limit)
            self.apply(self.limits)

    def close(self, limit: int) -> None:
        with self.lock:
            self.limits.remove(limit)
            self.apply(self.limits)

    def apply(self, limits: list[int]) -> None:
        for library, threads in self.before:
            library.set_threads(min(limits, default=threads))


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
    return found


def _own_switches(openblas: Any) -> _Library:
    """threadpoolctl 3.8 would ignore every thread but the first to set a limit."""
    for name in openblas.check_symbols:
        if "get_num_threads" in name and hasattr(openblas.dynlib, name):
            setter = getattr(openblas.dynlib, name.replace("_get_", "_set_"))
            return _Library(getattr(openblas.dynlib, name), setter)
    return _Library(openblas.get_num_threads, openblas.set_num_threads)


def _start_afresh() -> None:
    """In a forked child, the threads that would have closed the open blocks are gone."""
    global _blocks
    inherited, _blocks = _blocks, _OpenBlocks()
    if inherited.limits:
        inherited.apply([])


_blocks = _OpenBlocks()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)

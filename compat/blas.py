"""Limiting the threads of the process's BLAS for the length of a block."""

import os
import threading
from functools import cache
from typing import Any


class BlasLimit:
    """The lowest limit of all open blocks holds, and the last to close restores BLAS."""

    def __init__(self, threads: int) -> None:
        self.threads, self.blocks = threads, _blocks

    def __enter__(self) -> None:
        with self.blocks.lock:
            if not self.blocks.limits:
                self.blocks.original = [(library, library.num_threads) for library in _libraries()]
            self.blocks.limits.append(self.threads)
            self.blocks.apply()

    def __exit__(self, *_: object) -> None:
        with self.blocks.lock:
            self.blocks.limits.remove(self.threads)
            self.blocks.apply()


class _OpenBlocks:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.limits: list[int] = []
        self.in_force: int | None = None
        self.original: list[tuple[Any, int]] = []

    def apply(self) -> None:
        limit = min(self.limits, default=None)
        if limit != self.in_force:
            self.in_force = limit
            for library, threads in self.original:
                _set_threads(library, limit or threads)


def _set_threads(library: Any, threads: int) -> None:
    library.set_num_threads(threads)
    # threadpoolctl 3.8 ignores every other thread until the one that set a limit lets go.
    if hasattr(library, "clear_controlling_thread"):
        library.clear_controlling_thread()


@cache
def _libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _start_afresh() -> None:
    """In a forked child, the threads that would have closed the open blocks are gone."""
    global _blocks
    inherited, _blocks = _blocks, _OpenBlocks()
    if inherited.limits:
        for library, threads in inherited.original:
            _set_threads(library, threads)


_blocks = _OpenBlocks()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)

"""Optional reference counts, with which a program can free memory at a moment it chooses."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

from mindlayers._errors import FreedError

_trackers: list[list[tuple[weakref.ref[Counted], str]]] = []


class Counted:
    """An object whose arrays can be freed by hand: a layer or a parameter.

    Each `add_ref` counts as one reference, and so does each living layer that owns the object. An
    object without owners has one reference instead, which belongs to the code that created it.
    Owners are held by weak references, and garbage-collecting one does not free its parts.
    """

    _holds = 0
    _creator = 1
    _freed_at: str | None = None
    _owners: dict[int, weakref.ref[object]]

    def _start_counting(self) -> None:
        self.__dict__["_owners"] = {}
        for tracker in _trackers:
            tracker.append((weakref.ref(self), _caller()))

    def _owned(self) -> Iterable[Counted]:
        return ()

    def _drop_arrays(self) -> None:
        raise NotImplementedError

    def _describe(self) -> str:
        return type(self).__name__

    def _own_bytes(self) -> int:
        return 0

    @property
    def ref_count(self) -> int:
        """The number of references that keep this object's arrays; 0 once it is freed."""
        if self._freed_at is not None:
            return 0
        owners = sum(owner() is not None for owner in self._owners.values())
        return self._holds + max(owners, self._creator)

    def add_ref(self) -> Self:
        """Take a reference, which keeps this object when its owners are freed."""
        self._check_alive()
        self._holds += 1
        return self

    def free_ref(self) -> None:
        """Drop a reference. The last one frees the arrays, and any parts that nothing else holds.

        An extra call does nothing, so it cannot free a part that a layer still needs.
        """
        if self._freed_at is not None:
            return
        if self._holds:
            self._holds -= 1
        elif not self._has_owner():
            self._creator = 0
        _free_unreferenced([self])

    def __enter__(self) -> Self:
        self._check_alive()
        return self

    def __exit__(self, *exception: object) -> None:
        self.free_ref()

    def _check_alive(self) -> None:
        if self._freed_at is not None:
            raise FreedError(
                f"{self._describe()} was freed at {self._freed_at}; "
                "call add_ref() on a part that must outlive its owner"
            )

    def _has_owner(self) -> bool:
        return any(owner() is not None for owner in self._owners.values())

    def _add_owner(self, owner: object) -> None:
        self._check_alive()
        owners = self._owners
        # Dead owners are removed only at powers of two, which keeps the average cost constant.
        if len(owners) > 8 and len(owners).bit_count() == 1:
            for key in [key for key, known in owners.items() if known() is None]:
                del owners[key]
        owners[id(owner)] = weakref.ref(owner)
        self.__dict__["_creator"] = 1


def _free_unreferenced(candidates: list[Counted]) -> None:
    site = _caller()
    while candidates:
        item = candidates.pop()
        if item._freed_at or item._holds or item._creator or item._has_owner():
            continue
        for part in item._owned():
            part._owners.pop(id(item), None)
            if not part._has_owner():
                part._creator = 0
                candidates.append(part)
        item._freed_at = site
        item._drop_arrays()


def caller_level() -> int:
    """The `stacklevel` that makes the caller's warning point at the user's code."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("mindlayers."):
        frame, level = frame.f_back, level + 1
    return level


def _caller() -> str:
    frame = sys._getframe(caller_level() - 1)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


class Leak(NamedTuple):
    what: str
    bytes: int
    created_at: str


class LeakReport:
    """The layers and parameters that outlived a `track_leaks` block. It is false if none did."""

    def __init__(self) -> None:
        self._leaks: list[Leak] = []

    @property
    def bytes(self) -> int:
        """The memory that the surviving parameters hold."""
        return sum(leak.bytes for leak in self._leaks)

    def __len__(self) -> int:
        return len(self._leaks)

    def __iter__(self) -> Iterator[Leak]:
        return iter(self._leaks)

    def __repr__(self) -> str:
        if not self._leaks:
            return "no leaks"
        rows = (f"  {what}, {size:,} bytes, created at {site}" for what, size, site in self)
        return "\n".join([f"{len(self)} still alive, holding {self.bytes:,} bytes:", *rows])


@contextmanager
def track_leaks() -> Iterator[LeakReport]:
    """Report the layers and parameters that were made in the block and are still alive after it.

    >>> import mindlayers as ml
    >>> with ml.track_leaks() as report:
    ...     layer = ml.layers.Linear(2, 3)
    >>> len(report), report.bytes
    (3, 36)
    """
    report = LeakReport()
    created: list[tuple[weakref.ref[Counted], str]] = []
    _trackers.append(created)
    try:
        yield report
    finally:
        _trackers[:] = [tracker for tracker in _trackers if tracker is not created]
        gc.collect()
        for reference, site in created:
            item = reference()
            if item is not None and item._freed_at is None:
                report._leaks.append(Leak(item._describe(), item._own_bytes(), site))

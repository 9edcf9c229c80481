"""Checks indices that are already on the card. A kernel flags a bad one, and the next read raises.

Each thread keeps its own flag, so that one request's bad input cannot fail another's.
"""

import functools
import operator
import threading
from typing import Any, NamedTuple

import cupy
import numpy as np

from mindlayers._backends.base import IndexRange, Locate
from mindlayers._backends.cuda import recording
from mindlayers._backends.cuda.memory import from_own_pool
from mindlayers._backends.cuda.overrides.indices import flag_bad_index
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context


class _Check(NamedTuple):
    """What is needed to raise the error later."""

    allowed: IndexRange
    dtype: np.dtype[Any]
    op: str | None
    layer: str | None
    path: tuple[str, ...]


class Pending:
    """Checks that share one flag: those of a graph, or those outside graphs since the last read."""

    def __init__(self, is_plain: bool = False) -> None:
        with from_own_pool():
            self.fault = cupy.zeros(2, np.int64)  # the check's number, and the value it found
        self.numbers: dict[_Check, int] = {}
        self.is_plain = is_plain


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.unread: dict[int, list[Pending]] = {}  # by card


_thread = _PerThread()


def queue_check(k: Context, indices: Array, allowed: IndexRange, locate: Locate | None) -> None:
    if (notes := recording.current()) is None:
        unread = _thread.unread.get(indices.data.device_id, ())
        pending = next((each for each in unread if each.is_plain), None) or Pending(is_plain=True)
    elif id(indices) in notes.from_host:
        notes.host_checks.append((notes.from_host[id(indices)], allowed))
        return
    else:
        pending = notes.faults
    place = allowed.error(0)
    if locate is not None:
        locate(place)
    check = _Check(allowed, indices.dtype, place._op, place._layer, place._layer_path)
    number = pending.numbers.setdefault(check, len(pending.numbers) + 1)
    if notes is None:
        expect(pending)
    flag_bad_index(k, indices, pending.fault, allowed, number)


def expect(pending: Pending) -> None:
    """Make this thread's next read look at the outcome of these queued checks."""
    if pending.numbers:
        unread = _thread.unread.setdefault(pending.fault.data.device_id, [])
        if pending not in unread:
            unread.append(pending)


def flag(card: int) -> Array | None:
    if (notes := recording.current()) is not None:  # a graph can follow no flag but its own
        return notes.faults.fault[:1] if notes.faults.numbers else None
    flags = [pending.fault[:1] for pending in _thread.unread.get(card, ())]
    return functools.reduce(operator.or_, flags) if flags else None


def raise_flagged(card: int) -> None:
    """Wait for the queued checks, and raise the error of the first that failed."""
    failed = []
    for pending in _thread.unread.pop(card, ()):
        number, found = pending.fault.get()
        if number:
            pending.fault.fill(0)  # a graph uses its flag again
            failed.append((list(pending.numbers)[number - 1], found))
    if failed:
        check, found = failed[0]
        error = check.allowed.error(int(found.astype(check.dtype)))
        error._op, error._layer, error._layer_path = check.op, check.layer, check.path
        raise error

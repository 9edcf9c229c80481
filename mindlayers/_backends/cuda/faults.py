"""Bad indices that were made on the device: a kernel flags them, and the next read raises.

Each thread keeps its own flag, so that one request's bad input cannot fail another's.
"""

import threading
from typing import Any, NamedTuple

import cupy
import numpy as np

from mindlayers._backends.base import IndexRange, Locate
from mindlayers._backends.cuda.launch import each_element, launch, packed
from mindlayers._backends.cuda.memory import from_own_pool
from mindlayers._dtypes import Array


class _Check(NamedTuple):
    """All that it takes to make the error later."""

    allowed: IndexRange
    dtype: np.dtype[Any]
    op: str | None
    layer: str | None
    path: tuple[str, ...]


class _Pending:
    """The checks that have been queued on one card since its last read."""

    def __init__(self) -> None:
        with from_own_pool():
            self.fault = cupy.zeros(2, np.int64)  # the check's number, and the value it found
        self.numbers: dict[_Check, int] = {}


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.pending: dict[int, _Pending] = {}


_thread = _PerThread()


def queue_check(indices: Array, allowed: IndexRange, locate: Locate | None) -> None:
    place = allowed.error(0)
    if locate is not None:
        locate(place)
    check = _Check(allowed, indices.dtype, place._op, place._layer, place._layer_path)
    card = indices.device.id
    pending = _thread.pending.get(card) or _thread.pending.setdefault(card, _Pending())
    number = pending.numbers.setdefault(check, len(pending.numbers) + 1)
    limits = map(np.int64, (allowed.low, allowed.high, allowed.ignored or 0, number))
    arguments = packed(indices), pending.fault, indices.size, *limits, allowed.ignored is not None
    launch("indices.cu:check_indices", each_element(indices.size), *arguments, Id=indices.dtype)


def flag(card: int) -> Array | None:
    pending = _thread.pending.get(card)
    return None if pending is None else pending.fault[:1]


def raise_flagged(card: int) -> None:
    """Wait for the queued checks, and raise the error of the first that failed."""
    pending = _thread.pending.pop(card, None)
    if pending is None:
        return
    number, found = pending.fault.get()
    if number:
        check = list(pending.numbers)[number - 1]
        error = check.allowed.error(int(found.astype(check.dtype)))
        error._op, error._layer, error._layer_path = check.op, check.layer, check.path
        raise error

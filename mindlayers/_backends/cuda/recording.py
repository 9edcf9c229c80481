"""What kernels need to know while their launches are recorded as a graph.

A graph keeps addresses and arguments as they were, and runs none of the host's code again.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from mindlayers._backends.base import IndexRange
from mindlayers._dtypes import Array


class Unrecordable(Exception):
    """This work would be wrong if a graph repeated it, so it needs ordinary launches."""


@dataclass
class Recording:
    from_host: dict[int, int]  # the position of each input that comes from the host, by its id
    step: int | None  # the training step whose noise is drawn
    step_on_card: Array  # each replay writes its own step here
    faults: Any  # where the graph flags bad indices that it has made itself
    numbers: Sequence[float]  # those that may differ at each replay, in the order of their use
    numbers_on_card: Array  # each replay writes its own here
    numbers_read: int = 0
    draws_noise: bool = False
    host_checks: list[tuple[int, IndexRange]] = field(default_factory=list)  # of those inputs
    kept: list[Any] = field(default_factory=list)


class _PerThread(threading.local):
    recording: Recording | None = None


_thread = _PerThread()


def current() -> Recording | None:
    return _thread.recording


@contextmanager
def into(recording: Recording) -> Iterator[None]:
    _thread.recording = recording
    try:
        yield
    finally:
        _thread.recording = None


def refuse(what: str) -> None:
    """End the recording, if there is one, because it cannot hold what is about to happen."""
    if _thread.recording is not None:
        raise Unrecordable(f"a graph cannot repeat {what}")


def keep(array: Array) -> Array:
    """Have the graph, if there is one, keep alive an array that a cache may drop."""
    if _thread.recording is not None:
        _thread.recording.kept.append(array)
    return array


def number_on_card(value: float) -> Array | None:
    """Where recorded work has to read its next number from. None means that it may use `value`.

    Call `count_number` once the work that reads it is queued.
    """
    if (recording := _thread.recording) is None:
        return None
    position = recording.numbers_read
    if value not in recording.numbers[position : position + 1]:
        refuse("a number that it was not told of")
    return recording.numbers_on_card[position]


def count_number() -> None:
    if _thread.recording is not None:
        _thread.recording.numbers_read += 1


def step_on_card(step: int) -> Array | None:
    """Where a recorded draw has to read its step from. None means that it may use `step`."""
    if (recording := _thread.recording) is None:
        return None
    if step != recording.step:
        refuse("noise from outside a training step")
    recording.draws_noise = True
    return recording.step_on_card

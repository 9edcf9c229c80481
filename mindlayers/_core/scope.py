"""What is in force for the code now running. Each thread and task has its own."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from mindlayers._core.symbolic import Tracer
    from mindlayers._core.tape import Tape

T = TypeVar("T")


class Running(NamedTuple):
    """The layers that are running, and the precisions of the innermost."""

    chosen: str | None  # set on it or on a layer around it; its children inherit this
    compute: str | None  # the chosen one, or else that of its weights
    layers: tuple[Any, ...]  # outermost first


tape: ContextVar[Tape | None] = ContextVar("tape", default=None)
tracer: ContextVar[Tracer | None] = ContextVar("tracer", default=None)
running: ContextVar[Running | None] = ContextVar("running", default=None)


@contextmanager
def using(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def is_training() -> bool:
    """Whether this code runs under `Tape(training=True)`. Dropout and batch norm ask it."""
    mode = tracer.get() or tape.get()
    return mode is not None and mode.training


class Changes:
    """Counts changes anywhere in the process, so that a cache can see at once that it is fresh."""

    values = 0  # any weight, precision or frozen flag
    precisions = 0

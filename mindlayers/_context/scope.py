"""Context variables for the open tape, the trace and the running layers, per thread or task."""

from __future__ import annotations

import weakref
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from mindlayers._context.blocks import Setting
from mindlayers._context.padding import Padding


@dataclass(slots=True)
class Narrowing:
    """How one outermost call of a layer treats 16-bit precisions; see `narrowing.py`."""

    off: bool = False  # this call repeats one that overflowed, so it computes in float32
    spared: bool = False  # some value has stayed float32, although its layer has 16 bits


class Running(NamedTuple):
    """The layers that are running, and the precisions of the innermost."""

    chosen: str | None  # set on it or on a layer around it; its children inherit this
    compute: str | None  # the chosen one, or else that of its weights
    layers: tuple[Any, ...]  # outermost first
    narrowing: Narrowing
    custom: tuple[Any, ...] = ()  # an `ownership.CustomCall` for each with a user's `forward`


tape: ContextVar[Any] = ContextVar("tape", default=None)  # the innermost open `Tape`
tracer: ContextVar[Any] = ContextVar("tracer", default=None)  # a `Tracer`
# Set while a gradient rule or an op's definition runs. Its ops compute their floats in this type.
rule_dtype: ContextVar[str | None] = ContextVar("rule_dtype", default=None)
running: ContextVar[Running | None] = ContextVar("running", default=None)
# Set while `predict` runs a user's `forward`, whose ops it collects before it computes any.
deferral: ContextVar[Any] = ContextVar("deferral", default=None)
# Set inside `training.keep_dropout()`, where dropout acts although nothing trains.
keeps_dropout: ContextVar[bool] = ContextVar("keeps_dropout", default=False)
# Set while a user's `forward` or a graph runs that could forget the mask of padded sequences.
padding: ContextVar[Padding | None] = ContextVar("padding", default=None)

# The tapes of all threads that have recorded something and not yet given their gradients.
open_tapes: dict[int, weakref.ref[Any]] = {}

using = Setting


def run_deferred_ops() -> None:
    """Compute the ops that `predict` has collected, because something they read may change."""
    if (collected := deferral.get()) is not None:
        collected.catch_up()


def note_unanswered_question() -> None:
    """Note that a user's `forward` has asked a trace for a value, in case it catches the error."""
    if (now := running.get()) is not None and now.custom and now.custom[-1].layer is now.layers[-1]:
        now.custom[-1].is_unanswered = True


def is_training() -> bool:
    """Whether this code runs under `Tape(training=True)`. Dropout and batch norm ask it."""
    mode = tape.get() or tracer.get()
    return mode is not None and bool(mode.training)


class Changes:
    """Counts changes anywhere in the process, so that a cache can see at once that it is fresh."""

    values = 0  # any weight, precision or frozen flag
    precisions = 0

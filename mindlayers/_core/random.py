"""The process's random state: a seed and two counters."""

import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from mindlayers._context import scope
from mindlayers._errors import SettingError
from mindlayers.compat.reference.random import Draw

# Each use of a seed has a key of its own. Saved runs depend on these numbers.
WEIGHTS, NOISE, SHUFFLING = range(3)


@dataclass
class State:
    seed: int
    weights_drawn: int = 0
    step: int = 0  # the number of tapes that have drawn noise


@dataclass
class NoiseStream:
    """The draws of one training step."""

    seed: int
    step: int
    # When this pass sees only a part of the batch: its first row, and how many rows it has.
    first_row: int = 0
    rows: int = 1
    drawn: int = 0


state = State(int.from_bytes(os.urandom(8)))
_SEED_OF_CHANCE = state.seed
_lock = threading.Lock()
_fixed_stream: ContextVar[NoiseStream | None] = ContextVar("fixed_stream", default=None)
# While a program is recorded, this gives a stand-in for each draw that its runs will make.
postponed_draws: ContextVar[Callable[[int], Any] | None] = ContextVar("postponed", default=None)


def chosen_seed() -> int | None:
    """The seed that the program has set, if it has set one."""
    return None if state.seed == _SEED_OF_CHANCE else state.seed


def checked_seed(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) < 2**64:
        raise SettingError(f"expected a seed from 0 to 2**64 - 1, found {value!r}")
    return int(value)


def seed(n: int) -> None:
    """Make initial weights and dropout masks repeatable, and the same on both devices."""
    scope.run_deferred_ops()  # draws that were asked for earlier belong to the old seed
    with _lock:
        state.seed, state.weights_drawn, state.step = checked_seed(n), 0, 0


def next_weight_draw() -> Draw:
    with _lock:
        state.weights_drawn += 1
        return Draw(state.seed, WEIGHTS, 0, state.weights_drawn - 1)


@contextmanager
def unspent_weights() -> Iterator[None]:
    """Weights made in the block are thrown away, and must not shift those made later."""
    drawn = state.weights_drawn
    try:
        yield
    finally:
        state.weights_drawn = drawn


def _next_stream() -> NoiseStream:
    with _lock:
        state.step += 1
        return NoiseStream(state.seed, state.step - 1)


def using_noise(stream: NoiseStream) -> AbstractContextManager[None]:
    """A block whose draws come from `stream`, unless a tape has its own. This makes them repeat."""
    return scope.using(_fixed_stream, stream)


def _current_stream() -> NoiseStream:
    """All draws under one tape share a stream. Any other draw starts a new one."""
    scope.run_deferred_ops()  # they may hold earlier draws
    tape = (innermost := scope.tape.get()) and innermost._chain()[0]
    stream: NoiseStream = (tape and tape._noise) or _fixed_stream.get() or _next_stream()
    if tape is not None:
        tape._noise = stream
    stream.drawn += 1
    return stream


def _draw(stream: NoiseStream, count: int) -> Draw:
    start = count // max(stream.rows, 1) * stream.first_row
    return Draw(stream.seed, NOISE, stream.step, stream.drawn - 1, start)


def next_noise_draw(count: int) -> Draw:
    """The draw for `count` random values that are laid out batch first."""
    stand_in = postponed_draws.get()
    return _draw(_current_stream(), count) if stand_in is None else stand_in(count)


def next_draw_for(shape: tuple[int, ...]) -> Draw:
    """The draw for an array of any shape. All ranks share one whose first axis is not the batch."""
    stream = _current_stream()
    is_batched = bool(shape) and shape[0] % max(stream.rows, 1) == 0
    return _draw(stream, math.prod(shape) if is_batched else 0)

"""Checkpoints: a model's own file, with the run in a section that `mindlayers.load` passes over."""

import os
from collections.abc import Callable
from typing import IO, Annotated, Any, TypeAlias, TypeVar

from mindlayers import _persistence
from mindlayers._core import random
from mindlayers._core.layer import Layer
from mindlayers._errors import FormatError
from mindlayers.serialization.fields import Count, Max, Min
from mindlayers.training._configured import Record, checked_argument, checked_record
from mindlayers.training._optimizer import Optimizer

T = TypeVar("T")
File: TypeAlias = str | os.PathLike[str] | IO[bytes]
Seed: TypeAlias = Annotated[int, Min(0), Max(2**64 - 1)]

SECTION = "training"
_VERSION = 1
_RANDOM = {"seed": Seed, "weights_drawn": Seed, "step": Seed}


def write_run(
    path: File, model: Layer, optimizer: Optimizer, run: Record, *, durable: bool
) -> None:
    """`run` holds a trainer's record as "trainer", or the process's random state as "random"."""
    section = {"version": _VERSION, "optimizer": optimizer._record(), **run}
    _persistence.save(model, path, extras={SECTION: section}, durable=durable)


def read_run(path: File, verify: bool, finish: Callable[[Layer, Optimizer, Record], T]) -> T:
    model, section = _persistence.load_with_extra(path, SECTION, verify=verify)
    try:
        if isinstance(section, dict) and section.get("version", _VERSION) != _VERSION:
            raise FormatError(
                f"{SECTION}.version: expected {_VERSION}, found {section['version']!r:.40}; "
                "a newer mindlayers may read it"
            )
        kind = "trainer" if isinstance(section, dict) and "trainer" in section else "random"
        section = checked_record(section, {"version": Count, "optimizer": Any, kind: Any}, SECTION)
        optimizer = Optimizer._from_record(section["optimizer"], f"{SECTION}.optimizer")
        return finish(model, optimizer, section)
    except FormatError as error:
        name = repr(os.fspath(path)) if isinstance(path, str | os.PathLike) else "the checkpoint"
        raise FormatError(f"cannot resume from {name}: {error}") from None


def save(path: File, model: Layer, optimizer: Optimizer, *, durable: bool = True) -> None:
    """Write the checkpoint of a loop of your own, atomically: model, optimiser and random state.

    `durable=False` skips fsync.
    """
    checked_argument("model", model, Layer)
    checked_argument("optimizer", optimizer, Optimizer)
    state = {name: getattr(random.state, name) for name in _RANDOM}
    write_run(path, model, optimizer, {"random": state}, durable=durable)


def load(path: File, verify: bool = True) -> tuple[Layer, Optimizer]:
    """The model and the optimiser of a checkpoint. The process's random state is restored too."""

    def finish(model: Layer, optimizer: Optimizer, section: Record) -> tuple[Layer, Optimizer]:
        if "trainer" in section:
            from mindlayers.training._trainer import Trainer

            trainer = Trainer._from_section(model, optimizer, section)
            state = {"seed": trainer.seed, "weights_drawn": 0, "step": trainer.step}
        else:
            state = checked_record(section["random"], _RANDOM, f"{SECTION}.random")
        with random._lock:
            vars(random.state).update(state)
        return model, optimizer

    return read_run(path, verify, finish)

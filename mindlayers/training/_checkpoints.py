"""Checkpoints: a model's own file, with the run in a section that `mindlayers.load` passes over."""

import io
import os
from collections.abc import Callable
from functools import partial
from typing import IO, Annotated, Any, TypeAlias, TypeVar

from mindlayers import _persistence
from mindlayers._core import random
from mindlayers._errors import FormatError
from mindlayers._layer.layer import Layer
from mindlayers.serialization.fields import Count, Max, Min
from mindlayers.training._configured import Record, checked_argument, checked_record
from mindlayers.training._lineage import Lineage, Mark
from mindlayers.training._optimizer import Optimizer
from mindlayers.training._upgrade import upgrade_from_version_1

T = TypeVar("T")
File: TypeAlias = str | os.PathLike[str] | IO[bytes]
Seed: TypeAlias = Annotated[int, Min(0), Max(2**64 - 1)]

SECTION = "training"
_VERSION = 2
_RANDOM = {"seed": Seed, "weights_drawn": Seed, "step": Seed}


class _Discard(io.RawIOBase):
    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return memoryview(data).nbytes


def nowhere() -> IO[bytes]:
    """A file that keeps nothing, for finding out whether a run can be saved."""
    return io.BufferedWriter(_Discard())


def write_run(
    path: File, model: Layer, optimizer: Optimizer, run: Record, *, durable: bool
) -> None:
    """Write a checkpoint, whatever the file holds now.

    `run` holds a trainer's record as "trainer", or the process's random state as "random".
    """
    section = {"version": _VERSION, "optimizer": optimizer._record(), **run}
    _persistence.save(model, path, extras={SECTION: section}, durable=durable, overwrite=True)


def read_run(
    path: File, verify: bool, finish: Callable[[Layer, Optimizer, Record, Lineage], T]
) -> T:
    lineage = Lineage()
    lineage.note(path)
    model, section = _persistence.load_with_extra(path, SECTION, verify=verify)
    try:
        version = section.get("version", _VERSION) if isinstance(section, dict) else _VERSION
        if version == 1:
            upgrade_from_version_1(section, model)
        elif version != _VERSION:
            raise FormatError(
                f"{SECTION}.version: expected at most {_VERSION}, found {version!r:.40}; "
                "a newer mindlayers may read it"
            )
        kind = "trainer" if isinstance(section, dict) and "trainer" in section else "random"
        section = checked_record(section, {"version": Count, "optimizer": Any, kind: Any}, SECTION)
        optimizer = Optimizer._from_record(section["optimizer"], f"{SECTION}.optimizer")
        return finish(model, optimizer, section, lineage)
    except FormatError as error:
        name = repr(os.fspath(path)) if isinstance(path, str | os.PathLike) else "the checkpoint"
        raise FormatError(f"cannot resume from {name}: {error}") from None


def save(
    path: File,
    model: Layer,
    optimizer: Optimizer,
    *,
    durable: bool = True,
    overwrite: bool = False,
) -> None:
    """Write the checkpoint of a loop of your own, atomically: model, optimiser and random state.

    A file that holds anything but an earlier state of this run is refused, unless `overwrite` is
    true. `durable=False` skips fsync.
    """
    checked_argument("model", model, Layer)
    checked_argument("optimizer", optimizer, Optimizer)
    state = {name: getattr(random.state, name) for name in _RANDOM}
    write = partial(write_run, model=model, optimizer=optimizer, run={"random": state})
    if not checked_argument("overwrite", overwrite, bool):
        now, hint = Mark(optimizer._origin, optimizer.steps, None), "continue it with training.load"
        optimizer._lineage.check(path, now, partial(write, durable=False), hint)
    write(path, durable=durable)
    optimizer._lineage.note(path)


def load(path: File, verify: bool = True) -> tuple[Layer, Optimizer]:
    """The model and the optimiser of a checkpoint. The process's random state is restored too."""

    def finish(
        model: Layer, optimizer: Optimizer, section: Record, lineage: Lineage
    ) -> tuple[Layer, Optimizer]:
        if "trainer" in section:  # `save` may not replace this file, as it would drop the history
            from mindlayers.training._trainer import Trainer

            trainer = Trainer._from_section(model, optimizer, section, lineage)
            state = {"seed": trainer.seed, "weights_drawn": 0, "step": trainer.step}
        else:
            state = checked_record(section["random"], _RANDOM, f"{SECTION}.random")
            optimizer._lineage.headers = lineage.headers
        with random._lock:
            vars(random.state).update(state)
        return model, optimizer

    return read_run(path, verify, finish)

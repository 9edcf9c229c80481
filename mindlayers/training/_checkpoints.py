"""Writes and reads checkpoints, which are model files with an extra section for the run."""

import io
import os
from collections.abc import Callable
from typing import IO, Any, TypeAlias, TypeVar

from mindlayers._errors import FormatError
from mindlayers._layer.files import load_with_extra
from mindlayers._layer.layer import Layer
from mindlayers._persistence.saving import save
from mindlayers.serialization.fields import Count
from mindlayers.training._configured import Record, checked_record
from mindlayers.training._lineage import Lineage
from mindlayers.training._optimizer import Optimizer
from mindlayers.training._upgrade import upgrade_from_version_1

T = TypeVar("T")
File: TypeAlias = str | os.PathLike[str] | IO[bytes]

SECTION = "training"
_VERSION = 2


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

    `run` holds a trainer's record as "trainer", or the process's random state as "random". A loop
    that has several models or optimisers adds them as "several".
    """
    # Weights are named where they are first met, so further models come before any optimiser.
    several = {"several": run["several"]} if "several" in run else {}
    section = {"version": _VERSION, **several, "optimizer": optimizer._record(), **run}
    save(model, path, extras={SECTION: section}, durable=durable, overwrite=True)


def read_run(
    path: File, verify: bool, finish: Callable[[Layer, Optimizer, Record, Lineage], T]
) -> T:
    lineage = Lineage()
    lineage.note(path)
    model, section = load_with_extra(path, SECTION, verify=verify)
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
        keys: Record = {"version": Count, "optimizer": Any, kind: Any}
        if kind == "random" and isinstance(section, dict) and "several" in section:
            keys["several"] = Any
        section = checked_record(section, keys, SECTION)
        optimizer = Optimizer._from_record(section["optimizer"], f"{SECTION}.optimizer")
        return finish(model, optimizer, section, lineage)
    except FormatError as error:
        name = repr(os.fspath(path)) if isinstance(path, str | os.PathLike) else "the checkpoint"
        raise FormatError(f"cannot resume from {name}: {error}") from None

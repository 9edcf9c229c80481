"""Predictions as files, and on the terminal. Each is written a block of rows at a time."""

import json
import math
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from mindlayers._cli._output import say
from mindlayers._cli.spool import blocks
from mindlayers._errors import SettingError
from mindlayers.serialization.atomic import atomic_write
from mindlayers.serialization.errors import naming_file

Outputs: TypeAlias = dict[str, Any]  # arrays or spools

SUFFIXES = ".npy", ".npz", ".json", ".csv"


def check_fit(outputs: Outputs, path: str) -> None:
    """Refuse a format that cannot hold these outputs."""
    if len(outputs) > 1 and Path(path).suffix.lower() in (".npy", ".csv"):
        raise SettingError(
            f"{path}: the model has the outputs {list(outputs)}, so write .npz or .json"
        )


def write(outputs: Outputs, path: str) -> None:
    suffix, first = Path(path).suffix.lower(), next(iter(outputs.values()))
    with naming_file(path, "written"), atomic_write(path) as file:
        if suffix == ".npy":
            _write_npy(first, file)
        elif suffix == ".npz":
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in outputs.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        _write_npy(array, member)
        else:
            pieces = _json_text(outputs) if suffix == ".json" else _csv_text(first)
            file.writelines(piece.encode() for piece in pieces)


def show(outputs: Outputs, as_json: bool) -> None:
    if as_json:
        sys.stdout.writelines(_json_text(outputs))
        return
    for name, array in outputs.items():
        if len(outputs) > 1:
            say(f"# {name}")
        sys.stdout.writelines(_csv_text(array))


def _with_rows(array: Any) -> Any:
    return array if array.shape else array.reshape(1)


def _write_npy(array: Any, file: IO[bytes]) -> None:
    header = {"descr": array.dtype.str, "fortran_order": False, "shape": array.shape}
    np.lib.format.write_array_header_1_0(file, header)
    file.writelines(block.tobytes() for block in blocks(_with_rows(array)))


def _csv_text(array: Any) -> Iterator[str]:
    for block in blocks(_with_rows(array)):
        numbers = block.astype(int) if block.dtype == bool else block
        rows = numbers.reshape(len(block), math.prod(block.shape[1:])).astype(str).tolist()
        yield "".join(",".join(row) + "\n" for row in rows)


def _json_text(outputs: Outputs) -> Iterator[str]:
    """One output as its nested lists, or several as an object."""
    for position, (name, array) in enumerate(outputs.items()):
        if len(outputs) > 1:
            yield f"{', ' if position else '{'}{json.dumps(name)}: "
        if not array.shape:
            yield json.dumps(_plain(array))
            continue
        for number, block in enumerate(blocks(array)):
            yield (", " if number else "[") + json.dumps(_plain(block))[1:-1]
        yield "]"
    yield "}\n" if len(outputs) > 1 else "\n"


def _plain(array: Any) -> Any:
    """Nested lists for strict JSON, which has no complex numbers, NaN or infinity but as text."""
    values = np.asarray(array)
    unwritable = ~np.isfinite(values) | (values.dtype.kind == "c")
    if not unwritable.any():
        return values.tolist()
    return np.where(unwritable, values.astype(str).astype(object), values.astype(object)).tolist()

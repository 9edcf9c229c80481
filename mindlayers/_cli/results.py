"""Predictions as files, and on the terminal. Each is written a block of rows at a time."""

import json
import math
import os
import re
import sys
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, TypeAlias

import numpy as np

from mindlayers._cli._output import say
from mindlayers._cli.arrays import DAMAGED_NUMPY
from mindlayers._cli.spool import blocks
from mindlayers._errors import SettingError
from mindlayers.serialization.atomic import atomic_write
from mindlayers.serialization.errors import naming_file
from mindlayers.serialization.replacing import occupied

Outputs: TypeAlias = dict[str, Any]  # arrays or spools

SUFFIXES = ".npy", ".npz", ".json", ".csv"


def check_fit(outputs: Outputs, path: str) -> None:
    """Refuse a format that cannot hold these outputs."""
    if len(outputs) > 1 and Path(path).suffix.lower() in (".npy", ".csv"):
        raise SettingError(
            f"{path}: this format holds one array, but the model has the outputs {list(outputs)}; "
            "write .npz or .json"
        )


def check_earlier_result(outputs: Outputs, path: str) -> None:
    """Refuse to replace a file that `write` cannot have made, such as labels or a table."""
    if os.path.isfile(path) and os.path.getsize(path):
        with naming_file(path, "written"):
            if not _could_be_result(outputs, path):
                raise occupied(
                    "it holds something other than earlier results, which would be lost; "
                    "choose another name, or pass --overwrite to replace it"
                )


def _could_be_result(outputs: Outputs, path: str) -> bool:
    """Whether the file holds only numbers, under no other names than those of the outputs.

    Whole numbers are probably labels, so they count only if the model gives whole numbers.
    """
    suffix, kinds = Path(path).suffix.lower(), {"f", *(y.dtype.kind for y in outputs.values())}
    with suppress(*DAMAGED_NUMPY):
        if suffix == ".npy":
            return np.lib.format.open_memmap(path, "r").dtype.kind in kinds
        if suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                return {*archive.namelist()} <= {f"{name}.npy" for name in ("output", *outputs)}
        with open(path, encoding="ascii", newline="") as file:
            text = file.read(1 << 16)
        if suffix == ".json":
            for name in outputs:
                text = text.replace(f"{json.dumps(name)}:", "")
        marks = r'[][{}" ,\n]' if suffix == ".json" else r"[,\n]"
        text = text[: text.rfind(",")] if len(text) == 1 << 16 else text
        if not re.sub(rf"{marks}|[-+\d.ej()]|nan|inf|true|false", "", text):
            return len(kinds) > 1 or bool(re.search("[.en]", text)) or not re.search(r"\d", text)
    return False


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
            yield json.dumps(plain(array))
            continue
        for number, block in enumerate(blocks(array)):
            yield (", " if number else "[") + json.dumps(plain(block))[1:-1]
        yield "]"
    yield "}\n" if len(outputs) > 1 else "\n"


def plain(array: Any) -> Any:
    """An array as nested lists. Complex numbers, NaN and infinity become text, for strict JSON."""
    values = np.asarray(array)
    unwritable = ~np.isfinite(values) | (values.dtype.kind == "c")
    if not unwritable.any():
        return values.tolist()
    return np.where(unwritable, values.astype(str).astype(object), values.astype(object)).tolist()

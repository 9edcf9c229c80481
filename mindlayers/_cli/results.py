"""Predictions as files, and on the terminal."""

import json
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mindlayers._cli._output import say, say_json, say_table
from mindlayers._errors import SettingError
from mindlayers.serialization.atomic import atomic_write
from mindlayers.serialization.errors import naming_file

Outputs: TypeAlias = dict[str, NDArray[Any]]

SUFFIXES = ".npy", ".npz", ".json", ".csv"


def write(outputs: Outputs, path: str) -> None:
    suffix = Path(path).suffix.lower()
    if len(outputs) > 1 and suffix in (".npy", ".csv"):
        raise SettingError(
            f"{path}: the model has the outputs {list(outputs)}, so write .npz or .json"
        )
    with naming_file(path, "written"), atomic_write(path) as file:
        first = next(iter(outputs.values()))
        if suffix == ".npy":
            np.save(file, first)
        elif suffix == ".npz":
            # np.savez would take an output named "file" for its own argument.
            with zipfile.ZipFile(file, "w") as archive:
                for name, array in outputs.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, array)
        elif suffix == ".json":
            file.write(json.dumps(_as_json(outputs)).encode() + b"\n")
        else:
            file.writelines(f"{line}\n".encode() for line in _csv_lines(first))


def show(outputs: Outputs, as_json: bool) -> None:
    if as_json:
        print(json.dumps(_as_json(outputs)))
        return
    for name, array in outputs.items():
        if len(outputs) > 1:
            say(f"# {name}")
        for line in _csv_lines(array):
            print(line)


def show_classes(
    scores: NDArray[Any],
    samples: Sequence[str],
    classes: Sequence[object] | None,
    top: int,
    as_json: bool,
) -> None:
    """The likeliest classes of each sample. Scores are logits, unless they are probabilities."""
    shares = scores.astype(np.float64)
    if not ((shares >= 0).all() and np.allclose(shares.sum(axis=1), 1, atol=1e-2)):
        with np.errstate(invalid="ignore"):
            shares = np.exp(shares - shares.max(axis=1, keepdims=True))
            shares /= shares.sum(axis=1, keepdims=True)
    report = []
    for sample, row in zip(samples, shares):
        best = np.argsort(-row, kind="stable")[:top].tolist()
        names = [str(classes[c]) if classes else None for c in best]
        if as_json:
            found = [
                {"class": c, "name": n, "probability": _plain(row[c])} for c, n in zip(best, names)
            ]
            report.append({"input": sample, "top": found})
        else:
            say(sample)
            say_table(
                [("", f"{row[c]:.1%}", f"class {c}", n or "") for c, n in zip(best, names)], [1]
            )
    if as_json:
        say_json(report)


def _csv_lines(array: NDArray[Any]) -> list[str]:
    numbers = array.astype(int) if array.dtype == bool else np.atleast_1d(array)
    return [",".join(map(str, np.ravel(row))) for row in np.atleast_1d(numbers)]


def _as_json(outputs: Outputs) -> Any:
    plain = {name: _plain(array) for name, array in outputs.items()}
    return next(iter(plain.values())) if len(plain) == 1 else plain


def _plain(array: Any) -> Any:
    """Nested lists for strict JSON, which has no complex numbers, NaN or infinity but as text."""
    values = np.asarray(array)
    unwritable = ~np.isfinite(values) | (values.dtype.kind == "c")
    if not unwritable.any():
        return values.tolist()
    return np.where(unwritable, values.astype(str).astype(object), values.astype(object)).tolist()

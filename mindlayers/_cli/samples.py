"""A model's inputs from files, in the shapes that it takes."""

import inspect
import io
import json
import math
import os
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mindlayers import Graph, Layer, Sequential, Tensor
from mindlayers._cli.pictures import Preprocessing
from mindlayers._cli.tables import TableOptions, read_table
from mindlayers._core.dims import Shape, known
from mindlayers._core.tensor import as_array
from mindlayers._errors import FormatError, InputError, SettingError
from mindlayers.serialization.errors import naming_file

_PICTURE_STARTS = b"\xff\xd8\xff", b"\x89PNG", b"GIF8", b"II*\0", b"MM\0*", b"RIFF"
_NUMPY_STARTS = b"\x93NUMPY", b"PK\x03\x04", b"PK\x05\x06"
_PICTURE_SUFFIXES = {".bmp", ".pbm", ".pgm", ".ppm", ".avif", ".jpg", ".jpeg", ".png"}
# NumPy passes on whatever its header's parser, zipfile or zlib raised.
_DAMAGED_NUMPY = (
    *(ValueError, TypeError, EOFError, OverflowError, RuntimeError, SyntaxError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


class Pictures:
    """Files that are read a batch at a time, and stand for one array."""

    dtype = np.dtype("float32")

    def __init__(self, paths: Sequence[str], steps: Preprocessing) -> None:
        self.paths, self.steps = paths, steps
        self.shape = (len(paths), *steps.read(paths[0]).shape)

    def __getitem__(self, rows: slice) -> Any:
        pictures = [self.steps.read(path) for path in self.paths[rows]]
        for path, picture in zip(self.paths[rows], pictures):
            if picture.shape != self.shape[1:]:
                raise InputError(
                    f"{path}: expected the size of {self.paths[0]}, {self.shape[2:]}, found "
                    f"{picture.shape[1:]}; say --shape to have pictures resized"
                )
        return np.stack(pictures)


def entry_of(model: Layer) -> Layer:
    """The layer that takes the model's inputs."""
    while isinstance(model, Sequential) and len(model):
        model = model[0]
    return model


def _declared_shapes(model: Layer) -> dict[str, Shape | None]:
    """The inputs that the model needs, with their shapes where it tells them."""
    entry = entry_of(model)
    if isinstance(entry, Graph):
        return {name: shape for name, shape, _ in entry.program.inputs}
    named = inspect.signature(entry.forward).parameters.values()
    return {
        p.name: None for p in named if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
    }


def read_inputs(
    model: Layer, paths: Sequence[str], table: TableOptions, sample: Shape | None
) -> tuple[list[Any], dict[str, Any]]:
    """Positional and named inputs. Several files for a model of one input are joined."""
    declared = _declared_shapes(model)
    shapes = [("batch", *sample) if sample else shape for shape in declared.values()] or [None]
    paths = [file for path in paths for file in _files_of(path)]
    if all(map(_is_picture, paths)):
        return [Pictures(paths, _preprocessing(model, shapes[0], sample))], {}
    args: list[Any] = []
    named: dict[str, Any] = {}
    for path in paths:
        shape = shapes[min(len(args), len(shapes) - 1)]
        with naming_file(path, "read"):
            found = _read(
                path, table, _width(shape) or getattr(entry_of(model), "in_features", None)
            )
        if not isinstance(found, dict):
            args.append(_shaped(found, shape))
        elif all(key.startswith("arr_") for key in found) or len(found) == len(declared) == 1:
            args.extend(_shaped(x, shapes[min(len(args), len(shapes) - 1)]) for x in found.values())
        elif repeated := found.keys() & named.keys():
            raise InputError(f"{path}: expected each input once, found {min(repeated)!r} again")
        else:
            named |= {key: _shaped(x, declared.get(key)) for key, x in found.items()}
    for x in args:
        if sample and x.shape[1:] != sample:
            raise InputError(f"--shape: expected samples of {sample}, found an array of {x.shape}")
    if len(declared) == 1 and len(args) == len(paths) > 1:
        if len({x.shape[1:] for x in args}) > 1 or not all(x.ndim for x in args):
            raise InputError(
                f"expected samples of one shape in every file, found {[x.shape for x in args]}"
            )
        args = [
            np.vstack(args) if args[0].ndim == 1 and shapes[0] is None else np.concatenate(args)
        ]
    return args, named


def _preprocessing(model: Layer, shape: Shape | None, sample: Shape | None) -> Preprocessing:
    """What `--shape` says, else the metadata, else what the model's first layer shows."""
    if sample and (len(sample) != 3 or sample[0] not in (1, 3)):
        found = ",".join(map(str, sample))
        raise SettingError(f"--shape: expected 1,HEIGHT,WIDTH or 3,HEIGHT,WIDTH, found {found}")
    if shape is None or len(shape) != 4:
        channels, size = getattr(entry_of(model), "in_channels", 3), None
    else:
        channels, size = shape[1], shape[2:] if known(*shape[2:]) else None
    shown = {"channels": 1 if channels == 1 else 3, "size": size}
    return Preprocessing.from_metadata(model.metadata, shown, shown if sample else {})


def _files_of(path: str) -> list[str]:
    """A folder stands for the pictures in it, at any depth."""
    if not os.path.isdir(path):
        return [path]
    files = (str(file) for file in sorted(Path(path).rglob("[!.]*")) if file.is_file())
    if pictures := list(filter(_is_picture, files)):
        return pictures
    raise FormatError(f"{path}: expected a folder of pictures, found none in it")


def _start_of(path: str) -> bytes:
    """The first bytes of a regular file. A pipe can be read only once, so it gives none."""
    if not os.path.isfile(path):
        return b""
    with naming_file(path, "read"), open(path, "rb") as file:
        return file.read(8)


def _is_picture(path: str) -> bool:
    return (
        _start_of(path).startswith(_PICTURE_STARTS)
        or Path(path).suffix.lower() in _PICTURE_SUFFIXES
    )


def _width(shape: Shape | None) -> int | None:
    return math.prod(shape[1:]) if shape and known(*shape[1:]) else None


def _shaped(x: Any, shape: Shape | None) -> Any:
    """Flat rows take the shape of a sample, and a lone sample gains its batch axis."""
    if shape and x.ndim == 2 and x.shape[1] == _width(shape):
        return x.reshape(len(x), *shape[1:])
    if shape and x.ndim == len(shape) - 1:
        if x.size == (_width(shape) or x.size):
            return x[None]
        if shape[1] == 1:  # samples that lack their one channel or column
            return x[:, None]
    return x


def _read(path: str, table: TableOptions, width: int | None) -> Any:
    """An array, or a dict of them."""
    if _is_picture(path):
        raise FormatError("pictures cannot be mixed with other inputs")
    if _start_of(path).startswith(_NUMPY_STARTS):
        return _read_numpy(path)
    data, suffix = Path(path).read_bytes(), Path(path).suffix.lower()
    if data.startswith(_NUMPY_STARTS):
        return _read_numpy(io.BytesIO(data))
    text = data.decode(json.detect_encoding(data), "replace").lstrip()
    if suffix == ".json" or (suffix not in (".csv", ".tsv") and text.startswith(("[", "{"))):
        return _read_json(text)
    if "\0" in text:
        raise FormatError("expected .npy, .npz, JSON, CSV or a picture, found other binary data")
    return read_table(data, table, width)


def _read_numpy(source: str | io.BytesIO) -> Any:
    try:
        found = np.load(source, "r" if isinstance(source, str) else None, allow_pickle=False)
        if isinstance(found, np.ndarray):
            return as_array(found)
        with found:
            if "[Content_Types].xml" in found or "mimetype" in found:
                raise FormatError("this is a workbook; save the sheet as CSV")
            return {name: as_array(found[name]) for name in found}
    except (FormatError, InputError) as error:
        raise FormatError(str(error)) from None
    except _DAMAGED_NUMPY as error:
        raise FormatError(f"expected arrays of numbers as NumPy saves them: {error}") from None


def _read_json(text: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise FormatError(f"expected JSON: {error}") from None
    if isinstance(value, dict) and value.get("format") == "mindlayers":
        return Tensor.from_json(text).numpy()
    if isinstance(value, dict):
        return {name: _json_array(item, f"[{name!r}]") for name, item in value.items()}
    return _json_array(value, "")


def _json_array(value: Any, place: str) -> Any:
    try:
        return as_array(value)
    except InputError as error:
        problem = str(error)
    pending = [(place, value)]
    while pending:
        place, item = pending.pop()
        if isinstance(item, list):
            pending += reversed([(f"{place}[{i}]", part) for i, part in enumerate(item)])
        elif not isinstance(item, int | float) or (isinstance(item, int) and abs(item) >= 2**63):
            problem = f"expected a number at {place or 'the top'}, found {json.dumps(item):.40}"
            break
    raise FormatError(problem)

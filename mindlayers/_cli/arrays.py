"""Reads JSON and NumPy files: plain arrays, inputs by name, and tables with named columns."""

import io
import json
import os
import re
import tokenize
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers import Tensor
from mindlayers._cli.choice import Wanted
from mindlayers._cli.spool import Spool, blocks, spooled
from mindlayers._core.frames import table_as_array
from mindlayers._core.tensor import as_array
from mindlayers._errors import FormatError, InputError
from mindlayers.serialization.foreign import NPY_START, ZIP_STARTS

_NOT_SPACE = re.compile(r"[^ \t\r\n]")
NUMPY_STARTS = NPY_START, *ZIP_STARTS
# NumPy passes on whatever its header's parser, zipfile or zlib raised.
DAMAGED_NUMPY = (
    *(ValueError, TypeError, EOFError, OverflowError, RuntimeError, SyntaxError),
    *(tokenize.TokenError, zipfile.BadZipFile, zlib.error),
)


@contextmanager
def _reading_numpy() -> Iterator[None]:
    try:
        yield
    except FormatError:
        raise
    except DAMAGED_NUMPY as error:
        raise FormatError(f"expected arrays of numbers as NumPy saves them: {error}") from None


class _Archive(Mapping[str, Any]):
    """The arrays of an .npz file. Each is read when it is asked for, so others may hold text."""

    def __init__(self, archive: Any) -> None:
        self._archive = archive

    def __getitem__(self, name: str) -> Any:
        with _reading_numpy():
            return self._archive[name]

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._archive))

    def __len__(self) -> int:
        return len(self._archive)


def load_numpy(file: Any, start: bytes) -> Any:
    """Read a .npy or .npz file, of which the bytes in `start` have been read already.

    A .npz file gives a mapping that reads each array on demand, so `file` must stay open.
    """
    is_on_disk = isinstance(file, io.BufferedReader) and os.path.isfile(file.name)
    source = file if is_on_disk else io.BytesIO(start + file.read())
    size = source.seek(0, os.SEEK_END)
    source.seek(0)
    with _reading_numpy():
        if source is file and start.startswith(NPY_START):
            found = np.load(file.name, "r", allow_pickle=False)
            source.seek(found.offset + found.nbytes)
        else:
            found = np.load(source, allow_pickle=False)
    if not isinstance(found, np.ndarray):
        if "[Content_Types].xml" in found.files or "mimetype" in found.files:
            raise FormatError("this is a workbook; give it a name that ends in .xlsx or .ods")
        return _Archive(found)
    if source.tell() < size:
        raise FormatError(
            f"expected one array, found {size - source.tell()} more bytes after it; "
            "join the arrays, and save them with one call of numpy.save"
        )
    return found


def starts_with_record(start: bytes) -> bool:
    """Whether the first line is a JSON object, as in JSON Lines."""
    try:
        return isinstance(json.loads(start.lstrip().partition(b"\n")[0]), dict)
    except (ValueError, RecursionError):
        return False


def _parsed(data: bytes, has_lines: bool) -> Any:
    """One value, or a list of the values that follow one another in JSON Lines."""
    text = data.decode(json.detect_encoding(data), "surrogatepass")
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    values, end = list[Any](), 0
    while (found := _NOT_SPACE.search(text, end)) or not values:
        if values and not (has_lines or isinstance(values[0], dict)):
            raise json.JSONDecodeError("Extra data", text, found.start() if found else end)
        value, end = decoder.raw_decode(text, found.start() if found else end)
        values.append(value)
    is_list_of_records = isinstance(values[0], list) and has_named_columns(values[0])
    return values if len(values) > 1 or (has_lines and not is_list_of_records) else values[0]


def load_json(data: bytes, has_lines: bool = False) -> Any:
    """Lists, dicts and numbers, or the array of a saved `Tensor`. JSON Lines give a list."""
    try:
        value = _parsed(data, has_lines)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FormatError(
            f"line {line}: the text is not {error.encoding.upper()}; save it as UTF-8"
        ) from None
    except FormatError:
        raise
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 15, 0) : error.pos + 25]
        raise FormatError(f"expected JSON: {error}, near {near!r}") from None
    except (ValueError, RecursionError) as error:
        raise FormatError(f"expected JSON: {error}") from None
    if isinstance(value, dict) and value.get("format") == "mindlayers":
        return Tensor.from_json(json.dumps(value)).numpy()
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise FormatError(f"the key {key!r:.40} appears twice in one object; remove one of them")
    return found


def as_numbers(value: Any, place: str = "") -> NDArray[Any]:
    """A plain array. `place` is where in the file the value is, such as "['x']"."""
    try:
        return as_array(value)  # type: ignore[no-any-return]
    except InputError as error:
        problem = f"{place}: {error}" if place else str(error)
    pending = [] if isinstance(value, np.ndarray | bytes) else [(place, value)]
    while pending:
        place, item = pending.pop()
        if isinstance(item, list):
            pending += reversed([(f"{place}[{i}]", part) for i, part in enumerate(item)])
        elif not _is_number(item):
            raise _no_number(item, place)
    raise FormatError(problem)


def _is_number(item: object) -> bool:
    return isinstance(item, float) or (isinstance(item, int) and abs(item) < 2**63)


def _no_number(item: object, place: str) -> FormatError:
    return FormatError(f"expected a number at {place or 'the top'}, found {json.dumps(item):.40}")


def has_named_columns(value: Any) -> bool:
    """Whether the value is a mapping of columns, a list of records or a structured array."""
    if isinstance(value, np.ndarray):
        return value.dtype.names is not None
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, Mapping)


def read_named(value: Any, wanted: Wanted, place: str = "") -> tuple[Any, list[str]]:
    """The wanted columns as one array, and their names. The value must have named columns."""
    if isinstance(value, list):
        return _read_records(value, wanted, place)
    if isinstance(value, np.ndarray):
        return _read_structured(np.atleast_1d(value), wanted)
    names = _chosen_keys(value, wanted)
    columns = {name: value[name] for name in names}
    if isinstance(first := columns[names[0]], dict):  # pandas' to_json names the rows too
        for name, column in columns.items():
            if not isinstance(column, dict) or column.keys() != first.keys():
                raise FormatError(
                    f"expected the column {name!r} to have the same rows as {names[0]!r}"
                )
            columns[name] = [column[row] for row in first]
    arrays = [np.atleast_1d(as_numbers(columns[name], f"{place}[{name!r}]")) for name in names]
    for name, array in zip(names, arrays):
        if array.shape not in [(len(arrays[0]),), (len(arrays[0]), 1)]:
            raise FormatError(
                f"expected the column {name!r} to hold {len(arrays[0])} numbers, one for each row "
                f"of {names[0]!r}, found an array of shape {array.shape}"
            )
    return np.column_stack(arrays), names


def _chosen_keys(mapping: Mapping[str, Any], wanted: Wanted) -> list[str]:
    keys = list(mapping)
    positions = wanted.chosen(keys, range(len(keys)))
    if wanted.positions(keys) is None and (len(positions) != 1 or wanted.names):
        raise FormatError(
            f"found the keys {keys!r:.200}, and the model does not say in which order it takes "
            'them; list them in order with --columns, or in the model\'s metadata["columns"]'
        )
    return [keys[position] for position in positions]


def _read_records(records: list[Any], wanted: Wanted, place: str) -> tuple[Any, list[str]]:
    names = keys = _chosen_keys(records[0], wanted)
    rows, known = [], records[0].keys()
    for index, record in enumerate(records):
        if not isinstance(record, dict) or not record:
            raise FormatError(
                f"expected an object with columns at {place}[{index}], "
                f"found {json.dumps(record):.40}"
            )
        if record.keys() != known:
            try:
                keys, known = _chosen_keys(record, Wanted(names=names)), record.keys()
            except FormatError as error:
                raise FormatError(f"record {place}[{index}]: {error}") from None
        rows.append([record[key] for key in keys])
        for key in keys:
            if not _is_number(record[key]):
                raise _no_number(record[key], f"{place}[{index}][{key!r}]")
    return as_numbers(rows), names


def _read_structured(table: NDArray[Any], wanted: Wanted) -> tuple[Spool, list[str]]:
    fields = list(table.dtype.names or ())
    names = [fields[position] for position in wanted.chosen(fields, range(len(fields)))]
    try:
        return spooled(as_array(table_as_array(part, names)) for part in blocks(table)), names
    except ValueError as error:
        raise FormatError(f"{error}; --columns picks the columns to use") from None

"""Recognising an ND4J file by its content, and reading it."""

from typing import Any

from numpy.typing import NDArray

from mindlayers._errors import FormatError, SettingError
from mindlayers.interop._common.cursor import Cursor, Source, open_source
from mindlayers.interop._common.records import brief, looks_like_json
from mindlayers.interop.nd4j._buffer import is_buffer, read_buffer
from mindlayers.interop.nd4j._from_json import find_arrays, parse_document, read_value
from mindlayers.interop.nd4j._stream import is_data_set, is_stream, read_data_set, read_streams


def read(source: Source, key: str | None = None, *, max_bytes: int | None = None) -> NDArray[Any]:
    """Read an array that ND4J wrote, in any form, from a path, bytes or a binary file.

    `key` picks one array of several, by its name in `read_all`. `max_bytes` replaces the
    limit on what compressed data may expand to. BFLOAT16 comes back as float32.

    >>> read(b'{"dataType": "FLOAT", "shape": [1, 2], "data": [1.0, "NaN"]}')
    array([[ 1., nan]], dtype=float32)
    """
    if not isinstance(key, str | None):
        raise SettingError(f"key: expected a name, such as '0' or 'features', found {brief(key)}")
    with open_source(source, max_bytes) as cursor:
        arrays = _read_all(cursor)
    if key is None and len(arrays) == 1:
        return next(iter(arrays.values()))
    if key is None or key not in arrays:
        cause = f"holds {len(arrays)} arrays" if key is None else f"holds no array {key!r}"
        names = ", ".join(map(brief, list(arrays)[:20]))
        raise FormatError(f"{cursor.place}: {cause}; choose with key= (--key) from {names}")
    return arrays[key]


def read_all(source: Source, *, max_bytes: int | None = None) -> dict[str, NDArray[Any]]:
    """Read every array of a file into a dict.

    A data set's keys are `"features"`, `"labels"`, `"features_mask"` and `"labels_mask"`, if it has
    those parts. An array inside a JSON document has its dotted path as its key. Other arrays are
    numbered from `"0"`.

    >>> read_all(b'{"counts": [1.0, 2.0], "name": "run"}')
    {'counts': array([1., 2.])}
    """
    with open_source(source, max_bytes) as cursor:
        return _read_all(cursor)


def is_binary_array(head: bytes) -> bool:
    return is_stream(head) or is_data_set(head) or is_buffer(head)


def _read_all(cursor: Cursor) -> dict[str, NDArray[Any]]:
    head = cursor.peek(4096)
    if looks_like_json(head):
        values = find_arrays(parse_document(cursor))
        if not values:
            raise FormatError(f"{cursor.place}: the JSON holds none of ND4J's forms of an array")
        return {path or "0": read_value(value, cursor, path) for path, value in values.items()}
    if is_stream(head):
        return {str(index): array for index, array in enumerate(read_streams(cursor))}
    if is_data_set(head):
        return read_data_set(cursor)
    if is_buffer(head):
        return {"0": read_buffer(cursor)}
    raise cursor.wrong_kind("an ND4J stream, buffer, data set or JSON form")

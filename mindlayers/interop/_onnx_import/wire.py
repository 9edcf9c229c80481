"""Reading a model's weights straight from its file into arrays.

A protocol buffer parser would hold them three times over: in the file's bytes, in the message and
in what it hands out. So they are lifted out first, and the parser gets the small remainder.
"""

from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, TensorProto, load_model_from_string

from mindlayers._errors import FormatError

_PATH = (
    ModelProto.GRAPH_FIELD_NUMBER,
    GraphProto.INITIALIZER_FIELD_NUMBER,
    TensorProto.RAW_DATA_FIELD_NUMBER,
)
_NUMBER, _SIZED = 0, 2  # wire types
_FIXED_SIZES = {1: 8, 5: 4}


class _Field(NamedTuple):
    key: int
    start: int
    content: int
    end: int


def parse(file: BinaryIO, size: int) -> tuple[ModelProto, list[NDArray[Any] | None]]:
    """The model without its initializers' raw data, and that data for each one that has any."""
    weights: list[NDArray[Any] | None] = []

    def remainder(start: int, end: int, depth: int) -> bytes:
        kept = []
        for field in _fields(file, start, end):
            if field.key != _PATH[depth] << 3 | _SIZED:
                file.seek(field.start)
                kept.append(file.read(field.end - field.start))
            elif depth == len(_PATH) - 1:
                weights[-1] = np.fromfile(file, np.uint8, field.end - field.content)
            else:
                weights.extend([None] * depth)
                inner = remainder(field.content, field.end, depth + 1)
                kept += [_encoded(field.key), _encoded(len(inner)), inner]
        return b"".join(kept)

    try:
        return load_model_from_string(remainder(0, size, 0)), weights
    except DecodeError as error:
        raise FormatError(
            "expected an ONNX model, found a file that is cut short, damaged or of another kind: "
            f"{error}"
        ) from None


def _fields(file: BinaryIO, start: int, end: int) -> Iterator[_Field]:
    """Each field of a message, with the file at its content."""
    while start < end:
        file.seek(start)
        key = _number(file)
        if key < 8 or key & 7 not in (_NUMBER, _SIZED, *_FIXED_SIZES):
            raise DecodeError(f"byte {start:,} does not begin a field")
        number = _FIXED_SIZES.get(key & 7) or _number(file)
        content = file.tell()
        field = _Field(key, start, content, content + (0 if key & 7 == _NUMBER else number))
        if field.end > end:
            raise DecodeError(f"the part at byte {start:,} runs to {field.end:,}, beyond {end:,}")
        yield field
        start = field.end


def _number(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := file.read(1)):
            break
        number |= (byte[0] & 127) << shift
        if byte[0] < 128:
            return number
    raise DecodeError(f"a number breaks off at byte {file.tell():,}")


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encoded(number >> 7)

"""The wire format of protocol buffers, so that ONNX weights can bypass their library."""

from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

_NUMBER, SIZED = 0, 2  # wire types
_FIXED_SIZES = {1: 8, 5: 4}


class Field(NamedTuple):
    key: int
    start: int
    content: int
    end: int


def fields(file: BinaryIO, start: int, end: int) -> Iterator[Field]:
    """Each field of a message, with the file at its content."""
    while start < end:
        file.seek(start)
        key = _number(file)
        if key < 8 or key & 7 not in (_NUMBER, SIZED, *_FIXED_SIZES):
            raise DecodeError(f"byte {start:,} does not begin a field")
        number = _FIXED_SIZES.get(key & 7) or _number(file)
        content = file.tell()
        field = Field(key, start, content, content + (0 if key & 7 == _NUMBER else number))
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


def field_start(number: int, length: int) -> bytes:
    """What comes before the content of a message or a string."""
    return _varint(number << 3 | SIZED) + _varint(length)


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)

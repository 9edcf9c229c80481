"""The big-endian records of which a stream is made: mode, count, type name, elements."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from numpy.typing import NDArray

from mindlayers.interop._common.cursor import Cursor
from mindlayers.interop._common.records import brief
from mindlayers.interop.nd4j._layout import ElementType

COUNT_WIDTHS = {"MIXED_DATA_TYPES": 8, "LONG_SHAPE": 8, "JAVACPP": 4, "HEAP": 4, "DIRECT": 4}
_CHUNK = 2**17


class Header(NamedTuple):
    mode: str
    length: int
    type_name: str


def read_header(cursor: Cursor) -> Header:
    mode = cursor.text("a record's mode")
    if mode not in COUNT_WIDTHS:
        raise cursor.error(f"expected a mode ({', '.join(COUNT_WIDTHS)}), found {brief(mode)}")
    length = cursor.integer(f">i{COUNT_WIDTHS[mode]}", "a record's count")
    return Header(mode, length, cursor.text("a record's element type"))


def utf(text: str) -> bytes:
    return struct.pack(">H", len(text)) + text.encode("ascii")


def header_bytes(mode: str, length: int, type_name: str) -> bytes:
    return utf(mode) + length.to_bytes(COUNT_WIDTHS[mode], "big") + utf(type_name)


def element_chunks(flat: NDArray[Any], element: ElementType, byte_order: str) -> Iterator[bytes]:
    for start in range(0, flat.size, _CHUNK):
        yield element.encode(flat[start : start + _CHUNK], byte_order)


def record_chunks(mode: str, flat: NDArray[Any], element: ElementType) -> Iterator[bytes]:
    yield header_bytes(mode, flat.size, element.name)
    yield from element_chunks(flat, element, ">")

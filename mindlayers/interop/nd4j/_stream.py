"""The stream of `Nd4j.write`, and the data sets made of it."""

import struct
from collections.abc import Iterable
from itertools import chain
from typing import Any

from numpy.typing import NDArray

from mindlayers.interop._common.cursor import Cursor
from mindlayers.interop._common.records import MAX_RANK, brief
from mindlayers.interop.nd4j._codecs import Codec, Descriptor, compress, decompress
from mindlayers.interop.nd4j._layout import (
    ORDINALS,
    TYPES,
    Layout,
    Mode,
    Stored,
    element_type,
    parse_shape_info,
    read_ordinal,
)
from mindlayers.interop.nd4j._records import (
    COUNT_WIDTHS,
    header_bytes,
    read_header,
    record_chunks,
    utf,
)

_STARTS = tuple(utf(mode) for mode in COUNT_WIDTHS)
_DATA_SET_PARTS = {1: "features", 2: "labels", 8: "features_mask", 16: "labels_mask"}
_LABELS_ARE_FEATURES = 4


def is_stream(head: bytes) -> bool:
    is_oldest = len(head) >= 4 and head[:3] == bytes(3) and 0 < head[3] <= MAX_RANK
    return head.startswith(_STARTS) or (is_oldest and head[4:5] < b"\x20")


def is_data_set(head: bytes) -> bool:
    return head[1:].startswith(_STARTS) and 0 < head[0] < 32


def read_stream(cursor: Cursor) -> NDArray[Any]:
    layout = _read_oldest_layout(cursor) if cursor.peek(2) == bytes(2) else _read_layout(cursor)
    header = read_header(cursor)
    if header.type_name != "COMPRESSED":
        element = element_type(cursor, header.type_name)
        layout.check(header.length, cursor.place)
        return layout.arrange(element.read(cursor, ">", header.length), cursor.place)
    codec = cursor.text("the codec")
    payload_bytes, original_bytes, count = cursor.elements(">i8", 3, "the codec's sizes").tolist()
    type_name = None
    if header.mode == "MIXED_DATA_TYPES":
        type_name = read_ordinal(cursor, ">i4", ORDINALS, "an element type")
    layout.check(count, cursor.place)
    flat = decompress(cursor, Descriptor(codec, payload_bytes, original_bytes, count, type_name))
    return layout.arrange(flat, cursor.place)


def _read_layout(cursor: Cursor) -> Layout:
    header = read_header(cursor)
    if header.type_name not in ("INT", "LONG") or header.length > 2 * MAX_RANK + 4:
        found = f"{header.length:,} of {brief(header.type_name)}"
        raise cursor.error(f"expected shape info, a few INT or LONG values, found {found}")
    info = TYPES[header.type_name].read(cursor, ">", header.length).tolist()
    return parse_shape_info(cursor, info, has_offset=header.type_name == "INT")


def _read_oldest_layout(cursor: Cursor) -> Layout:
    """The header of releases up to 0.4-rc3.8."""
    rank = cursor.integer(">i4", "the rank")
    if rank > MAX_RANK:
        raise cursor.error(f"expected a rank of at most {MAX_RANK}, found {rank}")
    sizes = cursor.elements(">i4", 2 * rank, "the shape and strides").tolist()
    cursor.text("the element type")
    if (kind := cursor.text("the kind of array")) != "real":
        raise cursor.error(f"expected a 'real' array, found {brief(kind)}")
    return Layout(tuple(sizes[:rank]), tuple(sizes[rank:]))


def read_streams(cursor: Cursor) -> list[NDArray[Any]]:
    """Arrays that were written one after another."""
    arrays = [read_stream(cursor)]
    while is_stream(cursor.peek(32)):
        arrays.append(read_stream(cursor))
    cursor.finish("the array")
    return arrays


def read_data_set(cursor: Cursor) -> dict[str, NDArray[Any]]:
    present = cursor.integer("u1", "the data set's flags")
    arrays = {}
    for bit, name in _DATA_SET_PARTS.items():
        if present & bit:
            arrays[name] = read_stream(cursor)
        elif name == "labels" and present & _LABELS_ARE_FEATURES and arrays:
            arrays[name] = arrays["features"]
    cursor.finish("the data set")
    return arrays


def stream_chunks(stored: Stored, mode: Mode, codec: Codec | None) -> Iterable[bytes]:
    info_type = "INT" if mode == "JAVACPP" else "LONG"
    info = header_bytes(mode, 2 * len(stored.shape) + 4, info_type) + stored.shape_info(mode, ">")
    if codec is None:
        return chain([info], record_chunks(mode, stored.flat, stored.element))
    descriptor, payload = compress(stored, codec, mode)
    sizes = struct.pack(">3q", len(payload), descriptor.original_bytes, descriptor.elements)
    if descriptor.type_name:
        sizes += struct.pack(">i", ORDINALS.index(descriptor.type_name))
    header = header_bytes(mode if descriptor.type_name else "JAVACPP", len(payload), "COMPRESSED")
    return [info, header, utf(descriptor.codec), sizes, payload]

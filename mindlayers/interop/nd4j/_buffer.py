"""The little-endian buffer of `BinarySerde`."""

import struct
from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers.interop._common.cursor import Cursor
from mindlayers.interop._common.records import MAX_RANK
from mindlayers.interop.nd4j._codecs import Codec, Descriptor, compress, decompress
from mindlayers.interop.nd4j._layout import (
    EMPTY_FLAG,
    OLD_ORDINALS,
    ORDINALS,
    Mode,
    Stored,
    element_type,
    parse_shape_info,
    read_ordinal,
)
from mindlayers.interop.nd4j._records import element_chunks

_CODECS = ("FLOAT8", "FLOAT16", "GZIP", "INT8", "INT16", "NOOP", "UINT8", "CUSTOM")
_LONGEST_HEAD = 8 + 8 * (2 * MAX_RANK + 4)


def is_buffer(head: bytes) -> bool:
    if len(head) < 12:
        return False
    rank, ordinal, rank_again = struct.unpack_from("<3I", head)
    # A run of zeros starts like a scalar, but has no order letter.
    return bool(rank == rank_again <= MAX_RANK and ordinal < len(ORDINALS) and any(head[:56]))


def _find_shape_info(cursor: Cursor) -> NDArray[Any]:
    """Nothing marks the generation, so find the reading that ends in an order letter."""
    head = cursor.peek(_LONGEST_HEAD)
    rank = head[0]
    readings = [(8, 2 * rank + 4), (4, 2 * rank + 4)] + ([(8, 6)] if rank == 0 else [])
    for width, count in readings:
        if 8 + width * count <= len(head):
            info = np.frombuffer(head, f"<i{width}", count, 8)
            if info[0] == rank and info[-1] in (ord("c"), ord("f")):
                return info
    raise cursor.error(f"expected the shape info of a rank-{rank} array; it is cut or damaged")


def read_buffer(cursor: Cursor) -> NDArray[Any]:
    info = _find_shape_info(cursor)
    is_new = info.itemsize == 8 and int(info[-3]) & ~EMPTY_FLAG != 0
    cursor.take(4, "the rank")
    name = read_ordinal(cursor, "<i4", ORDINALS if is_new else OLD_ORDINALS, "an element type")
    cursor.take(info.nbytes, "the shape info")
    layout = parse_shape_info(cursor, info.tolist(), has_offset=info.itemsize == 4)
    if name == "COMPRESSED":
        descriptor = _read_descriptor(cursor, is_new)
        layout.check(descriptor.elements, cursor.place)
        flat = decompress(cursor, descriptor)
    else:
        layout.check(layout.size, cursor.place)
        flat = element_type(cursor, name).read(cursor, "<", layout.size)
    cursor.finish("the array")
    return layout.arrange(flat, cursor.place)


def _read_descriptor(cursor: Cursor, is_new: bool) -> Descriptor:
    cursor.take(4, "the kind of codec")
    codec = read_ordinal(cursor, "<i4", _CODECS, "a codec")
    original_bytes, payload_bytes, count, _ = cursor.elements("<i8", 4, "the sizes").tolist()
    type_name = read_ordinal(cursor, "<i4", ORDINALS, "an element type") if is_new else None
    return Descriptor(codec, payload_bytes, original_bytes, count, type_name)


def buffer_chunks(stored: Stored, mode: Mode, codec: Codec | None) -> Iterable[bytes]:
    ordinals = ORDINALS if mode == "MIXED_DATA_TYPES" else OLD_ORDINALS
    ordinal = ordinals.index("COMPRESSED" if codec else stored.element.name)
    head = struct.pack("<2i", len(stored.shape), ordinal) + stored.shape_info(mode, "<")
    if codec is None:
        return chain([head], element_chunks(stored.flat, stored.element, "<"))
    descriptor, payload = compress(stored, codec, mode)
    width = np.dtype(stored.element.code).itemsize
    head += struct.pack("<2i", codec != "gzip", _CODECS.index(descriptor.codec))
    head += struct.pack("<4q", descriptor.original_bytes, len(payload), descriptor.elements, width)
    if descriptor.type_name:
        head += struct.pack("<i", ORDINALS.index(descriptor.type_name))
    return [head, payload]

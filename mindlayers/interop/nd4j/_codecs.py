"""The payloads of compressed arrays. They are little-endian, except inside GZIP."""

import zlib
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mindlayers._dtypes import FLOATS, IN_MEMORY
from mindlayers._errors import InputError
from mindlayers.interop._common.cursor import Cursor
from mindlayers.interop._common.records import brief
from mindlayers.interop.nd4j._layout import TYPES, ElementType, Mode, Stored, element_type
from mindlayers.interop.nd4j._records import read_header, record_chunks

Codec: TypeAlias = Literal["gzip", "float16"]

_GZIP_WINDOW = 16 + zlib.MAX_WBITS
_LONGEST_HEADER = 64


class Descriptor(NamedTuple):
    codec: str
    payload_bytes: int
    original_bytes: int
    elements: int
    type_name: str | None  # recorded from 1.0.0-beta4 on


def decompress(cursor: Cursor, descriptor: Descriptor) -> NDArray[Any]:
    """Read a payload, and give its elements in storage order."""
    codec, count = descriptor.codec, descriptor.elements
    if codec not in _DECODERS:
        raise cursor.error(f"expected a codec ({', '.join(_DECODERS)}), found {brief(codec)}")
    if count < 0:
        raise cursor.error(f"expected a number of elements, found {count}")
    # Older releases decoded to the process's float type, which the original size gives away.
    guess = {8 * count: "DOUBLE", 2 * count: "HALF", 4 * count: "FLOAT"}
    name = descriptor.type_name or guess.get(descriptor.original_bytes, "FLOAT")
    original = element_type(cursor, name)
    payload = cursor.over(cursor.take(descriptor.payload_bytes, "the payload"), f"{codec} payload")
    flat = _DECODERS[codec](payload, count, original)
    payload.finish(f"{count:,} elements")
    if codec in ("GZIP", "NOOP"):
        return flat
    with np.errstate(all="ignore"):
        dtype = IN_MEMORY[original.dtype if original.dtype in FLOATS else "float32"]
        return flat.astype(dtype, copy=False)


def _gzip(payload: Cursor, count: int, original: ElementType) -> NDArray[Any]:
    """One gzip member, which holds a whole record and so names its own element type."""
    member = payload.rest()
    try:
        start = zlib.decompressobj(_GZIP_WINDOW).decompress(member, _LONGEST_HEADER)
        inner = payload.over(start, "unpacked")
        header = read_header(inner)
        element = element_type(inner, header.type_name)
        if header.length != count:
            raise inner.error(f"expected {count:,} elements, found {header.length:,}")
        header_size = inner.size - inner.left
        size = header_size + count * np.dtype(element.code).itemsize
        payload.budget.spend(size, payload.place)
        inflater = zlib.decompressobj(_GZIP_WINDOW)
        inner = payload.over(inflater.decompress(member, size + 1), "unpacked")
    except zlib.error as error:
        raise payload.error(f"the gzip data is damaged: {error}") from None
    if inner.size != size or not inflater.eof or inflater.unused_data:
        raise payload.error(f"expected gzip data that unpacks to exactly {size:,} bytes")
    inner.take(header_size, "the header")
    return element.read(inner, ">", count)


def _float8(payload: Cursor, count: int, original: ElementType) -> NDArray[Any]:
    """A sign, three exponent bits with a bias of 3, and four fraction bits."""
    bits = np.arange(256)
    exponent, fraction = bits >> 4 & 7, (bits & 15) / 16
    table = np.where(exponent == 0, fraction / 4, (1 + fraction) * 2.0 ** (exponent - 3))
    table = np.where(exponent == 7, np.where(fraction == 0, np.inf, np.nan), table)
    table = np.where(bits < 128, table, -table).astype(np.float32)
    flat: NDArray[Any] = table[TYPES["UBYTE"].read(payload, "<", count)]
    return flat


def _threshold(payload: Cursor, count: int, original: ElementType) -> NDArray[Any]:
    """Plus or minus a threshold at signed, one-based positions, and zero elsewhere."""
    head = payload.elements("<i4", 4, "the header")
    if int(head[1]) != count:
        raise payload.error(f"expected {count:,} elements, found {int(head[1]):,}")
    hits = payload.elements("<i4", int(head[0]), "the positions").astype(np.int64)
    positions = np.abs(hits) - 1
    outside = hits[(positions < 0) | (positions >= count)]
    if outside.size:
        raise payload.error(f"expected positions from 1 to {count:,}, found {outside[0]}")
    payload.budget.spend(count * max(4, np.dtype(original.code).itemsize), payload.place)
    threshold = head.view(np.float32)[2]
    flat = np.zeros(count, np.float32)
    flat[positions] = np.where(hits > 0, threshold, -threshold)
    return flat


_Decoder: TypeAlias = Callable[[Cursor, int, ElementType], NDArray[Any]]


def _plain(type_name: str | None) -> _Decoder:
    def decode(payload: Cursor, count: int, original: ElementType) -> NDArray[Any]:
        return (TYPES[type_name] if type_name else original).read(payload, "<", count)

    return decode


_DECODERS: dict[str, _Decoder] = {
    "NOOP": _plain(None),
    "GZIP": _gzip,
    "FLOAT16": _plain("HALF"),
    "FLOAT8": _float8,
    "INT8": _plain("BYTE"),
    "UINT8": _plain("UBYTE"),
    "INT16": _plain("SHORT"),
    "THRESHOLD": _threshold,
}


def compress(stored: Stored, codec: Codec, mode: Mode) -> tuple[Descriptor, bytes]:
    flat, element = stored.flat, stored.element
    if codec == "gzip":
        deflater = zlib.compressobj(6, wbits=_GZIP_WINDOW)
        parts = [deflater.compress(chunk) for chunk in record_chunks(mode, flat, element)]
        payload = b"".join([*parts, deflater.flush()])
    else:
        with np.errstate(all="ignore"):
            half = flat.astype(np.float32, copy=False).astype("<f2")
        if overflowed := np.count_nonzero(np.isinf(half) & np.isfinite(flat)):
            raise InputError(
                f"{overflowed:,} of the values are too large for float16, which ends at 65,504; "
                "use codec='gzip'"
            )
        payload = half.tobytes()
    original_bytes = flat.size * np.dtype(element.code).itemsize
    type_name = element.name if mode == "MIXED_DATA_TYPES" else None
    return Descriptor(codec.upper(), len(payload), original_bytes, flat.size, type_name), payload

"""The safetensors format, for sidecars and for exchanging weights with other frameworks.

A file holds the length of a JSON header, the header, and then each tensor's little-endian values.
"""

import math
import os
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import orjson

from mindlayers._errors import FormatError, IntegrityError
from mindlayers.serialization import foreign, limits
from mindlayers.serialization.errors import damaged
from mindlayers.serialization.field_types import show
from mindlayers.serialization.sinks import Part, write_parts
from mindlayers.serialization.tensors import ON_DISK, HostArray, Payload, TensorRecord, unpack

METADATA = "__metadata__"  # the one key of the header that is not a tensor's name

_CODES = {
    name: {"bfloat16": "BF16", "bool": "BOOL"}.get(name, f"{name[0].upper()}{8 * dtype.itemsize}")
    for name, dtype in ON_DISK.items()
    if name != "complex128"
}
_DTYPES = {code: name for name, code in _CODES.items()}
_ALIGNMENT = 64


class Entry(NamedTuple):
    """A tensor's type and shape, and where its bytes lie in the file."""

    start: int
    end: int
    dtype: str  # our name for the type, or the file's if we have none
    shape: tuple[int, ...]


def stored_form(record: TensorRecord) -> tuple[str, tuple[int, ...]]:
    """The type and shape of a tensor's entry. Complex128 is stored as pairs of floats."""
    if record.stored == "complex128":
        return "float64", (*record.shape, 2)
    return record.stored, record.shape


def write_tensors(
    file: BinaryIO,
    payloads: Sequence[Payload],
    *,
    out_of_order: bool = False,
    metadata: Mapping[str, str] | None = None,
) -> tuple[bytes, dict[str, str]]:
    """Write a whole file, and return its header and each tensor's checksum.

    `out_of_order` lets several threads write at once, which only a new regular file allows.
    """
    # Wide types come first, so that every tensor is aligned though the format allows no gaps.
    ordered = sorted(payloads, key=lambda payload: -ON_DISK[payload.record.stored].itemsize)
    entries: dict[str, Any] = {METADATA: metadata} if metadata else {}
    end = 0
    for record in (payload.record for payload in ordered):
        dtype, shape = stored_form(record)
        start, end = end, end + record.stored_bytes
        entries[record.name] = {
            "dtype": _CODES[dtype],
            "shape": shape,
            "data_offsets": [start, end],
        }
    header = orjson.dumps(entries)
    header += b" " * (-(len(header) + 8) % _ALIGNMENT)
    file.write(len(header).to_bytes(8, "little") + header)
    parts = [Part(b"", payload) for payload in ordered]
    return header, write_parts(file, parts, as_base64=False, ours=out_of_order)


def read_entries(file: BinaryIO) -> dict[str, Entry]:
    """Read the header, and check that its tensors fill the file without a gap or an overlap.

    Tensors that shared bytes could make a small file ask for any amount of memory.
    """
    size = os.fstat(file.fileno()).st_size
    header, offset = _read_header(file, size)
    entries = {name: _entry(name, r, offset) for name, r in header.items() if name != METADATA}
    spans = [(offset, offset, ""), *sorted((e.start, e.end, name) for name, e in entries.items())]
    for (_, previous_end, previous), (start, end, name) in pairwise(spans):
        if start < previous_end:
            raise damaged(name, f"it overlaps {show(previous)}")
        if start > previous_end:
            expected, found = previous_end - offset, start - offset
            raise damaged(name, f"expected it to start at offset {expected:,}, found {found:,}")
        if end > size:
            raise damaged(name, f"the file is cut short, at {size:,} of {spans[-1][1]:,} bytes")
    if spans[-1][1] < size:
        raise IntegrityError(
            f"it has bytes after its tensors: expected {spans[-1][1]:,} bytes, found {size:,}"
        )
    return entries


def read_array(file: BinaryIO, entry: Entry) -> HostArray:
    """Read one tensor into a new array, in the form that its type has in memory."""
    stored = np.empty(entry.shape, ON_DISK[entry.dtype])
    file.seek(entry.start)
    if file.readinto(stored.reshape(-1).view(np.uint8)) != stored.nbytes:  # type: ignore[attr-defined]
        raise IntegrityError("it was cut short while it was being read")
    return unpack(stored, entry.dtype)


def _read_header(file: BinaryIO, size: int) -> tuple[dict[str, Any], int]:
    """The parsed header, and the offset of the first byte after it."""
    start = file.read(foreign.SNIFFED_BYTES)
    length = int.from_bytes(start[:8], "little")
    if not start[8:].lstrip().startswith(b"{") or length > limits.HEADER_BYTES:
        raise FormatError(f"expected a safetensors file, found {_what_else(start)}")
    if 8 + length > size:
        raise IntegrityError(
            f"it is cut short: expected a header of {length:,} bytes, found {size - 8:,}"
        )
    file.seek(8)
    try:
        return orjson.loads(file.read(length)), 8 + length
    except orjson.JSONDecodeError as error:
        raise IntegrityError(f"expected its header to be JSON: {error}") from None


def _what_else(start: bytes) -> str:
    if start.startswith(b'{"format": "mindlayers"'):
        return "a mindlayers model; use ml.load"
    if b'"weight_map"' in start:
        return "the index of a sharded one; load each shard with strict=False"
    kind = foreign.identify(start)
    if kind is foreign.SAFETENSORS:
        return f"one whose header is longer than the limit of {limits.HEADER_BYTES:,} bytes"
    return str(kind or "something else, or one that is cut short")


def _entry(name: str, record: Any, offset: int) -> Entry:
    match record:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [start, end]} if (
            len(shape) <= limits.AXES + 1  # complex128 adds one
            and all(type(n) is int and n >= 0 for n in (*shape, start, end))
            and start <= end
        ):
            dtype = _DTYPES.get(code, code.upper())
            if code in _DTYPES and end - start != math.prod(shape) * ON_DISK[dtype].itemsize:
                raise damaged(
                    name, f"expected {code} values of shape {shape}, found {end - start:,} bytes"
                )
            return Entry(offset + start, offset + end, dtype, tuple(shape))
    raise damaged(name, f"expected a dtype, a shape and data_offsets, found {show(record)}")

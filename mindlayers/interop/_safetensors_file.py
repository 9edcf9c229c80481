"""The safetensors format: the length of a JSON header, the header, and little-endian values."""

import math
import os
from itertools import pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import orjson

from mindlayers._dtypes import Array
from mindlayers._errors import FormatError
from mindlayers.serialization import limits
from mindlayers.serialization.field_types import show
from mindlayers.serialization.foreign import name_bytes
from mindlayers.serialization.sidecar import DTYPE_CODES
from mindlayers.serialization.tensors import ON_DISK, HostArray, host_chunks, pack, unpack

_DTYPES = {code: name for name, code in DTYPE_CODES.items() if name != "complex128"}
_METADATA = "__metadata__"


class Entry(NamedTuple):
    start: int  # in the file
    end: int
    dtype: str  # our name for it, or else the file's
    shape: tuple[int, ...]


def _header_of(file: BinaryIO, size: int) -> tuple[Any, int]:
    start = file.read(4096)
    length = int.from_bytes(start[:8], "little")
    if not start[8:].lstrip().startswith(b"{") or length > limits.HEADER_BYTES:
        found = name_bytes(start)
        if start.startswith(b'{"format": "mindlayers"'):
            found = "a mindlayers model; use ml.load"
        elif b'"weight_map"' in start:
            found = "the index of a sharded one; load each shard with strict=False"
        raise FormatError(f"expected a safetensors file, found {found or 'something else'}")
    if 8 + length > size:
        raise FormatError(
            f"it is cut short: expected a header of {length:,} bytes, found {size - 8:,}"
        )
    file.seek(8)
    try:
        return orjson.loads(file.read(length)), 8 + length
    except orjson.JSONDecodeError as error:
        raise FormatError(f"expected its header to be JSON: {error}") from None


def _entry(name: str, record: Any, offset: int) -> Entry:
    match record:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [start, end]} if (
            len(shape) <= limits.AXES
            and all(type(n) is int and n >= 0 for n in (*shape, start, end))
            and start <= end
        ):
            dtype = _DTYPES.get(code, code.upper())
            if code in _DTYPES and end - start != math.prod(shape) * ON_DISK[dtype].itemsize:
                raise FormatError(
                    f"tensor {show(name)}: expected {code} values of shape {shape}, "
                    f"found {end - start:,} bytes"
                )
            return Entry(offset + start, offset + end, dtype, tuple(shape))
    raise FormatError(
        f"tensor {show(name)}: expected a dtype, a shape and data_offsets, found {show(record)}"
    )


def read_header(file: BinaryIO) -> dict[str, Entry]:
    """Every tensor's entry, once it is known that they fill the file without gap or overlap."""
    size = os.fstat(file.fileno()).st_size
    header, offset = _header_of(file, size)
    entries = {name: _entry(name, r, offset) for name, r in header.items() if name != _METADATA}
    spans = [(offset, offset, ""), *sorted((e.start, e.end, name) for name, e in entries.items())]
    for (_, end, _), (start, _, name) in pairwise(spans):
        if start != end:
            raise FormatError(
                f"tensor {show(name)}: expected it to start at offset {end - offset:,}, "
                f"found {start - offset:,}"
            )
    if spans[-1][1] != size:
        how = "it is cut short" if size < spans[-1][1] else "it has bytes after its tensors"
        raise FormatError(f"{how}: expected {spans[-1][1]:,} bytes, found {size:,}")
    return entries


def read_array(file: BinaryIO, entry: Entry) -> HostArray:
    """A tensor's values in memory's form, in an array of their own."""
    stored = np.empty(entry.shape, ON_DISK[entry.dtype])
    file.seek(entry.start)
    if file.readinto(stored.reshape(-1).view(np.uint8)) != stored.nbytes:  # type: ignore[attr-defined]
        raise FormatError("it was cut short while it was being read")
    return unpack(stored, entry.dtype)


def write_arrays(
    file: BinaryIO, arrays: dict[str, tuple[Array, str]], metadata: dict[str, str]
) -> None:
    """Write arrays of either device, each given with the name of its type."""
    header: dict[str, Any] = {_METADATA: metadata}
    # Wide types first, so that every tensor is aligned though the format allows no gaps.
    ordered = sorted(arrays.items(), key=lambda item: -ON_DISK[item[1][1]].itemsize)
    end = 0
    for name, (array, dtype) in ordered:
        if name == _METADATA or DTYPE_CODES[dtype] not in _DTYPES:
            raise FormatError(f"safetensors cannot hold a {dtype} tensor named {name!r}")
        start, end = end, end + array.size * ON_DISK[dtype].itemsize
        header[name] = {
            "dtype": DTYPE_CODES[dtype],
            "shape": array.shape,
            "data_offsets": [start, end],
        }
    text = orjson.dumps(header)
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for _, (array, dtype) in ordered:
        for chunk in host_chunks(array):
            file.write(pack(chunk, dtype).data)

"""A tensor's record, and its values as the little-endian bytes that every encoding holds."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from mindlayers._compact import Compact
from mindlayers._dtypes import FLOATS, IN_MEMORY, Array
from mindlayers._errors import FormatError
from mindlayers.serialization import limits
from mindlayers.serialization.compound_types import Repeated
from mindlayers.serialization.field_types import PLAIN_TYPES, Choice
from mindlayers.serialization.records import RecordType, Whole

HostArray: TypeAlias = np.ndarray[Any, Any]

QUANTIZED = ("float16", "bfloat16", "int8")
ON_DISK: dict[str, np.dtype[Any]] = {
    name: (np.dtype("uint16") if name == "bfloat16" else dtype).newbyteorder("<")
    for name, dtype in IN_MEMORY.items()
}
# Small enough to stay in cache from hashing to writing; a multiple of 3 elements, for base64.
CHUNK_BYTES = 3 << 17

TENSOR_RECORD = RecordType(
    {
        "name": PLAIN_TYPES[str],
        "dtype": Choice(list(IN_MEMORY)),
        "shape": Repeated(tuple, Whole(0)),
        "frozen": PLAIN_TYPES[bool],
        "buffer": PLAIN_TYPES[bool],
        "quantized": Choice(QUANTIZED),
        "scales": PLAIN_TYPES[str],
        "compact": PLAIN_TYPES[bool],
    },
    required=("name", "dtype", "shape"),
)


@dataclass(slots=True)
class TensorRecord:
    name: str
    dtype: str
    shape: tuple[int, ...]
    frozen: bool = False
    buffer: bool = False  # a parameter that unfreezing does not make trainable
    quantized: str | None = None
    scales: str | None = None
    compact: bool = False  # a parameter that stays int8 in memory too
    is_parameter: bool = False  # for writers only: a file says so where it refers to the tensor

    @property
    def stored(self) -> str:
        """The element type in the file."""
        return self.quantized or self.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stored_bytes(self) -> int:
        return self.size * ON_DISK[self.stored].itemsize

    @property
    def base64_length(self) -> int:
        return (self.stored_bytes + 2) // 3 * 4

    def to_json(self) -> dict[str, Any]:
        record: dict[str, Any] = {"name": self.name, "dtype": self.dtype, "shape": list(self.shape)}
        for key in ("frozen", "buffer", "quantized", "scales", "compact"):
            if (value := getattr(self, key)) not in (None, False):
                record[key] = value
        return record

    @classmethod
    def from_json(cls, json: Any) -> "TensorRecord":
        record = cls(**TENSOR_RECORD.load(json))
        limits.check_shape(record.shape)
        if record.quantized and record.dtype not in FLOATS:
            raise FormatError(f"expected a quantized tensor to hold floats, found {record.dtype}")
        if (record.quantized == "int8") != (record.scales is not None):
            raise FormatError('expected "scales" on every int8-quantized tensor, and on no other')
        can_be_compact = record.quantized == "int8" and record.dtype == "float32"
        if record.compact and not (can_be_compact and len(record.shape) > 1 and record.size):
            raise FormatError(
                'expected "compact" only on a float32 tensor that is quantized to int8, and has '
                "two or more axes and some values"
            )
        return record


@dataclass(slots=True)
class Payload:
    """A tensor to write. `chunks()` gives its stored values in order, as flat host arrays."""

    record: TensorRecord
    chunks: Callable[[], Iterator[HostArray]]
    # A GPU's array must be read in the thread whose stream wrote it.
    from_any_thread: bool = True

    @classmethod
    def of(cls, record: TensorRecord, array: Array) -> "Payload":
        """The payload for an array, which may be on any device and have any strides."""
        if type(array) is Compact:
            values, stored = array.values, ON_DISK[record.stored]
            return cls(
                record,
                lambda: (chunk.astype(stored, copy=False) for chunk in host_chunks(values)),
                isinstance(values, np.ndarray),
            )
        return cls(
            record,
            lambda: (pack(chunk, record.dtype) for chunk in host_chunks(array)),
            isinstance(array, np.ndarray),
        )

    @classmethod
    def of_stored(cls, record: TensorRecord, read: Callable[[], HostArray]) -> "Payload":
        return cls(record, lambda: host_chunks(read()))

    def whole(self) -> HostArray:
        return np.concatenate(list(self.chunks()), dtype=ON_DISK[self.record.stored])


def host_chunks(array: Array) -> Iterator[HostArray]:
    """The values in row-major order, a little at a time, so that no whole copy is ever made."""
    if not isinstance(array, np.ndarray) and array.nbytes <= 16 * CHUNK_BYTES:
        array = array.get()  # one large transfer from a GPU is faster than many small ones
    if array.nbytes <= CHUNK_BYTES:
        yield array.ravel()
        return
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    budget = CHUNK_BYTES if isinstance(array, np.ndarray) else 16 * CHUNK_BYTES
    rows = budget // (array.nbytes // len(array))
    for start in range(0, len(array), rows or 1):
        yield from host_chunks(array[start : start + rows] if rows else array[start])


def pack(values: HostArray, dtype: str) -> HostArray:
    """Convert values from their form in memory to their form in the file."""
    if dtype == "bfloat16":
        values = values.view(np.uint32) >> 16
    return values.astype(ON_DISK[dtype], copy=False)


def unpack(stored: HostArray, dtype: str) -> HostArray:
    """Convert values from their form in the file to that in memory, copying only if needed."""
    if dtype == "bfloat16":
        bits = stored.astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    return stored.astype(IN_MEMORY[dtype], copy=False)


def narrow(values: HostArray, dtype: str) -> HostArray:
    """Round floats to `dtype`, in memory's form. What does not fit becomes infinite."""
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = values.astype(IN_MEMORY[dtype])
    if dtype == "bfloat16":
        bits, nan = rounded.reshape(-1).view(np.uint32), np.isnan(rounded)
        bits += 0x7FFF + ((bits >> 16) & 1)
        bits &= 0xFFFF0000
        rounded[nan] = np.nan
    return rounded


def restore(record: TensorRecord, stored: HostArray, scales: HostArray | None) -> HostArray:
    """A tensor's values in its own type, from the stored ones."""
    values = unpack(stored, record.stored)
    if record.quantized is None:
        return values
    if scales is not None:
        with np.errstate(over="ignore", invalid="ignore"):
            values = values * scales.reshape(-1, *[1] * (values.ndim - 1))
    if values.dtype == IN_MEMORY[record.dtype] and record.dtype != "bfloat16":
        return values
    return narrow(values, record.dtype)

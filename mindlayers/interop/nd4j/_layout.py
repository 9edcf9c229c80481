"""ND4J's element types, and the shape info that places elements in an array."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mindlayers._errors import FormatError
from mindlayers.interop._common.cursor import Cursor
from mindlayers.interop._common.records import MAX_RANK, brief

Order: TypeAlias = Literal["c", "f"]
Mode: TypeAlias = Literal["MIXED_DATA_TYPES", "LONG_SHAPE", "JAVACPP"]

EMPTY_FLAG = 8
_UNSIGNED = 8388608


class ElementType(NamedTuple):
    name: str  # ND4J's
    dtype: str  # ours
    code: str  # NumPy's, for the stored bytes
    flags: int

    def read(self, cursor: Cursor, byte_order: str, count: int) -> NDArray[Any]:
        flat = cursor.elements(byte_order + self.code, count, f"the {self.name} data")
        if self.dtype == "bfloat16":
            flat = np.left_shift(flat, 16, dtype=np.uint32).view(np.float32)
        return flat.astype(bool) if self.dtype == "bool" else flat

    def encode(self, flat: NDArray[Any], byte_order: str) -> bytes:
        return flat.astype(byte_order + self.code, copy=False).tobytes()


TYPES = {
    element.name: element
    for element in (
        ElementType("DOUBLE", "float64", "f8", 16384),
        ElementType("FLOAT", "float32", "f4", 8192),
        ElementType("HALF", "float16", "f2", 4096),
        ElementType("LONG", "int64", "i8", 262144),
        ElementType("INT", "int32", "i4", 131072),
        ElementType("SHORT", "int16", "i2", 65536),
        ElementType("UBYTE", "uint8", "u1", 32768 + _UNSIGNED),
        ElementType("BYTE", "int8", "i1", 32768),
        ElementType("BOOL", "bool", "u1", 524288),
        ElementType("BFLOAT16", "bfloat16", "u2", 2048),
        ElementType("UINT16", "uint16", "u2", 65536 + _UNSIGNED),
        ElementType("UINT32", "uint32", "u4", 131072 + _UNSIGNED),
        ElementType("UINT64", "uint64", "u8", 262144 + _UNSIGNED),
    )
}
BY_DTYPE = {element.dtype: element for element in TYPES.values()}
ORDINALS = (*list(TYPES)[:9], "UTF8", "COMPRESSED", *list(TYPES)[9:])
OLD_ORDINALS = ("DOUBLE", "FLOAT", "INT", "HALF", "COMPRESSED", "LONG")  # up to 1.0.0-beta3


def element_type(cursor: Cursor, name: str) -> ElementType:
    if name not in TYPES:
        raise cursor.error(f"expected an element type ({', '.join(TYPES)}), found {brief(name)}")
    return TYPES[name]


def read_ordinal(cursor: Cursor, layout: str, names: Sequence[str], what: str) -> str:
    ordinal = cursor.integer(layout, what)
    if not 0 <= ordinal < len(names):
        raise cursor.error(f"expected {what} from 0 to {len(names) - 1}, found {ordinal}")
    return names[ordinal]


class Layout(NamedTuple):
    """Where each element of an array lies in a flat buffer."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def check(self, count: int, place: str) -> None:
        """Refuse a layout that leaves a buffer of `count` elements, or would multiply it."""
        if min(self.shape, default=0) < 0 or math.prod(filter(None, self.shape)) >= 2**56:
            raise FormatError(f"{place}: {self.shape} is not the shape of an array")
        if not self.size:
            return
        if self.size > count:
            raise FormatError(
                f"{place}: the shape {self.shape} needs {self.size:,} elements, found {count:,}"
            )
        reaches = [(size - 1) * stride for size, stride in zip(self.shape, self.strides)]
        first = self.offset + sum(reach for reach in reaches if reach < 0)
        last = self.offset + sum(reach for reach in reaches if reach > 0)
        if first < 0 or last >= count:
            raise FormatError(
                f"{place}: the shape {self.shape} with strides {self.strides} reaches elements"
                f" {first:,} to {last:,}, outside a buffer of {count:,}"
            )

    def arrange(self, flat: NDArray[Any], place: str) -> NDArray[Any]:
        self.check(flat.size, place)
        if not self.size:
            return np.empty(self.shape, flat.dtype)
        # The stride of an axis of size 1 is arbitrary, and may not even fit in bytes.
        strides = [s * flat.itemsize if n > 1 else 0 for n, s in zip(self.shape, self.strides)]
        view: NDArray[Any] = np.ndarray(
            self.shape, flat.dtype, flat, self.offset * flat.itemsize, strides
        )
        if view.flags.c_contiguous and view.size == flat.size:
            return flat.reshape(self.shape)
        return view.copy(order="K")


def parse_shape_info(cursor: Cursor, info: list[int], has_offset: bool) -> Layout:
    """`info` is rank, shape, strides, then flags (once an offset), step and order."""
    rank = info[0] if info else -1
    lengths = (4, 6) if rank == 0 else (2 * rank + 4,)
    if not 0 <= rank <= MAX_RANK or len(info) not in lengths:
        raise cursor.error(f"expected shape info of 2 * rank + 4 values, found {brief(info)}")
    shape, strides = tuple(info[1 : rank + 1]), tuple(info[rank + 1 : 2 * rank + 1])
    if has_offset:
        return Layout(shape, strides, info[-3])
    if rank == 0 and info[-3] & EMPTY_FLAG:
        return Layout((0,), (1,))
    return Layout(shape, strides)


class Stored(NamedTuple):
    """An array as ND4J holds it: contiguous elements in some order."""

    flat: NDArray[Any]
    element: ElementType
    shape: tuple[int, ...]
    order: Order

    @property
    def strides(self) -> list[int]:
        shape = [max(size, 1) for size in self.shape]
        if len(shape) == 2 and 1 in shape:
            return [1, 1]
        if self.order == "c":
            return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return [math.prod(shape[:axis]) for axis in range(len(shape))]

    @property
    def array(self) -> NDArray[Any]:
        return self.flat.reshape(self.shape, order="C" if self.order == "c" else "F")

    def shape_info(self, mode: Mode, byte_order: str) -> bytes:
        flags = self.element.flags | (0 if self.flat.size else EMPTY_FLAG)
        flags = flags if mode == "MIXED_DATA_TYPES" else 0
        info = [len(self.shape), *self.shape, *self.strides, flags, 1, ord(self.order)]
        return np.array(info, byte_order + ("i4" if mode == "JAVACPP" else "i8")).tobytes()

"""What a kernel of the engine is written against, and the machine that runs it at once."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Protocol

import numpy as np

from mindlayers._backends.native.formulas import Formula
from mindlayers._backends.native.library import Declined, Library, failure
from mindlayers._dtypes import Array
from mindlayers._host.allocator import keep_freed_memory
from mindlayers._host.threads import available_threads

FLOAT32 = np.dtype(np.float32)
LARGE = 1 << 15  # values, from which a few microseconds of preparation pay
Order = tuple[int, ...]  # the axes of an array from the outermost in memory


class Machine(Protocol):
    """What a kernel may ask for. It must not compare sizes, which may be free during recording."""

    def empty(self, shape: Sequence[Any], dtype: Any = FLOAT32, order: Order = ()) -> Array:
        """A new array, in row-major order unless another is given."""

    def like(
        self, *arrays: Array, shape: Sequence[Any] | None = None, dtype: Any = FLOAT32
    ) -> Array:
        """A new array with the first one's shape, whose axes are ordered as NumPy would."""

    def run(
        self,
        name: str,
        arrays: Sequence[Any],
        integers: Sequence[Any] = (),
        reals: Sequence[Any] = (),
    ) -> None:
        """Run the C kernel of this name. Its comment in `csrc/` lists its operands."""

    def map(self, formula: Formula, y: Array, *arrays: Array) -> Array:
        """Fill `y` with a formula of arrays that broadcast to it, and give it."""

    def store_of(self, weight: Array) -> Array | None:
        """Where the kernels may keep a weight in their own layout, if it is constant."""

    def words_of(self, draw: Any) -> Array:
        """A draw of random bits, as an array."""


class Immediate:
    """Runs each kernel when it is called, on NumPy's arrays."""

    def __init__(self, library: Library) -> None:
        self._call, self._codes, self._axis_order = library.call, library.codes, library.axis_order

    def empty(self, shape: Sequence[Any], dtype: Any = FLOAT32, order: Order = ()) -> Array:
        if not order:
            return _aligned(shape, dtype)
        places = [order.index(axis) for axis in range(len(order))]
        return _aligned([shape[axis] for axis in order], dtype).transpose(places)

    def like(
        self, *arrays: Array, shape: Sequence[Any] | None = None, dtype: Any = FLOAT32
    ) -> Array:
        first = arrays[0]
        if first.flags.c_contiguous and (shape is None or len(arrays) == 1):
            return _aligned(first.shape if shape is None else shape, dtype)
        shape = first.shape if shape is None else shape
        words = struct.pack(f"{2 + len(arrays)}q", len(shape), len(arrays), *map(id, arrays))
        if (packed := self._axis_order(words)) < 0:
            raise Declined("")
        order = tuple(packed >> 4 * place & 15 for place in reversed(range(len(shape))))
        return self.empty(shape, dtype, order)

    def run(
        self,
        name: str,
        arrays: Sequence[Any],
        integers: Sequence[Any] = (),
        reals: Sequence[Any] = (),
    ) -> None:
        a, i, r = len(arrays), len(integers), len(reals)
        head, pack = (self._codes[name], available_threads(), a, i, r), _packer(5 + a + i, r)
        try:
            words = pack(*head, *map(id, arrays), *integers, *reals)
        except struct.error:  # a number that no word can hold
            raise Declined("") from None
        if status := self._call(words):
            raise failure(status)

    def map(self, formula: Formula, y: Array, *arrays: Array) -> Array:
        self.run("map", (y, *arrays), *formula.numbers)
        return y

    def store_of(self, weight: Array) -> None:
        return None

    def words_of(self, draw: Any) -> Array:
        return np.array(draw, np.uint64)


@lru_cache(maxsize=256)
def _packer(integers: int, reals: int) -> Callable[..., bytes]:
    return struct.Struct(f"{integers}q{reals}d").pack


def _aligned(shape: Sequence[int], dtype: Any) -> Array:
    """A large array starts on a cache line, so that no vector has to be split between two."""
    count = math.prod(shape)
    if count < LARGE or dtype is not FLOAT32:
        return np.empty(shape, dtype)
    keep_freed_memory()
    room = np.empty(count + 15, dtype)
    start = -room.ctypes.data % 64 // 4
    return room[start : start + count].reshape(shape)


def need_floats(*arrays: Any) -> None:
    """Decline unless every array that is given is float32."""
    for array in arrays:
        if array is not None and array.dtype is not FLOAT32 and array.dtype != FLOAT32:
            raise Declined("")


def need(condition: Any) -> None:
    if not condition:
        raise Declined("")


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)

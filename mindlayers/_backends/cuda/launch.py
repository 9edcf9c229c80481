"""Compiles the files in `kernels/` on first use, and launches their kernels.

A file is compiled once for each set of constants: types such as `T`, the element type, and
numbers such as `RANK`. Two more are derived. `Acc` is the type that sums of `T` are made in, and
`Index` is a 32-bit integer unless an argument needs 64 bits.
"""

import functools
import re
from collections.abc import Callable
from importlib.resources import files
from typing import Any, NamedTuple

import cupy
import numpy as np

from mindlayers._backends.cuda import proofs
from mindlayers._backends.cuda.bfloat16 import BFLOAT16
from mindlayers._backends.cuda.memory import with_room
from mindlayers._dtypes import Array

THREADS = 256
WARP = 32
MOST_BLOCKS = 65535  # kernels loop over whatever more there is
_BLOCKS_ON_TRIAL = 3  # a kernel's check uses so few blocks that even a small input makes them loop
_TERMS_PER_THREAD = 16  # with fewer, another block would cost more than it saves
_ENOUGH_BLOCKS = 1024  # to fill any card
# A quarter of what fits, so that sums of a few indices cannot overflow.
NARROW_INDEX_LIMIT = 1 << 29
# NVRTC would fuse a product with the sum after it, so that `x * x - x * x` could be negative.
# These kernels wait on memory, so rounding each step as NumPy does costs them little.
OPTIONS = ("--fmad=false",)

C_TYPES = {
    np.dtype(name): c_type
    for name, c_type in {
        "bool": "bool",
        "int8": "signed char",
        "int16": "short",
        "int32": "int",
        "int64": "long long",
        "uint8": "unsigned char",
        "uint16": "unsigned short",
        "uint32": "unsigned",
        "uint64": "unsigned long long",
        "float16": "__half",
        "float32": "float",
        "float64": "double",
    }.items()
}
if BFLOAT16 is not None:
    C_TYPES[BFLOAT16] = "Bfloat16"
_NULL = np.uint64(0)


class Grid(NamedTuple):
    blocks: tuple[int, ...]
    threads: tuple[int, ...]


def _blocks(wanted: int) -> tuple[int]:
    return (min(wanted, MOST_BLOCKS if proofs.on_trial() is None else _BLOCKS_ON_TRIAL),)


def each_element(count: int) -> Grid:
    """For a kernel that uses `FOR_EACH`."""
    return Grid(_blocks(-(-count // THREADS)), (THREADS,))


def each_row(rows: int, width: int) -> Grid:
    """For a kernel that uses `FOR_EACH_ROW`: a warp for each short row, a block for a long one."""
    if width > 1024:
        return Grid(_blocks(rows), (THREADS, 1))
    per_block = min(rows, 4) or 1
    return Grid(_blocks(-(-rows // per_block)), (WARP, per_block))


def each_slice(columns: int, length: int, side_by_side: bool) -> tuple[Grid, int]:
    """The grid for a kernel that uses slices.cuh, and the length of a slice.

    It depends on the shape alone, and so does the order of the sums.
    """
    across = WARP if side_by_side else 1
    down = min(THREADS // across, max(WARP // across, 1 << (length - 1).bit_length()))
    blocks = -(-columns // across)
    slice_length = max(down * _TERMS_PER_THREAD, -(-length // -(-_ENOUGH_BLOCKS // blocks)))
    return Grid((blocks, -(-length // slice_length)), (across, down)), slice_length


def accumulator(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type of `Acc`."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def packed(array: Array | None, dtype: np.dtype[Any] | None = None) -> Array:
    """Make the array C-contiguous and of `dtype`, copying it only if it is not."""
    if array is None or (array.flags.c_contiguous and (dtype is None or array.dtype == dtype)):
        return array
    return array.astype(array.dtype if dtype is None else dtype, order="C")


def steps(array: Array) -> tuple[int, ...]:
    """Strides in elements."""
    return tuple(stride // array.itemsize for stride in array.strides)


def launch(kernel: str, grid: Grid, *arguments: Any, **constants: Any) -> None:
    """Queue `kernel`, which is named as "file.cu:function". An empty grid does nothing.

    An array is passed as a pointer and None as a null one, an int or a bool as an `Index`, a tuple
    of ints as a struct of them, a float as an `Acc`, and a NumPy scalar as it is.
    """
    if 0 not in grid.blocks:
        prepared(kernel, grid, *arguments, **constants)()


def prepared(kernel: str, grid: Grid, *arguments: Any, **constants: Any) -> Callable[[], None]:
    """Check and compile the kernel as `launch` does, and give a function that queues it."""
    wide = max(map(_reach, arguments)) >= NARROW_INDEX_LIMIT
    if (tried := proofs.on_trial()) is not None:
        wide = dict(tried.constants).get("Index") == np.int64
    index = np.int64 if wide else np.int32
    real = np.float64 if constants.get("T") == np.float64 else np.float32
    values = tuple(_as_parameter(argument, index, real) for argument in arguments)
    constants["Index"] = np.dtype(index)
    variant = proofs.Variant(kernel, tuple(constants.items()), _source_of)
    proofs.require(variant)
    try:
        function = with_room(_function, variant, cupy.cuda.runtime.getDevice())
    except MemoryError:
        raise
    except Exception as error:
        proofs.reject(variant, error)
        raise
    return functools.partial(with_room, function, grid.blocks, grid.threads, values)


def _source_of(variant: proofs.Variant) -> str:
    return source(variant.kernel.partition(":")[0], **dict(variant.constants))


def source(file: str, **constants: Any) -> str:
    """The text to compile. A constant is a dtype, an int, or lines of code for a macro."""
    if "T" in constants:
        constants["Acc"] = accumulator(constants["T"])
    lines = []
    for name, value in constants.items():
        if isinstance(value, np.dtype):
            lines.append(f"typedef {C_TYPES[value]} {name};")
        elif isinstance(value, str):
            lines.append(f"#define {name} " + value.replace("\n", " \\\n"))
        else:
            lines.append(f"constexpr int {name} = {value:d};")
    text = "\n".join([*lines, read(file)])
    if "typedef Bfloat16" in text:
        text = read("two_bytes.cuh") + text
    return f"#include <cuda_fp16.h>\n{text}" if "__half" in text else text


@functools.cache
def read(file: str) -> str:
    """A file with its headers pasted in, as CuPy's cache would not notice a change in them."""
    text = files(__package__).joinpath("kernels", file).read_text("utf-8")
    return re.sub(r'#include "(.+)"', lambda match: read(match[1]), text)


@functools.cache
def _module(text: str) -> Any:
    return cupy.RawModule(code=text, options=OPTIONS)


@functools.cache
def _function(variant: proofs.Variant, card: int) -> Any:
    """The kernel, compiled and loaded on the current card."""
    return _module(_source_of(variant)).get_function(variant.kernel.partition(":")[2])


def _reach(argument: Any) -> int:
    """The largest index that a kernel may make from an argument."""
    if isinstance(argument, cupy.ndarray):
        return int(max(argument.size, argument.data.mem.size // argument.itemsize))
    if isinstance(argument, tuple):
        return int(max(map(abs, argument)))
    return abs(argument) if isinstance(argument, int) else 0


def _as_parameter(argument: Any, index: Any, real: Any) -> Any:
    if isinstance(argument, int):
        return index(argument)
    if isinstance(argument, tuple):
        return as_struct(np.array(argument, index))
    if type(argument) is float:
        return real(argument)
    return _NULL if argument is None else argument


def as_struct(values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """CuPy passes a NumPy array of one element by value, whatever the element's size."""
    return values.view(f"V{values.nbytes}")


def rows_as_struct(rows: list[list[int]], capacity: int) -> np.ndarray[Any, Any]:
    """A struct that holds an array of `capacity` rows of 64-bit fields."""
    values = np.zeros((capacity, len(rows[0])), np.uint64)
    values[: len(rows)] = rows
    return as_struct(values.ravel())

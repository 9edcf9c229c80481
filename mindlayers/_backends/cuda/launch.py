"""Compiles the files in `kernels/` on first use, and launches their kernels.

A file is compiled once for each set of constants: types such as `T`, the element type, and
numbers such as `RANK`. Two more are derived. `Acc` is the type that sums of `T` are made in, and
`Index` is a 32-bit integer unless an argument needs 64 bits.
"""

import functools
import re
from importlib.resources import files
from typing import Any, NamedTuple

import cupy
import numpy as np

from mindlayers._backends.cuda.memory import with_room
from mindlayers._dtypes import Array

THREADS = 256
WARP = 32
MOST_BLOCKS = 65535  # kernels loop over whatever more there is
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
_NULL = np.uint64(0)


class Grid(NamedTuple):
    blocks: tuple[int, ...]
    threads: tuple[int, ...]


def each_element(count: int) -> Grid:
    """For a kernel that uses `FOR_EACH`."""
    return Grid((min(-(-count // THREADS), MOST_BLOCKS),), (THREADS,))


def each_row(rows: int, width: int) -> Grid:
    """For a kernel that uses `FOR_EACH_ROW`: a warp for each short row, a block for a long one."""
    if width > 1024:
        return Grid((min(rows, MOST_BLOCKS),), (THREADS, 1))
    per_block = min(rows, 4) or 1
    return Grid((min(-(-rows // per_block), MOST_BLOCKS),), (WARP, per_block))


def accumulator(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type of `Acc`."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def packed(array: Array | None, dtype: np.dtype[Any] | None = None) -> Array:
    """The array, C-contiguous and of `dtype`; itself if it is already."""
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
    if 0 in grid.blocks:
        return
    wide = max(map(_reach, arguments)) >= NARROW_INDEX_LIMIT
    index = np.int64 if wide else np.int32
    real = np.float64 if constants.get("T") == np.float64 else np.float32
    values = tuple(_as_parameter(argument, index, real) for argument in arguments)
    constants["Index"] = np.dtype(index)
    with_room(lambda: _function(kernel, **constants)(grid.blocks, grid.threads, values))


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
    return f"#include <cuda_fp16.h>\n{text}" if "__half" in text else text


@functools.cache
def read(file: str) -> str:
    """A file with its headers pasted in, as CuPy's cache would not notice a change in them."""
    text = files(__package__).joinpath("kernels", file).read_text("utf-8")
    return re.sub(r'#include "(.+)"', lambda match: read(match[1]), text)


@functools.cache
def _module(file: str, **constants: Any) -> Any:
    return cupy.RawModule(code=source(file, **constants), options=OPTIONS)


@functools.cache
def _function(kernel: str, **constants: Any) -> Any:
    file, name = kernel.split(":")
    return _module(file, **constants).get_function(name)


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

"""Element types, known by name because NumPy has no bfloat16.

A bfloat16 weight is held as a `Compact`. Other bfloat16 tensors hold float32 values that have been
rounded, or on a GPU an array of two bytes a value.
"""

from collections.abc import Collection
from contextlib import suppress
from functools import cache
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from mindlayers._errors import InputError, SettingError

Array: TypeAlias = Any  # a NumPy or a CuPy array
Precision: TypeAlias = Literal["float64", "float32", "float16", "bfloat16"]

FLOATS: tuple[str, ...] = get_args(Precision)
HALVES = ("float16", "bfloat16")
COMPLEXES = ("complex64", "complex128")
INEXACT = frozenset(FLOATS + COMPLEXES)
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
# The type of a value that is no array, but whatever a kernel saves for its backward kernel.
RESIDUAL = "residual"

IN_MEMORY: dict[str, np.dtype[Any]] = {
    name: np.dtype("float32" if name == "bfloat16" else name)
    for name in (*FLOATS, *COMPLEXES, *INTEGERS, "bool")
}
_NAMES = {dtype: name for name, dtype in IN_MEMORY.items() if name != "bfloat16"}


def dtype_of(array: Array) -> str:
    """Name an array's element type, refusing strings, objects and the like."""
    name = _NAMES.get(array.dtype) or array.dtype.name
    if name not in IN_MEMORY:
        raise InputError(f"expected an array of numbers, found dtype {array.dtype}")
    return name


def dtype_name(dtype: object) -> str:
    """Name a dtype that a user gave as a string, a NumPy type or a Python type."""
    return _name_among(IN_MEMORY, dtype, "dtype")


def precision_name(precision: object) -> str:
    """Like `dtype_name`, for the four floating-point precisions only."""
    return _name_among(FLOATS, precision, "precision")


def storage_name(storage: object) -> str:
    """Like `precision_name`, for the types in which weights can be held."""
    return _name_among((*FLOATS, "int8"), storage, "storage type")


def _name_among(names: Collection[str], given: object, what: str) -> str:
    name = given
    if isinstance(given, type | np.dtype):
        with suppress(TypeError):  # an abstract type, such as np.floating
            name = np.dtype(given).name
    if not isinstance(name, str) or name not in names:
        raise SettingError(f"expected a {what} ({', '.join(names)}), found {given!r}")
    return name


def stored_size(dtype: str) -> int:
    """Bytes per element in a file."""
    return 2 if dtype == "bfloat16" else IN_MEMORY[dtype].itemsize


@cache
def promote(first: str, second: str) -> str:
    """The type of a result. As in PyTorch, an integer never widens a float."""
    if first == second:
        return first
    inexact = [name for name in (first, second) if name in INEXACT]
    if len(inexact) == 1:
        return inexact[0]
    return np.promote_types(IN_MEMORY[first], IN_MEMORY[second]).name

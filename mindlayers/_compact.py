"""Weights that take one or two bytes a value in memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mindlayers._dtypes import Array

_KINDS = {"b": "int8", "H": "bfloat16", "e": "float16"}  # by NumPy's code for the values' type


@dataclass(frozen=True, eq=False, slots=True)
class Compact:
    """A weight's values in the narrow form in which a file stores them.

    An optimiser changes bfloat16 values in place. int8 values never change.
    """

    values: Array  # in row-major order: int8, float16, or the bits of bfloat16 as uint16
    scales: Array | None = None  # for int8, a float32 factor for each index of the first axis

    @classmethod
    def of_bfloat16(cls, rounded: Array) -> Compact:
        """Pack float32 values that have been rounded to bfloat16, or a GPU's bfloat16 array."""
        flat = rounded.ravel()
        bits = flat.view(np.uint16) if flat.itemsize == 2 else flat.view(np.uint32) >> 16
        return cls(bits.astype(np.uint16).reshape(rounded.shape))

    @property
    def kind(self) -> str:
        return _KINDS[self.values.dtype.char]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def nbytes(self) -> int:
        return int(self.values.nbytes + (0 if self.scales is None else self.scales.nbytes))

    def __len__(self) -> int:
        return len(self.values)

    def __setitem__(self, index: Any, rounded: Array) -> None:
        """Overwrite bfloat16 values with float32 ones that have been rounded."""
        self.values[index] = rounded.view(np.uint32) >> 16

    def copy(self, order: str = "C") -> Compact:
        return self.map(lambda array: array.copy(order))

    def ravel(self) -> Compact:
        """A view of 16-bit values with one axis."""
        return Compact(self.values.reshape(-1))

    def map(self, change: Callable[[Array], Array]) -> Compact:
        """Apply `change` to the values and to the scales, such as a move to another device."""
        return Compact(change(self.values), None if self.scales is None else change(self.scales))

    def rows(self, index: Any) -> Compact:
        """The part that a slice or a vector of indices picks along the first axis."""
        return self.map(lambda array: array[index])

    def expanded(self) -> Array:
        """The values as an ordinary array: float32, or float16 if that is what they are."""
        if self.scales is not None:
            wide = self.values.astype(np.float32)
            with np.errstate(all="ignore"):
                wide *= self.scales.reshape(-1, *(1,) * (wide.ndim - 1))
            return wide
        if self.kind == "float16":
            return self.values
        bits = self.values.astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)


def expanded(data: Array | Compact) -> Array:
    """A compact weight as an ordinary array; anything else as it is."""
    return data.expanded() if type(data) is Compact else data


def stored_array(data: Array | Compact) -> Array:
    """The array that holds a compact weight's values; anything else as it is."""
    return data.values if type(data) is Compact else data


def map_arrays(change: Callable[[Array], Array], data: Array | Compact) -> Any:
    """Apply `change` to an array, or to those that make up a compact weight."""
    return data.map(change) if type(data) is Compact else change(data)

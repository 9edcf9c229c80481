"""Quicker ways to get what some of NumPy's functions give."""

import functools
import math
from typing import Any

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.tuned.chunks import SHARED_CHUNK

_WORTH_AN_ARRAY = 256  # elements
_INTEGERS = {size: np.dtype(f"i{size}") for size in (1, 2, 4, 8)}


def least(x: Array) -> Any:
    """`x.min()` as a Python number, in a fraction of the time on a small array. NaN wins."""
    return x.item(x.argmin())


def greatest(x: Array) -> Any:
    """`x.max()` as a Python number, in a fraction of the time on a small array. NaN wins."""
    return x.item(x.argmax())


@functools.lru_cache(16)
def _filled(value: int, dtype: np.dtype[Any]) -> Array:
    return np.full(SHARED_CHUNK, value, dtype)


@functools.lru_cache(256)
def _filled_as(value: int, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    return _filled(value, dtype)[: math.prod(shape)].reshape(shape)


def bound(x: Array, value: Any) -> Any:
    """`value` as an operand of `maximum` or `minimum`, which NumPy vectorises for arrays only.

    Only integers become arrays. They are the formulas' own constants, so there are few to keep.
    """
    if type(value) is int and _WORTH_AN_ARRAY <= x.size <= SHARED_CHUNK and x.flags.c_contiguous:
        return _filled_as(value, x.dtype, x.shape)
    return value


def masked(values: Array, keep: Array, out: Array | None = None) -> Array:
    """`where(keep, values, 0)`, by multiplying the bits. A random mask makes `where` slow."""
    bits = _INTEGERS[values.itemsize]
    target = None if out is None else out.view(bits)
    return np.multiply(values.view(bits), keep, target).view(values.dtype)


class _QuickNumpy:
    """Serves as `xp` to the reference formulas: NumPy, with three functions replaced."""

    def maximum(self, x: Array, other: Any) -> Array:
        return np.maximum(x, bound(x, other))

    def minimum(self, x: Array, other: Any) -> Array:
        return np.minimum(x, bound(x, other))

    def where(self, condition: Array, yes: Array, no: Any) -> Array:
        is_zero = type(no) is yes.dtype.type and not no
        return masked(yes, condition) if is_zero else np.where(condition, yes, no)

    def __getattr__(self, name: str) -> Any:
        found = self.__dict__[name] = getattr(np, name)
        return found


quick_numpy = _QuickNumpy()

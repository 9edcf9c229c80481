"""New arrays, whose sizes may be free, and the sizes of arrays."""

import math
from typing import Any

import numpy as np

from mindlayers._core.cast import unchanged
from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import INEXACT, Array, dtype_name
from mindlayers._errors import InputError, SettingError
from mindlayers._ir import batching
from mindlayers._ir.dims import Shape
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.rounding import convert
from mindlayers.ops._axes import Integer, Integers, as_tuple, possible, range_length
from mindlayers.ops._shaping import broadcast_to, broadcast_to_shape, moved
from mindlayers.ops._transforms import copy
from mindlayers.serialization.fields import Count

__all__ = [
    "arange",
    "full",
    "full_like",
    "ones",
    "ones_like",
    "shape",
    "tril",
    "triu",
    "zeros",
    "zeros_like",
]


def _chosen_dtype(default: str, *, dtype: str | None, **settings: Any) -> str:
    return default if dtype is None else dtype_name(dtype)


def _name(dtype: object) -> str | None:
    return None if dtype is None else dtype_name(dtype)


def _filled(k: Context, shape: Shape, value: Array, dtype: str) -> Array:
    return k.xp.broadcast_to(convert(k, value, dtype), shape).copy()


@op(
    shape=lambda value, *, shape, dtype: broadcast_to_shape(value, shape=shape),
    result=_chosen_dtype,
    exact=(0,),
    style="movement",
    takes_shape=True,
)
def _full(
    k: Context, value: Array, *, shape: Count | tuple[Count, ...], dtype: str | None
) -> Array:
    return _filled(k, as_tuple(shape), value, dtype or k.precision)


_full.gradient(lambda y, value, **_: [unchanged])


def full(shape: Integers, fill_value: TensorLike, dtype: object = None) -> Tensor:
    """An array filled with `fill_value`.

    Floats are float32 by default. Inside a layer they have that layer's precision.
    """
    if dtype is None and not isinstance(fill_value, float):
        typed = np.asarray(fill_value) if isinstance(fill_value, np.generic) else fill_value
        return copy(broadcast_to(typed, shape))
    return _full(fill_value, shape=shape, dtype=_name(dtype))


def zeros(shape: Integers, dtype: object = None) -> Tensor:
    """An array of zeros, with the same default type as `full`."""
    return full(shape, 0.0, dtype)


def ones(shape: Integers, dtype: object = None) -> Tensor:
    """An array of ones, with the same default type as `full`."""
    return full(shape, 1.0, dtype)


@moved(
    lambda x, value, *, dtype: broadcast_to_shape(value, shape=x),
    result=_chosen_dtype,
    exact=(1,),
    no_gradient=(0,),
    batch=batching.always,
)
def _full_like(k: Context, x: Array, value: Array, *, dtype: str | None) -> Array:
    return _filled(k, x.shape, value, dtype or k.precision)


_full_like.gradient(lambda y, x, value, **_: [None, unchanged])


def full_like(
    x: TensorLike, fill_value: TensorLike, dtype: object = None, *, out: TensorLike | None = None
) -> Tensor:
    """An array filled with `fill_value`. It has the shape of `x`, and by default its type."""
    return _full_like(x, fill_value, dtype=_name(dtype), out=out)


def zeros_like(x: TensorLike, dtype: object = None) -> Tensor:
    """An array of zeros. It has the shape of `x`, and by default its type."""
    return full_like(x, 0, dtype)


def ones_like(x: TensorLike, dtype: object = None) -> Tensor:
    """An array of ones. It has the shape of `x`, and by default its type."""
    return full_like(x, 1, dtype)


def _arange_shape(*, start: Any, stop: Any, step: Any, dtype: str | None) -> Shape:
    if not any(isinstance(number, float) for number in (start, stop, step)):
        return possible((range_length(start, stop, step),))
    if step == 0 or not math.isfinite((stop - start) / step):
        raise SettingError(f"expected a finite range, found {start} to {stop} in steps of {step}")
    return possible((max(math.ceil((stop - start) / step), 0),))


@op(shape=_arange_shape, result=_chosen_dtype)
def _arange(
    k: Context, *, start: int | float, stop: int | float, step: int | float, dtype: str | None
) -> Array:
    (length,) = _arange_shape(start=start, stop=stop, step=step, dtype=dtype)
    return k.xp.arange(length, dtype="int64") * step + start


def arange(
    start: float | Tensor,
    stop: float | Tensor | None = None,
    step: float | Tensor = 1,
    dtype: object = None,
) -> Tensor:
    """Evenly spaced values from `start` up to, but not including, `stop`.

    As with Python's `range`, a single number is the `stop`, and the values start at 0.
    """
    if stop is None:
        start, stop = 0, start
    inexact = (
        isinstance(number, float) or str(getattr(number, "dtype", "")) in INEXACT
        for number in (start, stop, step)
    )
    default = None if any(inexact) else "int64"
    return _arange(start=start, stop=stop, step=step, dtype=_name(dtype) or default)


@moved(
    lambda x: (len(x),),
    result="int64",
    exact=(0,),
    from_shapes=lambda x: Tensor([*map(int, x)], "int64"),
)
def _shape(k: Context, x: Array) -> Array:
    return k.xp.asarray(x.shape, "int64")


def shape(x: TensorLike) -> Tensor:
    """The sizes of `x` as an int64 tensor, for a graph in which `x.shape` is not known."""
    return _shape(x)


def _matrices_shape(x: Shape, *, diagonal: int) -> Shape:
    if len(x) < 2:
        raise InputError(f"expected a matrix or a stack of them, found shape {x}")
    return x


def _triangle(k: Context, x: Array, diagonal: int, side: Any) -> Array:
    rows, columns = x.shape[-2:]
    diagonal = min(max(diagonal, -rows), columns)
    kept = side(k.xp.arange(columns) - diagonal, k.xp.arange(rows)[:, None])
    return k.xp.where(kept, x, x.dtype.type(0))


@moved(_matrices_shape, batch=batching.outside_the_product)
def _tril(k: Context, x: Array, *, diagonal: int) -> Array:
    return _triangle(k, x, diagonal, k.xp.less_equal)


_tril.gradient(lambda y, x, *, diagonal: [lambda g: tril(g, diagonal)])


def tril(x: TensorLike, k: Integer = 0) -> Tensor:
    """The lower triangle of the last two axes. Values above diagonal `k` become zero."""
    return _tril(x, diagonal=k)


@moved(_matrices_shape, batch=batching.outside_the_product)
def _triu(k: Context, x: Array, *, diagonal: int) -> Array:
    return _triangle(k, x, diagonal, k.xp.greater_equal)


_triu.gradient(lambda y, x, *, diagonal: [lambda g: triu(g, diagonal)])


def triu(x: TensorLike, k: Integer = 0) -> Tensor:
    """The upper triangle of the last two axes. Values below diagonal `k` become zero."""
    return _triu(x, diagonal=k)

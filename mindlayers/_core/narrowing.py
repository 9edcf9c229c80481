"""Keeps a model that computes in 16 bits finite and right.

A 16-bit precision is meant for weights and their products. Raw inputs, constants, buffers, masks
and epsilons often need more, so an op that uses one computes in float32. Its result stays float32
until it enters a product, or leaves the 16-bit part of the model.

An activation can still overflow. Inference then repeats the call in float32.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mindlayers._backends import to_host
from mindlayers._context import scope
from mindlayers._core.parameter import Parameter, first_overflow
from mindlayers._core.tensor import Constant, Tensor, own_copy
from mindlayers._dtypes import HALVES
from mindlayers._tree import leaves, map_leaves
from mindlayers.compat.reference.rounding import overflows

# The least and the greatest magnitude that each type holds at its full precision.
_RANGES = {"float16": (2.0**-14, 65504.0), "bfloat16": (2.0**-126, 3.3895313892515355e38)}
_CLOSE_TO_ONE = 2.0**-7  # a limit or a decay this close to 1 is used for its distance from 1


def dtype_in_narrow_layer(op: Any, operands: list[Any], dtype: str, narrow: str) -> str:
    """The type in which an op computes inside a layer of the 16-bit precision `narrow`.

    `dtype` is the type that its operands would give it anywhere else.
    """
    if dtype not in (narrow, "float32"):
        return dtype
    tensors = [v for i, v in enumerate(operands) if isinstance(v, Tensor) and i not in op.exact]
    if any(map(_is_wide_constant, tensors)):
        return "float32"
    has_narrow_operand = any(t._dtype == narrow or t._is_weight() for t in tensors)
    if op.is_product and has_narrow_operand:
        return narrow
    squares = op.name == "multiply" and operands[0] is operands[1]
    numbers = (
        v
        for i, v in enumerate(operands)
        if type(v) is float or (type(v) is int and i not in op.exact)
    )
    needs_more = (
        (narrow == "float16" and (op.grows or squares))
        or not (has_narrow_operand or op.name == "full")  # such as positions
        or any(_is_beyond(number, narrow) for number in numbers)
    )
    return "float32" if needs_more else dtype


def _is_wide_constant(tensor: Tensor) -> bool:
    constant = type(tensor) is Constant or (isinstance(tensor, Parameter) and tensor._buffer)
    return constant and tensor._dtype in ("float32", "float64")


def _is_beyond(number: float, dtype: str) -> bool:
    (least, most), size = _RANGES[dtype], abs(number)
    return 0 < size < least or most < size < np.inf or 0 < abs(size - 1) < _CLOSE_TO_ONE


def without_overflow(run: Callable[[], Any], in_float32: Callable[[], Any]) -> Any:
    """The outputs of `run()`, or those of `in_float32()` if 16 bits were not enough.

    `run` gives tensors or arrays. A repeated output keeps its 16-bit type if it fits.
    """
    seen: list[bool] = []
    with scope.using(overflows, seen):
        outputs = run()
    spoilt = _count_not_finite(outputs)
    if not seen and not spoilt:
        return outputs
    wide = in_float32()
    if not seen and _count_not_finite(wide) >= spoilt:
        return outputs
    earlier = leaves(outputs)
    return map_leaves(lambda leaf: _narrowed_like(leaf, next(earlier, None)), wide)


def _count_not_finite(outputs: Any) -> int:
    arrays = (to_host(y._readable()) if isinstance(y, Tensor) else y for y in _with_values(outputs))
    return sum(int(np.count_nonzero(~np.isfinite(y))) for y in arrays if isinstance(y, np.ndarray))


def _with_values(outputs: Any) -> list[Any]:
    return [y for y in leaves(outputs) if not isinstance(y, Tensor) or y._data is not None]


def _narrowed_like(wide: Any, earlier: Any) -> Any:
    dtype = str(getattr(earlier, "dtype", ""))
    if not isinstance(wide, Tensor) or wide._data is None:
        return wide
    narrow = wide
    if dtype in HALVES and first_overflow(wide._data, own_copy(wide._data, dtype)) is None:
        narrow = Tensor(wide, dtype)
    return narrow if isinstance(earlier, Tensor) else narrow.numpy()

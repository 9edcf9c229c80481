"""Keeps a model that computes in 16 bits finite.

A 16-bit precision is meant for weights and activations. Constants, buffers, masks and epsilons are
often beyond its range, so an op that uses one computes in float32. Its result stays float32 until
it reaches a built-in layer with weights, or leaves the 16-bit part of the model.

An activation can still overflow. Inference then repeats the call in float32.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mindlayers._backends import to_host
from mindlayers._core.parameter import Parameter, first_overflow
from mindlayers._core.structure import leaves, map_leaves
from mindlayers._core.tensor import Constant, Tensor, own_copy
from mindlayers._dtypes import HALVES

# The least and the greatest magnitude that each type holds at its full precision.
_RANGES = {"float16": (2.0**-14, 65504.0), "bfloat16": (2.0**-126, 3.3895313892515355e38)}


def needs_float32(op: Any, operands: list[Any], dtype: str) -> bool:
    """Whether an op inside a layer must compute in float32 in place of the 16-bit `dtype`."""
    squares = op.name == "multiply" and operands[0] is operands[1]
    if dtype == "float16" and (op.grows or squares):
        return True
    least, most = _RANGES[dtype]
    for position, operand in enumerate(operands):
        if type(operand) is float or (type(operand) is int and position not in op.exact):
            if 0 < abs(operand) < least or most < abs(operand) < np.inf:
                return True
        elif position not in op.exact and _is_wide_constant(operand):
            return True
    return False


def _is_wide_constant(operand: Any) -> bool:
    constant = type(operand) is Constant or (isinstance(operand, Parameter) and operand._buffer)
    return constant and operand._dtype in ("float32", "float64")


def without_overflow(outputs: Any, in_float32: Callable[[], Any]) -> Any:
    """The outputs of a 16-bit call, or those of `in_float32()` if more of these are finite.

    The outputs are all tensors or all arrays. A repeated one keeps the 16-bit type if it fits.
    """
    spoilt = _count_not_finite(outputs)
    if not spoilt or _count_not_finite(wide := in_float32()) >= spoilt:
        return outputs
    earlier = leaves(outputs)
    return map_leaves(lambda leaf: _narrowed_like(leaf, next(earlier, None)), wide)


def _count_not_finite(outputs: Any) -> int:
    arrays = (to_host(y._readable()) if isinstance(y, Tensor) else y for y in leaves(outputs))
    return sum(int(np.count_nonzero(~np.isfinite(y))) for y in arrays if isinstance(y, np.ndarray))


def _narrowed_like(wide: Any, earlier: Any) -> Any:
    dtype = str(getattr(earlier, "dtype", ""))
    if not isinstance(wide, Tensor):
        return wide
    narrow = wide
    if dtype in HALVES and first_overflow(wide._data, own_copy(wide._data, dtype)) is None:
        narrow = Tensor(wide, dtype)
    return narrow if isinstance(earlier, Tensor) else narrow.numpy()

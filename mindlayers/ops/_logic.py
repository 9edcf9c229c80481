"""Comparisons, logic and choosing by a condition."""

from typing import Any

from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array
from mindlayers._ir import batching
from mindlayers._ir.shapes import broadcast
from mindlayers.compat.kernel import Context
from mindlayers.ops._elementwise import binary, integers_only, numbers_only, unary

__all__ = [
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "equal",
    "greater",
    "greater_equal",
    "invert",
    "isfinite",
    "isinf",
    "isnan",
    "left_shift",
    "less",
    "less_equal",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "not_equal",
    "right_shift",
    "where",
]

# As a formula, a number is first rounded to the tensor's precision, so float16's 0.1 equals 0.1.
_TEST: dict[str, Any] = {
    "domain": "any",
    "result": "bool",
    "style": "formula",
    "batch": batching.broadcast,
}
_ORDER: dict[str, Any] = {**_TEST, "domain": "real"}


def _shiftable(dtype: str, /) -> str:
    return numbers_only(integers_only(dtype))


equal = binary("equal", "`a == b`.", **_TEST)
not_equal = binary("not_equal", "`a != b`.", **_TEST)
less = binary("less", "`a < b`.", **_ORDER)
less_equal = binary("less_equal", "`a <= b`.", **_ORDER)
greater = binary("greater", "`a > b`.", **_ORDER)
greater_equal = binary("greater_equal", "`a >= b`.", **_ORDER)

isnan = unary("isnan", "Whether each value is NaN.", **_TEST)
isinf = unary("isinf", "Whether each value is infinite.", **_TEST)
isfinite = unary("isfinite", "Whether each value is neither infinite nor NaN.", **_TEST)

logical_not = unary("logical_not", "Whether each value is zero.", **_ORDER)
logical_and = binary("logical_and", "Whether both are non-zero.", **_ORDER)
logical_or = binary("logical_or", "Whether either is non-zero.", **_ORDER)
logical_xor = binary("logical_xor", "Whether exactly one is non-zero.", **_ORDER)

invert = unary("invert", "`~x`.", domain="real", result=integers_only, style="formula")
bitwise_and = binary("bitwise_and", "`a & b`.", result=integers_only)
bitwise_or = binary("bitwise_or", "`a | b`.", result=integers_only)
bitwise_xor = binary("bitwise_xor", "`a ^ b`.", result=integers_only)
left_shift = binary("left_shift", "`a << b`.", result=_shiftable)
right_shift = binary("right_shift", "`a >> b`.", result=_shiftable)


@op(
    shape=broadcast,
    domain="any",
    style="movement",
    exact=(0,),
    no_gradient=(0,),
    batch=batching.broadcast,
)
def _where(k: Context, condition: Array, a: Array, b: Array) -> Array:
    return k.xp.where(condition, a, b)


@_where.gradient
def _(y: Tensor, condition: Any, a: Any, b: Any) -> Any:
    return [None, lambda g: where(condition, g, 0), lambda g: where(condition, 0, g)]


def where(
    condition: TensorLike, a: TensorLike, b: TensorLike, *, out: TensorLike | None = None
) -> Tensor:
    """`a` where `condition` is non-zero, and `b` elsewhere."""
    return _where(condition, a, b, out=out)

"""Elementwise arithmetic, comparisons, logic and casts."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from mindlayers import ops
from mindlayers._core.cast import cast
from mindlayers._dtypes import INEXACT, INTEGERS
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.model import DTYPES, dtype_named

_UNARY: dict[str, Callable[..., Any]] = {
    "Abs": ops.abs,
    "Acos": ops.arccos,
    "Acosh": ops.arccosh,
    "Asin": ops.arcsin,
    "Asinh": ops.arcsinh,
    "Atan": ops.arctan,
    "Atanh": ops.arctanh,
    "BitwiseNot": ops.invert,
    "Ceil": ops.ceil,
    "Cos": ops.cos,
    "Cosh": ops.cosh,
    "Erf": ops.erf,
    "Exp": ops.exp,
    "Expm1": ops.expm1,
    "Floor": ops.floor,
    "IsNaN": ops.isnan,
    "Log": ops.log,
    "Log1p": ops.log1p,
    "Neg": ops.negative,
    "Not": ops.logical_not,
    "Reciprocal": ops.reciprocal,
    "Round": ops.round,
    "Sign": ops.sign,
    "Sin": ops.sin,
    "Sinh": ops.sinh,
    "Sqrt": ops.sqrt,
    "Tan": ops.tan,
}
_PAIRWISE: dict[str, Callable[..., Any]] = {
    "Add": ops.add,
    "And": ops.logical_and,
    "BitwiseAnd": ops.bitwise_and,
    "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor,
    "Equal": ops.equal,
    "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal,
    "Less": ops.less,
    "LessOrEqual": ops.less_equal,
    "Max": ops.maximum,
    "Min": ops.minimum,
    "Mul": ops.multiply,
    "Or": ops.logical_or,
    "Sub": ops.subtract,
    "Sum": ops.add,
    "Xor": ops.logical_xor,
}


@operator(*_UNARY)
def _unary(call: Call) -> Any:
    return _UNARY[call.operator](call.tensor())


@operator(*_PAIRWISE)
def _pairwise(call: Call) -> Any:
    operands = call.operands()
    if len(operands) > 2:
        operands[0] = call.tensor()  # so that two bare numbers never meet and lose their type
    return reduce(_PAIRWISE[call.operator], operands)


@operator("Mean")
def _mean(call: Call) -> Any:
    return ops.divide(reduce(ops.add, map(call.as_tensor, call.inputs)), len(call.inputs))


@operator("Div")
def _divide(call: Call) -> Any:
    a, b = call.operands()
    if call.input(0).dtype in INEXACT:
        return ops.divide(a, b)
    return ops.floor_divide(ops.subtract(a, ops.fmod(a, b)), b)  # rounds towards zero


@operator("Mod", allowed={"fmod": (0, 1)})
def _modulo(call: Call) -> Any:
    return (ops.fmod if call["fmod"] else ops.remainder)(*call.operands())


@operator("Pow")
def _power(call: Call) -> Any:
    (base, exponent), (dtype, other) = call.operands(), (value.dtype for value in call.inputs)
    if dtype == other:
        return ops.power(base, exponent)
    # The result has the type of the base, whatever that of the exponent.
    wide = dtype if dtype in INEXACT else "int64" if other in INTEGERS else "float64"
    if dtype in INEXACT and other in INEXACT:
        return cast(ops.power(call.tensor(), exponent), dtype)
    return cast(ops.power(cast(call.tensor(), wide), cast(call.tensor(1), wide)), dtype)


@operator("BitShift", allowed={"direction": ("LEFT", "RIGHT")})
def _shift(call: Call) -> Any:
    return (ops.left_shift if call["direction"] == "LEFT" else ops.right_shift)(*call.operands())


@operator("IsInf")
def _is_infinite(call: Call) -> Any:
    x, negative, positive = call.tensor(), call["detect_negative"], call["detect_positive"]
    if negative and positive:
        return ops.isinf(x)
    if not negative and not positive:
        return ops.zeros_like(x, "bool")
    return ops.equal(x, float("inf" if positive else "-inf"))


@operator("Where")
def _where(call: Call) -> Any:
    return ops.where(call.tensor(), *call.operands(1, 2))


@operator("Cast", allowed={"to": DTYPES}, keeps_weight=True)
def _cast(call: Call) -> Any:
    return _converted(call, dtype_named(call["to"]))


@operator("CastLike", keeps_weight=True)
def _cast_like(call: Call) -> Any:
    return _converted(call, call.input(1).dtype)


def _converted(call: Call, dtype: str) -> Any:
    return call.input(0) if call.input(0).dtype == dtype else cast(call.tensor(), dtype)

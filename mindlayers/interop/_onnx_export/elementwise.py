"""Rules for arithmetic, logic, functions of one value and activations."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from mindlayers._dtypes import FLOATS, INTEGERS
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.rounding import convert
from mindlayers.interop._onnx_export.wires import Rules, Wire, divide_whole, rules_for
from mindlayers.interop._onnx_metadata import STOP, to_notes

_SAME = {
    **{name: name.capitalize() for name in ["sign", "reciprocal", "sqrt", "exp", "log", "erf"]},
    **{name: name.capitalize() for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    **{f"arc{name}": f"A{name}" for name in ["sin", "cos", "tan", "sinh", "cosh", "tanh"]},
    **{name: name.capitalize() for name in ["relu", "sigmoid", "mish", "selu"]},
    "negative": "Neg",
    "subtract": "Sub",
    "divide": "Div",
    "hardswish": "HardSwish",
}
# The operator for numbers, and the one for booleans.
_EITHER = {
    "add": ("Add", "Or"),
    "multiply": ("Mul", "And"),
    "maximum": ("Max", "Or"),
    "minimum": ("Min", "And"),
    "abs": ("Abs", "Identity"),
    "invert": ("BitwiseNot", "Not"),
    "bitwise_and": ("BitwiseAnd", "And"),
    "bitwise_or": ("BitwiseOr", "Or"),
    "bitwise_xor": ("BitwiseXor", "Xor"),
}
_ORDERS = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


def _node(for_numbers: str, for_booleans: str = "") -> Callable[..., Wire]:
    return lambda x, *others: x.op(for_booleans if x.dtype == "bool" else for_numbers, *others)


def _ordered(compare: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """ONNX orders numbers only."""
    return lambda *pair: compare(*(x.to("int32") if x.dtype == "bool" else x for x in pair))


def _logical(combine: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: combine(*(x.to("bool") for x in operands))


def _rounding(rounded: Callable[[Wire], Wire]) -> Callable[[Wire], Wire]:
    return lambda x: rounded(x) if x.dtype in FLOATS else x


def _test(name: str) -> Callable[[Wire], Wire]:
    return lambda x: x.to(x.dtype if x.dtype in FLOATS else "float32").op(name, dtype="bool")


def _never_zero(b: Wire) -> Any:
    """An integer divisor. What is left of a division by 0 is 0, as it is by 1."""
    return b if b.array is not None and b.array.all() else b + b.equals(0).to(b.dtype)


def _remainder(a: Wire, b: Wire) -> Any:
    if a.dtype not in FLOATS:
        return a % _never_zero(b)
    rest = a.op("Mod", b, fmod=1)
    return (~rest.equals(0) & ((rest < 0) ^ (b < 0))).where(rest + b, rest)


def _fmod(a: Wire, b: Wire) -> Any:
    if a.dtype in FLOATS:
        return a.op("Mod", b, fmod=1)
    b = _never_zero(b)
    return a - a / b * b


def _floor_divide(a: Wire, b: Wire) -> Any:
    if a.dtype not in FLOATS:
        return divide_whole(a, b)
    return b.equals(0).where(a / b, ((a - _remainder(a, b)) / b).op("Round"))


def _power(a: Wire, b: Wire) -> Any:
    if a.dtype in FLOATS:
        return a**b
    a, b = a.to("int64"), b.to("int64")
    return ((b >= 0) | abs(a).equals(1)).where(a ** abs(b), 0)


def arctan2(y: Wire, x: Wire) -> Any:
    # The reciprocal tells -0.0 from 0.0.
    left, below = ((v < 0) | (1 / v < 0) for v in (x, y))
    angle = y.equals(0).where(y, (y / x).op("Atan"))
    return left.where(angle + below.where(y.like(-math.pi), math.pi), angle)


def _shifted(a: Wire, b: Wire, direction: str) -> Any:
    """ONNX shifts unsigned integers only, and by less than their width."""
    places = b.to("uint64")
    moved = a.to("uint64").op("BitShift", places, direction=direction)
    return (moved * (places < 64).to("uint64")).to(a.dtype)


def _right_shift(a: Wire, b: Wire) -> Any:
    if a.dtype.startswith("u"):
        return _shifted(a, b, "RIGHT")
    signs = -(a < 0).to(a.dtype)
    return _shifted(a.op("BitwiseXor", signs), b, "RIGHT").op("BitwiseXor", signs)


def log1p(x: Wire) -> Any:
    """Near zero, the rounding error of `1 + x` is divided out again."""
    total = 1 + x
    log = total.op("Log")
    return total.equals(1).where(x, (abs(x) < 0.5).where(log * (x / (total - 1)), log))


def _expm1(x: Wire) -> Any:
    half = (x * 0.5).op("Tanh")
    return (abs(x) < 0.5).where(2 * half / (1 - half), x.op("Exp") - 1)


def _clip(x: Wire, low: Wire | None, high: Wire | None) -> Any:
    if low and high and low.shape == high.shape == () and x.dtype in FLOATS:
        return x.op("Clip", low, high)
    x = x.at_least(low) if low else x
    return x.at_most(high) if high else x


def _astype(x: Wire, *, dtype: str) -> Wire:
    """Floats saturate as integers, and NaN gives 0. ONNX's Cast leaves both undefined."""
    if x.dtype not in FLOATS or dtype not in INTEGERS:
        return x  # every result is cast to its type afterwards
    if x.array is not None and not x.name and x.role == "constant":
        return x.graph.constant(convert(Context(), x.array, dtype), dtype)
    wide = x if x.dtype == "float64" else x.to("float32")
    limits = np.iinfo(dtype)
    top = np.array(limits.max, wide.dtype)
    highest = float(top if int(top) == limits.max else np.nextafter(top, np.zeros_like(top)))
    numbers = wide.op("IsNaN", dtype="bool").where(wide.like(0), wide)
    y = numbers.op("Clip", float(limits.min), highest).to(dtype)
    if highest < limits.max:  # no float is equal to the largest integer
        y = (wide > highest).where(y.like(limits.max), y)
    return y.shaped_like(x)


def _softplus(x: Wire, *, beta: float, threshold: float) -> Any:
    scaled = x if beta == 1 else x * beta
    curve = scaled.op("Softplus") if beta == 1 else scaled.op("Softplus") / beta
    # From the usual threshold on, float32 cannot tell the curve from the line.
    return curve if threshold >= 20 else (scaled > threshold).where(x, curve)


def _prelu(x: Wire, weight: Wire) -> Wire:
    return x.op("PRelu", weight.trailed(x.ndim - 2) if x.ndim else weight.reshape(()))


RULES: Rules = rules_for(
    {
        **{name: _node(node, node) for name, node in _SAME.items()},
        **{name: _node(*nodes) for name, nodes in _EITHER.items()},
        **{name: _ordered(compare) for name, compare in _ORDERS.items()},
        **dict.fromkeys(("copy", "hold_margin"), lambda x, **_: x),
        "astype": _astype,
        "stop_gradient": lambda x: x.op("Identity", doc_string=to_notes({STOP: ""})),
        "square": lambda x: x if x.dtype == "bool" else x * x,
        "power": _power,
        "floor_divide": _floor_divide,
        "remainder": _remainder,
        "fmod": _fmod,
        "arctan2": arctan2,
        "expm1": _expm1,
        "log1p": log1p,
        "log2": lambda x: x.op("Log") / math.log(2),
        "log10": lambda x: x.op("Log") / math.log(10),
        "floor": _rounding(_node("Floor")),
        "ceil": _rounding(_node("Ceil")),
        "round": _rounding(_node("Round")),
        "trunc": _rounding(lambda x: (x < 0).where(x.op("Ceil"), x.op("Floor"))),
        "clip": _clip,
        "equal": Wire.equals,
        "not_equal": lambda a, b: ~a.equals(b),
        "isnan": _test("IsNaN"),
        "isinf": _test("IsInf"),
        "isfinite": lambda x: ~(_test("IsNaN")(x) | _test("IsInf")(x)),
        "logical_not": _logical(operator.invert),
        "logical_and": _logical(operator.and_),
        "logical_or": _logical(operator.or_),
        "logical_xor": _logical(operator.xor),
        "left_shift": lambda a, b: _shifted(a, b, "LEFT"),
        "right_shift": _right_shift,
        "where": lambda condition, a, b: condition.to("bool").where(a, b),
        "gelu": lambda x, approximate: x.op("Gelu", approximate=approximate),
        "silu": lambda x: x * x.op("Sigmoid"),
        "leaky_relu": lambda x, negative_slope: x.op("LeakyRelu", alpha=float(negative_slope)),
        "elu": lambda x, alpha: x.op("Elu", alpha=float(alpha)),
        "softplus": _softplus,
        "hardtanh": lambda x, min_val, max_val: x.op("Clip", min_val, max_val),
        "hardsigmoid": lambda x: x.op("HardSigmoid", alpha=1 / 6, beta=0.5),
        "prelu": _prelu,
        "softmax": lambda x, axis: x.op("Softmax", axis=axis),
        "log_softmax": lambda x, axis: x.op("LogSoftmax", axis=axis),
    }
)

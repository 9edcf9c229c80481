"""Reading back what earlier calls computed, whichever way an exporter wrote it."""

import math
from collections.abc import Sequence
from typing import Any

from mindlayers.interop._onnx_import.call import Call
from mindlayers.interop._onnx_import.model import Known
from mindlayers.interop._onnx_import.operators.reductions import reduced_axes

_DEEPEST_PRODUCT = 4
_ROUNDING = {"float16": 2**-10, "bfloat16": 2**-7}


def both_ways(pair: Sequence[Any]) -> list[Sequence[Any]]:
    return [pair, pair[::-1]]


def scalar(value: Any) -> float | None:
    """The number that a constant of one float holds."""
    if isinstance(value, Known) and value.is_float and value.array.size == 1:
        return None if value.is_weight else float(value.numbers()[0])
    return None


def is_close(found: float, wanted: float, dtype: str) -> bool:
    """Whether a constant is the one wanted, but for rounding."""
    return math.isclose(found, wanted, rel_tol=_ROUNDING.get(dtype, 1e-6))


def added_number(call: Call, value: Any) -> tuple[Any, float]:
    """`value` as something plus a number."""
    if made := call.source(value, "Add"):
        for rest, other in both_ways(made.inputs):
            if (number := scalar(other)) is not None:
                return rest, number
    return value, 0.0


def factors_of(made: Call, whole: Any = None, depth: int = 0) -> tuple[float, list[Any]] | None:
    """What a Mul, a Div or a Pow multiplies: one number, and tensors with their repeats."""
    first, second = made.inputs
    number = scalar(second)
    if made.operator == "Pow":
        return (1.0, [first] * int(number)) if number in (2, 3) else None
    factor, terms = product_of(made, first, whole, depth + 1)
    if made.operator == "Div":
        return (factor / number, terms) if number else None
    other, more = product_of(made, second, whole, depth + 1)
    return factor * other, terms + more


def product_of(
    call: Call, value: Any, whole: Any = None, depth: int = 0
) -> tuple[float, list[Any]]:
    """`value` as a number times tensors. `whole` is not taken apart, even if it is a product."""
    if (number := scalar(value)) is not None:
        return number, []
    made = call.source(value, "Mul", "Div", "Pow")
    stop = made is None or value is whole or depth >= _DEEPEST_PRODUCT
    return (not stop and made is not None and factors_of(made, whole, depth)) or (1.0, [value])


def scaled(call: Call, value: Any) -> tuple[float, Any]:
    """`value` as a number times one tensor."""
    factor = 1.0
    while made := call.source(value, "Mul", "Div"):
        first, second = map(scalar, made.inputs)
        if second:
            factor, value = factor * second ** (1 if made.operator == "Mul" else -1), made.input(0)
        elif first and made.operator == "Mul":
            factor, value = factor * first, made.input(1)
        else:
            break
    return factor, value


def power_of(call: Call, value: Any) -> tuple[Any, float]:
    """`value` as something to a power."""
    exponent = 1.0
    while made := call.source(value, "Sqrt", "Reciprocal", "Div", "Pow"):
        if made.operator == "Div" and scalar(made.input(0)) == 1:
            value, exponent = made.input(1), -exponent
        elif made.operator == "Pow" and (number := scalar(made.input(1))) in (0.5, -0.5):
            value, exponent = made.input(0), exponent * (number or 0)
        elif made.operator in ("Sqrt", "Reciprocal"):
            value, exponent = made.input(0), exponent * (0.5 if made.operator == "Sqrt" else -1)
        else:
            break
    return value, exponent


def last_axes_mean(call: Call, value: Any) -> tuple[Any, int] | None:
    """What `value` is the mean of, and from which axis on, if that is all the last axes."""
    made = call.source(value, "ReduceMean")
    if made is None or not made["keepdims"] or not (shape := made.tensor()._shape):
        return None
    axes = reduced_axes(made)
    if not axes or not all(type(axis) is int for axis in axes):
        return None
    last = sorted(axis % len(shape) - len(shape) for axis in axes) == list(range(-len(axes), 0))
    return (made.input(0), -len(axes)) if last else None


def one_axis_reduction(call: Call, value: Any, operator: str) -> tuple[Any, int | None]:
    """What `value` is a reduction of, and along which axis, if it is along one that it keeps."""
    made = call.source(value, operator)
    axes = reduced_axes(made) if made is not None and made["keepdims"] else None
    if made is None or axes is None or len(axes) != 1 or type(axes[0]) is not int:
        return None, None
    return made.input(0), axes[0]

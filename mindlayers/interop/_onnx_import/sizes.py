"""Does a model's arithmetic on shapes during the import.

The saved model then has plain shapes such as `(batch, sequence, 12, 32)`, and no steps for them.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np

from mindlayers._errors import TraceError
from mindlayers._ir.dims import Dim, larger, smaller
from mindlayers.interop._common.bounds import bounds_of
from mindlayers.interop._onnx_import.call import Call, Operator
from mindlayers.interop._onnx_import.folding import fold
from mindlayers.interop._onnx_import.model import DTYPES, Known

_MOST_SIZES = 256


def fold_sizes(call: Call, rule: Operator) -> list[Any] | None:
    """The outputs of a call on sizes, or None if they have to wait until the model runs."""
    given = [value for value in call.inputs if value is not None]
    if any(value.is_float or value.array.size > _MOST_SIZES for value in given):
        return None
    dtype = given[-1].dtype if call.operator == "Where" else given[0].dtype
    try:
        if rule.moves:
            return _moved(call)
        if call.operator == "Cast" and DTYPES.get(call["to"]) in ("int32", "int64"):
            return [Known(given[0].array, DTYPES[call["to"]])]
        if call.operator in ("ReduceProd", "ReduceSum") and given[0].ndim == 1:
            if call["noop_with_empty_axes"] and not call.numbers(1):
                return [given[0]]
            total = (math.prod if call.operator == "ReduceProd" else sum)(given[0].numbers())
            return [Known.of(np.full((1,) * call["keepdims"], total, object), dtype)]
        function = _ELEMENTWISE.get(call.operator)
        if function is None or call["fmod"]:
            return None
        each = np.frompyfunc(function, len(given), 1)
        result = np.asarray(each(*(value.array.astype(object) for value in given)), object)
        return [Known.of(result, "bool" if call.operator in _COMPARISONS else dtype)]
    except TraceError:
        return None


def _moved(call: Call) -> list[Any] | None:
    """Move the sizes' positions with the ordinary converter, and then look the sizes up."""
    moved = len(call.inputs) if call.operator == "Concat" else 1
    if any(value is not None and value.is_free for value in call.inputs[moved:]):
        return None
    items: list[Any] = []
    inputs = list(call.inputs)
    for position, value in enumerate(inputs[:moved]):
        inputs[position] = Known.of(np.arange(value.array.size).reshape(value.shape) + len(items))
        items += value.numbers()
    table = np.array(items, object)
    results = fold(replace(call, inputs=inputs))
    return [Known.of(np.asarray(table[r.array], object), call.inputs[0].dtype) for r in results]


def least(size: Any, axis: int = 0) -> float:
    """A lower bound on a size, where no free axis is shorter than `axis`."""
    return bounds_of(size, axis)[0]


def _quotient(top: Any, bottom: Any) -> Any:
    """Divide, rounding towards zero as ONNX does. A divisor such as `n - 1` counts as positive."""
    if not isinstance(top, Dim) and not isinstance(bottom, Dim):
        return int(top / bottom) if abs(top) < 2**53 else top // bottom
    if least(bottom, axis=1) < 0:
        raise TraceError("the divisor may be negative")
    if least(top) >= 0 or top // bottom * bottom == top:
        return top // bottom
    return larger(top, 0) // bottom - larger(-top, 0) // bottom


def _less(first: Any, second: Any) -> bool:
    if least(second - first) <= 0 and least(first - second) < 0:
        raise TraceError("either size may be the larger")
    return least(second - first) > 0


def _equal(first: Any, second: Any) -> bool:
    if first != second and max(least(first - second), least(second - first)) <= 0:
        raise TraceError("the sizes may or may not be equal")
    return bool(first == second)


def _magnitude(size: Any) -> Any:
    return size if least(size) >= 0 else larger(size, -size)


_COMPARISONS: dict[str, Callable[..., Any]] = {
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: not _less(b, a),
    "GreaterOrEqual": lambda a, b: not _less(a, b),
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": _magnitude,
    "Add": operator.add,
    "Div": _quotient,
    "Max": lambda *sizes: reduce(larger, sizes),
    "Min": lambda *sizes: reduce(smaller, sizes),
    "Mod": operator.mod,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
    "Where": lambda condition, first, second: first if condition else second,
    **_COMPARISONS,
}

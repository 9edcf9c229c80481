"""Marks the arrays that NumPy's functions compute from weights, as in `np.exp(weight)`.

No gradient can pass through NumPy. Inside a tape such a call is refused at once. Outside one it is
usually harmless, so it gives an array that only remembers its weights. A graph refuses that array,
and so does a tape on which it would be a weight's only path to the loss.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mindlayers._core.lineage import Lineage, flattened, through_numpy
from mindlayers._tree import leaves


class Marked(np.ndarray[Any, Any]):
    """An array of floats with a lineage. It prints, pickles and computes as a plain array does."""

    _lineage: Lineage = None

    def __array_finalize__(self, source: Any) -> None:
        self._lineage = getattr(source, "_lineage", None) if self.dtype.kind == "f" else None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return wrap_result(self, array, context, return_scalar)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return call_function(function, args, kwargs)

    def __mul__(self, other: Any) -> Any:
        # A plain array leaves this to np.matrix, for which it is a matrix product.
        return NotImplemented if isinstance(other, np.matrix) else super().__mul__(other)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class MarkedNumber:
    """A NumPy float with a lineage, such as `np.exp` of a weight without axes."""

    _lineage: Lineage = None

    def _as_array(self) -> Any:
        return _marked(np.array(self), [self])

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = [x._as_array() if isinstance(x, MarkedNumber) else x for x in inputs]
        return getattr(ufunc, method)(*arrays, **options)


def _operator(name: str) -> Callable[..., Any]:
    return lambda number, *other: getattr(number._as_array(), name)(*other)


_BINARY = "add", "sub", "mul", "truediv", "pow"
_OPERATORS = [f"__{name}__" for name in ("neg", "abs", *_BINARY, *(f"r{n}" for n in _BINARY))]
# NumPy takes a number's type from its first base class, and crashes if that is not its own.
_NUMBER_CLASSES = {
    kind: type(kind.__name__, (kind, MarkedNumber), {name: _operator(name) for name in _OPERATORS})
    for kind in (np.float16, np.float32, np.float64)
}
# Their results are steps or deliberate copies, from which no gradient could be expected.
_CONSTANT = np.copy, np.sign, np.floor, np.ceil, np.rint, np.trunc, np.heaviside


def wrap_result(source: Any, array: Any, context: Any, return_scalar: bool) -> Any:
    """NumPy's `__array_wrap__`, which gets the result of a ufunc such as `np.exp`."""
    if isinstance(array, Marked) and context is not None and array is source:
        return array  # it was changed in place
    function, operands = context[:2] if context else (None, [source])
    for other in operands:  # A masked array, for one, has to put its own mask on the result.
        if isinstance(other, np.ndarray) and type(other) not in (np.ndarray, Marked):
            return other.__array_wrap__(np.asarray(array), context, return_scalar)
    # A sum or a norm stays a plain number, but a weight without axes has to keep its mark.
    is_plain = function in _CONSTANT or (return_scalar and source.ndim > 0)
    result = _marked(array, [] if is_plain else operands)
    return _as_number(result) if return_scalar else result


def call_function(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """NumPy's `__array_function__`, which runs any other function, such as `np.concatenate`."""
    # This is the function without its dispatch, as `np.ndarray.__array_function__` calls it.
    result = getattr(function, "_implementation", function)(*args, **kwargs)
    if function is np.nonzero:  # NumPy joins this tuple into one array, in order to wrap it.
        return tuple(result)
    if type(result) not in (np.ndarray, Marked) or result is kwargs.get("out"):
        return result
    if function in _CONSTANT or function.__name__.endswith("_like"):
        return np.asarray(result)
    if function in (np.round, np.around, np.take, np.searchsorted) and result.ndim == 0:
        return _as_number(result)  # Wrapping has made an array of this number too.
    return _marked(result, leaves([args, kwargs])) if type(result) is np.ndarray else result


def _marked(array: Any, operands: Any) -> Any:
    lineages = list(filter(None, map(_lineage_of, operands))) if array.dtype.kind == "f" else []
    if not lineages:
        return array if type(array) is not Marked else np.asarray(array)
    marked = array.view(Marked)
    marked._lineage = flattened(lineages)
    return marked


def _as_number(array: Any) -> Any:
    number: Any = np.asarray(array)[()]
    if type(array) is Marked and type(number) in _NUMBER_CLASSES:
        number = _NUMBER_CLASSES[type(number)](number)
        number._lineage = array._lineage
    return number


def _lineage_of(operand: Any) -> Lineage:
    """Only weights count, and what follows from them alone. A layer's outputs are ordinary data."""
    if isinstance(operand, Marked | MarkedNumber):
        return operand._lineage
    is_tensor = hasattr(operand, "_is_weight")
    return (
        through_numpy(operand) if is_tensor and (operand._is_weight() or operand._origin) else None
    )

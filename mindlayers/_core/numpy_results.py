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

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def wrap_result(source: Any, array: Any, context: Any, return_scalar: bool) -> Any:
    """NumPy's `__array_wrap__`, which gets the result of a ufunc such as `np.exp`."""
    if isinstance(array, Marked) and context is not None and array is source:
        return array  # it was changed in place
    # A sum or a norm stays a plain number, but a weight without axes has to keep its mark.
    is_reduced = return_scalar and source.ndim > 0
    marked = array if is_reduced else _marked(array, context[1] if context else [source])
    return np.asarray(array)[()] if return_scalar and marked is array else marked


def call_function(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """NumPy's `__array_function__`, which runs any other function, such as `np.concatenate`."""
    # This is the function without its dispatch, as `np.ndarray.__array_function__` calls it.
    result = getattr(function, "_implementation", function)(*args, **kwargs)
    if function.__name__.endswith("_like"):  # only the shape was read
        return np.asarray(result) if type(result) is Marked else result
    return _marked(result, leaves([args, kwargs])) if type(result) is np.ndarray else result


def _marked(array: Any, operands: Any) -> Any:
    lineages = list(filter(None, map(_lineage_of, operands))) if array.dtype.kind == "f" else []
    if not lineages:
        return array if type(array) is not Marked else np.asarray(array)
    marked = array.view(Marked)
    marked._lineage = flattened(lineages)
    return marked


def _lineage_of(operand: Any) -> Lineage:
    """Only weights count, and what follows from them alone. A layer's outputs are ordinary data."""
    if type(operand) is Marked:
        return operand._lineage
    is_tensor = hasattr(operand, "_is_weight")
    return (
        through_numpy(operand) if is_tensor and (operand._is_weight() or operand._origin) else None
    )

"""Computing a call's results during the import, where its inputs are constants."""

from dataclasses import replace
from typing import Any

import numpy as np

from mindlayers._context import scope
from mindlayers._core.parameter import Parameter
from mindlayers._core.symbolic import is_symbolic
from mindlayers._core.tensor import Tensor
from mindlayers.interop._onnx_import.call import OPERATORS, Call
from mindlayers.interop._onnx_import.model import Known


def fold(call: Call) -> list[Any]:
    """Run the call's converter on its values now, and record nothing."""
    with scope.using(scope.tracer, None), np.errstate(all="ignore"):
        return as_values(OPERATORS[call.operator].convert(replace(call, folding=True)))


def as_values(results: Any) -> list[Any]:
    """A converter's results as a list, in which a tensor that has values becomes a `Known`."""

    def as_value(result: Any) -> Any:
        if isinstance(result, list):
            return list(map(as_value, result))
        if isinstance(result, Tensor) and not is_symbolic(result):
            is_recorded = isinstance(result, Parameter) and scope.tracer.get() is not None
            return result if is_recorded else Known(result._data, result.dtype)
        return result

    return list(map(as_value, results if isinstance(results, tuple) else (results,)))

"""Runs a piece of elementwise array code as one generated kernel."""

import functools
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from mindlayers._backends.cuda.launch import OPTIONS
from mindlayers._backends.cuda.symbols import Code, Symbol
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context

_MOST_TRACES = 256


class Fused:
    """`function(k, *operands)`, which gives an array or a tuple of them, as one launch.

    The arrays among the operands broadcast, and every result has their common shape. Any other
    operand must be hashable. A function that is not elementwise gives `NotImplemented`.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._traces: dict[tuple[Any, ...], Callable[[list[Array]], Any] | None] = {}

    def __call__(self, k: Context, *operands: Any) -> Any:
        arrays = [operand for operand in operands if isinstance(operand, cupy.ndarray)]
        key = k.precision, *map(_signature, operands)
        try:
            run = self._traces[key]
        except KeyError:
            if len(self._traces) >= _MOST_TRACES:
                self._traces.clear()
            run = self._traces[key] = self._trace(*key) if arrays else None
        return NotImplemented if run is None else run(arrays)

    def _trace(self, precision: str, *signatures: Any) -> Callable[[list[Array]], Any] | None:
        code = Code()
        dtypes: list[np.dtype[Any]] = []

        def stand_in(signature: Any) -> Any:
            if not isinstance(signature, np.dtype):
                return signature[0]
            dtypes.append(signature)
            return code.load(f"in{len(dtypes) - 1}", signature)

        try:
            result = self._function(code.context(precision), *map(stand_in, signatures))
        except Exception:  # a real fault is raised again when the function runs on arrays
            return None
        results = result if isinstance(result, tuple) else (result,)
        if not all(isinstance(symbol, Symbol) for symbol in results):
            return None
        inputs = _declared("in", dtypes) + _declared("c", [c.dtype for c in code.constants])
        outputs = _declared("out", [symbol.dtype for symbol in results])
        stores = "".join(f"\nout{i} = {symbol.name};" for i, symbol in enumerate(results))
        kernel = _kernel(
            ", ".join(inputs), ", ".join(outputs), code.text() + stores, code.preamble()
        )
        constants = code.constants
        if isinstance(result, tuple) and len(result) == 1:
            return lambda arrays: (kernel(*arrays, *constants),)
        return lambda arrays: kernel(*arrays, *constants)


def _signature(operand: Any) -> Any:
    if isinstance(operand, cupy.ndarray):
        return operand.dtype
    return operand, repr(operand)  # tells 0.0 from -0.0, and 1 from 1.0


def _declared(prefix: str, dtypes: list[np.dtype[Any]]) -> list[str]:
    return [
        f"{'bool' if dtype == np.bool_ else dtype.name} {prefix}{i}"
        for i, dtype in enumerate(dtypes)
    ]


@functools.cache
def _kernel(inputs: str, outputs: str, body: str, preamble: str) -> Any:
    return cupy.ElementwiseKernel(
        inputs, outputs, body, "fused", preamble=preamble, options=OPTIONS
    )

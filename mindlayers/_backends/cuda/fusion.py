"""Runs a piece of elementwise array code as one generated kernel."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import cupy
import numpy as np

from mindlayers._backends.cuda import proofs, verdicts
from mindlayers._backends.cuda.fusion_trial import problem_of
from mindlayers._backends.cuda.launch import OPTIONS
from mindlayers._backends.cuda.symbols import Code, Symbol
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context

_MOST_TRACES = 256

_Run: TypeAlias = Callable[[list[Array]], Any]


class Fused:
    """Runs `function(k, *operands)`, which gives an array or a tuple of them, as one launch.

    The arrays among the operands broadcast, and every result has their common shape. Any other
    operand must be hashable. A function that is not elementwise gives `NotImplemented`, and so
    does one whose kernel has failed its check on this card.
    """

    def __init__(self, function: Callable[..., Any], name: str = "for elementwise ops") -> None:
        self._function, self._name = function, name
        self._traces: dict[tuple[Any, ...], _Run | None] = {}

    def __call__(self, k: Context, *operands: Any) -> Any:
        arrays = [operand for operand in operands if isinstance(operand, cupy.ndarray)]
        if not arrays:
            return NotImplemented
        place = arrays[0].data.device_id, proofs.is_checking()
        key = place, k.precision, *map(_signature, operands)
        try:
            run = self._traces[key]
        except KeyError:
            if len(self._traces) >= _MOST_TRACES:
                self._traces.clear()
            run = self._traces[key] = self._proven(k.precision, operands)
        return NotImplemented if run is None else run(arrays)

    def _proven(self, precision: str, operands: tuple[Any, ...]) -> _Run | None:
        if (traced := self._trace(precision, *map(_signature, operands))) is None:
            return None
        run, text = traced
        trial = functools.partial(problem_of, run, text, self._function, precision, operands)
        if proofs.is_checking() or (problem := verdicts.problem_with(text, trial)) is None:
            return run
        verdicts.name_once(self._name, problem)
        return None

    def _trace(self, precision: str, *signatures: Any) -> tuple[_Run, str] | None:
        """A function that launches the kernel on the arrays, and the text that defines it."""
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
        outputs = _declared("out", [symbol.stored for symbol in results])
        stores = "".join(f"\nout{i} = {symbol.name};" for i, symbol in enumerate(results))
        parts = ", ".join(inputs), ", ".join(outputs), code.text() + stores, code.preamble()
        kernel, constants, text = _kernel(*parts), code.constants, "\n".join(parts)
        if isinstance(result, tuple) and len(result) == 1:
            return lambda arrays: (kernel(*arrays, *constants),), text
        return lambda arrays: kernel(*arrays, *constants), text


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

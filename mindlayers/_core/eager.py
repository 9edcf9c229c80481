"""Computes an op at once, on tensors that have values."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mindlayers._backends import Backend, current_backend
from mindlayers._context import scope
from mindlayers._core.facts import Facts
from mindlayers._core.lineage import RANDOM_SOURCE, descent_from
from mindlayers._core.operands import shape_of
from mindlayers._core.sharing import note_views
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import INEXACT, RESIDUAL, Array
from mindlayers._errors import InputError, MindLayersError


class Residual(Tensor):
    """Holds the tuple that a kernel saves for its backward kernel. It stays on its device."""

    __slots__ = ()

    def _on(self, backend: Backend) -> Array:
        return self._data

    def __repr__(self) -> str:
        return "Residual()"


def wrap(data: Array, dtype: str) -> Tensor:
    """A kernel's finished result as a tensor."""
    if dtype != RESIDUAL:
        return Tensor._wrap(data, dtype)
    residual = Residual._symbolic((), RESIDUAL)
    residual._data = data
    return residual


def compute(op: Facts, operands: Sequence[Any], settings: dict[str, Any], dtype: str) -> Any:
    """Check the operands, run the kernel, and note where the results came from."""
    shapes = op.shape(*map(shape_of, operands), **settings)
    backend = current_backend()
    if op.indices is not None:
        check_indices(op, operands, settings, backend)
    try:
        with np.errstate(all="ignore"):  # a GPU is silent too
            result = run_kernel(op, operands, settings, dtype, backend)
    except OverflowError as error:  # a Python integer that no array can hold
        raise InputError(f"expected numbers that fit the array's type: {error}") from None
    except Exception as error:
        backend.raise_if_out_of_memory(error)
        raise
    if type(result) is tuple:
        results = result[:-1] if result[-1]._dtype == RESIDUAL else result
    else:
        assert shapes is None or shapes == result._shape, (op, shapes, result._shape)
        results = (result,)
    note_views(backend, results, [v for v in operands if type(v) is not Residual])
    if op.role == "random":
        result._lineage = RANDOM_SOURCE
    elif op.gradient_rule is not None:
        lineage = descent_from(op.gradient_sources(operands))
        for tensor in results:
            tensor._lineage = lineage if tensor._dtype in INEXACT else None
    return result


def check_indices(
    op: Facts, operands: Sequence[Any], settings: dict[str, Any], backend: Backend
) -> None:
    """Check the range of the op's indices, apart from any that have yet to be computed."""
    for position, allowed in op.index_ranges(operands, settings).items():
        indices = operands[position]
        if not (isinstance(indices, Tensor) and indices._is_deferred):
            values = indices._data if isinstance(indices, Tensor) else np.asarray(indices)
            backend.check_indices(values, allowed, partial(locate, op, scope.running.get()))


def run_kernel(
    op: Facts, operands: Sequence[Any], settings: dict[str, Any], dtype: str, backend: Backend
) -> Any:
    """Run the kernel with no checks, which is enough for the ops of a gradient rule."""
    k, dtypes = backend.contexts[dtype, op.is_taped], op.result_dtypes(dtype, settings)
    data = op.run(k, *[op.prepare(backend, k, *item) for item in enumerate(operands)], **settings)
    if isinstance(dtypes, str):
        return Tensor._wrap(op.finish(k, data, dtypes), dtypes)
    parts = zip(data, dtypes, strict=True)
    return tuple([wrap(op.finish(k, array, name), name) for array, name in parts])


def locate(op: Facts, running: scope.Running | None, error: MindLayersError) -> None:
    """Name the op and its layers in an error that a GPU reports after the call has returned."""
    error._op = op.name
    for layer in reversed(running.layers if running else ()):
        error._passed_through(layer)

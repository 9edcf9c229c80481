"""From a draft's calls to plain functions on arrays, with every check that shapes settle done."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from mindlayers._backends import HOST
from mindlayers._compile.constants import run_checked
from mindlayers._compile.draft import Call, Draft
from mindlayers._core.eager import wrap
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array
from mindlayers._ir.program import Value
from mindlayers._tree import leaves, map_leaves
from mindlayers.compat.kernel import widen
from mindlayers.compat.reference.rounding import convert


@dataclass
class _Prepared:
    array: Array


def constant_operand(draft: Draft, call: Call, position: int) -> Any:
    """A constant argument as the op's function takes it, converted once."""
    operand, op = call.args[position], call.op
    k = draft.backend.contexts[call.dtype, False]
    if not isinstance(operand, Tensor):
        return op.prepare(draft.backend, k, position, operand)

    def prepare() -> _Prepared:
        array = op.prepare(draft.backend, k, position, operand)
        # The host's kernels would widen float16 weights again on every call.
        return _Prepared(widen(array) if draft.backend is HOST and op.style == "kernel" else array)

    return draft.once(prepare, "operand", op.style, position in op.exact, call.dtype, operand).array


def lower(draft: Draft, call: Call) -> Callable[..., Any]:
    """A function from the arrays of `call.reads()` to its result, or to a list of several."""
    if call.run is not None:
        return call.run
    shaped = all(draft.spec(value).shape is not None for value in (*call.reads(), *call.results))
    if (
        not shaped
        or not call.is_plain()
        or any(isinstance(s, Tensor) for s in leaves(call.settings))
    ):
        return _with_checks(draft, call)
    return _direct(draft, call)


def _with_checks(draft: Draft, call: Call) -> Callable[..., Any]:
    """For a call whose shapes or settings depend on values."""
    dtypes = {value: draft.spec(value).dtype for value in call.reads()}
    reads = call.reads()

    def run(*arrays: Array) -> Any:
        tensors = {value: wrap(array, dtypes[value]) for value, array in zip(reads, arrays)}
        operands, settings = map_leaves(
            lambda leaf: tensors[leaf] if isinstance(leaf, Value) else leaf,
            (call.args, call.settings),
        )
        results = [result._data for result in run_checked(call, operands, settings)]
        return results[0] if len(results) == 1 else results

    return run


def _direct(draft: Draft, call: Call) -> Callable[..., Any]:
    op, backend, settings = call.op, draft.backend, call.settings
    k = backend.contexts[call.dtype, op.is_taped]
    shapes = [None if operand is None else draft.spec(operand).shape for operand in call.args]
    ranges = dict(op.indices(*shapes, **settings)) if op.indices else {}
    template: list[Any] = [None] * len(call.args)
    variable = []
    for position, operand in enumerate(call.args):
        if isinstance(operand, Value):
            converts = draft.spec(operand).dtype != call.dtype and position not in op.exact
            variable.append((position, ranges.get(position), converts))
            continue
        if position in ranges:
            values = operand._data if isinstance(operand, Tensor) else HOST.xp.asarray(operand)
            backend.check_indices(values, ranges[position])
        template[position] = constant_operand(draft, call, position)
    dtypes = [draft.spec(value).dtype for value in call.results]
    several = not isinstance(op.result_dtypes(call.dtype, settings), str)

    def run(*arrays: Array) -> Any:
        operands = template.copy()
        for (position, allowed, converts), array in zip(variable, arrays):
            if allowed is not None:
                backend.check_indices(array, allowed)
            array = array if isinstance(array, tuple) else backend.adopt(array)
            if converts:
                array = convert(k, array, k.precision)
            operands[position] = widen(array) if op.widens else array
        data = op.run(k, *operands, **settings)
        if not several:
            return op.finish(k, data, dtypes[0])
        results = [op.finish(k, array, dtype) for array, dtype in zip(data, dtypes)]
        return results[0] if len(results) == 1 else results

    return run

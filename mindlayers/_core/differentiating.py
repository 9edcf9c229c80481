"""Calls an op on tensors that a tape follows, and records how to compute its gradient."""

from collections.abc import Sequence
from contextvars import copy_context
from functools import partial
from typing import Any, NoReturn

from mindlayers._backends import current_backend
from mindlayers._context import scope
from mindlayers._core.cast import plain_cast
from mindlayers._core.facts import Pullback, TapedCall
from mindlayers._core.lineage import descent_from
from mindlayers._core.op import Op
from mindlayers._core.operands import shape_of
from mindlayers._core.parameter import Parameter
from mindlayers._core.sharing import unborrowed
from mindlayers._core.symbolic import is_symbolic
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import COMPLEXES, FLOATS, HALVES, INEXACT
from mindlayers._errors import InputError


def differentiate(
    op: Op,
    operands: list[Any],
    settings: dict[str, Any],
    dtype: str,
    free: bool,
    tapes: Sequence[Any],
) -> Any:
    """Call the op and record it on `tapes`: those that follow an operand, outermost first."""
    tracer = scope.tracer.get()
    is_traced = tracer is not None and tracer.inline
    if not is_traced and (tracer is not None or free or any(map(is_symbolic, operands))):
        return op.evaluate(operands, settings, dtype, free)  # a graph is being built
    if op.in_other_ops is not None and tapes[-1]._outer and dtype in FLOATS:
        result = copy_context().run(_by_definition, op, operands, settings, dtype)
        if result is not NotImplemented:
            return result
    used = _as_used(op, operands, dtype)
    residual = None
    if op.has_residual:
        *results, residual = op.saving.evaluate(used, settings, dtype, free)
        result = results[0] if len(results) == 1 else tuple(results)
    else:
        result = op.evaluate(used, settings, dtype, free)
    first = result[0] if isinstance(result, tuple) else result
    if first._dtype not in INEXACT:
        return result
    pullback: Pullback = partial(_refuse_complex, op)
    if dtype not in COMPLEXES and first._dtype not in COMPLEXES:
        assert op.gradient_rule is not None
        kept = (
            used if is_traced else [_snapshot(v) if isinstance(v, Parameter) else v for v in used]
        )
        followed = [tapes[-1]._follows(v) for v in operands]
        pullback = op.gradient_rule(TapedCall(result, residual, kept, settings, dtype, followed))
    sources = op.gradient_sources(operands)
    for tape in tapes:
        tape._record(operands, result, pullback, _rule_dtype(op, dtype, first._dtype), sources)
    return result


def _as_used(op: Op, operands: list[Any], dtype: str) -> list[Any]:
    """The operands as the forward pass uses them, in memory that no caller can change.

    A 16-bit op rounds its operands, and its gradient rule has to see the same values.
    """
    for position, operand in enumerate(operands):
        if isinstance(operand, Tensor) and operand._borrowed:
            if position not in op.exact:  # indices stay on the host, where they are checked at once
                operand._borrowed = operand._data is operand._on(current_backend())
            unborrowed(operand)
    if dtype not in HALVES:
        return operands
    return [
        v
        if not isinstance(v, Tensor)
        or position in op.exact
        or op.compact_operand(position, v, dtype)
        else plain_cast(v, dtype)
        for position, v in enumerate(operands)
    ]


def _snapshot(weight: Parameter) -> Tensor:
    """The weight's present values, safe from a later `assign`. Tapes treat them as the weight."""
    tensor = Tensor._wrap(weight._data, weight._dtype)
    tensor._key, tensor._owner, tensor._lineage = weight._key, weight, descent_from([weight])
    return tensor


def _rule_dtype(op: Op, dtype: str, result: str) -> str:
    """Gradient rules compute in at least float32, unless they only multiply or move values."""
    dtype = dtype if dtype in FLOATS else result
    stays_narrow = op.style == "movement" or (op.is_product and not op.widens)
    return "float32" if dtype in HALVES and not stays_narrow else dtype


def _by_definition(op: Op, operands: list[Any], settings: dict[str, Any], dtype: str) -> Any:
    assert op.in_other_ops is not None
    op.shape(*map(shape_of, operands), **settings)  # so that bad input gets the op's own error
    scope.rule_dtype.set(_rule_dtype(op, dtype, dtype))
    result = op.in_other_ops(*_as_used(op, operands, dtype), **settings)
    if result is NotImplemented:
        return result
    dtypes = op.result_dtypes(dtype, settings)
    if isinstance(dtypes, str):
        return plain_cast(result, dtypes)
    return tuple(map(plain_cast, result, dtypes))


def _refuse_complex(op: Op, *_: Any) -> NoReturn:
    raise InputError(f"{op.name}: gradients do not pass through complex values")

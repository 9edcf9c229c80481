"""A branch that depends on a tensor, and that a graph or a file can hold."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from mindlayers._context import scope
from mindlayers._core.body import (
    Body,
    Traced,
    control_op,
    distinct,
    is_recording,
    trace_function,
)
from mindlayers._core.parameter import Parameter
from mindlayers._core.symbolic import is_symbolic
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array
from mindlayers._errors import InputError, TraceError
from mindlayers._ir.dims import Dim, is_guarded
from mindlayers._ir.program import Spec
from mindlayers._tree import map_leaves
from mindlayers.compat.kernel import Context
from mindlayers.ops._control import (
    as_condition,
    as_weak_as,
    check_functions,
    in_order_of,
    is_true,
    is_weak,
    joined_type,
    leaf_as_tensor,
    marked_as_chosen,
    may_differ_later,
    refuse_under_tape,
    shaped_like,
    tensors_in,
)

__all__ = ["cond"]

T = TypeVar("T")


def _is_open(truth: Tensor) -> bool:
    """Whether the choice is unknown while tracing, so that it must be made at run time."""
    return is_symbolic(truth) or (scope.tracer.get() is not None and isinstance(truth, Parameter))


@control_op(
    lambda operands, results, **_: dict.fromkeys(("if_true", "if_false"), (operands - 1, results))
)
def _cond(
    k: Context,
    predicate: Array,
    *outside: Array,
    if_true: Body,
    if_false: Body,
    dtypes: tuple[str, ...],
) -> list[Array]:
    return (if_true if is_true(predicate) else if_false)(*outside)


@_cond.definition
def _(predicate: Any, *outside: Any, if_true: Body, if_false: Body, dtypes: Any) -> list[Tensor]:
    return cond(predicate, if_true, if_false, *outside)


def cond(
    predicate: TensorLike, if_true: Callable[..., T], if_false: Callable[..., T], *operands: Any
) -> T:
    """Run `if_true(*operands)` if `predicate` is not zero, and otherwise `if_false(*operands)`.

    `predicate` holds a single value, and only the chosen branch runs. Both branches must return the
    same structure: a tensor, or the same tuples, lists and dicts of tensors. They may call layers
    and use tensors from the surrounding code.

    >>> x = Tensor([1.0, -3.0])
    >>> cond(x.sum() > 0, lambda x: x, lambda x: -x, x).tolist()
    [-1.0, 3.0]
    """
    check_functions("cond", if_true=if_true, if_false=if_false)
    if is_guarded(predicate):  # a plan for these sizes needs only one of the branches
        predicate = bool(predicate)
    truth = as_condition(predicate, "the predicate")
    given = map_leaves(lambda x: leaf_as_tensor(x) if isinstance(x, np.ndarray) else x, operands)
    if not _is_open(truth):
        result = (if_true if truth.item() else if_false)(*given)
        may_differ = may_differ_later(truth) and scope.tracer.get() is None
        if not (may_differ and is_recording(result)):
            chosen: T = shaped_like(result, marked_as_chosen(may_differ, tensors_in(result)))
            return chosen
    refuse_under_tape("cond")
    chooser = predicate if isinstance(predicate, Dim) else truth
    first = _traced_branch(lambda: if_true(*given), tensors_in)
    if first is None:
        return _only_branch(False, chooser, if_false, given)

    def like_first(result: Any) -> list[Tensor]:
        return in_order_of(first.result, result, "the result of if_false")

    second = _traced_branch(lambda: if_false(*given), like_first)
    if second is None:
        return _only_branch(True, chooser, if_true, given)
    specs = list(map(_either, first.outputs, second.outputs))
    outside = distinct(first.outside, second.outside)
    bodies = {"if_true": first.body(outside), "if_false": second.body(outside)}
    found = _cond.record([chooser, *outside], specs, **bodies)
    recorded: T = shaped_like(
        first.result, list(map(as_weak_as, found, first.outputs, second.outputs))
    )
    return recorded


def _traced_branch(branch: Callable[[], Any], outputs_of: Callable[[Any], Any]) -> Traced | None:
    """Trace a branch. Gives None if a plan is being made for sizes that the branch refuses."""
    tracer = scope.tracer.get()
    earlier = len(tracer.updates) if tracer else 0
    try:
        return trace_function(branch, [], outputs_of)
    except InputError:
        if tracer is None or not tracer.for_plan:
            raise
        del tracer.updates[earlier:]
        return None


@control_op(lambda *_, **__: {}, is_private=True)
def _expect(k: Context, predicate: Array, *, holds: bool, dtypes: tuple[str, ...]) -> list[Array]:
    if is_true(predicate) != holds:
        raise InputError("cond: the chosen branch does not accept inputs of these sizes")
    return []


def _only_branch(holds: bool, chooser: Any, branch: Callable[..., T], given: Any) -> T:
    """Trace the one branch that fits as ordinary steps, after a check that it is the chosen one."""
    _expect.record([chooser], [], holds=holds)
    result = branch(*given)
    only: T = shaped_like(result, tensors_in(result))
    return only


def _either(first: Tensor, second: Tensor) -> Spec:
    if first.dtype != second.dtype and not (is_weak(first) or is_weak(second)):
        raise TraceError(
            f"cond: expected both branches to give one type, found {first.dtype} and "
            f"{second.dtype}: convert one with ops.astype"
        )
    dtype = joined_type(first, second) if is_weak(first) else joined_type(second, first)
    return Spec(first._shape if first._shape == second._shape else None, dtype)

"""Proving that a model treats each sample on its own, so that a batch can be run in parts.

The model is traced with a free batch size. Each value may hold that size along one axis, and each
op must be known to leave that axis alone. Anything in doubt means that the batch stays whole.
"""

from collections.abc import Callable
from typing import Any

from mindlayers._core.linearize import Trace
from mindlayers._core.op import Op
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import Dim, Shape, count, evaluate, known
from mindlayers._ir.program import Step, Value
from mindlayers._tree import leaves, map_leaves

BATCH = "batch"


class _Mixes(Exception):
    """Samples may affect one another."""


def split_axes(trace_at: Callable[[Any], Trace], *sizes: int) -> list[int] | None:
    """The batch axis of each output, or None unless batches of all these sizes do the same work.

    `trace_at` traces the model with a number of rows, which may be free.
    """
    try:
        free = trace_at(Dim(BATCH))
        for size in sizes:
            _check_same_calls(free, trace_at(size), size)
        axes = [_axis(spec.shape) for spec in free.specs]
        for step in free.program.steps:
            _check_step(step, free, axes)
    except Exception:  # whatever a forward raises for a batch of another size
        return None
    outputs = [
        axes[o.index] if isinstance(o, Value) else None for o in leaves(free.program.outputs)
    ]
    return None if None in outputs else [axis for axis in outputs if axis is not None]


def with_batch(arguments: Any, size: Any) -> Any:
    """The arguments, with a placeholder of `size` rows for each tensor as long as the first."""
    batch = next(len(leaf) for leaf in leaves(arguments) if isinstance(leaf, Tensor))

    def resize(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and leaf.shape[:1] == (batch,):
            return Tensor._symbolic((size, *leaf.shape[1:]), leaf.dtype)
        return leaf

    return map_leaves(resize, arguments)


def _check_same_calls(free: Trace, fixed: Trace, size: int) -> None:
    """`forward` might have asked whether the batch has a certain size."""

    def outline(traced: Trace) -> list[Any]:
        def settle(leaf: Any) -> Any:
            return evaluate(leaf.expression, {BATCH: size}) if isinstance(leaf, Dim) else leaf

        calls = [
            (s.target, repr(map_leaves(settle, (s.args, s.kwargs)))) for s in traced.program.steps
        ]
        return [calls, [map_leaves(settle, spec.shape) for spec in traced.specs]]

    if outline(free) != outline(fixed):
        raise _Mixes


def _axis(shape: Shape | None) -> int | None:
    free = [axis for axis, size in enumerate(shape or ()) if not known(size)]
    if shape is None or len(free) > 1:
        raise _Mixes
    if free and not (known(multiple := shape[free[0]] // Dim(BATCH)) and multiple > 0):
        raise _Mixes
    return free[0] if free else None


def _check_step(step: Step, traced: Trace, axes: list[int | None]) -> None:
    assert isinstance(step.target, Op)
    operands = [
        (traced.specs[a.index].shape, axes[a.index])
        if isinstance(a, Value)
        else (getattr(a, "shape", ()), None)
        for a in step.args
    ]
    results = [(traced.specs[v.index].shape, axes[v.index]) for v in leaves(step.results)]
    name, settings = step.target.name, step.kwargs
    sized = any(isinstance(leaf, Dim) for leaf in leaves(settings))
    if any(isinstance(a, Dim) for a in step.args) or (
        sized and name not in ("reshape", "broadcast_to", "full")
    ):
        raise _Mixes
    if all(axis is None for _, axis in operands):
        return
    if any(axis is None for _, axis in results):
        raise _Mixes
    rule = _broadcast if step.target.style == "elementwise" else _RULES.get(name)
    if rule is None or not rule(operands, results[0], settings):
        raise _Mixes


# From each operand's (shape, batch axis), the first result's, and the settings.
Placed = tuple[Any, int | None]
Rule = Callable[[list[Placed], Placed, dict[str, Any]], bool]


def _always(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    return True


def _broadcast(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    from_end = {axis - len(shape) for shape, axis in (*operands, result) if axis is not None}
    return len(from_end) == 1


def _stacked(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    return len({axis for _, axis in operands}) == 1


def _sequences(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    (shape, axis), *others = operands
    return len(shape) == 3 and axis == 0 and all(other in (0, None) for _, other in others)


def _unpadded_first_axis(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    (shape, axis), pads = operands[0], settings["pads"]
    return axis == 0 and (len(pads) < len(shape) or pads[0] == (0, 0))


def _first_axis_of_first_operand(
    operands: list[Placed], result: Placed, settings: dict[str, Any]
) -> bool:
    (shape, axis), *others = operands
    kept = axis == 0 and len(shape) > 1 and shape[0] == result[0][0]
    return kept and all(other is None for _, other in others)


def _indices_only(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    return operands[1][1] is None


def _same_place(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    """A reshape keeps samples apart if as many values come before the batch axis as did."""
    (shape, axis), (new_shape, new_axis) = operands[0], result
    return bool(count(shape[:axis]) == count(new_shape[:new_axis]))


def _along_another_axis(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    named = list(leaves(settings["axis"]))
    return (
        None not in named
        and _stacked(operands, result, settings)
        and all(
            axis is not None and axis not in [n % len(shape) for n in named]
            for shape, axis in operands
        )
    )


def _outside_the_product(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    outside = all(axis is None or axis < len(shape) - 2 for shape, axis in operands)
    return outside and _broadcast(operands, result, settings)


def _matmul(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    (shape, axis), second = operands
    rows = len(second[0]) > 1 and (axis is None or axis < len(shape) - 1)
    return (
        rows
        and _outside_the_product([second], result, settings)
        and _broadcast(operands, result, settings)
    )


def _leading_full_slice(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    (shape, axis), key = operands[0], settings["key"]
    skipped = key[:1] == ("...",) and sum(item is not None for item in key) <= len(shape)
    return axis == 0 and (key[:1] == ((None, None, None),) or skipped)


def _take(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    table, (_, indices_axis) = operands
    if table[1] is None:
        return True
    return indices_axis is None and _along_another_axis([table], result, settings)


_FAMILIES: dict[Rule, str] = {
    _always: "astype copy expand_dims full_like squeeze stop_gradient transpose",
    _broadcast: (
        "broadcast_to equal greater greater_equal isfinite isinf isnan less less_equal "
        "logical_and logical_not logical_or logical_xor not_equal where"
    ),
    _stacked: "stack",
    _sequences: "gru lstm rnn",
    _unpadded_first_axis: "pad",
    _first_axis_of_first_operand: (
        "adaptive_avg_pool adaptive_max_pool avg_pool batch_norm conv conv_transpose group_norm "
        "instance_norm layer_norm linear local_response_norm max_pool prelu resize rms_norm"
    ),
    _indices_only: "embedding",
    _take: "take",
    _same_place: "flatten reshape unflatten",
    _along_another_axis: (
        "all any argmax argmin argsort concatenate cumsum flip log_softmax logsumexp max mean min "
        "norm prod repeat roll softmax split std sum var"
    ),
    _outside_the_product: "attention masked_softmax tril triu",
    _matmul: "matmul",
    _leading_full_slice: "slice",
}
_RULES = {name: rule for rule, names in _FAMILIES.items() for name in names.split()}

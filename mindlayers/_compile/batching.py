"""Proving that a model treats each sample on its own, so that a batch can be run in parts.

The model is traced with a free batch size. Each value may hold that size along one axis, and each
op must be known to leave that axis alone. Anything in doubt means that the batch stays whole.
"""

from collections.abc import Callable
from typing import Any

from mindlayers._core.linearize import Trace
from mindlayers._core.op import Op
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import Dim, Shape, evaluate, known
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
    op, settings = step.target, step.kwargs
    sized = any(isinstance(leaf, Dim) for leaf in leaves(settings))
    if any(isinstance(a, Dim) for a in step.args) or (sized and not op.takes_shape):
        raise _Mixes
    if all(axis is None for _, axis in operands):
        return
    if any(axis is None for _, axis in results):
        raise _Mixes
    if op.batch is None or not op.batch(operands, results[0], settings):
        raise _Mixes

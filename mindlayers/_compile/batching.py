"""Proves that a program treats each sample on its own, so that a batch can be run in parts.

Each value may hold the free batch size along one axis, and each op must be known to leave that
axis alone. Anything in doubt means that the batch stays whole.
"""

from typing import NamedTuple

from mindlayers._compile.matching import is_pure, spec_of_operand
from mindlayers._ir.dims import Dim, Shape, follows, known
from mindlayers._ir.program import Program, Step, Value
from mindlayers._tree import leaves


class BatchAxes(NamedTuple):
    inputs: list[int | None]  # None for an input that every part gets whole
    outputs: list[int]


class _Mixes(Exception):
    """Samples may affect one another."""


def batch_axes(program: Program, batch: Dim) -> BatchAxes | None:
    """Where the inputs and the outputs hold their samples, or None if the batch must stay whole."""
    try:
        axes = {value.index: _axis(value.spec.shape, batch) for value in program.values}
        for step in program.steps:
            _check_step(step, batch, axes)
    except _Mixes:
        return None
    outputs = [axes[y.index] if type(y) is Value else None for y in leaves(program.outputs)]
    if None in outputs:
        return None
    inputs = [axes[index] for index in range(len(program.inputs))]
    return BatchAxes(inputs, [axis for axis in outputs if axis is not None])


def _axis(shape: Shape | None, batch: Dim) -> int | None:
    """The axis whose size is a multiple of the batch size, if there is one."""
    axes = [axis for axis, size in enumerate(shape or ()) if follows(size, str(batch))]
    if shape is None or len(axes) > 1:
        raise _Mixes
    if not axes:
        return None
    each = shape[axes[0]] // batch
    if follows(each, str(batch)) or (known(each) and each <= 0):
        raise _Mixes
    return axes[0]


def _check_step(step: Step, batch: Dim, axes: dict[int, int | None]) -> None:
    op = step.target
    sizes = (*step.args, *(() if op.takes_shape else leaves(step.kwargs)))
    if not is_pure(step) or any(follows(size, str(batch)) for size in sizes):
        raise _Mixes
    operands, results = (
        [(spec_of_operand(x).shape, axes[x.index] if type(x) is Value else None) for x in part]
        for part in (step.args, step.writes)
    )
    if all(axis is None for _, axis in operands):
        return
    if any(axis is None for _, axis in results):
        raise _Mixes
    if op.batch is None or not op.batch(operands, results[0], step.kwargs):
        raise _Mixes

"""Turns the ops that a user's `forward` has called into a program whose sizes may be free.

Such a `forward` runs on real sizes, which reach its ops as plain numbers. The numbers are therefore
left out of the call's signature and listed among its sizes, so that one plan can serve them all.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from mindlayers._compile.cache import Sizes, TraceAt
from mindlayers._compile.sizes import Layout
from mindlayers._context import scope
from mindlayers._core import recording
from mindlayers._core.linearize import linearize
from mindlayers._core.op import Op
from mindlayers._core.symbolic import Tracer
from mindlayers._core.tensor import Tensor
from mindlayers._ir.program import Program, Value
from mindlayers._tree import leaves


class CollectedOp(NamedTuple):
    op: Op
    operands: list[Any]  # Values, weights, large constants, numbers and None
    settings: dict[str, Any]
    dtype: str
    results: range
    layers: tuple[Any, ...]


def outline_of(
    inputs: Mapping[int, Tensor], steps: Sequence[CollectedOp], outputs: Sequence[Value]
) -> tuple[Hashable, Sizes]:
    """The call's signature, and its sizes: the shapes of its inputs and the numbers of its ops."""
    sizes: list[Any] = []
    signature: list[Any] = [len(inputs), len(outputs), *[value.index for value in outputs]]
    for number, x in inputs.items():
        sizes += (shape := x.shape)
        signature += number, len(shape), x._dtype
    for step in steps:
        _outline_step(step, signature, sizes)
    return tuple(signature), sizes


def _outline_step(step: CollectedOp, signature: list[Any], sizes: list[Any]) -> None:
    signature += step.op, step.dtype, step.results.start, step.results.stop
    for operand in step.operands:
        if type(operand) is Value:
            signature.append(operand.index)
        elif isinstance(operand, Tensor):
            signature.append(-1 - operand._key)
        elif _is_free_float(operand):
            signature.append(float)
            sizes.append(operand)
        else:
            signature.append(_outline(operand, sizes))
    for name, setting in step.settings.items():
        signature += name, _outline(setting, sizes)


def _is_free_float(operand: Any) -> bool:
    """Zero and NaN stay in the signature, as `==` cannot tell whether they have changed."""
    return type(operand) is float and abs(operand) > 0


def _outline(value: Any, sizes: list[Any]) -> Hashable:
    """A key for a value without its whole numbers, whose magnitudes are added to `sizes`."""
    if type(value) is int:
        sizes.append(abs(value))
        return "-int" if value < 0 else "int"
    if type(value) is tuple:
        return tuple([_outline(item, sizes) for item in value])
    return repr(value)


def _refilled(value: Any, sizes: Iterator[Any]) -> Any:
    """The value with the next of these sizes for each number that `_outline` takes out."""
    if type(value) is int:
        return -next(sizes) if value < 0 else next(sizes)
    return tuple([_refilled(item, sizes) for item in value]) if type(value) is tuple else value


def tracer_of_collected(
    inputs: Mapping[int, Tensor], steps: Sequence[CollectedOp], outputs: Sequence[Value]
) -> tuple[Layout, TraceAt]:
    layout = _layout(inputs, steps)
    return layout, partial(_trace, inputs, steps, outputs, layout)


def _layout(inputs: Mapping[int, Tensor], steps: Sequence[CollectedOp]) -> Layout:
    """Guess which numbers are sizes: those of ops that move values or make new arrays."""
    sizes: list[Any] = [n for x in inputs.values() for n in x.shape]
    maybe_batch: set[int] = set()
    maybe_axis: set[int] = set()
    for step in steps:
        _outline_step(step._replace(settings={}), [], sizes)
        for name, setting in step.settings.items():
            first = len(sizes)
            _outline(setting, sizes)
            if step.op.style == "movement" or not step.operands:
                maybe_axis.update(range(first, len(sizes)))
            if step.op.takes_shape and name == "shape" and len(sizes) > first:
                maybe_batch.add(first)
    return Layout([x.ndim for x in inputs.values()], maybe_batch, maybe_axis)


def _trace(
    inputs: Mapping[int, Tensor],
    steps: Sequence[CollectedOp],
    outputs: Sequence[Value],
    layout: Layout,
    sizes: Sizes,
) -> Program:
    """Record the ops again, with these sizes in the place of the call's own."""
    shapes, numbers = layout.shapes(sizes), iter(sizes[layout.axes :])
    values = {n: Tensor._symbolic(shape, x._dtype) for (n, x), shape in zip(inputs.items(), shapes)}
    named = {str(number): x for number, x in values.items()}

    def operand_for(operand: Any) -> Any:
        if type(operand) is Value:
            return values[operand.index]
        return next(numbers) if _is_free_float(operand) else _refilled(operand, numbers)

    tracer = Tracer(training=False, inline=True)
    with scope.using(scope.tracer, tracer):
        for step in steps:
            tracer.layers = step.layers
            operands = list(map(operand_for, step.operands))
            settings = {name: _refilled(value, numbers) for name, value in step.settings.items()}
            results = recording.record(step.op, operands, settings, step.dtype)
            values.update(zip(step.results, leaves(results)))
    return linearize(named, [values[value.index] for value in outputs], tracer.updates)

"""Rules that tell which positions of its operands an op reads for one position of its result."""

from collections.abc import Callable, Sequence
from typing import Any

from mindlayers._compile.matching import is_pure, is_settled, spec_of_operand
from mindlayers._ir import batching
from mindlayers._ir.dims import Dim, Shape, axis_names, count, evaluate, follows
from mindlayers._ir.program import Step
from mindlayers._tree import leaves

LENGTH = Dim("length")  # of the whole sequence, and later of the cache
COUNT = Dim("count")  # of the new positions in one call

# For each operand, the axis that holds the same positions, or None if it is needed whole.
Axes = list[int | None]
_Rule = Callable[[Step, list[Shape], Shape, int], Axes | None]


class Uncacheable(Exception):
    """The model cannot be run a few positions at a time."""


def has_length(*sizes: Any) -> bool:
    return any(follows(size, str(LENGTH)) for size in sizes)


def position_axes(shape: Shape | None) -> list[int]:
    return [axis for axis, size in enumerate(shape or ()) if has_length(size)]


def shortened(shape: Shape, axis: int, length: Any) -> Shape:
    """The shape with `length` positions along one axis."""
    expression = shape[axis].expression
    sizes = {name: Dim(name) for name in axis_names([expression])} | {str(LENGTH): length}
    return (*shape[:axis], evaluate(expression, sizes), *shape[axis + 1 :])


def operand_axes(step: Step, result: Shape, axis: int) -> Axes | None:
    """Where the operands hold the positions of this axis, or None if the op may mix positions.

    Softmax, products and attention may also sum over another axis of positions. Their caller has
    to check that later positions get no weight.
    """
    op, rule = step.target, _RULES.get(step.target.name)
    if rule is None and op.batch is batching.broadcast:
        rule = _broadcast
    elif rule is None and op.batch is batching.along_another_axis:
        rule = _along_another_axis
    if rule is None or not is_pure(step) or not is_settled(step) or has_length(*step.args):
        return None
    settings = [value for name, value in step.kwargs.items() if name not in ("shape", "key")]
    if has_length(*leaves(settings), result[axis] // LENGTH):
        return None
    return rule(step, [spec_of_operand(x).shape or () for x in step.args], result, axis)


def _broadcast(step: Step, shapes: Sequence[Shape], result: Shape, axis: int) -> Axes:
    places = [axis - len(result) + len(shape) for shape in shapes]
    return [p if p >= 0 and has_length(shape[p]) else None for p, shape in zip(places, shapes)]


def _in_order(step: Step, shapes: Sequence[Shape], result: Shape, axis: int) -> Axes | None:
    """For an op that keeps the axes of positions in their order. Other operands have none."""
    wanted, found = position_axes(result), [position_axes(shape) for shape in shapes]
    if not any(found) or any(axes and len(axes) != len(wanted) for axes in found):
        return None
    return [axes[wanted.index(axis)] if axes else None for axes in found]


def _first_operand(apart: Callable[[Step], int]) -> _Rule:
    """For an op that mixes only the last `apart(step)` axes of its first operand."""

    def rule(step: Step, shapes: list[Shape], result: Shape, axis: int) -> Axes | None:
        mixed = shapes[0][len(shapes[0]) - apart(step) :]
        return (
            None
            if has_length(*mixed, *leaves(shapes[1:]))
            else _in_order(step, shapes, result, axis)
        )

    return rule


def _along_another_axis(step: Step, shapes: list[Shape], result: Shape, axis: int) -> Axes | None:
    named = list(leaves(step.kwargs["axis"]))
    if None in named or any(has_length(shape[n]) for shape in shapes for n in named):
        return None
    return _in_order(step, shapes, result, axis)


def _reshape(step: Step, shapes: list[Shape], result: Shape, axis: int) -> Axes | None:
    axes = _in_order(step, shapes, result, axis)
    if axes is None or axes[0] is None:
        return None
    is_merged = shapes[0][axes[0]] != LENGTH or result[axis] != LENGTH
    return axes if is_merged or count(shapes[0][: axes[0]]) == count(result[:axis]) else None


def _slice(step: Step, shapes: list[Shape], result: Shape, axis: int) -> Axes | None:
    """A slice that keeps every position, in order."""
    cuts = [item for item in step.kwargs["key"] if type(item) is tuple]
    lengths = [[size for size in shape if has_length(size)] for shape in (shapes[0], result)]
    if lengths[0] != lengths[1] or any(type(c[2]) is Dim or (c[2] or 1) < 0 for c in cuts):
        return None
    return _in_order(step, shapes, result, axis)


def _tile(step: Step, shapes: list[Shape], result: Shape, axis: int) -> Axes | None:
    is_kept = [n for n in shapes[0] if has_length(n)] == [n for n in result if has_length(n)]
    return _in_order(step, shapes, result, axis) if is_kept else None


def _transpose(step: Step, shapes: list[Shape], result: Shape, axis: int) -> Axes:
    order = step.kwargs["axes"] or range(len(result) - 1, -1, -1)
    return [order[axis] % len(result)]


def _lookup(table: int) -> _Rule:
    def rule(step: Step, shapes: list[Shape], result: Shape, axis: int) -> Axes | None:
        return None if has_length(*shapes[table]) else _in_order(step, shapes, result, axis)

    return rule


def _softmax(step: Step, shapes: list[Shape], result: Shape, axis: int) -> Axes | None:
    is_mixed = step.kwargs.get("axis", -1) % len(result) == axis
    return None if is_mixed else _broadcast(step, shapes, result, axis)


def _matmul(step: Step, shapes: list[Shape], result: Shape, axis: int) -> Axes | None:
    left, right = shapes
    if min(len(left), len(right)) < 2:
        return None
    if axis < len(result) - 2:
        return _broadcast(step, shapes, result, axis)
    return [len(left) - 2, None] if axis == len(result) - 2 else [None, len(right) - 1]


def _einsum(step: Step, shapes: list[Shape], result: Shape, axis: int) -> Axes | None:
    inputs, arrow, output = step.kwargs["equation"].replace(" ", "").partition("->")
    terms = inputs.split(",")
    if not arrow or "." in inputs or any(len(set(term)) < len(term) for term in terms):
        return None
    return [term.index(output[axis]) if output[axis] in term else None for term in terms]


def _attention(step: Step, shapes: list[Shape], result: Shape, axis: int) -> Axes | None:
    if position_axes(result) != [len(result) - 2] or result[axis] != LENGTH:
        return None
    return [axis, None, None, *_broadcast(step, shapes[3:], result, axis)]


def _recurrent(step: Step, shapes: list[Shape], result: Shape, axis: int) -> Axes | None:
    if step.kwargs["reverse"] or step.args[1] is not None or position_axes(result) != [1]:
        return None
    return _first_operand(lambda _: 1)(step, shapes, result, axis)


def _normalized_axes(step: Step) -> int:
    return len(list(leaves(step.kwargs["normalized_shape"])))


def _named(rule: _Rule, names: str) -> dict[str, _Rule]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, _Rule] = {
    **_named(_broadcast, "astype copy stop_gradient full full_like invert tril triu"),
    **_named(_reshape, "reshape flatten unflatten squeeze expand_dims"),
    **_named(_first_operand(lambda _: 1), "linear quantized_matmul block_linear"),
    **_named(_first_operand(_normalized_axes), "layer_norm rms_norm"),
    **_named(_softmax, "softmax masked_softmax"),
    **_named(_recurrent, "rnn gru lstm"),
    "stack": _in_order,
    "tile": _tile,
    "slice": _slice,
    "transpose": _transpose,
    "embedding": _lookup(1),
    "take": _lookup(0),
    "matmul": _matmul,
    "einsum": _einsum,
    "attention": _attention,
}

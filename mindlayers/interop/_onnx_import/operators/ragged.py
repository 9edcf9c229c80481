"""Sequences whose length or shapes are known only when the model runs.

A graph holds only tensors, so such a sequence is two of them: the values of all its items in one
vector, and a table of their shapes.
"""

from collections.abc import Sequence
from typing import Any

from mindlayers import ops
from mindlayers._core.cast import cast
from mindlayers._core.tensor import Tensor
from mindlayers._ir.shapes import checked_axis
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.model import (
    JOIN_SEQUENCE,
    PART_SEQUENCE,
    ItemKind,
    Known,
    Ragged,
    Stacked,
    Unsupported,
    Value,
)

ENDLESS = 2**31 - 1


def is_sequence(value: Value) -> bool:
    return isinstance(value, list | Stacked | Ragged)


def kind_of(call: Call, values: Sequence[Any]) -> ItemKind | None:
    """What the items of all these sequences have in common. None if they are all empty."""
    kinds: list[ItemKind] = []
    for value in values:
        if isinstance(value, Ragged):
            kinds.append(value.kind)
        elif isinstance(value, Stacked):
            kinds.append(ItemKind(value.tensor.dtype, value.tensor.shape[1:]))
        else:
            kinds += [ItemKind(x.dtype, x.shape) for x in map(call.as_tensor, value)]
    if len({(kind.dtype, len(kind.sizes)) for kind in kinds}) > 1:
        raise Unsupported("expected the items of a sequence to have one type and number of axes")
    if not kinds:
        return None
    columns = zip(*(kind.sizes for kind in kinds))
    sizes = (n if type(n) is int and all(n == m for m in ms) else None for n, *ms in columns)
    return ItemKind(kinds[0].dtype, tuple(sizes))


def _vector(call: Call, x: Tensor) -> Tensor:
    return call.workspace.late_sizes.shaped(x, [None])


def ragged_of(call: Call, values: Tensor, shapes: Tensor, kind: ItemKind) -> Ragged:
    table = call.workspace.late_sizes.shaped(shapes, [None, len(kind.sizes)])
    return Ragged(_vector(call, values), table, kind)


def _shape_row(call: Call, shape: Sequence[Any]) -> Tensor:
    return ops.reshape(call.as_tensor(Known.of(tuple(shape))), (1, len(shape)))


def as_ragged(call: Call, sequence: Any, kind: ItemKind) -> Ragged:
    if isinstance(sequence, Ragged):
        return Ragged(sequence.values, sequence.shapes, kind)
    if isinstance(sequence, Stacked):
        count, *shape = sequence.tensor.shape
        shapes = ops.broadcast_to(_shape_row(call, shape), (count, len(shape)))
        return ragged_of(call, ops.flatten(sequence.tensor), shapes, kind)
    items = list(map(call.as_tensor, sequence))
    values = [ops.zeros((0,), kind.dtype), *(ops.reshape(x, (-1,)) for x in items)]
    rows = [ops.zeros((0, len(kind.sizes)), "int64"), *(_shape_row(call, x.shape) for x in items)]
    return ragged_of(call, ops.concatenate(values), ops.concatenate(rows), kind)


@operator(PART_SEQUENCE, never_folds=True)
def _part(call: Call) -> Any:
    """The two tensors of a sequence, as they leave a loop's body."""
    if not is_sequence(call.input(0)):
        raise Unsupported("expected a sequence, found a tensor")
    sequence = as_ragged(call, call.input(0), call["kind"])
    return sequence.values, sequence.shapes


@operator(JOIN_SEQUENCE, never_folds=True)
def _join(call: Call) -> Any:
    """The sequence that two tensors stand for, as they enter a loop's body."""
    return ragged_of(call, call.tensor(0), call.tensor(1), call["kind"])


def _start(sequence: Ragged, place: Any) -> Tensor:
    """How many values come before an item."""
    is_earlier = ops.less(ops.arange(sequence.shapes.shape[0]), place)
    return ops.sum(ops.prod(sequence.shapes, 1) * cast(is_earlier, "int64"))


def _from_start(sequence: Ragged, place: Any) -> Any:
    place = ops.add(place, 0)
    return ops.where(ops.less(place, 0), place + sequence.shapes.shape[0], place)


def item_at(call: Call, sequence: Ragged, place: Any) -> Tensor:
    shape = ops.take(sequence.shapes, place, 0)
    start = _start(sequence, _from_start(sequence, place))
    values = _vector(call, sequence.values[start : start + ops.prod(shape)])
    sizes = [shape[axis] if n is None else n for axis, n in enumerate(sequence.kind.sizes)]
    return call.workspace.late_sizes.shaped(ops.reshape(values, tuple(sizes)), sequence.kind.sizes)


def spliced(call: Call, sequence: Any, place: Any, erased: int, items: list[Any]) -> Ragged:
    """The sequence with `items` instead of `erased` of its own. A `place` of None is the end."""
    kind = kind_of(call, [sequence, items])
    if kind is None:
        raise Unsupported("expected a sequence with items, found an empty one")
    old, new = as_ragged(call, sequence, kind), as_ragged(call, items, kind)
    values, shapes = [old.values, new.values], [old.shapes, new.shapes]
    if place is not None:
        # Taking the place from all that are allowed makes an error of any other.
        count = old.shapes.shape[0]
        allowed = ops.concatenate([ops.arange(count + 1 - erased), ops.arange(count)])
        is_inside = ops.logical_and(
            ops.less_equal(place, count - erased), ops.greater_equal(place, -count)
        )
        at = ops.take(allowed, ops.where(is_inside, place, ENDLESS), 0)
        values = [old.values[: _start(old, at)], new.values, old.values[_start(old, at + erased) :]]
        shapes = [old.shapes[:at], new.shapes, old.shapes[at + erased :]]
    return ragged_of(call, ops.concatenate(values), ops.concatenate(shapes), kind)


def concatenated(call: Call, sequence: Ragged, axis: int, is_new_axis: bool) -> Tensor:
    late_sizes = call.workspace.late_sizes
    outline = list(sequence.kind.sizes)
    axis = checked_axis(axis, (1,) * (len(outline) + is_new_axis))
    outline[axis : axis + (not is_new_axis)] = [None]

    def piece(place: Any) -> Tensor:
        item = item_at(call, sequence, place)
        return ops.expand_dims(item, axis) if is_new_axis else item

    def step(carry: list[Tensor]) -> list[Tensor]:
        place, so_far = carry
        with late_sizes.of_a_body():
            results = [place + 1, ops.concatenate([so_far, piece(place)], axis)]
            late_sizes.resolve(results)
        return results

    count = ops.add(sequence.shapes.shape[0], 0)
    first = [ops.ones((), "int64"), piece(0)]
    whole = ops.while_loop(lambda carry: carry[0] < count, step, first, ENDLESS, growing=[1])[1]
    return late_sizes.shaped(whole, outline)


def split_at_run_time(call: Call, x: Tensor, axis: int, lengths: Tensor) -> Ragged:
    """The pieces of `x` that have these lengths along an axis."""
    late_sizes = call.workspace.late_sizes
    lengths = _vector(call, cast(lengths, "int64"))

    def step(carry: list[Tensor]) -> list[Tensor]:
        place, start, values = carry
        with late_sizes.of_a_body():
            stop = start + ops.take(lengths, place, 0)
            piece = ops.take(x, ops.arange(start, stop), axis)
            results = [place + 1, stop, ops.concatenate([values, ops.reshape(piece, (-1,))])]
            late_sizes.resolve(results)
        return results

    count = ops.add(lengths.shape[0], 0)
    first = [ops.zeros((), "int64"), ops.zeros((), "int64"), ops.zeros((0,), x.dtype)]
    values = ops.while_loop(lambda carry: carry[0] < count, step, first, ENDLESS, growing=[2])[2]
    # Lengths that do not add up to that of the axis are an error, which this reshape gives.
    values = ops.reshape(values, (ops.prod(_shape_row(call, x.shape)),))
    is_cut = ops.equal(ops.arange(x.ndim), axis)
    shapes = ops.where(is_cut, ops.expand_dims(lengths, 1), _shape_row(call, x.shape))
    sizes = [n if type(n) is int and i != axis else None for i, n in enumerate(x.shape)]
    return ragged_of(call, values, shapes, ItemKind(x.dtype, tuple(sizes)))

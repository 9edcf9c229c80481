"""Rules that tell whether a call of an op treats each sample of a batch on its own."""

from collections.abc import Callable
from typing import Any

from mindlayers._ir.dims import count
from mindlayers._tree import leaves

# A rule gets the shape and batch axis of each operand and of the first result, and the settings.
# The axis is None for a value that does not depend on the batch. Each rule's name or docstring says
# where the batch has to be for the samples to stay apart.
Placed = tuple[Any, int | None]
Rule = Callable[[list[Placed], Placed, dict[str, Any]], bool]


def always(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    return True


def broadcast(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    """The batch is on the same axis everywhere, counted from the end."""
    from_end = {axis - len(shape) for shape, axis in (*operands, result) if axis is not None}
    return len(from_end) == 1


def stacked(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    """All operands have the batch on the same axis."""
    return len({axis for _, axis in operands}) == 1


def sequences(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    """The batch is on the first axis of a (batch, steps, features) input, and of any state."""
    (shape, axis), *others = operands
    return len(shape) == 3 and axis == 0 and all(other in (0, None) for _, other in others)


def unpadded_first_axis(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    (shape, axis), pads = operands[0], settings["pads"]
    return axis == 0 and (len(pads) < len(shape) or pads[0] == (0, 0))


def first_axis_of_first_operand(
    operands: list[Placed], result: Placed, settings: dict[str, Any]
) -> bool:
    (shape, axis), *others = operands
    kept = axis == 0 and len(shape) > 1 and shape[0] == result[0][0]
    return kept and all(other is None for _, other in others)


def indices_only(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    """The table, which is the second operand, does not depend on the batch."""
    return operands[1][1] is None


def same_place(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    """Whether a reshape keeps samples apart: the number of values before the batch axis is kept."""
    (shape, axis), (new_shape, new_axis) = operands[0], result
    return bool(count(shape[:axis]) == count(new_shape[:new_axis]))


def along_another_axis(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    named = list(leaves(settings["axis"]))
    return (
        None not in named
        and stacked(operands, result, settings)
        and all(
            axis is not None and axis not in [n % len(shape) for n in named]
            for shape, axis in operands
        )
    )


def outside_the_product(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    """The batch is on an axis before the last two."""
    outside = all(axis is None or axis < len(shape) - 2 for shape, axis in operands)
    return outside and broadcast(operands, result, settings)


def matmul(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    """The batch is on an axis before the last two, or is the rows of the first matrix."""
    (shape, axis), second = operands
    rows = len(second[0]) > 1 and (axis is None or axis < len(shape) - 1)
    return (
        rows
        and outside_the_product([second], result, settings)
        and broadcast(operands, result, settings)
    )


def whole_batch_slice(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    (shape, axis), key = operands[0], settings["key"]
    if axis is not None and all(type(item) in (int, tuple) for item in key[: axis + 1]):
        return key[axis : axis + 1] in ((), ((None, None, None),))
    skipped = key[:1] == ("...",) and sum(item is not None for item in key) <= len(shape)
    return axis == 0 and skipped


def take(operands: list[Placed], result: Placed, settings: dict[str, Any]) -> bool:
    """The batch is in the indices alone, or in the table alone and not on the indexed axis."""
    table, (_, indices_axis) = operands
    if table[1] is None:
        return True
    return indices_axis is None and along_another_axis([table], result, settings)

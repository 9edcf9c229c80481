"""Axes and lengths in shape rules, where a size may be free."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from mindlayers._core.tensor import Tensor, TensorLike, as_tensor
from mindlayers._errors import InputError, SettingError
from mindlayers._ir.dims import Expression, Shape, expression_of, known, larger, smaller
from mindlayers._ir.shapes import checked_axis

# The types that public functions accept. A graph resolves free sizes and tensors when it runs.
Integer: TypeAlias = int | Tensor
Integers: TypeAlias = int | Sequence[int | Tensor] | Tensor
# The types in which ops store those settings.
Axes: TypeAlias = int | tuple[int, ...] | None

# No axis is this long, so a slice that ends here ends with its axis, however long that is.
_ENDLESS = 2**62
# NumPy's limits. An array's size in bytes must fit in 63 bits, and a value takes up to 16.
_MOST_VALUES = 2**59 - 1
_MOST_AXES = 64


def as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def possible(shape: Shape) -> Shape:
    """Return the shape, or raise if it is too large for any array."""
    if len(shape) > _MOST_AXES:
        raise InputError(f"expected a result of at most {_MOST_AXES} axes, found {len(shape)}")
    if math.prod(size or 1 for size in shape if known(size)) > _MOST_VALUES:
        raise InputError(f"the result is too large for an array: its shape would be {shape}")
    return shape


def checked_axes(axes: Axes, shape: Shape) -> tuple[int, ...]:
    """Check that the axes are distinct, and count them from the front. None means all axes."""
    if axes is None:
        return tuple(range(len(shape)))
    found = tuple(checked_axis(axis, shape) for axis in as_tuple(axes))
    if len(set(found)) < len(found):
        raise InputError(f"expected distinct axes of an array of shape {shape}, found {axes}")
    return found


def replaced(shape: Shape, axis: int, *sizes: Any) -> Shape:
    """`shape` with any number of `sizes` in the place of one axis."""
    axis = checked_axis(axis, shape)
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def along(axis: int, item: Any) -> tuple[Any, ...]:
    """An index that applies `item` to one axis, which may count from the end."""
    if axis < 0:
        return (..., item, *(slice(None),) * (-axis - 1))
    return (*(slice(None),) * axis, item)


def rank_of(x: TensorLike) -> int:
    return as_tensor(x).ndim


def _never_negative(expression: Expression) -> bool:
    if not isinstance(expression, tuple):
        return isinstance(expression, str) or expression >= 0
    signs = map(_never_negative, expression[1:])
    return any(signs) if expression[0] == "max" else all(signs)


def at_least_zero(size: Any) -> Any:
    return size if _never_negative(expression_of(size)) else larger(size, 0)


def range_length(start: Any, stop: Any, step: int) -> Any:
    if step == 0:
        raise SettingError("expected a step other than 0")
    span = stop - start if step > 0 else start - stop
    return (at_least_zero(span) + abs(step) - 1) // abs(step)


def slice_length(size: Any, start: Any, stop: Any, step: Any) -> Any:
    """The length of `range(size)[start:stop:step]`."""
    step = 1 if step is None else step
    first, last = (0, size) if step >= 0 else (-1, size - 1)

    def place(bound: Any, default: Any) -> Any:
        if bound is None:
            return default
        if known(bound) and abs(bound) >= _ENDLESS:
            return last if bound > 0 else first
        if known(bound) and bound == first == 0:
            return 0
        if bound >= 0 if known(bound) else _never_negative(expression_of(bound)):
            return smaller(bound, last)
        if known(bound):
            return larger(bound + size, first)
        counts_from_end = smaller(larger(-bound, 0), 1)
        return smaller(larger(bound + size * counts_from_end, first), last)

    if step >= 0:
        return range_length(place(start, first), place(stop, last), step)
    return range_length(place(start, last), place(stop, first), step)

"""Shape rules that many ops share."""

from typing import Any

from mindlayers._errors import InputError
from mindlayers._ir.dims import Dim, Shape, known, larger


def same_shape(shape: Shape, *others: Shape | None, **settings: Any) -> Shape:
    return shape


def broadcast(*shapes: Shape | None, **settings: Any) -> Shape:
    """The shape to which all these shapes broadcast.

    Free sizes are compared as little as possible, as each comparison limits the calls that a trace
    holds for.
    """
    result: Shape = ()
    for shape in shapes:
        if not result:
            result = shape or ()
        elif shape and (Dim in map(type, shape + result) or shape != result):
            rank = max(len(result), len(shape))
            pairs = zip((1,) * (rank - len(result)) + result, (1,) * (rank - len(shape)) + shape)
            result = tuple(_broadcast_size(a, b) for a, b in pairs)
            if None in result:
                found = " and ".join(str(shape) for shape in shapes if shape is not None)
                raise InputError(f"expected shapes that broadcast together, found {found}")
    return result


def _broadcast_size(first: Any, second: Any) -> Any:
    if type(first) is int and first == 1:  # so that a guarded size is not asked whether it is 1
        return second
    if (type(second) is int and second == 1) or first == second or second == 1:
        return first
    if first == 1:
        return second
    if known(first):
        return None if known(second) else first
    return second if known(second) else larger(first, second)


def checked_axis(axis: int, shape: Shape) -> int:
    """Check that the axis exists, and count it from the front."""
    if not -len(shape) <= axis < len(shape):
        raise InputError(f"expected an axis of an array of shape {shape}, found {axis}")
    return axis % len(shape)


def same_shape_along(x: Shape, *, axis: int) -> Shape:
    """The shape rule of an op that works along one axis and keeps the shape."""
    checked_axis(axis, x)
    return x

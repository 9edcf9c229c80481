"""Axes and per-axis settings, which a model may fix, leave free, or compute as it runs."""

from collections.abc import Sequence
from typing import Any

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import Shape
from mindlayers._ir.shapes import checked_axis
from mindlayers.interop._onnx_import.model import Unsupported


def fixed(*numbers: Any) -> bool:
    return all(isinstance(number, int | float) for number in numbers)


def brief(values: Sequence[Any]) -> Any:
    """One value where all are the same number, as a person would write the setting."""
    return values[0] if fixed(*values) and len(set(values)) == 1 else tuple(values)


def for_every_axis(
    values: Sequence[Any], axes: Sequence[Any] | None, x: Shape, default: Any
) -> Any:
    """`values` for the listed axes, by default the first ones, and `default` for the others."""
    axes = range(len(values)) if axes is None else axes
    if len(axes) != len(values):
        raise Unsupported(f"expected a value for each of {len(axes)} axes, found {len(values)}")
    spread = [default] * len(x)
    for axis, value in zip(axes, values):
        if fixed(axis):
            spread[checked_axis(axis, x)] = value
        else:
            place = ops.remainder(axis, len(x))
            spread = [ops.where(ops.equal(place, i), value, old) for i, old in enumerate(spread)]
    return spread


def positions(length: Any, axis: int, rank: int) -> Tensor:
    """0, 1, 2 and so on, laid along one axis."""
    return lined_up(ops.arange(length), axis, rank)


def lined_up(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector shaped to broadcast along one axis of an array."""
    after = rank - 1 - checked_axis(axis, (1,) * rank)
    return ops.expand_dims(vector, tuple(range(1, after + 1))) if after else vector


def swapped_last(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def as_first_axis(x: Tensor, axis: int) -> Tensor:
    axis = axis and checked_axis(axis, x.shape)
    return ops.transpose(x, (axis, *range(axis), *range(axis + 1, x.ndim))) if axis else x


def with_first_axis_at(x: Tensor, axis: int) -> Tensor:
    axis = axis and checked_axis(axis, x.shape)
    return ops.transpose(x, (*range(1, axis + 1), 0, *range(axis + 1, x.ndim))) if axis else x

"""Joining, cutting and repeating."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Annotated, Any

from mindlayers._core.fused import backward_of
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array
from mindlayers._errors import InputError, TraceError
from mindlayers._ir import batching
from mindlayers._ir.dims import Shape, known, shapes_differ
from mindlayers._ir.shapes import checked_axis
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.linear import sum_over
from mindlayers.ops._axes import Axes, Integer, Integers, along, as_tuple, possible, replaced
from mindlayers.ops._shaping import flatten, moved
from mindlayers.serialization.fields import Count, Max, Min

__all__ = ["concatenate", "repeat", "roll", "split", "stack", "tile"]

Sections = Annotated[int, Min(1), Max(65536)] | tuple[int, ...]


def _listed(arrays: Any, name: str) -> list[Any]:
    if not hasattr(arrays, "__iter__") or getattr(arrays, "shape", None) == ():
        raise InputError(f"{name}: expected a list of arrays, found {type(arrays).__name__}")
    return list(arrays)


def common_shape(shapes: Sequence[Shape | None], ignored: int | None = None) -> Shape:
    """The shape that all have, apart from one axis, with as few free sizes as possible."""
    present = [shape for shape in shapes if shape is not None]
    if not present or len(present) < len(shapes):
        found = "None among them" if shapes else "an empty list"
        raise InputError(f"expected one or more arrays, found {found}")
    first = present[0]
    axis = len(first) if ignored is None else checked_axis(ignored, first)
    rest = first[:axis] + first[axis + 1 :]
    for shape in present:
        if len(shape) != len(first) or shapes_differ(shape[:axis] + shape[axis + 1 :], rest):
            apart = "" if ignored is None else f" apart from axis {ignored}"
            raise InputError(f"expected inputs of one shape{apart}, found {first} and {shape}")
    return tuple(next(filter(known, sizes), sizes[0]) for sizes in zip(*present))


def _concatenate_shape(*shapes: Shape, axis: int) -> Shape:
    return replaced(common_shape(shapes, axis), axis, sum(shape[axis] for shape in shapes))


def _picker(axis: int, item: int | slice) -> Any:
    return lambda g: g[along(axis, item)]


@moved(_concatenate_shape, batch=batching.along_another_axis)
def _concatenate(k: Context, *arrays: Array, axis: int) -> Array:
    return k.xp.concatenate(arrays, axis)


@_concatenate.gradient
def _(y: Tensor, *arrays: Tensor, axis: int) -> Any:
    edges = accumulate((x.shape[axis] for x in arrays), initial=0)
    return [_picker(axis, slice(*edge)) for edge in pairwise(edges)]


def concatenate(
    arrays: Sequence[TensorLike], axis: int = 0, *, out: TensorLike | None = None
) -> Tensor:
    """Join arrays along an existing axis."""
    return _concatenate(*_listed(arrays, "concatenate"), axis=axis, out=out)


def _stack_shape(*shapes: Shape, axis: int) -> Shape:
    shape = common_shape(shapes)
    if not -len(shape) - 1 <= axis <= len(shape):
        raise InputError(f"axis {axis} is out of range for stacking arrays of shape {shape}")
    axis %= len(shape) + 1
    return (*shape[:axis], len(shapes), *shape[axis:])


@moved(_stack_shape, batch=batching.stacked)
def _stack(k: Context, *arrays: Array, axis: int) -> Array:
    return k.xp.stack(arrays, axis)


_stack.gradient(lambda y, *arrays, axis: [_picker(axis, place) for place in range(len(arrays))])


def stack(arrays: Sequence[TensorLike], axis: int = 0, *, out: TensorLike | None = None) -> Tensor:
    """Join arrays of one shape along a new axis."""
    return _stack(*_listed(arrays, "stack"), axis=axis, out=out)


def _edges(x: Shape, sections: Any, axis: int) -> list[Any]:
    length = x[checked_axis(axis, x)]
    if not isinstance(sections, tuple):
        if known(length) and length % sections:
            raise InputError(
                f"expected axis {axis} to divide into {sections} equal parts, found shape {x}"
            )
        return [length // sections * part for part in range(sections + 1)]
    edges = [0, *(cut + length if known(cut) and cut < 0 else cut for cut in sections), length]
    if any(known(a, b) and a > b for a, b in pairwise(edges)):
        raise InputError(f"expected cuts in order within axis {axis} of {x}, found {sections}")
    return edges


def _split_shape(x: Shape, *, sections: Any, axis: int) -> list[Shape]:
    return [replaced(x, axis, b - a) for a, b in pairwise(_edges(x, sections, axis))]


def _split_dtypes(dtype: str, *, sections: Any, axis: int) -> list[str]:
    if isinstance(sections, Tensor) and sections.ndim != 1:
        raise TraceError("the number of parts must be known when the graph is built")
    return [dtype] * (len(sections) + 1 if isinstance(sections, tuple | Tensor) else sections)


@moved(_split_shape, result=_split_dtypes, batch=batching.along_another_axis)
def _split(k: Context, x: Array, *, sections: Sections, axis: int) -> Array:
    edges = pairwise(_edges(x.shape, sections, axis))
    return tuple(x[along(axis, slice(*edge))] for edge in edges)


_split.gradient(lambda y, x, *, sections, axis: [lambda g: concatenate(g, axis)])


def split(x: TensorLike, indices_or_sections: Integers, axis: int = 0) -> tuple[Tensor, ...]:
    """Cut an axis into a number of equal parts, or at the positions listed."""
    return _split.several(x, sections=indices_or_sections, axis=axis)


def _paired(x: Shape, reps: Any) -> list[tuple[Any, Any]]:
    """For each axis of the result, its repeats and the size that is repeated."""
    reps = as_tuple(reps)
    return list(zip((1,) * (len(x) - len(reps)) + reps, (1,) * (len(reps) - len(x)) + x))


@moved(lambda x, *, reps: possible(tuple(times * size for times, size in _paired(x, reps))))
def _tile(k: Context, x: Array, *, reps: Count | tuple[Count, ...]) -> Array:
    return k.xp.tile(x, reps)


@backward_of(_tile, linear_in=(0,))
def _tile_backward(k: Context, g: Array, *, shapes: list[Shape], reps: Any) -> Array:
    apart = [size for pair in _paired(shapes[0], reps) for size in pair]
    return sum_over(k, g.reshape(apart), tuple(range(0, len(apart), 2))).reshape(shapes[0])


def tile(x: TensorLike, reps: Integers) -> Tensor:
    """Repeat the whole of `x`, as NumPy's `tile` does.

    `reps` gives the number of copies along each axis. If it is short, it applies to the last axes.
    """
    return _tile(x, reps=reps)


def repeat(x: TensorLike, repeats: Integer, axis: int | None = None) -> Tensor:
    """Repeat each entry along an axis, so that `[1, 2]` becomes `[1, 1, 2, 2]`.

    Without an axis, the array is flattened first.
    """
    if axis is None:
        x, axis = flatten(x), 0
    return _repeat(x, repeats=repeats, axis=axis)


def _repeat_shape(x: Shape, *, repeats: Any, axis: int) -> Shape:
    return possible(replaced(x, axis, x[checked_axis(axis, x)] * repeats))


@moved(_repeat_shape, batch=batching.along_another_axis)
def _repeat(k: Context, x: Array, *, repeats: Count, axis: int) -> Array:
    return x.repeat(repeats, axis % x.ndim)


@backward_of(_repeat, linear_in=(0,))
def _repeat_backward(
    k: Context, g: Array, *, shapes: list[Shape], repeats: int, axis: int
) -> Array:
    axis %= g.ndim
    return sum_over(k, g.reshape(replaced(g.shape, axis, shapes[0][axis], repeats)), (axis + 1,))


def _roll_shape(x: Shape, *, shift: Any, axis: Axes) -> Shape:
    for place in () if axis is None else as_tuple(axis):
        checked_axis(place, x)
    if isinstance(shift, tuple) and len(shift) != len(as_tuple(axis)):
        raise InputError(f"expected an axis for each shift in {shift}, found {axis}")
    return x


@moved(_roll_shape, batch=batching.along_another_axis)
def _roll(k: Context, x: Array, *, shift: int | tuple[int, ...], axis: Axes) -> Array:
    return k.xp.roll(x, shift, axis)


@_roll.gradient
def _(y: Tensor, x: Tensor, *, shift: Any, axis: Axes) -> Any:
    back = tuple(-s for s in shift) if isinstance(shift, tuple) else -shift
    return [lambda g: roll(g, back, axis)]


def roll(x: TensorLike, shift: Integers, axis: Integers | None = None) -> Tensor:
    """Shift values along axes, or along the flattened array, wrapping around at the ends."""
    return _roll(x, shift=shift, axis=axis)

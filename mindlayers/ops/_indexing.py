"""NumPy's `x[key]`, as slicing followed by a pick with arrays or a mask."""

from typing import Any, Literal, TypeAlias

import numpy as np

from mindlayers._core.fused import backward_of
from mindlayers._core.tensor import Constant, Tensor, TensorLike, as_tensor
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._ir import batching
from mindlayers._ir.dims import Dim, Shape, known, shapes_differ
from mindlayers._ir.shapes import checked_axis
from mindlayers.compat.kernel import Context
from mindlayers.ops._axes import along, slice_length
from mindlayers.ops._gathering import _index, argwhere, as_indices, take
from mindlayers.ops._shaping import moveaxis, moved

__all__ = ["getitem"]

# A position, a new axis, an ellipsis, or a slice's start, stop and step.
Item: TypeAlias = int | Literal["..."] | tuple[int | None, int | None, int | None] | None
_WHOLE = (None, None, None)


class _OutOfRange(InputError, IndexError):
    """A position beyond the end of its axis."""


def _spelt_out(key: tuple[Any, ...], x: Shape, used: int) -> tuple[Any, ...]:
    """Expand the key's ellipsis, or its missing end, into a full slice for each axis."""
    ellipses = [place for place, item in enumerate(key) if isinstance(item, str)]
    if len(ellipses) > 1:
        raise InputError(f"expected at most one ellipsis in an index, found {len(ellipses)}")
    if used > len(x):
        raise _OutOfRange(f"expected at most {len(x)} indices for shape {x}, found {used}")
    place = ellipses[0] if ellipses else len(key)
    return (*key[:place], *(_WHOLE,) * (len(x) - used), *key[place + 1 :])


def _slice_shape(x: Shape, *, key: tuple[Any, ...]) -> Shape:
    used = sum(item is not None and not isinstance(item, str) for item in key)
    sizes: list[Any] = []
    axes = enumerate(x)
    for item in _spelt_out(key, x, used):
        if item is None:
            sizes.append(1)
            continue
        axis, size = next(axes)
        if isinstance(item, tuple):
            sizes.append(size if item == _WHOLE else slice_length(size, *item))
        elif known(item, size) and not -size <= item < size:
            raise _OutOfRange(
                f"expected an index from {-size} to {size - 1} on axis {axis} of shape {x}, "
                f"found {item}"
            )
    return tuple(sizes)


def _placed(k: Context, g: Array, shape: Shape, key: tuple[Any, ...]) -> Array:
    gradient = k.xp.zeros(shape, g.dtype)
    gradient[key] = g
    return gradient


def _as_index(key: tuple[Any, ...]) -> tuple[Any, ...]:
    index = tuple(slice(*i) if isinstance(i, tuple) else ... if i == "..." else i for i in key)
    # An ellipsis keeps a single value a view, as it is on a GPU.
    return index if ... in index else (*index, ...)


@moved(_slice_shape, batch=batching.whole_batch_slice)
def _slice(k: Context, x: Array, *, key: tuple[Item, ...]) -> Array:
    return x[_as_index(key)]


@backward_of(_slice, linear_in=(0,))
def _slice_backward(k: Context, g: Array, *, shapes: list[Shape], key: Any) -> Array:
    return _placed(k, g, shapes[0], _as_index(key))


def _check_mask(x: Shape, mask: Shape, *, axis: int) -> None:
    first = checked_axis(axis, x)
    if not mask or shapes_differ(x[first : first + len(mask)], mask):
        raise InputError(
            f"expected a mask that matches shape {x} from axis {axis} on, found shape {mask}"
        )


@moved(_check_mask, exact=(1,))
def _masked(k: Context, x: Array, mask: Array, *, axis: int) -> Array:
    return x[along(axis % x.ndim, mask != 0)]


@backward_of(_masked, linear_in=(0,))
def _masked_backward(k: Context, g: Array, mask: Array, *, shapes: list[Shape], axis: int) -> Array:
    return _placed(k, g, shapes[0], along(axis % len(shapes[0]), mask != 0))


def _item(value: Any) -> Any:
    """One part of a key, as `_slice` stores it, or else as a tensor."""
    if value is None or type(value) in (int, Dim):
        return value
    if value is ...:
        return "..."
    if isinstance(value, slice):
        return value.start, value.stop, value.step
    if isinstance(value, np.integer):
        return int(value)
    if isinstance(value, bool | float | str | np.generic):
        raise InputError(
            f"expected integers, slices, None, ... or arrays in an index, found {value!r:.60}"
        )
    return as_tensor(as_indices(value), Constant)


def getitem(x: TensorLike, key: Any) -> Tensor:
    """`x[key]` by NumPy's rules: integers, slices, None, `...`, integer arrays and masks.

    An index out of range is an error on both devices. Slices share memory with `x`.
    """
    items = tuple(map(_item, key if isinstance(key, tuple) else (key,)))
    arrays = [item for item in items if isinstance(item, Tensor)]
    if not arrays:
        return _slice(x, key=items)
    *before, last = items
    if last is arrays[0] and all(type(item) is tuple and _is_whole(item) for item in before):
        return _pick(x, [last], len(before))  # this needs no shape
    return _advanced(as_tensor(x, Constant), items)


def _is_whole(item: tuple[Any, ...]) -> bool:
    return all(bound is None for bound in item)


def _width(item: Any) -> int:
    """How many axes of the input an item indexes."""
    if isinstance(item, Tensor) and item.dtype == "bool":
        return item.ndim
    return 0 if item is None or isinstance(item, str) else 1


def _advanced(x: Tensor, items: tuple[Any, ...]) -> Tensor:
    # As in NumPy, integers now count as arrays, whose axes stay in place only if all are adjacent.
    places = [p for p, item in enumerate(items) if isinstance(item, Tensor | int | Dim)]
    adjacent = places[-1] - places[0] < len(places)
    key: list[Any] = []
    arrays: list[Any] = []
    axes: list[int] = []
    for item in _spelt_out(items, x.shape, sum(map(_width, items))):
        if isinstance(item, Tensor | int | Dim):
            arrays.append(item)
            axes.extend(range(len(key), len(key) + _width(item)))
            key.extend([_WHOLE] * _width(item))
        else:
            key.append(item)
    if not all(isinstance(item, tuple) and _is_whole(item) for item in key):
        x = _slice(x, key=tuple(key))
    if len(arrays) == 1:
        return _pick(x, arrays, axes[0] if axes else 0)
    x = moveaxis(x, tuple(axes), tuple(range(len(axes))))
    picked = _pick(x, arrays, 0)
    if not adjacent or axes[0] == 0:
        return picked
    new = picked.ndim - x.ndim + len(axes)
    return moveaxis(picked, tuple(range(new)), tuple(range(axes[0], axes[0] + new)))


def _pick(x: TensorLike, arrays: list[Any], axis: int) -> Tensor:
    """Index from `axis` on with one array, or from the first axis on with several."""
    if len(arrays) == 1:
        only = arrays[0]
        return _masked(x, only, axis=axis) if only.dtype == "bool" else take(x, only, axis)
    indices: list[Any] = []
    for array in arrays:
        if isinstance(array, Tensor) and array.dtype == "bool":
            _check_mask(as_tensor(x).shape, array.shape, axis=len(indices))
            found = argwhere(array)
            indices.extend(_slice(found, key=(_WHOLE, column)) for column in range(array.ndim))
        else:
            indices.append(array)
    return _index(x, *indices)

"""Picking values by arrays of positions, which may count from the end, and by order."""

from collections.abc import Sequence
from typing import Any

from mindlayers._backends import IndexRange
from mindlayers._core.fused import backward_of
from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._ir import batching
from mindlayers._ir.dims import Shape, count, differ, known
from mindlayers._ir.shapes import broadcast, checked_axis
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.embedding import scatter_add_rows
from mindlayers.compat.reference.reductions import sort_order
from mindlayers.ops._axes import Integer, along, replaced
from mindlayers.ops._shaping import flatten, moved
from mindlayers.serialization.fields import Count

__all__ = ["argsort", "argwhere", "gather", "sort", "take", "take_along_axis", "top_k"]

INDEX_INPUTS = range(1, 65)


def _allowed(x: Shape, axis: int, indices: Shape) -> IndexRange:
    length = x[checked_axis(axis, x)]
    if length == 0 and differ(count(indices), 0):
        raise InputError(f"cannot pick values from the empty axis {axis} of shape {x}")
    return IndexRange("index", -length, length)


def allowed_along(x: Shape, indices: Shape, *, axis: int) -> dict[int, IndexRange]:
    return {1: _allowed(x, axis, indices)}


def allowed_in_front(x: Shape, *indices: Shape, **settings: Any) -> dict[int, IndexRange]:
    return {axis + 1: _allowed(x, axis, shape) for axis, shape in enumerate(indices)}


def flat_positions(shape: Shape, indices: Sequence[Array]) -> Array:
    """The row-major position, among the first axes of `shape`, of each set of indices."""
    flat = 0
    for length, index in zip(shape, indices):
        flat = flat * length + index.astype("int64", copy=False) % max(length, 1)
    return flat


def summed_into(k: Context, values: Array, shape: Shape, indices: Sequence[Array]) -> Array:
    """Zeros of `shape`, with `values` added at `indices` in an order that never varies."""
    if not values.size:
        return k.xp.zeros(shape, values.dtype)
    flat = flat_positions(shape, indices).reshape(-1)
    rows = values.reshape(flat.size, -1)
    return scatter_add_rows(k, rows, flat, count(shape[: len(indices)])).reshape(shape)


def _picked(x: Array, indices: Sequence[Array]) -> Array:
    return x[tuple(index.astype("int64", copy=False) for index in indices)]


def index_shape(x: Shape, *indices: Shape) -> Shape:
    if not 0 < len(indices) <= len(x):
        raise InputError(f"expected from 1 to {len(x)} indices for shape {x}, found {len(indices)}")
    return (*broadcast(*indices), *x[len(indices) :])


@moved(index_shape, exact=INDEX_INPUTS, indices=allowed_in_front)
def _index(k: Context, x: Array, *indices: Array) -> Array:
    """`x[indices]`: one array for each of the first axes."""
    return _picked(x, indices)


@backward_of(_index, linear_in=(0,))
def _index_backward(k: Context, g: Array, *indices: Array, shapes: list[Shape]) -> Array:
    return summed_into(k, g, shapes[0], indices)


@moved(
    lambda x, indices, *, axis: replaced(x, axis, *indices),
    exact=(1,),
    indices=allowed_along,
    batch=batching.take,
)
def _take(k: Context, x: Array, indices: Array, *, axis: int) -> Array:
    return x.take(indices.astype("int64", copy=False), axis % x.ndim)


@backward_of(_take, linear_in=(0,))
def _take_backward(
    k: Context, g: Array, indices: Array, *, shapes: list[Shape], axis: int
) -> Array:
    shape = shapes[0]
    axis %= len(shape)
    g = k.xp.moveaxis(g, [*range(axis, axis + indices.ndim)], [*range(indices.ndim)])
    axis_first = summed_into(k, g, (shape[axis], *replaced(shape, axis)), [indices])
    return k.xp.moveaxis(axis_first, 0, axis)


def as_indices(indices: Any) -> Any:
    """Make an empty list into integers. NumPy would otherwise read it as floats."""
    return (
        Tensor(indices, "int64") if isinstance(indices, list | tuple) and not indices else indices
    )


def take(
    x: TensorLike, indices: TensorLike, axis: int | None = None, *, out: TensorLike | None = None
) -> Tensor:
    """The entries at `indices` along `axis`. With an `axis` of None, `x` is flattened first.

    In the result, the axes of `indices` replace that axis.
    """
    x, axis = (flatten(x), 0) if axis is None else (x, axis)
    return _take(x, as_indices(indices), axis=axis, out=out)


def grid_with(k: Context, indices: Array, axis: int, lengths: Shape) -> list[Array]:
    """One index array per axis: `indices` on the given axis, and `range(length)` on each other."""
    grid = [
        k.xp.arange(length).reshape(length, *(1,) * (len(lengths) - place - 1))
        for place, length in enumerate(lengths)
    ]
    grid[axis] = indices
    return grid


def _take_along_shape(x: Shape, indices: Shape, *, axis: int) -> Shape:
    others = replaced(x, axis, 1)
    if len(indices) != len(x) or any(
        differ(a, b) and 1 not in (a, b) for a, b in zip(others, indices)
    ):
        raise InputError(
            f"expected indices that broadcast with {x} apart from axis {axis}, found {indices}"
        )
    return broadcast(others, indices)


@moved(_take_along_shape, exact=(1,), indices=allowed_along)
def _take_along_axis(k: Context, x: Array, indices: Array, *, axis: int) -> Array:
    return _picked(x, grid_with(k, indices, axis, replaced(x.shape, axis, 0)))


@backward_of(_take_along_axis, linear_in=(0,))
def _take_along_axis_backward(
    k: Context, g: Array, indices: Array, *, shapes: list[Shape], axis: int
) -> Array:
    return summed_into(k, g, shapes[0], grid_with(k, indices, axis, replaced(shapes[0], axis, 0)))


def take_along_axis(x: TensorLike, indices: TensorLike, axis: int = -1) -> Tensor:
    """Pick values along `axis` at `indices`, as NumPy's `take_along_axis` does.

    `indices` has as many axes as `x`, and the other axes broadcast against each other.
    """
    return _take_along_axis(x, indices, axis=axis)


def gather_shape(x: Shape, indices: Shape, *, axis: int) -> Shape:
    if len(indices) != len(x) or any(
        known(a, b) and b > a for a, b in zip(replaced(x, axis), replaced(indices, axis))
    ):
        raise InputError(
            f"expected indices no larger than {x} apart from axis {axis}, found {indices}"
        )
    return indices


@moved(gather_shape, exact=(1,), indices=allowed_along)
def _gather(k: Context, x: Array, indices: Array, *, axis: int) -> Array:
    return _picked(x, grid_with(k, indices, axis, replaced(indices.shape, axis, 0)))


@backward_of(_gather, linear_in=(0,))
def _gather_backward(
    k: Context, g: Array, indices: Array, *, shapes: list[Shape], axis: int
) -> Array:
    return summed_into(
        k, g, shapes[0], grid_with(k, indices, axis, replaced(indices.shape, axis, 0))
    )


def gather(x: TensorLike, indices: TensorLike, axis: int = -1) -> Tensor:
    """PyTorch's `gather`: like `take_along_axis`, but the result has the shape of `indices`."""
    return _gather(x, indices, axis=axis)


@moved(lambda x: None, result="int64")
def _argwhere(k: Context, x: Array) -> Array:
    return k.xp.argwhere(x != 0)


def argwhere(x: TensorLike) -> Tensor:
    """The indices of the non-zero values, with one row for each such value."""
    return _argwhere(x)


def _order_shape(x: Shape, *, axis: int, descending: bool, first: int | None) -> Shape:
    length = x[checked_axis(axis, x)]
    if first is not None and known(first, length) and first > length:
        raise InputError(f"expected at least {first} values on axis {axis}, found shape {x}")
    return replaced(x, axis, length if first is None else first)


@op(shape=_order_shape, domain="real", result="int64", batch=batching.along_another_axis)
def _argsort(k: Context, x: Array, *, axis: int, descending: bool, first: Count | None) -> Array:
    if descending:
        # Reversed before and after, so that ties keep their order.
        order = k.xp.flip(x.shape[axis] - 1 - sort_order(k, k.xp.flip(x, axis), axis), axis)
    else:
        order = sort_order(k, x, axis)
    return order if first is None else order[along(axis, slice(first))].copy()


def argsort(x: TensorLike, axis: int = -1, *, descending: bool = False) -> Tensor:
    """The indices that would sort an axis. Ties keep their order, and NaN counts as largest."""
    return _argsort(x, axis=axis, descending=descending, first=None)


def sort(x: TensorLike, axis: int = -1, *, descending: bool = False) -> Tensor:
    """Sort the values along an axis."""
    return take_along_axis(x, argsort(x, axis, descending=descending), axis)


def top_k(
    x: TensorLike, k: Integer, axis: int = -1, *, largest: bool = True
) -> tuple[Tensor, Tensor]:
    """The `k` largest values along an axis, sorted, and their indices.

    With `largest=False` they are the `k` smallest.
    """
    positions = _argsort(x, axis=axis, descending=largest, first=k)
    return take_along_axis(x, positions, axis), positions

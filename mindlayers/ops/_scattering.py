"""Ops that copy a tensor and assign values at given indices."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from mindlayers._backends import IndexRange
from mindlayers._core.cast import unchanged
from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array
from mindlayers._ir.dims import Shape, count
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.embedding import scatter_add_rows
from mindlayers.compat.reference.scatter import combine_rows, last_writers
from mindlayers.ops._arithmetic import multiply
from mindlayers.ops._axes import replaced
from mindlayers.ops._creation import arange, full_like
from mindlayers.ops._gathering import (
    _index,
    allowed_along,
    allowed_in_front,
    as_indices,
    flat_positions,
    gather,
    gather_shape,
    grid_with,
    index_shape,
)
from mindlayers.ops._logic import equal, where
from mindlayers.ops._shaping import broadcast_to_shape, reshape

__all__ = ["scatter", "scatter_along_axis"]

Combination: TypeAlias = Literal["replace", "add", "multiply", "maximum", "minimum"]


def _scattered(k: Context, x: Array, values: Array, indices: Sequence[Array], how: str) -> Array:
    flat = flat_positions(x.shape, indices)
    spread = (*flat.shape, *x.shape[len(indices) :])
    if not count(spread):
        return x.copy()
    rows = k.xp.broadcast_to(values, spread).reshape(flat.size, -1)
    table, ids = x.reshape(-1, rows.shape[1]), flat.reshape(-1)
    if how == "replace":
        last = last_writers(k, ids, len(table))
        y = k.xp.where((last >= 0)[:, None], rows[last], table)
    elif how == "add":
        y = table + scatter_add_rows(k, rows, ids, len(table))
    else:
        y = combine_rows(k, table, ids, rows, how)
    return y.reshape(x.shape)


def _gradient(
    y: Tensor,
    x: Tensor,
    values: Any,
    how: str,
    put: Callable[[Any, Any, Any], Tensor],
    pick: Callable[[Tensor], Tensor],
) -> Any:
    """The gradient rule of both ops. `put` scatters to their indices, and `pick` reads there."""

    def for_last_writers(g: Tensor) -> Tensor:
        picked = pick(g)
        order = reshape(arange(picked.size), picked.shape)
        return where(equal(pick(put(full_like(g, -1, "int64"), order, how)), order), picked, 0)

    def for_extremes(g: Tensor, needs: Any) -> list[Tensor]:
        own, given = multiply(equal(x, y), 1.0), multiply(equal(values, pick(y)), 1.0)
        share = g / put(own, given, "add")
        return [share * own, pick(share) * given]

    def for_factors(g: Tensor, needs: Any) -> list[Tensor]:
        # Each factor gets the product of the others. Dividing by a zero factor would give NaN.
        own, given = equal(x, 0), equal(values, 0)
        safe_x, safe_values = where(own, 1.0, x), where(given, 1.0, values)
        scaled = g * put(safe_x, safe_values, how)
        zeros = put(multiply(own, 1.0), multiply(given, 1.0), "add")
        # The sum of the zero factors is 0, but has the slope that a second derivative needs.
        zero_x, zero_values = where(own, x, 0.0), where(given, values, 0.0)
        vanishing = put(zero_x, zero_values, "add")

        def others(product: Tensor, count: Tensor, total: Tensor) -> Tensor:
            return where(equal(count, 0), product, where(equal(count, 1), product * total, 0))

        return [
            others(scaled / safe_x, zeros - own, vanishing - zero_x),
            others(pick(scaled) / safe_values, pick(zeros) - given, pick(vanishing) - zero_values),
        ]

    if how == "replace":
        return [lambda g: put(g, 0, how), for_last_writers]
    if how == "add":
        return [unchanged, pick]
    return for_factors if how == "multiply" else for_extremes


def _scatter_shape(x: Shape, values: Shape, *indices: Shape, reduction: str) -> Shape:
    broadcast_to_shape(values, shape=index_shape(x, *indices))
    return x


def _scatter_ranges(x: Shape, values: Shape, *indices: Shape, **_: Any) -> dict[int, IndexRange]:
    return {place + 1: allowed for place, allowed in allowed_in_front(x, *indices).items()}


@op(shape=_scatter_shape, domain="real", exact=range(2, 66), indices=_scatter_ranges)
def _scatter(k: Context, x: Array, values: Array, *indices: Array, reduction: Combination) -> Array:
    return _scattered(k, x, values, indices, reduction)


@_scatter.gradient
def _(y: Tensor, x: Tensor, values: Any, *indices: Any, reduction: str) -> Any:
    def put(table: Any, rows: Any, how: Any) -> Tensor:
        return _scatter(table, rows, *indices, reduction=how)

    return _gradient(y, x, values, reduction, put, lambda table: _index(table, *indices))


def scatter(
    x: TensorLike,
    indices: TensorLike | tuple[TensorLike, ...],
    values: TensorLike,
    reduction: Combination = "replace",
) -> Tensor:
    """A copy of `x` after `x[indices] = values`, with an integer array for each of the first axes.

    By default, the last value wins where an index repeats. Any other `reduction` combines all the
    values for an index with the value that `x` has there.

    >>> scatter([1, 1, 1], [0, 2, 2], [10, 20, 30], "add").tolist()
    [11, 1, 51]
    """
    listed = indices if isinstance(indices, tuple) else (indices,)
    return _scatter(x, values, *map(as_indices, listed), reduction=reduction)


def _along_shape(x: Shape, values: Shape, indices: Shape, *, axis: int, reduction: str) -> Shape:
    broadcast_to_shape(values, shape=gather_shape(x, indices, axis=axis))
    return x


@op(
    shape=_along_shape,
    domain="real",
    exact=(2,),
    indices=lambda x, values, indices, *, axis, **_: {2: allowed_along(x, indices, axis=axis)[1]},
)
def _scatter_along_axis(
    k: Context, x: Array, values: Array, indices: Array, *, axis: int, reduction: Combination
) -> Array:
    grid = grid_with(k, indices, axis, replaced(indices.shape, axis, 0))
    return _scattered(k, x, values, grid, reduction)


@_scatter_along_axis.gradient
def _(y: Tensor, x: Tensor, values: Any, indices: Any, *, axis: int, reduction: str) -> Any:
    def put(table: Any, rows: Any, how: Any) -> Tensor:
        return scatter_along_axis(table, indices, rows, axis, how)

    return _gradient(y, x, values, reduction, put, lambda table: gather(table, indices, axis))


def scatter_along_axis(
    x: TensorLike,
    indices: TensorLike,
    values: TensorLike,
    axis: int = -1,
    reduction: Combination = "replace",
) -> Tensor:
    """Like `scatter`, at the places that `gather(x, indices, axis)` reads."""
    return _scatter_along_axis(x, values, indices, axis=axis, reduction=reduction)

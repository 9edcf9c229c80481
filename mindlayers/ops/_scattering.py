"""Assignment by index, into a copy."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from mindlayers._backends import IndexRange
from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array
from mindlayers._ir.dims import Shape, count
from mindlayers.compat.embedding import scatter_add_rows
from mindlayers.compat.kernel import Context
from mindlayers.compat.scatter import combine_rows, last_writers
from mindlayers.ops._axes import replaced
from mindlayers.ops._gathering import (
    allowed_along,
    allowed_in_front,
    as_indices,
    flat_positions,
    gather_shape,
    grid_with,
    index_shape,
)
from mindlayers.ops._shaping import broadcast_to_shape

__all__ = ["scatter", "scatter_along_axis"]

Combination: TypeAlias = Literal["replace", "add", "multiply", "maximum", "minimum"]


def _replace(k: Context, table: Array, ids: Array, rows: Array) -> Any:
    xp, last = k.xp, last_writers(k, ids, len(table))
    written = (last >= 0)[:, None]

    def gradients(g: Array) -> Any:
        won = (last[ids] == xp.arange(len(ids)))[:, None]
        return xp.where(written, 0, g), xp.where(won, g[ids], 0)

    return xp.where(written, rows[last], table), gradients


def _add(k: Context, table: Array, ids: Array, rows: Array) -> Any:
    return table + scatter_add_rows(k, rows, ids, len(table)), lambda g: (g, g[ids])


def _multiply(k: Context, table: Array, ids: Array, rows: Array) -> Any:
    def gradients(g: Array) -> Any:
        # The product of the others: dividing by a zero factor would give NaN.
        own, given = ((x == 0).astype(g.dtype) for x in (table, rows))
        zeros = own + scatter_add_rows(k, given, ids, len(table))
        scaled = g * combine_rows(k, table + own, ids, rows + given, "multiply")
        return (
            k.xp.where(zeros > own, 0, scaled / (table + own)),
            k.xp.where(zeros[ids] > given, 0, scaled[ids] / (rows + given)),
        )

    return combine_rows(k, table, ids, rows, "multiply"), gradients


def _extreme(k: Context, table: Array, ids: Array, rows: Array, function: str) -> Any:
    y = combine_rows(k, table, ids, rows, function)

    def gradients(g: Array) -> Any:
        own, given = table == y, rows == y[ids]
        share = g / (own + scatter_add_rows(k, given.astype(g.dtype), ids, len(table)))
        return share * own, share[ids] * given

    return y, gradients


_RULES = {"replace": _replace, "add": _add, "multiply": _multiply}


def _scattered(k: Context, x: Array, values: Array, indices: Sequence[Array], how: str) -> Any:
    shape, others = x.shape, [None] * len(indices)
    flat = flat_positions(shape, indices)
    spread = (*flat.shape, *shape[len(indices) :])
    if not count(spread):
        return x.copy(), [lambda g: g, None, *others]
    rows = k.xp.broadcast_to(values, spread).reshape(flat.size, -1)
    width = rows.shape[1]
    arrays = x.reshape(-1, width), flat.reshape(-1), rows
    y, gradients = _RULES[how](k, *arrays) if how in _RULES else _extreme(k, *arrays, how)

    def backward(g: Array, needs: list[bool]) -> Any:
        for_x, for_values = gradients(g.reshape(-1, width))
        return [for_x.reshape(shape), for_values.reshape(spread), *others][: len(needs)]

    return y.reshape(shape), backward


def _scatter_shape(x: Shape, values: Shape, *indices: Shape, reduction: str) -> Shape:
    broadcast_to_shape(values, shape=index_shape(x, *indices))
    return x


def _scatter_ranges(x: Shape, values: Shape, *indices: Shape, **_: Any) -> dict[int, IndexRange]:
    return {place + 1: allowed for place, allowed in allowed_in_front(x, *indices).items()}


@op(shape=_scatter_shape, domain="real", exact=range(2, 66), indices=_scatter_ranges)
def _scatter(k: Context, x: Array, values: Array, *indices: Array, reduction: Combination) -> Any:
    return _scattered(k, x, values, indices, reduction)


def scatter(
    x: TensorLike,
    indices: TensorLike | tuple[TensorLike, ...],
    values: TensorLike,
    reduction: Combination = "replace",
) -> Tensor:
    """A copy of `x` after `x[indices] = values`, with an integer array for each of the first axes.

    Where an index repeats, the last value stays. Any other `reduction` combines all with the old.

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
) -> Any:
    grid = grid_with(k, indices, axis, replaced(indices.shape, axis, 0))
    return _scattered(k, x, values, grid, reduction)


def scatter_along_axis(
    x: TensorLike,
    indices: TensorLike,
    values: TensorLike,
    axis: int = -1,
    reduction: Combination = "replace",
) -> Tensor:
    """Like `scatter`, at the places that `gather(x, indices, axis)` reads."""
    return _scatter_along_axis(x, values, indices, axis=axis, reduction=reduction)

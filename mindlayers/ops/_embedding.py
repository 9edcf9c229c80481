"""Looking up vectors by id."""

from typing import Any

from mindlayers._backends import IndexRange
from mindlayers._compact import Compact
from mindlayers._core.fused import backward_of
from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array
from mindlayers._errors import InputError, SettingError
from mindlayers._ir import batching
from mindlayers._ir.dims import Shape, known
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.embedding import scatter_add_rows, take_compact_rows, take_rows
from mindlayers.compat.reference.rounding import convert
from mindlayers.ops._logic import equal, where
from mindlayers.ops._shaping import expand_dims
from mindlayers.ops._transforms import stop_gradient

__all__ = ["embedding"]


def check_padding_idx(padding_idx: int | None, rows: int) -> None:
    if padding_idx is not None and known(rows) and not -rows <= padding_idx < rows:
        raise SettingError(f"expected padding_idx from {-rows} to {rows - 1}, found {padding_idx}")


def _embedding_shape(ids: Shape, weight: Shape, *, padding_idx: int | None) -> Shape:
    if len(weight) != 2:
        raise InputError(f"expected a weight of shape (ids, features), found {weight}")
    check_padding_idx(padding_idx, weight[0])
    return (*ids, weight[1])


@op(
    shape=_embedding_shape,
    exact=(0,),
    compact=(1,),
    indices=lambda ids, weight, **_: {0: IndexRange("id", 0, weight[0])},
    style="movement",
    batch=batching.indices_only,
)
def _embedding(k: Context, ids: Array, weight: Array, *, padding_idx: int | None = None) -> Array:
    if type(weight) is Compact:
        rows = convert(k, take_compact_rows(k, weight, ids.reshape(-1)), k.precision)
    else:
        rows = take_rows(k, weight, ids.reshape(-1))
    return rows.reshape(*ids.shape, weight.shape[1])


@backward_of(_embedding, linear_in=(1,))
def _embedding_backward(
    k: Context, g: Array, ids: Array, *, shapes: list[Shape], padding_idx: int | None
) -> Array:
    rows, width = shapes[1]
    table = scatter_add_rows(k, g.reshape(ids.size, width), ids.reshape(-1), rows)
    if padding_idx is not None:
        table[padding_idx] = 0
    return table


@_embedding.definition
def _(ids: Any, weight: Tensor, *, padding_idx: int | None) -> Any:
    if padding_idx is None:
        return NotImplemented
    y = embedding(ids, weight)
    return where(expand_dims(equal(ids, padding_idx % len(weight)), -1), stop_gradient(y), y)


def embedding(ids: TensorLike, weight: TensorLike, padding_idx: int | None = None) -> Tensor:
    """Look up the row of `weight` for each id. The row `padding_idx` gets no gradient."""
    return _embedding(ids, weight, padding_idx=padding_idx)

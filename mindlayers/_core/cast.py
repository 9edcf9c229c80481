"""The one op that layers themselves need: a change of element type."""

from typing import Any

from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import COMPLEXES, Array, dtype_name
from mindlayers._ir import batching
from mindlayers._ir.shapes import same_shape
from mindlayers.compat.kernel import Context


def unchanged(g: Tensor) -> Tensor:
    """The gradient function of an op that passes its gradient on as it is."""
    return g


@op(
    shape=same_shape,
    domain="any",
    style="kernel",
    result=lambda _, dtype: dtype_name(dtype),
    batch=batching.always,
)
def _astype(k: Context, x: Array, *, dtype: str) -> Array:
    is_narrowed = k.precision in COMPLEXES and dtype not in (*COMPLEXES, "bool")
    return x.real if is_narrowed else x  # the dispatcher rounds it to the result's type


@_astype.gradient
def _(y: Tensor, x: Tensor, *, dtype: str) -> Any:
    return [unchanged]  # the tape rounds it to the type of `x`


def cast(x: Tensor, dtype: str) -> Tensor:
    return x if x._dtype == dtype else _astype(x, dtype=dtype)


def plain_cast(x: Tensor, dtype: str) -> Tensor:
    """`cast`, without the rules of precision that apply inside a layer."""
    return x if x._dtype == dtype else _astype.call_as(x._dtype, [x], {"dtype": dtype})

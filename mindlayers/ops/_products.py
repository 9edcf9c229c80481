"""Matrix products."""

from typing import Any

from mindlayers._core.fused import backward_of
from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._ir import batching
from mindlayers._ir.dims import Shape, count, differ, shapes_differ
from mindlayers._ir.shapes import broadcast
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import linear as products
from mindlayers.ops._arithmetic import multiply
from mindlayers.ops._axes import rank_of
from mindlayers.ops._elementwise import numbers_only
from mindlayers.ops._shaping import expand_dims, squeeze
from mindlayers.ops._transforms import copy

__all__ = ["dot", "linear", "matmul"]


def _linear_shape(x: Shape, weight: Shape, bias: Shape | None) -> Shape:
    if len(weight) != 2 or (bias is not None and shapes_differ(bias, weight[:1])):
        raise InputError(
            f"expected a weight (out, in) and a bias (out,), found {weight} and {bias}"
        )
    if not x or differ(x[-1], weight[1]):
        raise InputError(f"expected an input of shape (..., {weight[1]}), found {x}")
    return (*x[:-1], weight[0])


@op(
    shape=_linear_shape,
    style="kernel",
    compact=(1,),
    is_product=True,
    batch=batching.first_axis_of_first_operand,
)
def _linear(k: Context, x: Array, weight: Array, bias: Array | None) -> Array:
    y = products.linear(k, _as_rows(x), weight, bias)
    return y if x.ndim == 2 else y.reshape(*x.shape[:-1], len(weight))


def _as_rows(x: Array) -> Array:
    return x if x.ndim == 2 else x.reshape(count(x.shape[:-1]), x.shape[-1])


@backward_of(_linear, linear_in=(0, 1))
def _linear_backward(
    k: Context, g: Array, x: Array, weight: Array, *, needs: Any, shapes: list[Shape]
) -> list[Array]:
    rows = _as_rows(g)
    if needs[0] and needs[1]:
        d_x, d_weight = products.linear_backward(k, rows, _as_rows(x), weight)
    else:
        d_x = products.matmul(k, rows, weight) if needs[0] else None
        d_weight = products.matmul(k, rows.T, _as_rows(x)) if needs[1] else None
    return [d_x if d_x is None else d_x.reshape(shapes[0]), d_weight, g]


@_linear.definition
def _(x: Any, weight: Any, bias: Any) -> Any:
    return NotImplemented if bias is None else _linear(x, weight, None) + bias


def linear(x: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """`x @ weight.T + bias`, over the last axis of `x`."""
    return _linear(x, weight, bias)


def _matmul_shape(a: Shape, b: Shape) -> Shape:
    if not a or not b or differ(a[-1], b[max(len(b) - 2, 0)]):
        raise InputError(f"expected shapes (..., n, k) and (..., k, m), found {a} and {b}")
    try:
        return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])
    except InputError:
        raise InputError(f"expected leading axes that broadcast, found {a} and {b}") from None


@op(
    shape=_matmul_shape,
    domain="any",
    style="kernel",
    result=numbers_only,
    is_product=True,
    batch=batching.matmul,
)
def _matmul(k: Context, a: Array, b: Array) -> Array:
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    return products.matmul(k, left, right).reshape(_matmul_shape(a.shape, b.shape))


@backward_of(_matmul, linear_in=(0, 1))
def _matmul_backward(
    k: Context, g: Array, a: Array, b: Array, *, needs: Any, shapes: list[Shape]
) -> list[Array]:
    is_row, is_column = (len(shape) == 1 for shape in shapes)
    g = g[..., None] if is_column else g
    g = g[..., None, :] if is_row else g
    d_a = d_b = None
    if needs[0]:
        d_a = products.matmul(k, g, b[None] if is_column else b.swapaxes(-1, -2))
        d_a = d_a[..., 0, :] if is_row else d_a
    if needs[1] and len(shapes[1]) > 2:
        d_b = products.matmul(k, a[:, None] if is_row else a.swapaxes(-1, -2), g)
    elif needs[1]:  # one product sums over the whole stack
        d_b = products.matmul(k, _as_rows(a).T, _as_rows(g)).reshape(shapes[1])
    return [d_a, d_b]


def matmul(a: TensorLike, b: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`a @ b`: the matrix product over the last two axes. Any earlier axes broadcast."""
    return _matmul(a, b, out=out)


def dot(a: TensorLike, b: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """NumPy's `dot`: sums over the last axis of `a` and the only or second-last axis of `b`."""
    if not rank_of(a) or not rank_of(b):
        return multiply(a, b, out=out)
    if rank_of(b) <= 2:
        return matmul(a, b, out=out)
    rows = expand_dims(a, tuple(range(-rank_of(b), -1)))
    return copy(squeeze(matmul(rows, b), -2), out=out)

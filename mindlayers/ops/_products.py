"""Matrix products."""

from collections.abc import Callable
from typing import Any

from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._ir.dims import Shape, count, differ, shapes_differ
from mindlayers._ir.shapes import broadcast
from mindlayers.compat import linear as products
from mindlayers.compat.kernel import Context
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


@op(shape=_linear_shape, style="kernel", is_product=True)
def _linear(k: Context, x: Array, weight: Array, bias: Array | None) -> Any:
    shape, flat = x.shape, (count(x.shape[:-1]), len(weight))
    rows = x.reshape(flat[0], shape[-1])
    y = products.matmul(k, rows, weight.T)
    if bias is not None:
        y += bias
    each: list[Callable[[Array], Array]] = [
        lambda g: products.matmul(k, g.reshape(flat), weight).reshape(shape),
        lambda g: products.matmul(k, g.reshape(flat).T, rows),
        lambda g: g,
    ]

    def together(g: Array, needs: list[bool]) -> list[Array]:
        if not (needs[0] and needs[1]):
            return [gradient(g) if need else None for gradient, need in zip(each, needs)]
        d_rows, d_weight = products.linear_backward(k, g.reshape(flat), rows, weight)
        return [d_rows.reshape(shape), d_weight, g]

    # Short products are quicker together. That keeps `x` even for a frozen weight, but it is small.
    short = k.on_host and x.size <= weight.size
    return y.reshape(*shape[:-1], flat[1]), together if short else each


def linear(x: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """`x @ weight.T + bias`, over the last axis of `x`."""
    return _linear(x, weight, bias)


def _matmul_shape(a: Shape, b: Shape) -> Shape:
    if not a or not b or differ(a[-1], b[max(len(b) - 2, 0)]):
        raise InputError(f"expected shapes (..., n, k) and (..., k, m), found {a} and {b}")
    try:
        return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *b[1:][-1:])
    except InputError:
        raise InputError(f"expected stacks that broadcast together, found {a} and {b}") from None


@op(shape=_matmul_shape, domain="any", style="kernel", result=numbers_only, is_product=True)
def _matmul(k: Context, a: Array, b: Array) -> Any:
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    y = products.matmul(k, left, right)
    full, row, column = y.shape, a.ndim == 1, b.ndim == 1
    stacked, inner = right.ndim > 2, left.shape[-1]

    def for_a(g: Array) -> Array:
        gradient = products.matmul(k, g.reshape(full), right.swapaxes(-1, -2))
        return gradient[..., 0, :] if row else gradient

    def for_b(g: Array) -> Array:
        if stacked:
            return products.matmul(k, left.swapaxes(-1, -2), g.reshape(full))
        rows = count(full[:-1])  # one product sums over the whole stack
        gradient = products.matmul(k, left.reshape(rows, inner).T, g.reshape(rows, full[-1]))
        return gradient[:, 0] if column else gradient

    return y.reshape(_matmul_shape(a.shape, b.shape)), [for_a, for_b]


def matmul(a: TensorLike, b: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`a @ b`: products of matrices in the last two axes, or of vectors. Stacks broadcast."""
    return _matmul(a, b, out=out)


def dot(a: TensorLike, b: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """NumPy's `dot`: sums over the last axis of `a` and the only or second-last axis of `b`."""
    if not rank_of(a) or not rank_of(b):
        return multiply(a, b, out=out)
    if rank_of(b) <= 2:
        return matmul(a, b, out=out)
    rows = expand_dims(a, tuple(range(-rank_of(b), -1)))
    return copy(squeeze(matmul(rows, b), -2), out=out)

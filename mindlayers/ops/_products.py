"""Matrix products."""

from typing import Any

from mindlayers._core.dims import Shape, count, differ, shapes_differ
from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers.compat import linear as products
from mindlayers.compat.kernel import Context

__all__ = ["linear"]


def _linear_shape(x: Shape, weight: Shape, bias: Shape | None) -> Shape:
    if len(weight) != 2 or (bias is not None and shapes_differ(bias, weight[:1])):
        raise InputError(
            f"expected a weight (out, in) and a bias (out,), found {weight} and {bias}"
        )
    if not x or differ(x[-1], weight[1]):
        raise InputError(f"expected an input of shape (..., {weight[1]}), found {x}")
    return (*x[:-1], weight[0])


@op(shape=_linear_shape, style="kernel")
def _linear(k: Context, x: Array, weight: Array, bias: Array | None) -> Any:
    shape, flat = x.shape, (count(x.shape[:-1]), len(weight))
    rows = x.reshape(flat[0], shape[-1])
    y = products.matmul(k, rows, weight.T)
    if bias is not None:
        y += bias
    return y.reshape(*shape[:-1], flat[1]), [
        lambda g: products.matmul(k, g.reshape(flat), weight).reshape(shape),
        lambda g: products.matmul(k, g.reshape(flat).T, rows),
        lambda g: g,
    ]


def linear(x: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """`x @ weight.T + bias`, over the last axis of `x`."""
    return _linear(x, weight, bias)

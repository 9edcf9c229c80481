"""Running sums and products."""

from mindlayers._core.fused import backward_of
from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array
from mindlayers._ir import batching
from mindlayers._ir.shapes import same_shape_along
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.reductions import running_total
from mindlayers.ops._axes import Integer, along
from mindlayers.ops._joining import concatenate
from mindlayers.ops._reductions import total_type
from mindlayers.ops._shaping import flatten

__all__ = ["cumprod", "cumsum"]


_scan = op(
    shape=same_shape_along,
    domain="any",
    result=total_type,
    grows=True,
    batch=batching.along_another_axis,
)


def _from_the_end(k: Context, x: Array, axis: int) -> Array:
    return k.xp.flip(running_total(k, k.xp.flip(x, axis), axis), axis)


@_scan
def _cumsum(k: Context, x: Array, *, axis: int) -> Array:
    return running_total(k, x, axis)


@backward_of(_cumsum, linear_in=(0,))
def _cumsum_backward(k: Context, g: Array, *, axis: int) -> Array:
    return _from_the_end(k, g, axis)


def cumsum(x: TensorLike, axis: Integer | None = None, *, out: TensorLike | None = None) -> Tensor:
    """Running sums along an axis. Without an axis, the array is flattened first."""
    return _cumsum(flatten(x), axis=0, out=out) if axis is None else _cumsum(x, axis=axis, out=out)


@_scan
def _cumprod(k: Context, x: Array, *, axis: int) -> Array:
    return x.cumprod(axis)


@backward_of(_cumprod)
def _cumprod_backward(k: Context, g: Array, y: Array, x: Array, *, axis: int) -> Array:
    # The first zero of a line cannot be divided out, and nothing after it matters.
    zero = x == 0
    first = zero & (zero.cumsum(axis) == 1)
    at_first = _from_the_end(k, g * (x + first).cumprod(axis), axis)
    return k.xp.where(first, at_first, _from_the_end(k, g * y, axis) / (x + zero))


@_cumprod.definition
def _(x: Tensor, *, axis: int) -> Tensor:
    """Multiply by the values 1, 2, 4, ... places earlier, which is exact at zeros too."""
    y, reach = x * 1, 1
    while reach < x.shape[axis]:
        later = y[along(axis, slice(reach, None))] * y[along(axis, slice(-reach))]
        y, reach = concatenate([y[along(axis, slice(reach))], later], axis), 2 * reach
    return y


def cumprod(x: TensorLike, axis: Integer | None = None, *, out: TensorLike | None = None) -> Tensor:
    """Running products along an axis. Without an axis, the array is flattened first."""
    return (
        _cumprod(flatten(x), axis=0, out=out) if axis is None else _cumprod(x, axis=axis, out=out)
    )

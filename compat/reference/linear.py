"""Matrix products and sums. Kernels multiply through here, so that a GPU can use tensor cores."""

import math
import operator

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, exact_kernel, kernel, widen
from mindlayers.compat.tuned.products import product, products


@kernel
def matmul(k: Context, a: Array, b: Array) -> Array:
    """`a @ b` for arrays of two or more axes, summed in at least float32."""
    multiply = product if k.on_host else operator.matmul
    if a.ndim > 2 and b.ndim == 2 and a.size:
        # One large product beats a batch of small ones, on both devices.
        return multiply(a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], b.shape[1])
    return multiply(a, b)


@exact_kernel
def linear_backward(k: Context, grad: Array, x: Array, weight: Array) -> list[Array]:
    """Both gradients of `x @ weight.T`, for matrices."""
    if k.on_host and x.size <= weight.size:  # short products are quicker together
        grad, x, weight = map(widen, (grad, x, weight))
        return products((grad, weight), (grad.T, x))
    return [matmul(k, grad, weight), matmul(k, grad.T, x)]


_BLOCK_ROWS = 1024


@kernel
def sum_over(k: Context, x: Array, axes: tuple[int, ...]) -> Array:
    """Sum floats over `axes`, given in order from 0, staying accurate however long they are."""
    if not k.on_host or x.dtype != "float32":
        return x.sum(axes)
    # NumPy adds float32 rows one by one, which drifts. BLAS is quicker, and is safe on a block.
    rows = math.prod(x.shape[: len(axes)])
    if axes == tuple(range(len(axes))) and 0 < rows <= _BLOCK_ROWS and x.flags.c_contiguous:
        ones = k.xp.ones((1, rows), x.dtype)
        return product(ones, x.reshape(rows, -1)).reshape(x.shape[len(axes) :])
    return k.xp.asarray(x.sum(axes, dtype="float64"), x.dtype)


def sum_to_shape(k: Context, x: Array, shape: tuple[int, ...]) -> Array:
    """Undo broadcasting, by summing over the axes that `shape` lacks or has at size 1."""
    extra = x.ndim - len(shape)
    axes = tuple(axis for axis in range(x.ndim) if axis < extra or shape[axis - extra] == 1)
    return sum_over(k, x, axes).reshape(shape)

"""Matrix products and sums. Kernels multiply through here, so that a GPU can use tensor cores."""

from mindlayers._compact import Compact
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, exact_kernel, kernel, widen

_BLOCK_VALUES = 1 << 22


@kernel
def matmul(k: Context, a: Array, b: Array) -> Array:
    """`a @ b` for arrays of two or more axes, summed in at least float32."""
    if a.ndim > 2 and b.ndim == 2 and a.size:  # one large product beats a batch of small ones
        return (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    return a @ b


@exact_kernel
def compact_linear(k: Context, x: Array, weight: Compact) -> Array:
    """`x @ weight.T` in float32, for matrices. It widens a block of the weight's rows at a time."""
    x, y = widen(x), k.xp.empty((len(x), len(weight)), "float32")
    count = max(1, _BLOCK_VALUES // weight.shape[1])
    for start in range(0, len(weight), count):
        rows = slice(start, start + count)
        y[:, rows] = matmul(k, x, widen(weight.rows(rows).expanded()).T)
    return y


@exact_kernel
def linear(k: Context, x: Array, weight: Array | Compact, bias: Array | None) -> Array:
    """`x @ weight.T + bias`, for a matrix `x`."""
    y = compact_linear(k, x, weight) if isinstance(weight, Compact) else matmul(k, x, weight.T)
    if bias is not None:
        y += bias
    return y


@exact_kernel
def linear_backward(k: Context, grad: Array, x: Array, weight: Array) -> list[Array]:
    """Both gradients of `x @ weight.T`, for matrices."""
    return [matmul(k, grad, weight), matmul(k, grad.T, x)]


@kernel
def sum_over(k: Context, x: Array, axes: tuple[int, ...]) -> Array:
    """The sum over `axes`, given in order from 0, which stays accurate however long they are."""
    if x.dtype.kind not in "fc":
        return x.sum(axes)
    return k.xp.asarray(x.sum(axes, k.xp.promote_types(x.dtype, "float64")), x.dtype)


@kernel
def scaled_row_sums(k: Context, x: Array, factor: float) -> Array:
    """Sums along the last axis, times `factor`. It is applied first, so a mean cannot overflow."""
    return (x * factor).sum(-1)


def sum_to_shape(k: Context, x: Array, shape: tuple[int, ...]) -> Array:
    """Undo broadcasting, by summing over the axes that `shape` lacks or has at size 1."""
    extra = x.ndim - len(shape)
    if x.shape[extra:] == shape:
        return sum_over(k, x, tuple(range(extra)))
    axes = tuple(axis for axis in range(x.ndim) if axis < extra or shape[axis - extra] == 1)
    return sum_over(k, x, axes).reshape(shape)

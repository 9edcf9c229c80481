"""Matrix products. Other kernels multiply through here, so that a GPU can use tensor cores."""

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, kernel


@kernel
def matmul(k: Context, a: Array, b: Array) -> Array:
    """`a @ b` for arrays of two or more axes, summed in at least float32."""
    if a.ndim > 2 and b.ndim == 2 and a.size:
        # One large product beats a batch of small ones, on both devices.
        return (a.reshape(-1, a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[1])
    return a @ b

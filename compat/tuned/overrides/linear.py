"""Matrix products over the host's threads, and sums through BLAS."""

import math
from collections.abc import Sequence

import numpy as np

from mindlayers._compact import Compact
from mindlayers._dtypes import Array
from mindlayers._host.threads import (
    available_threads,
    limited_blas,
    run_parallel,
    single_blas,
    split_evenly,
)
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.reference import contraction, linear, reductions
from mindlayers.compat.tuned.overrides.registry import overrides
from mindlayers.compat.tuned.products import WAKES_BLAS, WORTH_A_THREAD, product, products
from mindlayers.compat.tuned.rows import repeated, row_sums

_BLOCK_ROWS = 1024  # a float32 sum of this many rows is still accurate
_IN_CACHE = 1 << 17  # float32 values


@overrides(linear.matmul)
def matmul(k: Context, a: Array, b: Array) -> Array:
    if b.ndim == 2:
        if a.ndim == 2 and a.size * b.shape[1] < WAKES_BLAS and a.shape[1] > 1:
            return a.dot(b)  # it starts sooner than `matmul`, but skips NaN times a lone zero
        if a.ndim > 2 and a.size:
            return product(a.reshape(-1, a.shape[-1]), b).reshape(*a.shape[:-1], b.shape[1])
    return product(a, b)


@overrides(linear.compact_linear)
def compact_linear(k: Context, x: Array, weight: Compact) -> Array:
    """Each thread widens blocks that stay in its cache. Scales are applied to the result."""
    x, y = widen(x), np.empty((len(x), len(weight)), np.float32)
    depth, is_bfloat16 = weight.shape[1], weight.kind == "bfloat16"
    count = max(1, _IN_CACHE // depth, min(len(x), 256))

    def multiply(part: slice) -> None:
        scratch = np.empty((min(count, part.stop - part.start), depth), np.float32)
        for start in range(part.start, part.stop, count):
            values = weight.values[start : min(start + count, part.stop)]
            block = scratch[: len(values)]
            if is_bfloat16:
                np.left_shift(values, 16, out=block.view(np.uint32), dtype=np.uint32)
            else:
                block[...] = values
            np.matmul(x, block.T, out=y[:, start : start + len(values)])

    worth = max(len(x), 4) * weight.values.size // WORTH_A_THREAD
    if (parts := min(available_threads(), worth, len(weight))) > 1:
        run_parallel(multiply, split_evenly(len(weight), parts))
    else:
        with single_blas():
            multiply(slice(0, len(weight)))
    if weight.scales is not None:
        y *= weight.scales
    return y


@overrides(linear.linear_backward)
def linear_backward(k: Context, grad: Array, x: Array, weight: Array) -> list[Array]:
    if 2 in (grad.itemsize, x.itemsize, weight.itemsize):
        grad, x, weight = widen(grad), widen(x), widen(weight)
    if x.size <= weight.size and len(x) * weight.size >= WAKES_BLAS:
        return products((grad, weight), (grad.T, x))  # short products are quicker side by side
    return [matmul(k, grad, weight), matmul(k, grad.T, x)]


@overrides(linear.sum_over)
def sum_over(k: Context, x: Array, axes: tuple[int, ...]) -> Array:
    """Leading axes of a float32 array are summed as a product with a row of ones."""
    leading = axes and axes[-1] == len(axes) - 1
    if not leading or x.dtype.char != "f" or not x.flags.c_contiguous:
        return NotImplemented
    rows = math.prod(x.shape[: len(axes)])
    if not 1 < rows <= _BLOCK_ROWS:
        return NotImplemented
    ones = repeated(1.0, rows, x.dtype)
    if x.ndim == 2 and len(axes) == 1 and x.size < WAKES_BLAS:
        return ones.dot(x)
    return product(ones[None], x.reshape(rows, -1)).reshape(x.shape[len(axes) :])


@overrides(linear.scaled_row_sums)
def scaled_row_sums(k: Context, x: Array, factor: float) -> Array:
    return row_sums(x, factor)


@overrides(reductions.total)
def total(k: Context, x: Array, axes: tuple[int, ...]) -> Array:
    """Along memory NumPy adds in pairs, which is accurate without a wider type."""
    if x.flags.c_contiguous and axes == tuple(range(x.ndim - len(axes), x.ndim)):
        return x.sum(axes, keepdims=True)
    return NotImplemented


@overrides(contraction.contract)
def contract(k: Context, terms: Sequence[str], arrays: Sequence[Array], result: str) -> Array:
    with limited_blas():
        return contraction.einsum(np, terms, arrays, result)

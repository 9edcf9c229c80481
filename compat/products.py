"""Matrix products on the host, over the threads of `run_parallel`.

After a product of its own, OpenBLAS's threads spin for a tenth of a second, and take the cores from
any work that follows. So a large product is cut up here, and BLAS's threads are never woken.
"""

import math

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.threads import (
    available_threads,
    limited_blas,
    run_parallel,
    single_blas,
    split_evenly,
)

WORTH_A_THREAD = 1 << 22  # multiplications
_WAKES_BLAS = 1 << 18
_LEAST_ROWS = 16  # reading a matrix takes as long as multiplying it by this many rows


def product(a: Array, b: Array, out: Array | None = None) -> Array:
    """`np.matmul` for arrays of two or more axes."""
    if a.size * b.shape[-1] < _WAKES_BLAS > b.size * a.shape[-2]:
        return np.matmul(a, b, out=out)
    if available_threads() == 1:
        with limited_blas():
            return np.matmul(a, b, out=out)
    stack = () if a.ndim == b.ndim == 2 else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    work = math.prod(stack) * max(rows, _LEAST_ROWS) * depth * max(columns, _LEAST_ROWS)
    parts = min(available_threads(), work // WORTH_A_THREAD)
    if parts <= 1:
        with single_blas():
            return np.matmul(a, b, out=out)
    y = np.empty((*stack, rows, columns), np.result_type(a, b)) if out is None else out
    if stack and stack[0] >= parts:
        a, b = (np.broadcast_to(m, (*stack, *m.shape[-2:])) for m in (a, b))
        pieces = [(a[part], b[part], y[part]) for part in split_evenly(stack[0], parts)]
    elif rows >= columns:  # every thread reads the operand that is not cut, so cut the larger
        pieces = [(a[..., part, :], b, y[..., part, :]) for part in split_evenly(rows, parts)]
    else:
        pieces = [(a, b[..., part], y[..., part]) for part in split_evenly(columns, parts)]
    run_parallel(lambda piece: np.matmul(*piece), pieces)
    return y

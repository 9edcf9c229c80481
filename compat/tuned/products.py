"""Matrix products on the host, over the threads of `run_parallel`.

After a product of its own, OpenBLAS's threads spin for a tenth of a second, and take the cores from
any work that follows. So a large product is cut up here, and BLAS's threads are never woken.
"""

import math

import numpy as np

from mindlayers._dtypes import Array
from mindlayers._host.allocator import keep_freed_memory
from mindlayers._host.threads import (
    available_threads,
    limited_blas,
    run_parallel,
    single_blas,
    split_evenly,
)

WORTH_A_THREAD = 1 << 22  # multiplications
WAKES_BLAS = 1 << 18
_LEAST_ROWS = 16  # reading a matrix takes as long as multiplying it by this many rows


def product(a: Array, b: Array, out: Array | None = None) -> Array:
    """`np.matmul` for arrays of two or more axes."""
    if a.size * b.shape[-1] < WAKES_BLAS and b.size * a.shape[-2] < WAKES_BLAS:
        return np.matmul(a, b, out=out)
    keep_freed_memory()
    if available_threads() == 1:
        with limited_blas():
            return np.matmul(a, b, out=out)
    parts = _parts(a, b)
    if parts <= 1:
        with single_blas():
            return np.matmul(a, b, out=out)
    y = _empty_result(a, b) if out is None else out
    run_parallel(_multiply, _pieces(a, b, y, parts))
    return y


def is_shared(a: Array, b: Array) -> bool:
    """Whether `product` would use threads. If not, `np.matmul` in `single_blas` does the same."""
    return _parts(a, b) > 1


def products(*pairs: tuple[Array, Array]) -> list[Array]:
    """Products of equal cost, side by side, so that each is cut less and threads are woken once."""
    parts, left_over = divmod(available_threads(), len(pairs))
    if left_over or _parts(*pairs[0]) < parts:
        return [product(a, b) for a, b in pairs]
    jobs = [(a, b, _empty_result(a, b)) for a, b in pairs]
    run_parallel(_multiply, [piece for job in jobs for piece in _pieces(*job, parts)])
    return [y for _, _, y in jobs]


def _stack(a: Array, b: Array) -> tuple[int, ...]:
    return () if a.ndim == b.ndim == 2 else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])


def _parts(a: Array, b: Array) -> int:
    """How many of the available threads the product is worth."""
    (rows, depth), columns = a.shape[-2:], b.shape[-1]
    work: int = max(rows, _LEAST_ROWS) * depth * max(columns, _LEAST_ROWS)
    return min(available_threads(), math.prod(_stack(a, b)) * work // WORTH_A_THREAD)


def _empty_result(a: Array, b: Array) -> Array:
    return np.empty((*_stack(a, b), a.shape[-2], b.shape[-1]), np.promote_types(a.dtype, b.dtype))


def _pieces(a: Array, b: Array, y: Array, parts: int) -> list[tuple[Array, Array, Array]]:
    *stack, rows, columns = y.shape
    if stack and stack[0] >= parts:
        a, b = (np.broadcast_to(m, (*stack, *m.shape[-2:])) for m in (a, b))
        return [(a[part], b[part], y[part]) for part in split_evenly(stack[0], parts)]
    if rows >= columns:  # every thread reads the operand that is not cut, so cut the larger
        return [(a[..., part, :], b, y[..., part, :]) for part in split_evenly(rows, parts)]
    return [(a, b[..., part], y[..., part]) for part in split_evenly(columns, parts)]


def _multiply(piece: tuple[Array, Array, Array]) -> None:
    np.matmul(*piece)

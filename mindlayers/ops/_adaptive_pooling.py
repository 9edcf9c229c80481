"""Pooling to a given output size.

Output `i` of `m` covers inputs `floor(i * n / m)` up to `ceil((i + 1) * n / m)`.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._ir.dims import Shape
from mindlayers.compat.kernel import Context
from mindlayers.compat.resampling import Sampling, widest_window
from mindlayers.compat.windows import Window
from mindlayers.ops._axes import possible
from mindlayers.ops._pooling import averages, maxima, positions_of_maxima
from mindlayers.ops._resizing import resampled
from mindlayers.ops._windows import make_window, per_axis, spatial_rank
from mindlayers.serialization.fields import Size

__all__ = ["adaptive_avg_pool", "adaptive_max_pool", "adaptive_max_pool_indices"]

OutputSize: TypeAlias = Size | tuple[Size | None, ...]


def _adaptive_shape(x: Shape, output_size: Any) -> Shape:
    counts = per_axis("output_size", output_size, spatial_rank(x, output_size))
    if 0 in x[2:]:
        raise InputError(f"expected an input with something to pool, found shape {x}")
    return possible((*x[:2], *(n if count is None else count for n, count in zip(x[2:], counts))))


def _split(x: Shape, output_size: Any, method: str) -> tuple[dict[int, Sampling], Window]:
    """Samplings for the axes that do not divide evenly, and the plain pooling that follows them."""
    samplings, kernel = {}, []
    for axis, count in enumerate(_adaptive_shape(x, output_size)[2:], 2):
        if x[axis] % count:
            samplings[axis] = Sampling(x[axis], count, method)
            kernel.append(1 if method == "area" else widest_window(x[axis], count))
        else:
            kernel.append(x[axis] // count)
    return samplings, make_window(len(kernel), tuple(kernel), tuple(kernel), 0, 1)


@op(shape=_adaptive_shape, style="kernel")
def _adaptive_avg_pool(k: Context, x: Array, *, output_size: OutputSize) -> Any:
    samplings, window = _split(x.shape, output_size, "area")
    even, gather_backward = resampled(k, x, samplings)
    y, pool_backward = averages(k, even, window, True, None)
    return y, [lambda g: gather_backward(pool_backward(g))]


@op(shape=_adaptive_shape, domain="real", style="movement")
def _adaptive_max_pool(k: Context, x: Array, *, output_size: OutputSize) -> Any:
    samplings, window = _split(x.shape, output_size, "windows")
    even, gather_backward = resampled(k, x, samplings)
    y, pool_backward = maxima(k, even, window)
    return y, [lambda g: gather_backward(pool_backward(g))]


@op(shape=_adaptive_shape, domain="real", result="int64", style="kernel")
def _adaptive_max_pool_indices(k: Context, x: Array, *, output_size: OutputSize) -> Any:
    samplings, window = _split(x.shape, output_size, "windows")
    places = k.xp.arange(math.prod(x.shape[2:])).reshape(1, 1, *x.shape[2:])
    winners = positions_of_maxima(k, resampled(k, x, samplings)[0], window)
    return resampled(k, places, samplings)[0].take(winners), None


def adaptive_avg_pool(x: TensorLike, output_size: int | Sequence[int | None]) -> Tensor:
    """Average `(batch, channels, *size)` down to `output_size`, in which None keeps an axis."""
    return _adaptive_avg_pool(x, output_size=output_size)


def adaptive_max_pool(x: TensorLike, output_size: int | Sequence[int | None]) -> Tensor:
    """Max-pool `(batch, channels, *size)` down to `output_size`, in which None keeps an axis."""
    return _adaptive_max_pool(x, output_size=output_size)


def adaptive_max_pool_indices(x: TensorLike, output_size: int | Sequence[int | None]) -> Tensor:
    """Where `adaptive_max_pool` finds each value, as a row-major position within its channel."""
    return _adaptive_max_pool_indices(x, output_size=output_size)

"""Pooling to a given output size.

Output `i` of `m` covers inputs `floor(i * n / m)` up to `ceil((i + 1) * n / m)`.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from mindlayers._core.fused import backward_of
from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._ir import batching
from mindlayers._ir.dims import Shape
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import pooling
from mindlayers.compat.reference.resampling import (
    Sampling,
    resample,
    resample_backward,
    widest_window,
)
from mindlayers.compat.reference.windows import Window
from mindlayers.ops._axes import possible
from mindlayers.ops._pooling import maxima, positions_of_maxima, values_at
from mindlayers.ops._windows import make_window, per_axis, spatial_rank
from mindlayers.serialization.fields import Size

__all__ = ["adaptive_avg_pool", "adaptive_max_pool", "adaptive_max_pool_indices"]

OutputSize: TypeAlias = Size | tuple[Size | None, ...]


def _adaptive_shape(x: Shape, output_size: Any) -> Shape:
    counts = per_axis("output_size", output_size, spatial_rank(x, output_size))
    if 0 in x[2:]:
        raise InputError(f"expected an input with no empty axis to pool, found shape {x}")
    return possible((*x[:2], *(n if count is None else count for n, count in zip(x[2:], counts))))


def _split(x: Shape, output_size: Any, method: str) -> tuple[dict[int, Sampling], Window]:
    """Split the work into resampling the axes that do not divide evenly, then plain pooling."""
    samplings, kernel = {}, []
    for axis, count in enumerate(_adaptive_shape(x, output_size)[2:], 2):
        if x[axis] % count:
            samplings[axis] = Sampling(x[axis], count, method)
            kernel.append(1 if method == "area" else widest_window(x[axis], count))
        else:
            kernel.append(x[axis] // count)
    return samplings, make_window(len(kernel), tuple(kernel), tuple(kernel), 0, 1)


def _even_size(y: Shape, window: Window) -> Shape:
    """The size of the input after its samplings, which the window divides evenly."""
    return tuple(count * taps for count, taps in zip(y[2:], window.kernel))


@op(shape=_adaptive_shape, style="kernel", batch=batching.first_axis_of_first_operand)
def _adaptive_avg_pool(k: Context, x: Array, *, output_size: OutputSize) -> Array:
    samplings, window = _split(x.shape, output_size, "area")
    return pooling.avg_pool(k, resample(k, x, samplings, 0), window, True, None)


@backward_of(_adaptive_avg_pool, linear_in=(0,))
def _adaptive_avg_pool_backward(k: Context, g: Array, *, shapes: Any, output_size: Any) -> Array:
    samplings, window = _split(shapes[0], output_size, "area")
    even = pooling.avg_pool_backward(k, g, _even_size(g.shape, window), window, True, None)
    return resample_backward(k, even, samplings)


@op(
    shape=_adaptive_shape,
    domain="real",
    style="movement",
    has_residual=True,
    batch=batching.first_axis_of_first_operand,
)
def _adaptive_max_pool(k: Context, x: Array, *, output_size: OutputSize) -> tuple[Array, Any]:
    samplings, window = _split(x.shape, output_size, "windows")
    return maxima(k, resample(k, x, samplings, 0), window)


@backward_of(_adaptive_max_pool)
def _adaptive_max_pool_backward(
    k: Context, g: Array, residual: Any, *, shapes: Any, output_size: Any
) -> Array:
    samplings, window = _split(shapes[0], output_size, "windows")
    even = pooling.max_pool_backward(k, g, residual[0], _even_size(g.shape, window), window)
    return resample_backward(k, even, samplings)


@_adaptive_max_pool.definition
def _(x: Tensor, *, output_size: Any) -> Tensor:
    return values_at(x, adaptive_max_pool_indices(x, output_size))


@op(shape=_adaptive_shape, domain="real", result="int64", style="kernel")
def _adaptive_max_pool_indices(k: Context, x: Array, *, output_size: OutputSize) -> Array:
    samplings, window = _split(x.shape, output_size, "windows")
    places = k.xp.arange(math.prod(x.shape[2:])).reshape(1, 1, *x.shape[2:])
    winners = positions_of_maxima(k, resample(k, x, samplings, 0), window)
    return resample(k, places, samplings, 0).take(winners)


def adaptive_avg_pool(x: TensorLike, output_size: int | Sequence[int | None]) -> Tensor:
    """Average `(batch, channels, *size)` to `output_size`. None leaves an axis as it is."""
    return _adaptive_avg_pool(x, output_size=output_size)


def adaptive_max_pool(x: TensorLike, output_size: int | Sequence[int | None]) -> Tensor:
    """Max-pool `(batch, channels, *size)` to `output_size`. None leaves an axis as it is."""
    return _adaptive_max_pool(x, output_size=output_size)


def adaptive_max_pool_indices(x: TensorLike, output_size: int | Sequence[int | None]) -> Tensor:
    """Where `adaptive_max_pool` finds each value, as a row-major position within its channel."""
    return _adaptive_max_pool_indices(x, output_size=output_size)

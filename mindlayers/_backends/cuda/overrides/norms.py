"""Layer, RMS, batch and group normalisation."""

import math
from typing import Any, NamedTuple, TypeAlias

import cupy
import numpy as np

from mindlayers._backends.cuda.launch import (
    Grid,
    accumulator,
    each_element,
    each_row,
    each_slice,
    launch,
    packed,
)
from mindlayers._backends.cuda.overrides.registry import overrides
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import channel_norms, norms

Three: TypeAlias = Any  # three arrays, or NotImplemented


@overrides(norms.layer_norm)
def layer_norm(
    k: Context, x: Array, weight: Array | None, bias: Array | None, eps: float, centred: bool
) -> Three:
    if not x.size:
        return NotImplemented
    y = cupy.empty(x.shape, x.dtype)
    mean, rstd = (cupy.empty(len(x), accumulator(x.dtype)) for _ in range(2))
    inputs = packed(x), packed(weight, x.dtype), packed(bias, x.dtype)
    arguments = *inputs, y, mean, rstd, *x.shape, float(eps), centred
    launch("layer_norm.cu:layer_norm", each_row(*x.shape), *arguments, T=x.dtype)
    return y, mean, rstd


@overrides(norms.layer_norm_backward)
def layer_norm_backward(
    k: Context, grad: Array, x: Array, weight: Array | None, mean: Array, rstd: Array, centred: bool
) -> Three:
    if not x.size:
        return NotImplemented
    (rows, width), dtype, wide = x.shape, x.dtype, accumulator(x.dtype)
    inputs = packed(grad, dtype), packed(x)
    statistics = packed(mean, wide), packed(rstd, wide)
    d_x, d_weight, d_bias = cupy.empty(x.shape, dtype), *(cupy.empty(width, wide) for _ in range(2))
    arguments = *inputs, packed(weight, dtype), *statistics, d_x, rows, width, centred
    launch("layer_norm.cu:layer_norm_backward", each_row(rows, width), *arguments, T=dtype)

    grid, slice_length = each_slice(width, rows, side_by_side=True)
    parts = cupy.empty((grid.blocks[1], 2, width), wide)
    sliced = *inputs, *statistics, parts, rows, width, slice_length
    launch("layer_norm.cu:layer_norm_slices", grid, *sliced, T=dtype)
    totals = parts, d_weight, d_bias, len(parts), width
    launch("layer_norm.cu:layer_norm_totals", each_element(2 * width), *totals, T=dtype)
    return d_x, d_weight, d_bias


class _Layout(NamedTuple):
    """The struct of channel_norm.cu, which explains it."""

    samples: int
    columns: int
    positions: int
    channels: int
    group: int
    slices: int
    slice_length: int


class _Channels:
    """The launches of channel_norm.cu for one array. `groups` is None for batch normalisation."""

    def __init__(
        self, x: Array, groups: int | None, eps: float, variance_type: Any = np.float64
    ) -> None:
        self.variance_type = np.dtype(variance_type)
        (samples, channels), positions = x.shape[:2], math.prod(x.shape[2:])
        self.x, self.eps, self.wide = packed(x), float(eps), accumulator(x.dtype)
        self.statistics_shape = (channels,) if groups is None else (samples, groups)
        samples, columns = (samples, channels) if groups is None else (1, samples * channels)
        self.sliced, slice_length = each_slice(columns, samples * positions, positions < 8)
        group, slices = channels // (groups or channels), self.sliced.blocks[1]
        self.layout = _Layout(samples, columns, positions, channels, group, slices, slice_length)

    def _launch(self, name: str, grid: Grid, *arguments: Any) -> None:
        launch(
            f"channel_norm.cu:{name}", grid, *arguments, T=self.x.dtype, Variance=self.variance_type
        )

    def _parts(self) -> Array:
        return cupy.empty((self.layout.columns, self.layout.slices, 2), np.float64)

    def moments(self) -> tuple[Array, Array]:
        layout, parts = self.layout, self._parts()
        mean = cupy.empty(self.statistics_shape, self.wide)
        variance = cupy.empty(self.statistics_shape, self.variance_type)
        self._launch("slice_moments", self.sliced, self.x, parts, layout)
        grid = each_row(mean.size, layout.group * layout.slices)
        self._launch("set_moments", grid, parts, mean, variance, layout)
        return mean, variance

    def normalise(self, mean: Array, variance: Array, weight: Array, bias: Array) -> Array:
        x, y = self.x, cupy.empty(self.x.shape, self.x.dtype)
        statistics = packed(mean, self.wide), packed(variance, self.variance_type)
        arrays = x, *statistics, packed(weight, x.dtype), packed(bias, x.dtype), y
        self._launch("normalise", each_element(x.size), *arrays, self.layout, self.eps)
        return y

    def forward(self, weight: Array, bias: Array) -> Three:
        mean, variance = self.moments()
        return self.normalise(mean, variance, weight, bias), mean, variance

    def backward(self, grad: Array, weight: Array, mean: Array, variance: Array) -> Three:
        x, layout, parts = self.x, self.layout, self._parts()
        grad, weight = packed(grad, x.dtype), packed(weight, x.dtype)
        mean, variance = packed(mean, self.wide), packed(variance, self.variance_type)
        self._launch("slice_gradients", self.sliced, grad, x, mean, parts, layout)

        pulls, d_x = cupy.empty((mean.size, 2), self.wide), cupy.empty(x.shape, x.dtype)
        d_weight, d_bias = (cupy.empty(layout.channels, self.wide) for _ in range(2))
        grid = each_row(mean.size + layout.channels, layout.group * layout.slices)
        merged = parts, variance, weight, pulls, d_weight, d_bias
        self._launch("merge_gradients", grid, *merged, layout, self.eps)
        arrays = grad, x, mean, variance, weight, pulls, d_x
        self._launch("normalise_backward", each_element(x.size), *arrays, layout, self.eps)
        return d_x, d_weight, d_bias


@overrides(channel_norms.batch_norm_training)
def batch_norm_training(k: Context, x: Array, weight: Array, bias: Array, eps: float) -> Three:
    return _Channels(x, None, eps).forward(weight, bias) if x.size else NotImplemented


@overrides(channel_norms.batch_norm_training_backward)
def batch_norm_training_backward(
    k: Context, grad: Array, x: Array, weight: Array, mean: Array, variance: Array, eps: float
) -> Three:
    if not x.size:
        return NotImplemented
    return _Channels(x, None, eps).backward(grad, weight, mean, variance)


@overrides(channel_norms.batch_norm_inference)
def batch_norm_inference(
    k: Context, x: Array, mean: Array, variance: Array, weight: Array, bias: Array, eps: float
) -> Array:
    if not x.size:
        return NotImplemented
    return _Channels(x, None, eps, accumulator(variance.dtype)).normalise(
        mean, variance, weight, bias
    )


@overrides(channel_norms.group_norm)
def group_norm(k: Context, x: Array, weight: Array, bias: Array, groups: int, eps: float) -> Three:
    return _Channels(x, groups, eps).forward(weight, bias) if x.size else NotImplemented


@overrides(channel_norms.group_norm_backward)
def group_norm_backward(
    k: Context, grad: Array, x: Array, weight: Array, mean: Array, variance: Array, eps: float
) -> Three:
    if not x.size:
        return NotImplemented
    return _Channels(x, mean.shape[1], eps).backward(grad, weight, mean, variance)

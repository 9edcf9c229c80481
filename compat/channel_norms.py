"""Batch and group normalisation of (batch, channels, ...) arrays, in either memory layout.

Both are sums over positions and then a scale and a shift for each channel. Statistics are kept
in float64 as (samples, channels) arrays, with a single row where the batch shares them.
"""

import math
from collections.abc import Callable

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.chunks import CHUNK, runs
from mindlayers.compat.kernel import Context, kernel
from mindlayers.compat.rows import row_sums, wide_row_dots

Tile = tuple[slice, slice, slice]


class _Tiling:
    """Views arrays shaped like `x` as (samples, channels, positions), cut into tiles."""

    def __init__(self, k: Context, x: Array, pool_samples: bool) -> None:
        self.k, self.shape, self.dtype = k, x.shape, x.dtype
        self.pool_samples = pool_samples
        samples, channels, positions = x.shape[0], x.shape[1], math.prod(x.shape[2:])
        self.count = positions * samples if pool_samples else positions
        self.statistics_shape = (1 if pool_samples else samples, channels)
        self.channels_last = positions == 1 or (channels > 1 and x.strides[1] == x.itemsize)
        if pool_samples and self.channels_last:
            samples, positions = 1, self.count
        self.sizes = (samples, channels, positions)
        whole = slice(None)
        self.tiles: list[Tile] = [(whole, whole, whole)]
        if k.on_host:
            # Tiles are runs of memory. Cutting long rows also keeps float32 sums accurate.
            budget = 2 * CHUNK
            across = runs(positions, channels if self.channels_last else 1, budget)
            bands = [whole] if self.channels_last else runs(channels, positions, budget)
            groups = runs(samples, channels * positions, budget)
            self.tiles = [(n, c, s) for n in groups for c in bands for s in across]

    def view(self, array: Array) -> Array:
        samples, channels, positions = self.sizes
        if not self.channels_last:
            return array.reshape(self.sizes)
        rows = self.k.xp.moveaxis(array, 1, -1).reshape(samples, positions, channels)
        return rows.transpose(0, 2, 1)

    def empty(self) -> Array:
        xp = self.k.xp
        if not self.channels_last:
            return xp.empty(self.shape, self.dtype)
        samples, channels, *positions = self.shape
        return xp.moveaxis(xp.empty((samples, *positions, channels), self.dtype), -1, 1)

    def per_tile(self, statistic: Array) -> Callable[[Tile], Array]:
        """A function giving the part of `statistic` that broadcasts against a tile."""
        column = statistic.astype(self.dtype)[..., None]
        if len(column) == 1:
            return lambda tile: column[:, tile[1]]
        return lambda tile: column[tile[:2]]

    def zeros(self) -> Array:
        return self.k.xp.zeros(self.statistics_shape)

    def add(self, totals: Array, tile: Tile, sums: Array) -> None:
        if self.pool_samples:
            totals[0, tile[1]] += sums.sum(axis=0, dtype=np.float64)
        else:
            totals[tile[:2]] += sums


def _group_means(statistic: Array, groups: int) -> Array:
    samples, channels = statistic.shape
    return statistic.reshape(samples, groups, channels // groups).mean(axis=2)


def _per_channel(k: Context, statistic: Array, channels: int) -> Array:
    repeats = channels // statistic.shape[1]
    return statistic if repeats == 1 else k.xp.repeat(statistic, repeats, axis=1)


def _normalise(
    tiling: _Tiling, x: Array, weight: Array | None, bias: Array | None, groups: int, eps: float
) -> tuple[Array, Array, Array]:
    k, channels, count = tiling.k, x.shape[1], max(1, tiling.count)
    y = tiling.empty()
    source, target = tiling.view(x), tiling.view(y)
    means, squares = tiling.zeros(), tiling.zeros()
    for tile in tiling.tiles:
        tiling.add(means, tile, row_sums(k, source[tile], 1 / count))
    mean = _group_means(means, groups)
    centre = tiling.per_tile(_per_channel(k, mean, channels))
    for tile in tiling.tiles:
        centred = k.xp.subtract(source[tile], centre(tile), out=target[tile])
        tiling.add(squares, tile, wide_row_dots(k, centred, centred))
    variance = _group_means(squares, groups) / count
    rstd = _per_channel(k, 1 / k.xp.sqrt(variance + eps), channels)
    scale = tiling.per_tile(rstd if weight is None else rstd * weight)
    shift = None if bias is None else tiling.per_tile(bias[None])
    for tile in reversed(tiling.tiles):  # the last ones are still in the cache
        out = target[tile]
        out *= scale(tile)
        if shift is not None:
            out += shift(tile)
    return y, mean, variance


def _sum_gradients(
    tiling: _Tiling, upstream: Array, x: Array, mean: Array, centred: Array
) -> tuple[Array, Array]:
    """Sums of the gradient, and of its product with `x - mean`, which is left in `centred`."""
    k, source, centre = tiling.k, tiling.view(x), tiling.per_tile(mean)
    plain, weighted = tiling.zeros(), tiling.zeros()
    for tile in tiling.tiles:
        k.xp.subtract(source[tile], centre(tile), out=centred[tile])
        tiling.add(plain, tile, row_sums(k, upstream[tile]))
        tiling.add(weighted, tile, wide_row_dots(k, upstream[tile], centred[tile]))
    return plain, weighted


def _normalise_backward(
    tiling: _Tiling, grad: Array, x: Array, weight: Array | None, mean: Array, rstd: Array
) -> tuple[Array, Array, Array]:
    k, channels, groups, count = tiling.k, x.shape[1], mean.shape[1], max(1, tiling.count)
    d_x = tiling.empty()
    upstream, target = tiling.view(grad), tiling.view(d_x)
    rstd = _per_channel(k, rstd, channels)
    d_bias, d_weight = _sum_gradients(tiling, upstream, x, _per_channel(k, mean, channels), target)
    d_weight *= rstd
    gain = 1.0 if weight is None else weight

    def through_statistic(sums: Array) -> Array:
        return _per_channel(k, _group_means(sums * gain, groups), channels) * rstd / -count

    of_centred = tiling.per_tile(through_statistic(d_weight) * rstd)
    constant = tiling.per_tile(through_statistic(d_bias))
    of_upstream = tiling.per_tile(rstd * gain)
    for tile in reversed(tiling.tiles):
        out = target[tile]
        out *= of_centred(tile)
        out += constant(tile)
        out += upstream[tile] * of_upstream(tile)
    return d_x, d_weight.sum(axis=0).astype(x.dtype), d_bias.sum(axis=0).astype(x.dtype)


@kernel
def batch_norm_training(
    k: Context, x: Array, weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, Array, Array]:
    """The normalised array, and each channel's mean and biased variance."""
    with np.errstate(all="ignore"):
        y, mean, variance = _normalise(_Tiling(k, x, True), x, weight, bias, x.shape[1], eps)
    return y, mean[0], variance[0]


@kernel
def batch_norm_training_backward(
    k: Context,
    grad: Array,
    x: Array,
    weight: Array | None,
    mean: Array,
    variance: Array,
    eps: float,
) -> tuple[Array, Array, Array]:
    """Gradients of the input, the weight and the bias."""
    with np.errstate(all="ignore"):
        rstd = 1 / k.xp.sqrt(variance + eps)
        return _normalise_backward(_Tiling(k, x, True), grad, x, weight, mean[None], rstd[None])


@kernel
def group_norm(
    k: Context, x: Array, weight: Array | None, bias: Array | None, groups: int, eps: float
) -> tuple[Array, Array, Array]:
    """The normalised array, and the (samples, groups) means and biased variances."""
    with np.errstate(all="ignore"):
        return _normalise(_Tiling(k, x, False), x, weight, bias, groups, eps)


@kernel
def group_norm_backward(
    k: Context,
    grad: Array,
    x: Array,
    weight: Array | None,
    mean: Array,
    variance: Array,
    eps: float,
) -> tuple[Array, Array, Array]:
    """Gradients of the input, the weight and the bias."""
    with np.errstate(all="ignore"):
        rstd = 1 / k.xp.sqrt(variance + eps)
        return _normalise_backward(_Tiling(k, x, False), grad, x, weight, mean, rstd)


@kernel
def batch_norm_inference(
    k: Context,
    x: Array,
    mean: Array,
    variance: Array,
    weight: Array | None,
    bias: Array | None,
    eps: float,
) -> Array:
    tiling = _Tiling(k, x, True)
    y = tiling.empty()
    source, target = tiling.view(x), tiling.view(y)
    with np.errstate(all="ignore"):
        gain = (1 if weight is None else weight) / k.xp.sqrt(variance + eps)
        scale = tiling.per_tile(gain[None])
        shift = tiling.per_tile(((0 if bias is None else bias) - mean * gain)[None])
        for tile in tiling.tiles:
            out = k.xp.multiply(source[tile], scale(tile), out=target[tile])
            out += shift(tile)
    return y


@kernel
def batch_norm_inference_sums(
    k: Context, grad: Array, x: Array, mean: Array
) -> tuple[Array, Array]:
    """Each channel's sum of `grad`, and of `grad * (x - mean)`, in float64."""
    tiling = _Tiling(k, x, True)
    scratch = tiling.view(tiling.empty())
    with np.errstate(all="ignore"):
        plain, weighted = _sum_gradients(tiling, tiling.view(grad), x, mean[None], scratch)
    return plain[0], weighted[0]

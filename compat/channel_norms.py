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
from mindlayers.compat.tiles import channels_first, channels_last, is_channels_last

Tile = tuple[slice, slice, slice]
_SHORT_RUN, _LONG_RUN = 64, 512  # values


class _Tiling:
    """Views arrays shaped like `x` as (samples, lanes, positions), cut into tiles.

    A lane is a channel. NumPy is slow on short runs of memory, so where those would result,
    neighbouring positions get lanes of their own, and a channel has several.
    """

    def __init__(self, k: Context, x: Array, pool_samples: bool) -> None:
        self.k, self.shape, self.dtype, self.pool_samples = k, x.shape, x.dtype, pool_samples
        samples, channels, positions = x.shape[0], x.shape[1], math.prod(x.shape[2:])
        self.count = positions * samples if pool_samples else positions
        self.channels_last = is_channels_last(x)
        short = positions == 1 or (k.on_host and pool_samples and 0 < positions < _SHORT_RUN)
        self.lanes_last = self.channels_last or short
        outer = inner = 1
        if self.lanes_last and not self.channels_last:
            inner, positions = positions, 1
        if self.lanes_last and pool_samples:
            samples, positions = 1, samples * positions
        if self.channels_last and k.on_host and x.size > CHUNK:
            outer = next(n for n in range(1 + _LONG_RUN // channels, 0, -1) if positions % n == 0)
        self.lanes = (outer, channels, inner)
        self.sizes = (samples, outer * channels * inner, positions // outer)
        self.tiles = self._cut() if k.on_host else [(slice(None),) * 3]

    def _cut(self) -> list[Tile]:
        """Tiles are runs of memory. Cutting long rows also keeps float32 sums accurate."""
        (samples, lanes, positions), budget = self.sizes, 2 * CHUNK
        across = runs(positions, lanes if self.lanes_last else 1, budget)
        bands = [slice(None)] if self.lanes_last else runs(lanes, positions, budget)
        groups = runs(samples, lanes * positions, budget)
        return [(n, c, s) for n in groups for c in bands for s in across]

    def view(self, array: Array) -> Array:
        samples, lanes, positions = self.sizes
        if not self.lanes_last:
            return array.reshape(self.sizes)
        in_order = channels_last(array) if self.channels_last else array
        return in_order.reshape(samples, positions, lanes).transpose(0, 2, 1)

    def empty(self) -> Array:
        if not self.channels_last:
            return self.k.xp.empty(self.shape, self.dtype)
        samples, channels, *positions = self.shape
        return channels_first(self.k.xp.empty((samples, *positions, channels), self.dtype))

    def per_tile(self, statistic: Array) -> Callable[[Tile], Array]:
        """A function giving the part of `statistic` that broadcasts against a tile."""
        rows = len(statistic)
        column = self.k.xp.empty((rows, *self.lanes), self.dtype)
        column[...] = statistic[:, None, :, None]
        column = column.reshape(rows, self.sizes[1], 1)
        if rows == 1:
            return lambda tile: column[:, tile[1]]
        return lambda tile: column[tile[:2]]

    def total(self, sums_of: Callable[[Tile], Array]) -> Array:
        """A statistic, from each tile's sums over its positions."""
        totals = self.k.xp.zeros(self.sizes[:2])
        for tile in self.tiles:
            totals[tile[:2]] += sums_of(tile)
        by_lane = totals.reshape(len(totals), *self.lanes)
        return by_lane.sum(axis=(0, 1, 3))[None] if self.pool_samples else by_lane.sum(axis=(1, 3))


def _group_means(statistic: Array, groups: int) -> Array:
    samples, channels = statistic.shape
    if groups == channels:
        return statistic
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
    mean = _group_means(tiling.total(lambda tile: row_sums(k, source[tile], 1 / count)), groups)
    centre = tiling.per_tile(_per_channel(k, mean, channels))

    def squares(tile: Tile) -> Array:
        centred = k.xp.subtract(source[tile], centre(tile), out=target[tile])
        return wide_row_dots(k, centred, centred)

    variance = _group_means(tiling.total(squares), groups) / count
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

    def weighted(tile: Tile) -> Array:
        k.xp.subtract(source[tile], centre(tile), out=centred[tile])
        return wide_row_dots(k, upstream[tile], centred[tile])

    return tiling.total(lambda tile: row_sums(k, upstream[tile])), tiling.total(weighted)


def _normalise_backward(
    tiling: _Tiling, grad: Array, x: Array, weight: Array | None, mean: Array, rstd: Array
) -> tuple[Array, Array, Array]:
    k, channels, groups, count = tiling.k, x.shape[1], mean.shape[1], max(1, tiling.count)
    d_x = tiling.empty()
    upstream, target = tiling.view(grad), tiling.view(d_x)
    rstd = _per_channel(k, rstd, channels)
    d_bias, d_weight = _sum_gradients(tiling, upstream, x, _per_channel(k, mean, channels), target)
    d_weight *= rstd
    # A weight common to a whole group can wait for the last pass. `rstd` always does, as its
    # square could underflow.
    early, late = (None, weight) if groups == channels else (weight, None)

    def through_statistic(sums: Array) -> Array:
        means = _group_means(sums if early is None else sums * early, groups)
        return _per_channel(k, means / -count, channels)

    of_centred = tiling.per_tile(through_statistic(d_weight) * rstd)
    constant = tiling.per_tile(through_statistic(d_bias))
    gain = None if early is None else tiling.per_tile(early[None])
    scale = tiling.per_tile(rstd if late is None else rstd * late)
    for tile in reversed(tiling.tiles):
        out = target[tile]
        out *= of_centred(tile)
        out += constant(tile)
        out += upstream[tile] if gain is None else upstream[tile] * gain(tile)
        out *= scale(tile)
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

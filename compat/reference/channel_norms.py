"""Batch and group normalisation of (batch, channels, ...) arrays, in either memory layout.

Both are sums over positions and then a scale and a shift for each channel. Statistics are kept
in float64 as (samples, channels) arrays, with a single row where the batch shares them.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, kernel
from mindlayers.compat.reference.channel_tiles import Tile, Tiling
from mindlayers.compat.reference.rows import row_sums, wide_row_dots


def _group_means(statistic: Array, groups: int) -> Array:
    samples, channels = statistic.shape
    if groups == channels:
        return statistic
    return statistic.reshape(samples, groups, channels // groups).mean(axis=2)


def _per_channel(k: Context, statistic: Array, channels: int) -> Array:
    repeats = channels // statistic.shape[1]
    return statistic if repeats == 1 else k.xp.repeat(statistic, repeats, axis=1)


def _moments(tiling: Tiling, source: Array, groups: int) -> tuple[Array, Array | None]:
    """The means, and the variances too where the mean square gives them without cancellation."""
    k, count = tiling.k, max(1, tiling.count)
    if not k.on_host:  # the test of the means would have to wait for the device
        (mean,) = tiling.totals(lambda tile: [row_sums(k, source[tile], 1 / count)], 1)
        return _group_means(mean, groups), None

    def sums(tile: Tile) -> list[Array]:
        return [row_sums(k, source[tile], 1 / count), wide_row_dots(k, source[tile], source[tile])]

    mean, squares = (_group_means(total, groups) for total in tiling.totals(sums, 2))
    variance = squares / count - mean * mean
    return mean, variance if (mean * mean <= 2 * variance).all() else None


def _normalise(
    tiling: Tiling, x: Array, weight: Array | None, bias: Array | None, groups: int, eps: float
) -> tuple[Array, Array, Array]:
    k, channels, y = tiling.k, x.shape[1], tiling.empty()
    source, target = tiling.view(x), tiling.view(y)
    mean, variance = _moments(tiling, source, groups)
    offset = _per_channel(k, mean, channels)
    if variance is None:
        centre = tiling.per_tile(offset)

        def squares(tile: Tile) -> list[Array]:
            centred = k.xp.subtract(source[tile], centre(tile), out=target[tile])
            return [wide_row_dots(k, centred, centred)]

        variance = _group_means(tiling.totals(squares, 1)[0], groups) / max(1, tiling.count)
        source, offset = target, None
    rstd = _per_channel(k, 1 / k.xp.sqrt(variance + eps), channels)
    gain = rstd if weight is None else rstd * weight
    shift = None if bias is None else bias[None]
    if offset is not None:
        shift = (0 if shift is None else shift) - offset * gain
    _scale_and_shift(tiling, source, target, gain, shift)
    return y, mean, variance


def _scale_and_shift(
    tiling: Tiling, source: Array, target: Array, gain: Array, shift: Array | None
) -> None:
    scale, added = tiling.per_tile(gain), None if shift is None else tiling.per_tile(shift)

    def fill(tile: Tile) -> None:
        out = tiling.k.xp.multiply(source[tile], scale(tile), out=target[tile])
        if added is not None:
            out += added(tile)

    tiling.each(fill)


def _sum_gradients(
    tiling: Tiling, upstream: Array, x: Array, mean: Array, centred: Array
) -> tuple[Array, Array]:
    """Sums of the gradient, and of its product with `x - mean`, which is left in `centred`."""
    k, source, centre = tiling.k, tiling.view(x), tiling.per_tile(mean)

    def sums(tile: Tile) -> list[Array]:
        k.xp.subtract(source[tile], centre(tile), out=centred[tile])
        return [row_sums(k, upstream[tile]), wide_row_dots(k, upstream[tile], centred[tile])]

    plain, weighted = tiling.totals(sums, 2)
    return plain, weighted


def _normalise_backward(
    tiling: Tiling, grad: Array, x: Array, weight: Array | None, mean: Array, rstd: Array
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

    def fill(tile: Tile) -> None:
        out = target[tile]
        out *= of_centred(tile)
        out += constant(tile)
        out += upstream[tile] if gain is None else upstream[tile] * gain(tile)
        out *= scale(tile)

    tiling.each(fill)
    return d_x, d_weight.sum(axis=0).astype(x.dtype), d_bias.sum(axis=0).astype(x.dtype)


@kernel
def batch_norm_training(
    k: Context, x: Array, weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, Array, Array]:
    """The normalised array, and each channel's mean and biased variance."""
    with np.errstate(all="ignore"):
        y, mean, variance = _normalise(Tiling(k, x, True), x, weight, bias, x.shape[1], eps)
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
        return _normalise_backward(Tiling(k, x, True), grad, x, weight, mean[None], rstd[None])


@kernel
def group_norm(
    k: Context, x: Array, weight: Array | None, bias: Array | None, groups: int, eps: float
) -> tuple[Array, Array, Array]:
    """The normalised array, and the (samples, groups) means and biased variances."""
    with np.errstate(all="ignore"):
        return _normalise(Tiling(k, x, False), x, weight, bias, groups, eps)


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
        return _normalise_backward(Tiling(k, x, False), grad, x, weight, mean, rstd)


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
    tiling = Tiling(k, x, True)
    y = tiling.empty()
    with np.errstate(all="ignore"):
        gain = (1 if weight is None else weight) / k.xp.sqrt(variance + eps)
        shift = (0 if bias is None else bias) - mean * gain
        _scale_and_shift(tiling, tiling.view(x), tiling.view(y), gain[None], shift[None])
    return y


@kernel
def batch_norm_inference_sums(
    k: Context, grad: Array, x: Array, mean: Array
) -> tuple[Array, Array]:
    """Each channel's sum of `grad`, and of `grad * (x - mean)`, in float64."""
    tiling = Tiling(k, x, True)
    scratch = tiling.view(tiling.empty())
    with np.errstate(all="ignore"):
        plain, weighted = _sum_gradients(tiling, tiling.view(grad), x, mean[None], scratch)
    return plain[0], weighted[0]


class Pool(NamedTuple):
    """Joins the parts of a batch that several processes hold, for batch normalisation."""

    values: int
    add: Callable[[list[Array]], list[Array]]


def _pooled(k: Context, x: Array, pool: Pool) -> Tiling:
    tiling = Tiling(k, x, True)
    tiling.count, tiling.pool = pool
    return tiling


@kernel
def pooled_batch_norm(
    k: Context, x: Array, weight: Array | None, bias: Array | None, eps: float, pool: Pool
) -> tuple[Array, Array, Array]:
    y, mean, variance = _normalise(_pooled(k, x, pool), x, weight, bias, x.shape[1], eps)
    return y, mean[0], variance[0]


@kernel
def pooled_batch_norm_backward(
    k: Context,
    grad: Array,
    x: Array,
    weight: Array | None,
    mean: Array,
    variance: Array,
    eps: float,
    pool: Pool,
) -> tuple[Array, Array, Array]:
    rstd = 1 / k.xp.sqrt(variance + eps)
    return _normalise_backward(_pooled(k, x, pool), grad, x, weight, mean[None], rstd[None])

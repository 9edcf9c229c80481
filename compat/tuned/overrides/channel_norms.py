"""Batch and group normalisation, tile by tile, in either memory layout.

Both are sums over positions and then a scale and a shift for each channel. Statistics are kept
in float64 as (samples, channels) arrays, with a single row where the batch shares them.
"""

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import channel_norms
from mindlayers.compat.reference.channel_norms import Pool
from mindlayers.compat.tuned.channel_tiles import Tile, Tiling
from mindlayers.compat.tuned.overrides.registry import overrides
from mindlayers.compat.tuned.rows import row_sums, wide_row_dots


def _group_means(statistic: Array, groups: int) -> Array:
    samples, channels = statistic.shape
    if groups == channels:
        return statistic
    return statistic.reshape(samples, groups, channels // groups).mean(axis=2)


def _per_channel(statistic: Array, channels: int) -> Array:
    repeats = channels // statistic.shape[1]
    return statistic if repeats == 1 else np.repeat(statistic, repeats, axis=1)


def _moments(tiling: Tiling, source: Array, groups: int) -> tuple[Array, Array | None]:
    """The means, and the variances too where the mean square gives them without cancellation."""
    count = max(1, tiling.count)

    def sums(tile: Tile) -> list[Array]:
        return [row_sums(source[tile], 1 / count), wide_row_dots(source[tile], source[tile])]

    mean, squares = (_group_means(total, groups) for total in tiling.totals(sums, 2))
    variance = squares / count - mean * mean
    return mean, variance if (mean * mean <= 2 * variance).all() else None


def _normalise(
    tiling: Tiling, x: Array, weight: Array | None, bias: Array | None, groups: int, eps: float
) -> tuple[Array, Array, Array]:
    channels, y = x.shape[1], tiling.empty()
    source, target = tiling.view(x), tiling.view(y)
    mean, variance = _moments(tiling, source, groups)
    offset = _per_channel(mean, channels)
    if variance is None:
        centre = tiling.per_tile(offset)

        def squares(tile: Tile) -> list[Array]:
            centred = np.subtract(source[tile], centre(tile), out=target[tile])
            return [wide_row_dots(centred, centred)]

        variance = _group_means(tiling.totals(squares, 1)[0], groups) / max(1, tiling.count)
        source, offset = target, None
    rstd = _per_channel(1 / np.sqrt(variance + eps), channels)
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
        out = np.multiply(source[tile], scale(tile), out=target[tile])
        if added is not None:
            out += added(tile)

    tiling.each(fill)


def _sum_gradients(
    tiling: Tiling, upstream: Array, x: Array, mean: Array, centred: Array
) -> tuple[Array, Array]:
    """Sums of the gradient, and of its product with `x - mean`, which is left in `centred`."""
    source, centre = tiling.view(x), tiling.per_tile(mean)

    def sums(tile: Tile) -> list[Array]:
        np.subtract(source[tile], centre(tile), out=centred[tile])
        return [row_sums(upstream[tile]), wide_row_dots(upstream[tile], centred[tile])]

    plain, weighted = tiling.totals(sums, 2)
    return plain, weighted


def _normalise_backward(
    tiling: Tiling, grad: Array, x: Array, weight: Array | None, mean: Array, rstd: Array
) -> tuple[Array, Array, Array]:
    channels, groups, count = x.shape[1], mean.shape[1], max(1, tiling.count)
    d_x = tiling.empty()
    upstream, target = tiling.view(grad), tiling.view(d_x)
    rstd = _per_channel(rstd, channels)
    d_bias, d_weight = _sum_gradients(tiling, upstream, x, _per_channel(mean, channels), target)
    d_weight *= rstd
    # A weight common to a whole group can wait for the last pass. `rstd` always does, as its
    # square could underflow.
    early, late = (None, weight) if groups == channels else (weight, None)

    def through_statistic(sums: Array) -> Array:
        means = _group_means(sums if early is None else sums * early, groups)
        return _per_channel(means / -count, channels)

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


@overrides(channel_norms.batch_norm_training)
def batch_norm_training(
    k: Context, x: Array, weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, Array, Array]:
    y, mean, variance = _normalise(Tiling(x, True), x, weight, bias, x.shape[1], eps)
    return y, mean[0], variance[0]


@overrides(channel_norms.batch_norm_training_backward)
def batch_norm_training_backward(
    k: Context,
    grad: Array,
    x: Array,
    weight: Array | None,
    mean: Array,
    variance: Array,
    eps: float,
) -> tuple[Array, Array, Array]:
    rstd = 1 / np.sqrt(variance + eps)
    return _normalise_backward(Tiling(x, True), grad, x, weight, mean[None], rstd[None])


@overrides(channel_norms.group_norm)
def group_norm(
    k: Context, x: Array, weight: Array | None, bias: Array | None, groups: int, eps: float
) -> tuple[Array, Array, Array]:
    return _normalise(Tiling(x, False), x, weight, bias, groups, eps)


@overrides(channel_norms.group_norm_backward)
def group_norm_backward(
    k: Context,
    grad: Array,
    x: Array,
    weight: Array | None,
    mean: Array,
    variance: Array,
    eps: float,
) -> tuple[Array, Array, Array]:
    rstd = 1 / np.sqrt(variance + eps)
    return _normalise_backward(Tiling(x, False), grad, x, weight, mean, rstd)


@overrides(channel_norms.batch_norm_inference)
def batch_norm_inference(
    k: Context,
    x: Array,
    mean: Array,
    variance: Array,
    weight: Array | None,
    bias: Array | None,
    eps: float,
) -> Array:
    tiling = Tiling(x, True)
    y = tiling.empty()
    gain = (1 if weight is None else weight) / np.sqrt(variance + eps)
    shift = (0 if bias is None else bias) - mean * gain
    _scale_and_shift(tiling, tiling.view(x), tiling.view(y), gain[None], shift[None])
    return y


@overrides(channel_norms.batch_norm_inference_sums)
def batch_norm_inference_sums(
    k: Context, grad: Array, x: Array, mean: Array
) -> tuple[Array, Array]:
    tiling = Tiling(x, True)
    scratch = tiling.view(tiling.empty())
    plain, weighted = _sum_gradients(tiling, tiling.view(grad), x, mean[None], scratch)
    return plain[0], weighted[0]


@overrides(channel_norms.pooled_batch_norm)
def pooled_batch_norm(
    k: Context, x: Array, weight: Array | None, bias: Array | None, eps: float, pool: Pool
) -> tuple[Array, Array, Array]:
    y, mean, variance = _normalise(Tiling(x, True, pool), x, weight, bias, x.shape[1], eps)
    return y, mean[0], variance[0]


@overrides(channel_norms.pooled_batch_norm_backward)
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
    rstd = 1 / np.sqrt(variance + eps)
    return _normalise_backward(Tiling(x, True, pool), grad, x, weight, mean[None], rstd[None])

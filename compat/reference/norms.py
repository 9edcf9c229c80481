"""Normalisation of each row of a matrix, and across neighbouring channels."""

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, kernel
from mindlayers.compat.reference.rows import row_dots, row_sums, wide_row_dots
from mindlayers.compat.tuned.chunks import each, long_row_runs, row_runs

_FOLDED_ROWS = 16


@kernel
def layer_norm(
    k: Context, x: Array, weight: Array | None, bias: Array | None, eps: float, centred: bool
) -> tuple[Array, Array, Array]:
    """The normalised rows, their means, and the reciprocals of their deviations.

    Unless `centred`, the means are taken as zero, which makes this RMS normalisation.
    """
    xp = k.xp
    count, width = x.shape
    y = xp.empty(x.shape, x.dtype)
    mean, rstd = xp.zeros(count, x.dtype), xp.empty(count, x.dtype)
    # NumPy pays for each row that it broadcasts over, so many short rows are taken as one.
    fold = _FOLDED_ROWS if k.on_host and count >= _FOLDED_ROWS**2 and width else 1
    if fold > 1:
        weight, bias = (None if v is None else np.tile(v, fold) for v in (weight, bias))

    def fill(run: slice) -> None:
        out = y[run]
        out[...] = x[run]  # a plain copy is the quickest way to bring both into the cache
        if centred:
            mean[run] = row_sums(k, out, 1 / width)
            out -= mean[run, None]
        rstd[run] = 1 / xp.sqrt(wide_row_dots(k, out, out) / width + eps)
        out *= rstd[run, None]
        folded = len(out) // fold * fold
        for block in out[:folded].reshape(folded // fold, fold * width), out[folded:]:
            if weight is not None and block.size:
                block *= weight[: block.shape[1]]
            if bias is not None and block.size:
                block += bias[: block.shape[1]]

    each(k, fill, long_row_runs(k, count, width))
    return y, mean, rstd


@kernel
def layer_norm_backward(
    k: Context, grad: Array, x: Array, weight: Array | None, mean: Array, rstd: Array, centred: bool
) -> tuple[Array, Array, Array]:
    """Gradients of the input, the weight and the bias."""
    xp = k.xp
    count, width = x.shape
    d_x = xp.empty(x.shape, x.dtype)

    def fill(run: slice) -> tuple[Array, Array]:
        upstream, scale = grad[run], rstd[run, None]
        normal = xp.subtract(x[run], mean[run, None], out=d_x[run])
        normal *= scale
        shares = row_dots(k, upstream.T, normal.T), row_sums(k, upstream.T)
        if weight is not None:
            upstream = upstream * weight
        normal *= row_dots(k, upstream, normal)[:, None] / -width
        normal += upstream
        if centred:
            normal -= row_sums(k, upstream, 1 / width)[:, None]
        normal *= scale
        return shares

    d_weight, d_bias = xp.zeros(width), xp.zeros(width)
    for of_weight, of_bias in each(k, fill, row_runs(k, count, width)):
        d_weight += of_weight
        d_bias += of_bias
    return d_x, d_weight.astype(x.dtype), d_bias.astype(x.dtype)


def _channel_window_sums(x: Array, before: int, after: int) -> Array:
    sums = x.copy(order="K")
    for distance in range(1, min(before, x.shape[1] - 1) + 1):
        sums[:, distance:] += x[:, :-distance]
    for distance in range(1, min(after, x.shape[1] - 1) + 1):
        sums[:, :-distance] += x[:, distance:]
    return sums


def _response(x: Array, size: int, alpha: float, offset: float) -> Array:
    return offset + alpha / size * _channel_window_sums(x * x, size // 2, (size - 1) // 2)


@kernel
def local_response_norm(
    k: Context, x: Array, size: int, alpha: float, beta: float, offset: float
) -> Array:
    with np.errstate(all="ignore"):
        return x * _response(x, size, alpha, offset) ** -beta


@kernel
def local_response_norm_backward(
    k: Context, grad: Array, x: Array, size: int, alpha: float, beta: float, offset: float
) -> Array:
    with np.errstate(all="ignore"):
        response = _response(x, size, alpha, offset)
        direct = grad * response**-beta
        through = _channel_window_sums(direct * x / response, (size - 1) // 2, size // 2)
        return direct - 2 * alpha * beta / size * x * through

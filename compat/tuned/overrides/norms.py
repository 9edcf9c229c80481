"""Layer and RMS normalisation, in cache-sized runs of rows."""

import math

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import norms
from mindlayers.compat.tuned.chunks import CHUNK, each, long_row_runs, row_runs
from mindlayers.compat.tuned.overrides.registry import overrides
from mindlayers.compat.tuned.quick import greatest
from mindlayers.compat.tuned.rows import row_dots, row_sums, wide_row_dots

_FOLDED_ROWS = 16
_LEAST_EPS = 1e-30  # float32 cannot hold a much smaller one


def _of_few_rows(
    x: Array, weight: Array | None, bias: Array | None, eps: float, centred: bool
) -> tuple[Array, Array, Array] | None:
    """`layer_norm` in the fewest calls to NumPy, or None if the squares overflow."""
    width = x.shape[1]
    mean = row_sums(x, 1 / width) if centred else np.zeros(len(x), x.dtype)
    y = x - mean[:, None]
    squares = np.vecdot(y, y)
    squares += eps * width
    if not greatest(squares) < math.inf:
        return None
    rstd = math.sqrt(width) / np.sqrt(squares)
    y *= rstd[:, None]
    if weight is not None:
        y *= weight
    if bias is not None:
        y += bias
    return y, mean, rstd


@overrides(norms.layer_norm)
def layer_norm(
    k: Context, x: Array, weight: Array | None, bias: Array | None, eps: float, centred: bool
) -> tuple[Array, Array, Array]:
    is_small = 0 < x.size <= CHUNK and x.flags.c_contiguous and eps > _LEAST_EPS
    if is_small and (found := _of_few_rows(x, weight, bias, eps, centred)):
        return found
    count, width = x.shape
    y = np.empty(x.shape, x.dtype)
    mean, rstd = np.zeros(count, x.dtype), np.empty(count, x.dtype)
    # NumPy pays for each row that it broadcasts over, so many short rows are taken as one.
    fold = _FOLDED_ROWS if count >= _FOLDED_ROWS**2 and width else 1
    if fold > 1:
        weight, bias = (None if v is None else np.tile(v, fold) for v in (weight, bias))

    def fill(run: slice) -> None:
        out = y[run]
        out[...] = x[run]  # a plain copy is the quickest way to bring both into the cache
        if centred:
            mean[run] = row_sums(out, 1 / width)
            out -= mean[run, None]
        rstd[run] = 1 / np.sqrt(wide_row_dots(out, out) / width + eps)
        out *= rstd[run, None]
        folded = len(out) // fold * fold
        for block in out[:folded].reshape(folded // fold, fold * width), out[folded:]:
            if weight is not None and block.size:
                block *= weight[: block.shape[1]]
            if bias is not None and block.size:
                block += bias[: block.shape[1]]

    each(fill, long_row_runs(count, width))
    return y, mean, rstd


@overrides(norms.layer_norm_backward)
def layer_norm_backward(
    k: Context, grad: Array, x: Array, weight: Array | None, mean: Array, rstd: Array, centred: bool
) -> tuple[Array, Array, Array]:
    count, width = x.shape
    d_x = np.empty(x.shape, x.dtype)

    def fill(run: slice) -> tuple[Array, Array]:
        upstream, scale = grad[run], rstd[run, None]
        normal = np.subtract(x[run], mean[run, None], out=d_x[run])
        normal *= scale
        shares = row_dots(upstream.T, normal.T), row_sums(upstream.T)
        if weight is not None:
            upstream = upstream * weight
        normal *= row_dots(upstream, normal)[:, None] / -width
        normal += upstream
        if centred:
            normal -= row_sums(upstream, 1 / width)[:, None]
        normal *= scale
        return shares

    if 0 < x.size <= CHUNK:
        return d_x, *fill(slice(None))
    d_weight, d_bias = np.zeros(width), np.zeros(width)
    for of_weight, of_bias in each(fill, row_runs(count, width)):
        d_weight += of_weight
        d_bias += of_bias
    return d_x, d_weight.astype(x.dtype), d_bias.astype(x.dtype)

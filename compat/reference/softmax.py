"""Softmax and its logarithm."""

from collections.abc import Callable

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, kernel
from mindlayers.compat.reference.rows import row_dots, row_sums
from mindlayers.compat.tuned.chunks import each, row_runs

# Totals of exponentials between these bounds have lost nothing to underflow or overflow.
_SAFE_TOTALS = (1e-6, 1e15)
_FEW_SCORES = 256  # for which the calls to NumPy cost more than their work


def are_safe(totals: Array) -> bool:
    return bool(totals.min() > _SAFE_TOTALS[0] and totals.max() < _SAFE_TOTALS[1])


def _along(k: Context, axis: int, fill: Callable[..., None], *arrays: Array) -> Array:
    """Call `fill(out, *arrays)` on cache-sized pieces whose last axis is `axis`."""
    shape = arrays[0].shape
    if 0 in shape:
        return k.xp.empty_like(arrays[0])
    if axis % len(shape) == len(shape) - 1 and len(shape) != 2:
        result = k.xp.empty(shape, arrays[0].dtype)
        views = [a.reshape(-1, shape[-1]) for a in (result, *arrays)]
    else:
        result = k.xp.empty_like(arrays[0])
        order = [*range(len(shape))]
        order.append(order.pop(axis))
        views = [a.transpose(order) for a in (result, *arrays)]
    count = len(views[0])
    each(k, lambda run: fill(*(v[run] for v in views)), row_runs(k, count, result.size // count))
    return result


def _exponentials(k: Context, out: Array, x: Array) -> Array:
    """Fill `out` with `exp(x - shift)`, for a safe shift of each row; return the rows' totals."""
    if not k.on_host:
        k.xp.exp(x - x.max(axis=-1, keepdims=True), out=out)
        return row_sums(k, out)
    # Finding a row's maximum costs more than its exponentials, and few rows need it.
    totals = row_sums(k, np.exp(x, out=out))
    if not are_safe(totals):
        unsafe = ~((totals > _SAFE_TOTALS[0]) & (totals < _SAFE_TOTALS[1]))
        rows = x[unsafe]
        rows -= rows.max(axis=-1, keepdims=True)
        out[unsafe] = np.exp(rows, out=rows)
        totals[unsafe] = row_sums(k, rows)
    return totals


@kernel
def softmax(k: Context, x: Array, axis: int) -> Array:
    if k.on_host and 0 < x.size <= _FEW_SCORES:
        with np.errstate(all="ignore"):
            y = np.exp(x - np.maximum.reduce(x, axis, keepdims=True))
            y /= np.add.reduce(y, axis, keepdims=True)
        return y

    def fill(out: Array, x: Array) -> None:
        out /= _exponentials(k, out, x)[..., None]

    return _along(k, axis, fill, x)


@kernel
def softmax_backward(k: Context, grad: Array, y: Array, axis: int) -> Array:
    def fill(out: Array, y: Array, grad: Array) -> None:
        k.xp.subtract(grad, row_dots(k, grad, y)[..., None], out=out)
        out *= y

    return _along(k, axis, fill, y, grad)


@kernel
def log_softmax(k: Context, x: Array, axis: int) -> Array:
    def fill(out: Array, x: Array) -> None:
        k.xp.subtract(x, x.max(axis=-1, keepdims=True), out=out)
        # The largest term is 1. It stays out of the sum, or tiny others would be lost beside it.
        terms, top = k.xp.exp(out), (out == 0).astype(out.dtype)
        terms -= top
        out -= k.xp.log1p(row_sums(k, terms) + (row_sums(k, top) - 1))[..., None]

    return _along(k, axis, fill, x)


@kernel
def log_softmax_backward(k: Context, grad: Array, y: Array, axis: int) -> Array:
    def fill(out: Array, y: Array, grad: Array) -> None:
        k.xp.exp(y, out=out)
        out *= -row_sums(k, grad)[..., None]
        out += grad

    return _along(k, axis, fill, y, grad)


def hide(k: Context, scores: Array, mask: Array | None, first_row: int | None) -> None:
    """Apply the masks of `masked_softmax` in place."""
    hidden, shown = scores.dtype.type(-np.inf), scores.dtype.type(0)
    if mask is not None:
        scores += k.xp.where(mask, shown, hidden) if mask.dtype == bool else mask
    if first_row is not None:
        rows, columns = scores.shape[-2:]
        past = k.xp.arange(first_row, columns) <= k.xp.arange(first_row, first_row + rows)[:, None]
        scores[..., first_row:] += k.xp.where(past, shown, hidden)


@kernel
def masked_softmax(k: Context, scores: Array, mask: Array | None, first_row: int | None) -> Array:
    """Softmax along the last axis, in which a row that is masked whole gives zeros.

    `mask` is added to the scores, or is boolean and true where a score counts. Unless
    `first_row` is None, row `i` sees only the columns up to `first_row + i`.
    """
    xp = k.xp
    if not scores.size:
        return xp.empty_like(scores)
    weights = scores.copy()
    with np.errstate(all="ignore"):
        hide(k, weights, mask, first_row)
        limits = np.finfo(weights.dtype)
        weights -= xp.maximum(weights.max(axis=-1, keepdims=True), limits.min)
        xp.exp(weights, out=weights)
        weights /= xp.maximum(row_sums(k, weights), limits.tiny)[..., None]
    return weights

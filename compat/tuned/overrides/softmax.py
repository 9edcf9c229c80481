"""Softmax and its logarithm, in cache-sized pieces and mostly without a search for the maximum."""

from collections.abc import Callable

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import softmax as reference
from mindlayers.compat.tuned.chunks import CHUNK, each, row_runs
from mindlayers.compat.tuned.overrides.registry import overrides
from mindlayers.compat.tuned.quick import greatest, least
from mindlayers.compat.tuned.rows import row_dots, row_sums

# Totals of exponentials between these bounds have lost nothing to underflow or overflow.
_SAFE_TOTALS = (1e-6, 1e15)
_FEW_SCORES = 256  # for which the calls to NumPy cost more than their work


def are_safe(totals: Array) -> bool:
    """Whether all these sums of exponentials are free of underflow and overflow."""
    return bool(least(totals) > _SAFE_TOTALS[0] and greatest(totals) < _SAFE_TOTALS[1])


def _along(axis: int, fill: Callable[..., None], *arrays: Array) -> Array:
    """Call `fill(out, *arrays)` on cache-sized pieces whose last axis is `axis`."""
    shape = arrays[0].shape
    if 0 in shape:
        return np.empty_like(arrays[0])
    is_last = axis % len(shape) == len(shape) - 1
    if is_last and len(shape) > 1 and arrays[0].size <= CHUNK:
        result = np.empty(shape, arrays[0].dtype)
        fill(result, *arrays)
        return result
    if is_last and len(shape) != 2:
        result = np.empty(shape, arrays[0].dtype)
        views = [a.reshape(-1, shape[-1]) for a in (result, *arrays)]
    else:
        result = np.empty_like(arrays[0])
        order = [*range(len(shape))]
        order.append(order.pop(axis))
        views = [a.transpose(order) for a in (result, *arrays)]
    count = len(views[0])
    each(lambda run: fill(*(v[run] for v in views)), row_runs(count, result.size // count))
    return result


def _exponentials(out: Array, x: Array) -> Array:
    """Fill `out` with `exp(x - shift)`, for a safe shift of each row; return the rows' totals."""
    # Finding a row's maximum costs more than its exponentials, and few rows need it.
    totals = row_sums(np.exp(x, out=out))
    if not are_safe(totals):
        unsafe = ~((totals > _SAFE_TOTALS[0]) & (totals < _SAFE_TOTALS[1]))
        rows = x[unsafe]
        rows -= rows.max(axis=-1, keepdims=True)
        out[unsafe] = np.exp(rows, out=rows)
        totals[unsafe] = row_sums(rows)
    return totals


@overrides(reference.softmax)
def softmax(k: Context, x: Array, axis: int) -> Array:
    if 0 < x.size <= _FEW_SCORES:
        y = np.exp(x - np.maximum.reduce(x, axis, keepdims=True))
        y /= np.add.reduce(y, axis, keepdims=True)
        return y

    def fill(out: Array, x: Array) -> None:
        out /= _exponentials(out, x)[..., None]

    return _along(axis, fill, x)


@overrides(reference.softmax_backward)
def softmax_backward(k: Context, grad: Array, y: Array, axis: int) -> Array:
    def fill(out: Array, y: Array, grad: Array) -> None:
        np.subtract(grad, row_dots(grad, y)[..., None], out=out)
        out *= y

    return _along(axis, fill, y, grad)


@overrides(reference.log_softmax)
def log_softmax(k: Context, x: Array, axis: int) -> Array:
    def fill(out: Array, x: Array) -> None:
        np.subtract(x, x.max(axis=-1, keepdims=True), out=out)
        # The largest term is 1. It stays out of the sum, or tiny others would be lost beside it.
        terms, top = np.exp(out), (out == 0).astype(out.dtype)
        terms -= top
        out -= np.log1p(row_sums(terms) + (row_sums(top) - 1))[..., None]

    return _along(axis, fill, x)


@overrides(reference.log_softmax_backward)
def log_softmax_backward(k: Context, grad: Array, y: Array, axis: int) -> Array:
    def fill(out: Array, y: Array, grad: Array) -> None:
        np.exp(y, out=out)
        out *= -row_sums(grad)[..., None]
        out += grad

    return _along(axis, fill, y, grad)


@overrides(reference.masked_softmax)
def masked_softmax(k: Context, scores: Array, mask: Array | None, first_row: int | None) -> Array:
    """It declines unless the scores are moderate, so that no row needs its maximum."""
    if not scores.size:
        return NotImplemented
    weights = scores.copy()
    reference.hide(k, weights, mask, first_row)
    totals = row_sums(np.exp(weights, weights))
    if not are_safe(totals):
        return NotImplemented
    weights /= totals[..., None]
    return weights

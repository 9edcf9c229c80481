"""Softmax and its logarithm."""

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, kernel


@kernel
def softmax(k: Context, x: Array, axis: int) -> Array:
    if not x.size:
        return k.xp.empty_like(x)
    terms = k.xp.exp(x - x.max(axis, keepdims=True))
    return terms / terms.sum(axis, keepdims=True)


@kernel
def softmax_backward(k: Context, grad: Array, y: Array, axis: int) -> Array:
    return (grad - (grad * y).sum(axis, keepdims=True)) * y


@kernel
def log_softmax(k: Context, x: Array, axis: int) -> Array:
    if not x.size:
        return k.xp.empty_like(x)
    shifted = x - x.max(axis, keepdims=True)
    # The largest term is 1. It stays out of the sum, or tiny others would be lost beside it.
    top = (shifted == 0).astype(x.dtype)
    others = (k.xp.exp(shifted) - top).sum(axis, keepdims=True)
    return shifted - k.xp.log1p(others + (top.sum(axis, keepdims=True) - 1))


@kernel
def log_softmax_backward(k: Context, grad: Array, y: Array, axis: int) -> Array:
    return grad - k.xp.exp(y) * grad.sum(axis, keepdims=True)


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
    return shifted_softmax(k, scores, mask, first_row)


def shifted_softmax(k: Context, scores: Array, mask: Array | None, first_row: int | None) -> Array:
    """`masked_softmax` for scores of any size: each row's maximum is subtracted first."""
    xp = k.xp
    if not scores.size:
        return xp.empty_like(scores)
    weights = scores.copy()
    hide(k, weights, mask, first_row)
    limits = np.finfo(weights.dtype)
    weights -= xp.maximum(weights.max(axis=-1, keepdims=True), limits.min)
    xp.exp(weights, out=weights)
    weights /= xp.maximum(weights.sum(axis=-1, keepdims=True), limits.tiny)
    return weights

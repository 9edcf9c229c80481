"""Losses in cache-sized pieces, and a short route to cross-entropy and its gradient."""

from typing import Any

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.reference import losses
from mindlayers.compat.reference.losses import FORMULAS, label_weights
from mindlayers.compat.tuned.chunks import CHUNK, each, in_chunks, row_runs
from mindlayers.compat.tuned.overrides.registry import overrides
from mindlayers.compat.tuned.quick import greatest, least, quick_numpy
from mindlayers.compat.tuned.rows import row_sums

_LONGEST_ODDS = 1e15  # a gradient divided by more might underflow


@overrides(losses.pointwise_loss)
def pointwise_loss(k: Context, name: str, settings: tuple[float, ...], *arrays: Array) -> Array:
    loss = FORMULAS[name][0]
    return in_chunks(lambda *parts: loss(quick_numpy, *parts, *settings), *arrays)


@overrides(losses.pointwise_loss_backward)
def pointwise_loss_backward(
    k: Context, grad: Array, position: int, name: str, settings: tuple[float, ...], *arrays: Array
) -> Array:
    slope = FORMULAS[name][1 + position]

    def gradient(*parts: Array) -> Array:
        return slope(quick_numpy, *parts[:-1], *settings) * parts[-1]

    return in_chunks(gradient, *arrays, grad)


@overrides(losses.class_rows)
def class_rows(k: Context, x: Array) -> Array:
    """Each class stays contiguous, as NumPy is slow along many short rows."""
    return x.swapaxes(0, 1).reshape(x.shape[1], -1).T


@overrides(losses.cross_entropy_with_odds)
def cross_entropy_with_odds(
    k: Context,
    logits: Array,
    labels: Array,
    weight: Array | None,
    ignore_index: int,
    smoothing: float,
) -> Any:
    """Sums the other classes' odds against the label, which needs no row's maximum.

    It declines where those odds are too long.
    """
    if smoothing or not logits.size:
        return NotImplemented
    logits = widen(logits)
    all_count = ignore_index < 0 <= least(labels)
    classes = labels if all_count else labels * (labels != ignore_index)
    if logits.size <= CHUNK and logits.flags.c_contiguous:
        odds, totals = _odds_of_few_rows(logits, classes)
    else:
        odds, totals = _odds_in_runs(logits, classes, k.taped)
    if not greatest(totals) < _LONGEST_ODDS:
        return NotImplemented
    if all_count and weight is None:
        return np.log1p(totals), (odds, np.reciprocal(totals + 1))
    gains = label_weights(k, labels, weight, ignore_index, logits.dtype)
    return np.log1p(totals) * gains, (odds, gains / (totals + 1))


def _odds_in_runs(logits: Array, classes: Array, keep: bool) -> tuple[Array, Array]:
    """The odds, if they are kept, and each row's total. Its negative replaces the label's odds."""
    totals = np.empty(len(logits), logits.dtype)
    kept_odds = np.empty_like(logits) if keep else None

    def fill(run: slice) -> None:
        rows = logits[run]
        own = np.arange(len(rows)), classes[run]
        odds = np.subtract(rows, rows[own][:, None], None if kept_odds is None else kept_odds[run])
        np.exp(odds, out=odds)
        odds[own] -= 1  # which leaves NaN if the label's logit is infinite
        totals[run] = row_sums(odds)
        odds[own] = -totals[run]

    each(fill, row_runs(*logits.shape))
    return kept_odds, totals


def _odds_of_few_rows(logits: Array, classes: Array) -> tuple[Array, Array]:
    """The same for a small contiguous array, with one flat index, which NumPy reads sooner."""
    own = np.arange(0, logits.size, logits.shape[1]) + classes.astype(np.intp, copy=False)
    picked = logits.take(own)
    odds = logits - picked[:, None]
    flat = np.exp(odds, odds).ravel()
    flat[own] = picked - picked  # which is NaN if the label's logit is infinite
    totals = row_sums(odds)
    flat[own] = -totals
    return odds, totals

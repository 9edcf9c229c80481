"""The metric "accuracy", which is counted batch by batch on the device."""

from typing import Any

import numpy as np

from mindlayers._backends import current_backend
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import widen
from mindlayers.training._classes import Classes


class Accuracy:
    """The share of labels that are among the `top` best scores, or on the right side of a cut."""

    def __init__(self, top: int, classes: Classes) -> None:
        self._top, self._classes = top, classes

    def __call__(self, outputs: Tensor, targets: Tensor, given: Array) -> tuple[Array, Any]:
        """How many answers are right, which is NaN if one is, and how many count."""
        backend, classes = current_backend(), self._classes
        xp, scores, labels = backend.xp, widen(outputs._on(backend)), targets._on(backend)
        if classes.cut is not None:
            right = (scores.reshape(labels.shape) > classes.cut) == classes.are_yes(labels)
            return xp.where(xp.isnan(scores).any(), np.nan, right.sum()), labels.size
        scores = scores if classes.axis == 1 else xp.moveaxis(scores, -1, 1)
        if labels.ndim == scores.ndim:
            labels = classes.numbers_of(xp, labels)
            counted = (labels >= 0).sum()
        else:
            kept = classes.count(given, scores.shape[1])
            counted, labels = int(kept.sum()), labels.astype(np.int64)
            if counted < kept.size:
                labels = xp.where(backend.adopt(kept), labels, -1)
        unknown = (xp.isnan(scores.max(axis=1)) & (labels >= 0)).any()
        return xp.where(unknown, np.nan, self._hits(xp, scores, labels).sum()), counted

    def _hits(self, xp: Any, scores: Array, labels: Array) -> Array:
        if self._top == 1:
            return scores.argmax(axis=1) == labels
        classes = xp.arange(scores.shape[1]).reshape((-1,) + (1,) * (scores.ndim - 2))
        labels = labels[:, None]
        own = xp.where(classes == labels, scores, -np.inf).max(axis=1, keepdims=True)
        ahead = (scores > own) | ((scores == own) & (classes < labels))  # as argmax breaks ties
        return (ahead.sum(axis=1, keepdims=True) < self._top) & (labels >= 0)

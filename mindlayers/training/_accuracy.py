"""The metric "accuracy", which is counted batch by batch on the device."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from mindlayers._backends import current_backend
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array
from mindlayers._errors import SettingError
from mindlayers.compat.kernel import widen
from mindlayers.training._classes import Classes, Evidence


class Counting(NamedTuple):
    """Which accuracy is asked for. `whole_rows` is None unless its name says how to count."""

    top: int
    whole_rows: bool | None = None


class Accuracy:
    """The share of labels that are among the `top` best scores, or on the right side of a cut.

    With `whole_rows`, a row of several yes-or-no labels is right only if they all are.
    """

    def __init__(self, name: str, kind: Counting, evidence: Evidence) -> None:
        self._top, self._classes = kind.top, Classes(name, evidence, kind.top > 1)
        shape, has_cut = evidence.outputs.shape, self._classes.cut is not None
        self._shape = shape
        if kind.whole_rows is False and not has_cut:
            raise SettingError(
                f"{name}: binary_accuracy is for yes-or-no outputs, but these are classes that "
                'exclude one another. Use "accuracy"'
            )
        is_multilabel = has_cut and len(shape) == 2 and shape[1] > 1
        self.whole_rows = is_multilabel if kind.whole_rows is None else kind.whole_rows and has_cut

    def __call__(self, outputs: Tensor, targets: Tensor, given: Array) -> tuple[Array, Any]:
        """How many answers are right, which is NaN if one is, and how many count."""
        backend, classes = current_backend(), self._classes
        xp, scores, labels = backend.xp, widen(outputs._on(backend)), targets._on(backend)
        if classes.cut is not None:
            right = (scores.reshape(labels.shape) > classes.cut) == classes.are_yes(labels)
            if self.whole_rows:
                right = right.reshape(len(right), -1).all(axis=1)
            return xp.where(xp.isnan(scores).any(), np.nan, right.sum()), right.size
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

    def replay_key(self, given: Array) -> Hashable:
        """All that a call takes from the host. None if it takes which labels are ignored."""
        classes = self._classes
        if classes.cut is None and given.ndim != len(self._shape):
            width = self._shape[classes.axis]
            if not isinstance(given, np.ndarray) or not classes.count(given, width).all():
                return None
        axis = classes.axis if classes.cut is None else None
        return self._top, self.whole_rows, classes.cut, axis, classes._lowest_label

    def _hits(self, xp: Any, scores: Array, labels: Array) -> Array:
        if self._top == 1:
            return scores.argmax(axis=1) == labels
        classes = xp.arange(scores.shape[1]).reshape((-1,) + (1,) * (scores.ndim - 2))
        labels = labels[:, None]
        own = xp.where(classes == labels, scores, -np.inf).max(axis=1, keepdims=True)
        ahead = (scores > own) | ((scores == own) & (classes < labels))  # as argmax breaks ties
        return (ahead.sum(axis=1, keepdims=True) < self._top) & (labels >= 0)

"""The metric "accuracy", which has to find out from the loss what the model's scores mean."""

import math
from typing import Any

import numpy as np

from mindlayers._backends import IndexRange, current_backend
from mindlayers._core.symbolic import spec_of
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array
from mindlayers._errors import InputError, SettingError
from mindlayers._layer.layer import Layer
from mindlayers.compat.kernel import widen
from mindlayers.training._readings import OVER_CLASSES, OVER_SINGLE_LOGITS, PROBABILITIES, Use

_INSTEAD = "use a layer of your own as the metric"


class _Labels(IndexRange):
    """Checks flags that mark bad labels, as a GPU can without a pause."""

    def error(self, found: int) -> InputError:
        return InputError(f"accuracy: expected {self.what}, found others; {_INSTEAD}")

    @classmethod
    def refuse(cls, bad: Array, expected: str) -> None:
        current_backend().check_indices(bad.reshape(-1).astype("int8"), cls(expected, 0, 1))


def _doubled(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (2 * shape[0], *shape[1:])


class Accuracy:
    """The share of labels that are among the `top` best scores, or on the right side of a cut.

    It is built from a few rows, the ops by which the loss reads them, and the model's last op.
    """

    def __init__(
        self,
        top: int,
        loss: Layer,
        is_own: bool,
        trial: tuple[Any, Any],
        uses: list[Use],
        activation: str | None,
    ) -> None:
        outputs, targets = trial
        if not isinstance(outputs, Tensor) or not isinstance(targets, Tensor):
            raise InputError(f"accuracy: expected one output and one target; {_INSTEAD}")
        self._top, self._loss, self._is_own = top, loss, is_own
        self._trial: tuple[Any, Any] = spec_of(outputs), spec_of(targets)
        declared = [getattr(loss, "ignore_index", None)]
        declared += [use.settings.get("ignore_index") for use in uses]
        self._ignored = {label for label in declared if isinstance(label, int)}
        self._cut: float | None = None
        self._lowest_label = 0
        ops = {use.op for use in uses}
        if top == 1 and outputs.size == targets.size and self._scores_stand_alone(ops, activation):
            self._cut = self._find_cut(ops, activation)
            if self._cut == 0 and self._loss_at(-1, -1) < self._loss_at(1, -1):
                self._lowest_label = -1  # as a hinge loss takes them
        else:
            self._axis = self._find_class_axis()
            if is_own and targets.ndim < outputs.ndim:
                classes = outputs.shape[self._axis]
                usual = {-100, -1, 0, 1, classes - 1, classes, 255}
                self._ignored.update(filter(self._is_masked, usual - self._ignored))

    def _loss_at(self, scores: Any, labels: Any) -> float:
        """The loss for made-up scores and labels, on twice the trial's rows. NaN if it fails."""
        try:
            given = (
                Tensor(np.broadcast_to(values, _doubled(spec.shape)), spec.dtype)
                for values, spec in zip((scores, labels), self._trial)
            )
            return float(self._loss(*given))
        except Exception:  # a user's loss may raise anything for values that it does not take
            return math.nan

    def _made_up_scores(self) -> Array:
        """Values that pass for logits and for probabilities."""
        shape = _doubled(self._trial[0].shape)
        return 0.3 + np.sin(np.arange(math.prod(shape))).reshape(shape) / 10

    def _is_masked(self, label: int) -> bool:
        """Whether the loss stays the same when the scores of a row with this label change."""
        scores, labels = self._made_up_scores(), np.full(_doubled(self._trial[1].shape), label)
        labels[0], changed = label == 0, scores.copy()
        changed[1:] = 0.9 - 2 * scores[1:]
        return self._loss_at(scores, labels) == self._loss_at(changed, labels)

    def _takes_margins(self) -> bool:
        """Whether the loss treats scores as unbounded, with zero between the two answers."""
        far, wrong, unsure, right, surer = (self._loss_at(z, 1) for z in (-3, -1, 0, 1, 1.2))
        return far > wrong > unsure > right >= surer

    def _is_blind_to_shifts(self, axis: int) -> bool:
        """Whether the loss stays the same when all scores along an axis rise alike."""
        scores = self._made_up_scores()
        is_dense = self._trial[0].shape == self._trial[1].shape
        labels = scores / scores.sum(axis, keepdims=True) if is_dense else scores.argmax(axis)
        shifted = scores + 2 * np.cos(scores.take([0], axis) * 90)
        before, after = self._loss_at(scores, labels), self._loss_at(shifted, labels)
        return math.isclose(before, after, rel_tol=2e-3)

    def _scores_stand_alone(self, ops: set[str], activation: str | None) -> bool:
        """Whether each score answers yes or no, and does not compete with other classes."""
        shape = self._trial[0].shape
        if ops & OVER_CLASSES or activation in ("softmax", "log_softmax"):
            return "binary_cross_entropy" in ops
        if len(shape) < 2 or 1 in (shape[1], shape[-1]):
            return True
        if ops & {*OVER_SINGLE_LOGITS, "binary_cross_entropy"}:
            return True
        return self._is_own and (activation in PROBABILITIES or self._takes_margins())

    def _find_cut(self, ops: set[str], activation: str | None) -> float:
        if activation in PROBABILITIES or "binary_cross_entropy" in ops:
            return 0.5
        if ops & OVER_SINGLE_LOGITS or self._takes_margins():
            return 0.0
        at = self._loss_at
        if at(0.9, 1) < at(0.5, 1) and at(0.1, 0) < at(0.5, 0) and not at(-0.5, 0) < at(0, 0):
            return 0.5
        raise SettingError(
            f"accuracy: cannot tell whether {self._loss._describe()} takes logits or "
            f"probabilities; {_INSTEAD}"
        )

    def _find_class_axis(self) -> int:
        shape, targets = self._trial[0].shape, self._trial[1]
        is_dense = targets.shape == shape
        axes = [
            axis
            for axis in sorted({1, len(shape) - 1} if len(shape) > 1 else ())
            if is_dense or targets.shape == shape[:axis] + shape[axis + 1 :]
        ]
        if not axes or not (is_dense or "float" not in targets.dtype):
            raise InputError(
                f"accuracy: expected integer labels for scores of shape {shape}, "
                f"found {targets.dtype} of shape {targets.shape}"
            )
        if self._is_own and len(axes) > 1:
            axes = list(filter(self._is_blind_to_shifts, axes))
            if len(axes) != 1:
                raise SettingError(
                    f"accuracy: cannot tell which axis of shape {shape} holds the classes; "
                    + _INSTEAD
                )
        return axes[0]

    def __call__(self, outputs: Tensor, targets: Tensor, given: Array) -> tuple[Array, Any]:
        """How many answers are right, which is NaN if one is, and how many count."""
        backend = current_backend()
        xp, scores, labels = backend.xp, widen(outputs._on(backend)), targets._on(backend)
        if self._cut is not None:
            scores, counted = scores.reshape(labels.shape), labels.size
            known = ((labels >= 0) & (labels <= 1)) | (labels == self._lowest_label)
            _Labels.refuse(~known, "labels from 0 to 1")
            right = (scores > self._cut) == (labels > 0.5)
            return xp.where(xp.isnan(scores).any(), np.nan, right.sum()), counted
        scores = scores if self._axis == 1 else xp.moveaxis(scores, -1, 1)
        if labels.ndim == scores.ndim:
            bad = (~((labels >= 0) & (labels <= 1))).any(self._axis)
            bad |= (labels == 1).sum(self._axis) > 1
            _Labels.refuse(bad, "targets that are one-hot or probabilities")
            labels = xp.where((labels > 0).any(self._axis), labels.argmax(self._axis), -1)
            counted = (labels >= 0).sum()
        else:
            kept = np.full(given.shape, True)
            for ignored in self._ignored:
                kept &= given != ignored
            if self._is_own:
                _Labels.refuse(
                    kept & ((given < 0) | (given >= scores.shape[1])),
                    f"labels from 0 to {scores.shape[1] - 1}, or the loss's ignore_index",
                )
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

"""Finds out from the loss what a classifier's scores mean, for the metrics that count classes."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mindlayers._backends import IndexRange, current_backend
from mindlayers._core.symbolic import spec_of
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array
from mindlayers._errors import InputError, SettingError
from mindlayers._layer.layer import Layer
from mindlayers.training._formulas import Answers
from mindlayers.training._readings import OVER_CLASSES, OVER_SINGLE_LOGITS, PROBABILITIES, Use
from mindlayers.training._weighting import is_own

_INSTEAD = "use a function of your own as the metric"


class _Labels(IndexRange):
    """Checks flags that mark bad labels, as a GPU can without a pause."""

    def error(self, found: int) -> InputError:
        return InputError(f"{self.what}, found others; {_INSTEAD}")


class Evidence(NamedTuple):
    """What shows the meaning of one output: the loss that reads it, and the op that makes it."""

    loss: Layer
    loss_with: Callable[[Tensor, Tensor], Tensor]  # for other scores and labels, on twice the rows
    outputs: Tensor
    targets: Tensor
    uses: list[Use]
    activation: str | None


def _doubled(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (2 * shape[0], *shape[1:])


class Classes:
    """How scores stand for classes: each says yes above a `cut`, or they compete along an `axis`.

    `name` is that of the metric, for errors. With `compete`, there is never a cut.
    """

    def __init__(self, name: str, evidence: Evidence, compete: bool = False) -> None:
        loss, self._loss_with, outputs, targets, uses, activation = evidence
        self._name, self._loss, self.is_own = name, loss, is_own(loss)
        self._trial: tuple[Any, Any] = spec_of(outputs), spec_of(targets)
        declared = [getattr(loss, "ignore_index", None)]
        declared += [use.settings.get("ignore_index") for use in uses]
        self._ignored = {label for label in declared if isinstance(label, int)}
        self.cut: float | None = None
        self._lowest_label = 0
        ops = {use.op for use in uses}
        if (
            not compete
            and outputs.size == targets.size
            and self._scores_stand_alone(ops, activation)
        ):
            self.cut = self._find_cut(ops, activation)
            if self.cut == 0 and self._loss_at(-1, -1) < self._loss_at(1, -1):
                self._lowest_label = -1  # as a hinge loss takes them
            self._are_logits = self.cut == 0
        else:
            self.axis = self._find_class_axis()
            self._are_logits = activation not in PROBABILITIES and (
                bool(ops & {*OVER_CLASSES, "nll_loss", "kl_div"})
                or activation == "log_softmax"
                or self._is_blind_to_shifts(self.axis)
            )
            if self.is_own and targets.ndim < outputs.ndim:
                classes = outputs.shape[self.axis]
                usual = {-100, -1, 0, 1, classes - 1, classes, 255}
                self._ignored.update(filter(self._is_masked, usual - self._ignored))
        del self._loss_with  # it holds the trial's tensors

    def _loss_at(self, scores: Any, labels: Any) -> float:
        """The loss for made-up scores and labels, on twice the trial's rows. NaN if it fails."""
        try:
            given = (
                Tensor(np.broadcast_to(values, _doubled(spec.shape)), spec.dtype)
                for values, spec in zip((scores, labels), self._trial)
            )
            return float(self._loss_with(*given))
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
        return self.is_own and (activation in PROBABILITIES or self._takes_margins())

    def _find_cut(self, ops: set[str], activation: str | None) -> float:
        if activation in PROBABILITIES or "binary_cross_entropy" in ops:
            return 0.5
        if ops & OVER_SINGLE_LOGITS or self._takes_margins():
            return 0.0
        at = self._loss_at
        if at(0.9, 1) < at(0.5, 1) and at(0.1, 0) < at(0.5, 0) and not at(-0.5, 0) < at(0, 0):
            return 0.5
        raise SettingError(
            f"{self._name}: cannot tell whether {self._loss._describe()} takes logits or "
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
                f"{self._name}: expected integer labels for scores of shape {shape}, "
                f"found {targets.dtype} of shape {targets.shape}"
            )
        if self.is_own and len(axes) > 1:
            axes = list(filter(self._is_blind_to_shifts, axes))
            if len(axes) != 1:
                raise SettingError(
                    f"{self._name}: cannot tell which axis of shape {shape} holds the classes; "
                    + _INSTEAD
                )
        return axes[0]

    def _refuse(self, bad: Array, expected: str) -> None:
        flags = _Labels(f"{self._name}: expected {expected}", 0, 1)
        current_backend().check_indices(bad.reshape(-1).astype("int8"), flags)

    def are_yes(self, labels: Array) -> Array:
        """For scores with a cut: which labels say yes."""
        known = ((labels >= 0) & (labels <= 1)) | (labels == self._lowest_label)
        self._refuse(~known, "labels from 0 to 1")
        return labels > 0.5

    def numbers_of(self, xp: Any, dense: Array) -> Array:
        """The class that each one-hot target stands for, or -1 where it is all zeros."""
        bad = (~((dense >= 0) & (dense <= 1))).any(self.axis)
        bad |= (dense == 1).sum(self.axis) > 1
        self._refuse(bad, "targets that are one-hot or probabilities")
        return xp.where((dense > 0).any(self.axis), dense.argmax(self.axis), -1)

    def count(self, labels: Array, classes: int) -> Array:
        """Which of these class numbers, on the host, the loss does not ignore."""
        kept = np.full(labels.shape, True)
        for ignored in self._ignored:
            kept &= labels != ignored
        if self.is_own:
            self._refuse(
                kept & ((labels < 0) | (labels >= classes)),
                f"labels from 0 to {classes - 1}, or the loss's ignore_index",
            )
        return kept

    def check_labels_are_clear(self) -> None:
        """Refuse yes-or-no scores of which several axes might hold the labels."""
        shape = self._trial[0].shape
        if self.cut is not None and len(shape) > 2 and 1 not in (shape[1], shape[-1]):
            raise InputError(
                f"{self._name}: cannot tell which axis of shape {shape} holds the labels. Give "
                f"outputs of shape (rows, labels), or (rows, 1, ...) for one label; or {_INSTEAD}"
            )

    def counted_rows(self, scores: Array, labels: Array) -> tuple[Array, Array]:
        """A batch on the host as a row of scores for each label that counts, and those labels."""
        if self.cut is not None:
            shape = scores.shape if scores.ndim == 2 and scores.shape[1] > 1 else (-1,)
            return scores.reshape(shape), self.are_yes(labels).reshape(shape).astype(np.int64)
        if labels.ndim == scores.ndim:
            kept = (labels := self.numbers_of(np, labels)) >= 0
        else:
            kept = self.count(labels, scores.shape[self.axis])
        return np.moveaxis(scores, self.axis, -1)[kept], labels[kept].astype(np.int64)

    def answers(self, scores: Array, labels: Array) -> Answers:
        """What the rows from `counted_rows` say."""
        scores = scores.astype(np.float64)
        if self.cut is not None:
            predicted = (scores > self.cut).astype(np.int64)
        else:
            predicted = scores.argmax(1)
            if scores.shape[1] == 2:
                scores = scores[:, 1] - scores[:, 0] if self._are_logits else scores[:, 1]
            elif self._are_logits:
                powers = np.exp(scores - scores.max(1, keepdims=True))
                shares = powers / powers.sum(1, keepdims=True)
                return Answers(labels, predicted, shares, shares)
        probabilities = 1 / (1 + np.exp(-scores)) if self._are_logits else scores
        return Answers(labels, predicted, probabilities, scores)

"""Loss layers, called as `loss(input, target)`.

A mean or a sum is at least float32, and the mean of an empty batch is zero.
"""

from typing import Any, TypeAlias

import numpy as np

from mindlayers import ops
from mindlayers._core.tensor import Constant, Tensor
from mindlayers._errors import SettingError
from mindlayers._layer.layer import Layer
from mindlayers._module.fields import OrArray
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.losses import label_weights
from mindlayers.ops._activations import Positive
from mindlayers.ops._losses import BatchReduction, Reduction
from mindlayers.serialization.fields import Count, Probability

__all__ = [
    "BCELoss",
    "BCEWithLogitsLoss",
    "CTCLoss",
    "CrossEntropyLoss",
    "HuberLoss",
    "KLDivLoss",
    "L1Loss",
    "MSELoss",
    "NLLLoss",
]

_Host: TypeAlias = np.ndarray[Any, Any]
_Weights: TypeAlias = OrArray[np.ndarray[Any, Any] | tuple[float, ...] | float | None]


class _Loss(Layer):
    def validate(self) -> None:
        for name in self._fields.keys() & {"weight", "pos_weight"}:
            if np.iscomplexobj(getattr(self, name)):
                raise SettingError(f"{name}: expected real numbers, found complex ones")

    def _mean_weight(self, target: _Host) -> float:
        """What a mean over these samples is divided by, up to a factor common to all samples.

        Weighted by it, the means of the parts of a batch combine into the mean of the whole.
        """
        return len(target)

    def _weights(self, field: str) -> Tensor | None:
        """A field of numbers as a tensor, which then stays on the device."""
        values = getattr(self, field)
        if values is not None and field not in self._cache:
            self._cache[field] = Constant(values, "float64")
        return self._cache.get(field)


class MSELoss(_Loss, type="MSELoss"):
    """The mean squared error, `(input - target) ** 2`. Both arrays must have the same shape.

    >>> MSELoss()([1.0, 2.0], [1.0, 4.0]).item()
    2.0
    """

    reduction: Reduction = "mean"

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return ops.mse_loss(input, target, self.reduction)


class L1Loss(_Loss, type="L1Loss"):
    """The mean absolute error, `abs(input - target)`. Both arrays must have the same shape."""

    reduction: Reduction = "mean"

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return ops.l1_loss(input, target, self.reduction)


class HuberLoss(_Loss, type="HuberLoss"):
    """Half the squared error where the error is at most `delta`, and linear in it beyond that."""

    reduction: Reduction = "mean"
    delta: Positive = 1.0

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return ops.huber_loss(input, target, self.reduction, self.delta)


class BCELoss(_Loss, type="BCELoss"):
    """The binary cross-entropy, for an `input` of probabilities and targets from 0 to 1.

    It is `-weight * (target * log(input) + (1 - target) * log(1 - input))`.
    """

    weight: _Weights = None
    reduction: Reduction = "mean"

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return ops.binary_cross_entropy(input, target, self._weights("weight"), self.reduction)


class BCEWithLogitsLoss(_Loss, type="BCEWithLogitsLoss"):
    """`BCELoss` of `sigmoid(input)`, which stays accurate for very large or small logits.

    `pos_weight` multiplies the loss of the positive targets.
    """

    weight: _Weights = None
    reduction: Reduction = "mean"
    pos_weight: _Weights = None

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return ops.binary_cross_entropy_with_logits(
            input, target, self._weights("weight"), self.reduction, self._weights("pos_weight")
        )


class KLDivLoss(_Loss, type="KLDivLoss"):
    """`target * (log(target) - input)`, for an `input` of log-probabilities.

    Use `reduction="batchmean"` for the Kullback-Leibler divergence as mathematics defines it. That
    divides the sum by the batch size, while `"mean"` divides by the number of elements.
    """

    reduction: BatchReduction = "mean"
    log_target: bool = False

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return ops.kl_div(input, target, self.reduction, self.log_target)


class _ClassLoss(_Loss):
    weight: _Weights = None
    ignore_index: int = -100
    reduction: Reduction = "mean"

    def validate(self) -> None:
        super().validate()
        if self.weight is not None and np.ndim(self.weight) != 1:
            raise SettingError(
                f"weight: expected one number for each class, found shape {np.shape(self.weight)}"
            )

    def _mean_weight(self, target: _Host) -> float:
        if target.dtype.kind not in "iu":
            return len(target)
        if self.weight is None:
            return float(np.count_nonzero(target != self.ignore_index))
        weight = np.asarray(self.weight, np.float64)
        # A label out of range is left for the loss itself to report.
        target = target[(target >= 0) & (target < len(weight))]
        return float(label_weights(Context(), target, weight, self.ignore_index, "float64").sum())


class NLLLoss(_ClassLoss, type="NLLLoss"):
    """`CrossEntropyLoss` for inputs that are log-probabilities already."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return ops.nll_loss(
            input, target, self._weights("weight"), self.ignore_index, self.reduction
        )


class CrossEntropyLoss(_ClassLoss, type="CrossEntropyLoss"):
    """The usual loss for classification, for logits of shape `(batch, classes, ...)`.

    It is `-weight[label] * log_softmax(logits)[label]`, so the model needs no softmax.

    The labels are integers of shape `(batch, ...)`, or probabilities of the logits' shape. Labels
    equal to `ignore_index` are left out. The mean divides by the total weight of the other labels,
    which is their number if there is no `weight`.

    >>> round(CrossEntropyLoss()([[0.0, 0.0]], [1]).item(), 4)
    0.6931
    """

    label_smoothing: Probability = 0.0

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        weight = self._weights("weight")
        return ops.cross_entropy(
            input, target, weight, self.ignore_index, self.reduction, self.label_smoothing
        )


class CTCLoss(_Loss, type="CTCLoss"):
    """The loss for labels that are not aligned with the steps, as in speech. See `ops.ctc_loss`.

    It takes `(batch, steps, classes)` logits, and `(batch, labels)` targets in which `blank` and
    negative numbers are padding.

    >>> round(CTCLoss()([[[0.0, 0.0], [0.0, 0.0]]], [[1]]).item(), 4)
    0.2877
    """

    blank: Count = 0
    reduction: Reduction = "mean"
    zero_infinity: bool = False

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        input_lengths: Tensor | None = None,
        target_lengths: Tensor | None = None,
    ) -> Tensor:
        settings = self.blank, self.reduction, self.zero_infinity
        return ops.ctc_loss(input, target, input_lengths, target_lengths, *settings)

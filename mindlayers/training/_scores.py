"""The loss and the metrics of a batch, as totals that add up over batches and processes."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from mindlayers import layers
from mindlayers._backends import HOST, current_backend
from mindlayers._core import scope
from mindlayers._core.layer import Layer
from mindlayers._core.structure import map_leaves
from mindlayers._core.tensor import Tensor, as_tensor
from mindlayers._dtypes import FLOATS, Array
from mindlayers._errors import InputError, SettingError
from mindlayers.compat.kernel import widen

Metrics: TypeAlias = Sequence[str] | Mapping[str, str | Layer]
# From outputs, targets as tensors and as given, and the number of rows, to a total and its divisor.
Measure: TypeAlias = Callable[[Any, Any, Any, int], tuple[Array, float]]

_RESERVED = ("epoch", "step", "lr", "loss")


class Scorer:
    """Totals are a float64 vector on the device: a total and a weight for each of `names`."""

    def __init__(self, loss: Layer, metrics: Metrics) -> None:
        self.loss = loss
        self.sums = getattr(loss, "reduction", None) == "sum"
        named = metrics if isinstance(metrics, Mapping) else {name: name for name in metrics}
        for name in named:
            if name in _RESERVED or name.startswith("val_"):
                raise SettingError(f"metrics: the history uses the name {name!r} itself")
        self.names = ["loss", *named]
        self._measures = [_measure(metric, loss) for metric in named.values()]

    def weight(self, targets: Any, rows: int) -> float:
        return _weight(self.loss, targets, rows)

    def loss_of(self, outputs: Any, targets: Any) -> Tensor:
        return _scalar(self.loss, outputs, targets)

    def zeros(self) -> Array:
        return current_backend().xp.zeros(2 * len(self.names), np.float64)

    def score(self, outputs: Any, targets: Any, rows: int, weight: float) -> tuple[Tensor, Array]:
        """The loss, which a tape may be recording, and the totals."""
        tensors = map_leaves(as_tensor, targets)  # so that each is uploaded once
        loss, totals = self.loss_of(outputs, tensors), self.zeros()
        totals[0], totals[1] = _total(self.loss, loss, weight), weight
        if self._measures:
            with scope.using(scope.tape, None), np.errstate(all="ignore"):
                for place, measure in enumerate(self._measures, 1):
                    found = measure(outputs, tensors, targets, rows)
                    totals[2 * place], totals[2 * place + 1] = found
        return loss, totals

    def totals(self, outputs: Any, targets: Any, rows: int) -> Array:
        return self.score(outputs, targets, rows, self.weight(targets, rows))[1]

    def means(self, totals: Sequence[float]) -> dict[str, float]:
        pairs = zip(self.names, totals[::2], totals[1::2])
        return {name: total / weight if weight else 0.0 for name, total, weight in pairs}


def _weight(layer: Layer, targets: Any, rows: int) -> float:
    """What a batch counts for in a mean: its rows, or the weights of the labels that count."""
    weigh = getattr(layer, "_mean_weight", None)
    summed = getattr(layer, "reduction", None) == "sum"
    return float(
        rows if weigh is None or summed or not hasattr(targets, "dtype") else weigh(targets)
    )


def _total(layer: Layer, value: Tensor, weight: float) -> Array:
    backend = current_backend()
    array = value._on(backend)
    total = array.item() if backend is HOST else array.reshape(()).astype(np.float64)
    return total if getattr(layer, "reduction", None) == "sum" else total * weight


def _scalar(layer: Layer, outputs: Any, targets: Any) -> Tensor:
    value = layer(outputs, targets)
    if not isinstance(value, Tensor) or value.size != 1 or value.dtype not in FLOATS:
        found = type(value).__name__
        if isinstance(value, Tensor):
            found = f"{value.dtype} of shape {value.shape}"
        raise InputError(f"expected {layer._describe()} to give one float, found {found}")
    return value


def _measure(metric: str | Layer, loss: Layer) -> Measure:
    if metric in ("mae", "mse"):
        metric = layers.L1Loss() if metric == "mae" else layers.MSELoss()
    if isinstance(metric, Layer):
        return partial(_by_layer, metric)
    top = re.fullmatch(r"(?:top([1-9][0-9]{0,5})_)?accuracy", metric)
    if top is None:
        raise SettingError(
            "metrics: expected 'accuracy', 'top5_accuracy' (or any other number), 'mae', 'mse' "
            f"or a layer, found {metric!r:.60}"
        )
    return partial(_accuracy, loss, int(top[1] or 1))


def _by_layer(
    layer: Layer, outputs: Any, targets: Any, given: Any, rows: int
) -> tuple[Array, float]:
    weight = _weight(layer, given, rows)
    return _total(layer, _scalar(layer, outputs, targets), weight), weight


def _accuracy(
    loss: Layer, top: int, outputs: Any, targets: Any, given: Any, rows: int
) -> tuple[Array, float]:
    if not isinstance(outputs, Tensor) or not isinstance(targets, Tensor):
        raise InputError("accuracy: expected one output and one target; use a layer as the metric")
    backend = current_backend()
    xp, scores, labels = backend.xp, widen(outputs._on(backend)), targets._on(backend)
    logits = isinstance(loss, layers.BCEWithLogitsLoss)
    binary = logits or isinstance(loss, layers.BCELoss) or scores.size == rows
    if binary and scores.size == labels.size and top == 1:
        guesses = scores.reshape(labels.shape) > (0 if logits else 0.5)
        return (guesses == (labels > 0.5)).sum(), labels.size
    counted = targets.size
    if scores.ndim > 1 and labels.shape == scores.shape:
        labels = labels.argmax(axis=1)
        counted = labels.size
    elif labels.shape != scores.shape[:1] + scores.shape[2:] or labels.dtype.kind not in "iu":
        raise InputError(
            f"accuracy: expected integer labels for scores of shape {scores.shape}, "
            f"found {labels.dtype} of shape {labels.shape}"
        )
    elif (ignored := getattr(loss, "ignore_index", None)) is not None:
        counted = int((given != ignored).sum())
        labels = xp.where(labels == ignored, -1, labels.astype(np.int64))
    if top == 1:
        return (scores.argmax(axis=1) == labels).sum(), counted
    classes = xp.arange(scores.shape[1]).reshape((-1,) + (1,) * (scores.ndim - 2))
    labels = labels[:, None]
    own = xp.where(classes == labels, scores, -np.inf).max(axis=1, keepdims=True)
    # Counting those behind makes a score that is NaN a miss. Of equal ones the first is ahead.
    behind = (scores < own) | ((scores == own) & (classes >= labels))
    ahead = scores.shape[1] - behind.sum(axis=1, keepdims=True)
    return ((ahead < top) & (labels >= 0)).sum(), counted

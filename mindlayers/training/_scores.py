"""The loss and the metrics of a data set, put together from its batches.

Built-in ones are means, so the totals of batches add up. A user's layer may be anything, such as
an AUC or a root of a mean, so it is given the outputs of all the batches at once.
"""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from mindlayers import layers
from mindlayers._backends import current_backend
from mindlayers._context import scope
from mindlayers._core.tensor import Tensor, as_tensor
from mindlayers._dtypes import FLOATS, Array
from mindlayers._errors import InputError, SettingError
from mindlayers._layer.layer import Layer
from mindlayers._tree import map_leaves
from mindlayers.layers._losses import _Loss
from mindlayers.training import _readings
from mindlayers.training._accuracy import Accuracy
from mindlayers.training._rows import Piece, RowForm, merge
from mindlayers.training._targets import TargetShapes
from mindlayers.training._weighting import called, has_rows, is_own, one_number, sums

Metrics: TypeAlias = Sequence[str] | Mapping[str, str | Layer]

_RESERVED = ("epoch", "step", "lr", "loss")
MOST_KEPT = 1 << 26  # values of outputs and targets that are held at once
_MOST_COMPUTED = 1 << 28  # values in one array, when a user's layer is given the whole set


class Scorer:
    """Scores `size` rows. Totals are a float64 vector: a total and a weight for each of `names`.

    `study` must see a batch first. In `training`, the loss is the mean over the steps.
    """

    def __init__(self, loss: Layer, metrics: Metrics, size: int = 1, training: bool = False):
        self.loss, self._size, self._training = loss, size, training
        self.sums = sums(loss)
        named = metrics if isinstance(metrics, Mapping) else {name: name for name in metrics}
        for name in named:
            if name in _RESERVED or name.startswith("val_"):
                raise SettingError(f"metrics: the history uses the name {name!r} itself")
        self.names = ["loss", *named]
        self._kinds: list[Layer | int] = [loss, *map(_kind, named.values())]
        self._accuracies: dict[int, Accuracy] = {}
        self.at_once: list[int] = []  # the places of the scores that are given the whole set
        self.form: RowForm | None = None
        self._one_hot = False
        self._fitted = TargetShapes().fitted

    def rises(self, name: str) -> bool | None:
        """Whether more of a metric is better. None for a user's layer."""
        kind = self._kinds[self.names.index(name)]
        return True if isinstance(kind, int) else None if is_own(kind) else False

    def study(self, model: Layer, inputs: Any, outputs: Any, given: Any, rows: int) -> None:
        """Learn from one batch what the outputs mean, and refuse what cannot be scored rightly."""
        targets = map_leaves(as_tensor, given)
        self.form = form = RowForm(outputs, targets, rows)
        self._one_hot = getattr(outputs, "shape", 0) == getattr(targets, "shape", 1)
        activations = _readings.final_activations(model, inputs, outputs, self._training)
        piece = form.piece(outputs, targets, rows)
        uses: list[list[_readings.Use]] = []
        for place, kind in enumerate(self._kinds):
            if isinstance(kind, int):
                trial = outputs, self._fitted(self.loss, outputs, targets)
                self._accuracies[place] = Accuracy(
                    kind, self.loss, is_own(self.loss), trial, uses[0], activations[0]
                )
                continue
            value = called(kind, outputs, self._fitted(kind, outputs, targets))
            uses.append(
                _readings.uses_of_outputs(kind, outputs, self._fitted(kind, outputs, targets))
            )
            _readings.check_uses(kind, uses[-1], outputs, activations)
            is_by_row = has_rows(value, (outputs, targets)) and (rows > 1 or not place)
            if not is_own(kind) or is_by_row or (self._training and not place):
                continue
            if (obstacle := self._obstacle(kind, form, piece)) is None:
                self.at_once.append(place)
            elif place and getattr(kind, "reduction", None) not in ("mean", "sum"):
                raise self._not_at_once(place, obstacle)
        if is_own(self.loss) and form.has_rows and not self.sums:
            self.sums = self._grows_with_the_rows(form, piece, len(activations))

    def _grows_with_the_rows(self, form: RowForm, piece: Piece, output_count: int) -> bool:
        """Whether the loss is a sum, which a user's layer need not declare.

        The outputs are made up, so that the answer is the same at every stage of a run.
        """
        piece = [
            Tensor(0.3 + np.sin(np.arange(t.size)).reshape(t.shape) / 10, t.dtype)
            if place < output_count and t.dtype in FLOATS
            else t
            for place, t in enumerate(piece)
        ]
        with suppress(Exception):  # a user's loss may raise anything for values it does not take
            once, *more = (
                float(self.loss_of(*form.filled(*merge([piece] * n)))) for n in (1, 2, 3)
            )
            return once != 0 and bool(np.allclose(more, [2 * once, 3 * once], 1e-3, 0))
        return False

    def _obstacle(self, layer: Layer, form: RowForm, piece: Piece) -> str | None:
        """Why a layer cannot be given the whole set."""
        if not form.has_rows:
            return "an output does not have a row for each input"
        too_large = f"{self._size:,} rows would take too much memory"
        if form.values_per_row * self._size > MOST_KEPT:
            return too_large
        blanks = [Tensor._symbolic((self._size, *t.shape[1:]), t.dtype) for t in piece]
        outputs, targets = form.filled(blanks)
        found = _readings.traced(layer, outputs, self._fitted(layer, outputs, targets))
        sizes = [math.prod(value.spec.shape or ()) for value in found.values] if found else []
        return too_large if max(sizes, default=0) > _MOST_COMPUTED else None

    def _not_at_once(self, place: int, obstacle: str) -> SettingError:
        return SettingError(
            f"metrics: {self.names[place]!r} has to be given all rows at once, but {obstacle}. If "
            'it is a mean over rows, give its class the field reduction: str = "mean", and it is '
            "averaged over batches"
        )

    def weight(self, targets: Any, rows: int) -> float:
        return rows if self.sums else self._weight(self.loss, targets, rows)

    def _weight(self, layer: Layer, targets: Any, rows: int) -> float:
        """What a batch counts for in a mean: its rows, or the weights of the labels that count."""
        if not isinstance(layer, _Loss) or sums(layer) or not hasattr(targets, "dtype"):
            return rows
        are_labels = targets.dtype == bool and not self._one_hot
        return float(layer._mean_weight(targets.astype(np.int64) if are_labels else targets))

    def loss_of(self, outputs: Any, targets: Any, weights: Any = None) -> Tensor:
        return self._scalar(self.loss, outputs, targets, weights)

    def _scalar(self, layer: Layer, outputs: Any, targets: Any, weights: Any = None) -> Tensor:
        return one_number(layer, outputs, self._fitted(layer, outputs, targets), weights)

    def zeros(self) -> Array:
        return current_backend().xp.zeros(2 * len(self.names), np.float64)

    def score(
        self, outputs: Any, targets: Any, given: Any, rows: int, weight: float, weights: Any = None
    ) -> Array:
        """The totals of a batch. Its rows' `weights` count in the loss alone.

        `targets` are the tensors of the arrays in `given`, so that each is uploaded once.
        """
        loss = self.loss_of(outputs, targets, weights)
        return self.totals(loss, outputs, targets, given, rows, weight)

    def totals(
        self, loss: Tensor, outputs: Any, targets: Any, given: Any, rows: int, weight: float
    ) -> Array:
        """`score`, for a batch whose loss is known. Only metrics read the outputs."""
        totals = self.zeros()
        totals[0], totals[1] = _number(loss) * (1 if self.sums else weight), weight
        if len(self._kinds) > 1:
            with scope.using(scope.tape, None), np.errstate(all="ignore"):
                for place, kind in enumerate(self._kinds[1:], 1):
                    if isinstance(kind, int):
                        found = self._accuracies[place](outputs, targets, given)
                    elif place in self.at_once:
                        continue
                    else:
                        share = self._weight(kind, given, rows)
                        value = _number(self._scalar(kind, outputs, targets))
                        found = value * (1 if sums(kind) else share), share
                    totals[2 * place], totals[2 * place + 1] = found
        return totals

    def means(self, totals: Sequence[float]) -> dict[str, float]:
        """The scores that have a value so far."""
        pairs = zip(self.names, totals[::2], totals[1::2])
        return {name: total / weight for name, total, weight in pairs if weight}

    def finish(self, totals: Sequence[float], kept: list[Piece], of: str) -> dict[str, float]:
        """Every score of the set called `of`, from the totals and the kept rows of its batches."""
        totals = list(totals)
        whole = self.form.whole(kept) if self.form is not None and kept else None
        for place in self.at_once if kept else ():
            layer = self._kinds[place]
            assert isinstance(layer, Layer)
            if whole is None:
                if place:
                    raise self._not_at_once(place, "the batches' outputs differ in shape")
                continue
            rows = sum(len(piece[-1]) for piece in kept)
            is_sum = sums(layer) if place else self.sums
            total = float(self._scalar(layer, *whole)) * (1 if is_sum else rows)
            earlier = totals[2 * place : 2 * place + 2] if place else (0, 0)  # from version 1
            totals[2 * place : 2 * place + 2] = earlier[0] + total, earlier[1] + rows
        scores = self.means(totals)
        if missing := [name for name in self.names if name not in scores]:
            raise InputError(
                f"{missing[0]} has no value, as every label in {of} is ignored or has no weight"
            )
        return scores

    def undefined(self, scores: Mapping[str, float]) -> str | None:
        """The loss if it is not finite, or else a built-in metric that is NaN."""
        if not math.isfinite(scores.get("loss", 0)):
            return "loss"
        built_in = (name for name in self.names[1:] if self.rises(name) is not None)
        return next((name for name in built_in if math.isnan(scores.get(name, 0))), None)


def _number(value: Tensor) -> Array:
    """A float, or on a GPU a float64 that stays there."""
    backend = current_backend()
    return backend.number(value._on(backend))


def _kind(metric: str | Layer) -> Layer | int:
    """A metric as a layer, or as the number of best scores that an accuracy looks at."""
    if metric in ("mae", "mse"):
        return layers.L1Loss() if metric == "mae" else layers.MSELoss()
    if isinstance(metric, Layer):
        return metric
    top = re.fullmatch(r"(?:top([1-9][0-9]{0,5})_)?accuracy", metric)
    if top is None:
        raise SettingError(
            "metrics: expected 'accuracy', 'top5_accuracy' (or any other number), 'mae', 'mse' "
            f"or a layer, found {metric!r:.60}"
        )
    return int(top[1] or 1)


def built_in_metric_rises(name: str) -> bool | None:
    """Whether more is better, for the name of a built-in metric. None for any other name."""
    with suppress(SettingError):
        return isinstance(_kind(name), int)
    return None

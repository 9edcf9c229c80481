"""The loss and the metrics of a data set, put together from its batches.

Some are means, so the totals of batches add up. Others, such as an AUC or a root of a mean, are
given the outputs of all the batches at once, and so is whatever a user has written.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from mindlayers import ops
from mindlayers._backends import current_backend
from mindlayers._context import scope
from mindlayers._core.tensor import Tensor, as_tensor
from mindlayers._dtypes import FLOATS, Array
from mindlayers._errors import InputError, SettingError
from mindlayers._layer.layer import Layer
from mindlayers._module.side_effects import side_effects_undone
from mindlayers._tree import map_leaves
from mindlayers.layers._losses import _Loss
from mindlayers.training import _readings
from mindlayers.training._accuracy import Accuracy, Counting
from mindlayers.training._classes import Evidence
from mindlayers.training._functions import Function
from mindlayers.training._metrics import Metric, Metrics, WholeSet
from mindlayers.training._named_outputs import (
    Term,
    check_targets,
    chosen,
    target_for,
    terms_of,
    usual_output,
)
from mindlayers.training._readings import tensors_among
from mindlayers.training._rows import Piece, RowForm, detached, merge
from mindlayers.training._samples import ByStep
from mindlayers.training._targets import TargetShapes
from mindlayers.training._tokens import ByToken
from mindlayers.training._weighting import called, has_rows, is_own, one_number, sums

_RESERVED = ("epoch", "step", "lr", "loss")
MOST_KEPT = 1 << 26  # values of outputs and targets that are held at once
_MOST_COMPUTED = 1 << 28  # values in one array, when a user's layer is given the whole set


class Scorer:
    """Computes the loss and the metrics of a data set of `size` rows, batch by batch.

    `study` must see a batch first. Each batch gives *totals*, a float64 vector with a sum and a
    weight for each of `names`. In `training`, the loss is the mean over the steps.
    """

    def __init__(self, loss: Layer, metrics: Metrics, size: int = 1, training: bool = False):
        self.loss, self._size, self._training = loss, size, training
        self._terms = terms_of(loss)
        self.sums = all(sums(term.layer) for term in self._terms)
        named = metrics if isinstance(metrics, Mapping) else {name: name for name in metrics}
        for name in named:
            if name in _RESERVED or name.startswith("val_"):
                raise SettingError(
                    f"metrics: the history uses the name {name!r} itself, so choose another"
                )
        self.names = ["loss", *named]
        self._named = tuple(named.items())
        # These are all by the score's place in `names`.
        self._metrics = dict(enumerate(map(Metric.of, named.values()), 1))
        self._accuracies: dict[int, Accuracy] = {}
        self._whole_sets: dict[int, WholeSet] = {}
        self._layers: dict[int, Term] = {}
        self.at_once: list[int] = []  # the layers that are given the whole set
        self.form: RowForm | None = None
        self._one_hot = self._keeps_weights = False
        self._fitted = TargetShapes().fitted

    @property
    def keeps_rows(self) -> bool:
        """Whether `finish` needs the outputs and the targets of every batch."""
        return bool(self.at_once or self._whole_sets)

    @property
    def layers(self) -> list[Layer]:
        """The loss, and the metrics that are layers."""
        return [self.loss, *(kind for kind, _ in self._metrics.values() if isinstance(kind, Layer))]

    def rises(self, name: str) -> bool | None:
        """Whether more of a metric is better. None for a user's own."""
        return self._metrics[self.names.index(name)].rises

    def counts_whole_rows(self, name: str) -> bool:
        """Whether a metric is an accuracy that asks for all of a row's labels to be right."""
        return any(a.whole_rows for p, a in self._accuracies.items() if self.names[p] == name)

    def study(
        self, model: Layer, inputs: Any, outputs: Any, given: Any, rows: int, weights: Any = None
    ) -> None:
        """Learn from one batch what the outputs mean, and refuse what cannot be scored rightly."""
        targets = map_leaves(as_tensor, given)
        check_targets(self.loss, targets)
        form = RowForm(outputs, targets, rows)
        inputs = inputs.inputs if type(inputs) in (ByStep, ByToken) else inputs
        found = _readings.final_activations(model, inputs, outputs, self._training)
        activations = dict(zip(map(id, tensors_among(outputs)), found))
        piece, self.at_once = form.piece(outputs, targets, rows), []
        for term in self._terms:
            self._study_layer(term, outputs, targets, activations)
        first, target = self._terms[0].given(outputs, targets)
        self._one_hot = getattr(first, "shape", 0) == getattr(target, "shape", 1)
        may_need_all = is_own(self.loss) and not self._training
        if may_need_all and self._obstacle(self._terms, form, piece) is None:
            self.at_once.append(0)
            self._keeps_weights = weights is not None
        for place, (kind, output) in self._metrics.items():
            name = self.names[place]
            output = output or self._output_for(name, kind, outputs, targets)
            self._metrics[place] = Metric(kind, output)
            if isinstance(kind, Layer):
                self._layers[place] = term = Term(kind, output)
                is_by_row = self._study_layer(term, outputs, targets, activations) and rows > 1
                if not is_own(kind) or is_by_row:
                    continue
                if (obstacle := self._obstacle([term], form, piece)) is None:
                    self.at_once.append(place)
                elif getattr(kind, "reduction", None) not in ("mean", "sum"):
                    raise self._not_at_once(place, obstacle)
                continue
            evidence = partial(self._evidence, name, output, outputs, targets, activations)
            if isinstance(kind, Counting):
                self._accuracies[place] = Accuracy(name, kind, evidence())
            elif form.values_per_row * self._size > MOST_KEPT:
                raise SettingError(
                    f"metrics: {name!r} has to be given all rows at once, but {self._size:,} rows "
                    "would take too much memory. Leave it out, and evaluate it on fewer rows"
                )
            else:
                trial = self._read_by(place, outputs, targets)
                self._whole_sets[place] = WholeSet(name, kind, trial, evidence)
        if is_own(self.loss) and form.has_rows and not self.sums:
            self.sums = self._grows_with_the_rows(form, piece, len(found))
        self.form = form

    def _study_layer(
        self, term: Term, outputs: Any, targets: Any, activations: dict[int, str | None]
    ) -> bool:
        """Refuse a layer that misreads the outputs, and say whether it gives a value per row."""
        outputs, targets = self._given_to(term, outputs, targets)
        with side_effects_undone(term.layer):
            value = called(term.layer, outputs, targets)
        uses = _readings.uses_of_outputs(term.layer, outputs, targets)
        made_by = [activations.get(id(tensor)) for tensor in tensors_among(outputs)]
        _readings.check_uses(term.layer, uses, outputs, made_by)
        return has_rows(value, (outputs, targets))

    def _output_for(self, name: str, kind: Any, outputs: Any, targets: Any) -> str | None:
        """The output of a dict that a metric reads: the one in its name, or the usual one."""
        if not isinstance(outputs, dict):
            return None
        if named := [output for output in (name, name.rpartition(".")[0]) if output in outputs]:
            return named[0]
        if isinstance(kind, Layer) and is_own(kind):
            return None
        if isinstance(kind, Function) and isinstance(targets, dict) and len(targets) > 1:
            return None
        is_only_loss = len(self._terms) == 1
        return (self._terms[0].output or usual_output(outputs, targets)) if is_only_loss else None

    def _read_by(self, place: int, outputs: Any, targets: Any) -> tuple[Any, Any]:
        """The outputs and the targets of a metric that is no layer."""
        kind, output = self._metrics[place]
        if output is None and isinstance(kind, Function):
            return outputs, targets
        return chosen(outputs, targets, output)

    def _evidence(
        self,
        name: str,
        output: str | None,
        outputs: Any,
        targets: Any,
        activations: dict[int, str | None],
    ) -> Evidence:
        """What the loss and the model show about the scores that the metric `name` reads."""
        scores, labels = chosen(outputs, targets, output)
        if not isinstance(scores, Tensor) or not isinstance(labels, Tensor):
            raise InputError(
                f"{name}: expected one output and one target; use a function of your own as the "
                "metric"
            )
        for term in self._terms:
            read, wanted = self._given_to(term, outputs, targets)
            if places := [n for n, tensor in enumerate(tensors_among(read)) if tensor is scores]:
                uses = _readings.uses_of_outputs(term.layer, read, wanted)
                labels = target_for(wanted, output)
                return Evidence(
                    term.layer,
                    partial(_loss_with, term.layer, (read, wanted), (scores, labels)),
                    scores,
                    labels,
                    [use for use in uses if use.output in places],
                    activations[id(scores)],
                )
        raise SettingError(
            f"{name}: no loss reads {output!r}, so it is unknown how it stands for classes; "
            "use a function of your own as the metric"
        )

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
            once, *more = (self._trial_loss(*form.filled(*merge([piece] * n))) for n in (1, 2, 3))
            return once != 0 and bool(np.allclose(more, [2 * once, 3 * once], 1e-3, 0))
        return False

    def _obstacle(self, terms: list[Term], form: RowForm, piece: Piece) -> str | None:
        """Why some layers cannot be given the whole set."""
        if not form.has_rows:
            return "an output does not have a row for each input"
        too_large = f"{self._size:,} rows would take too much memory"
        if form.values_per_row * self._size > MOST_KEPT:
            return too_large
        blanks = form.filled([Tensor._symbolic((self._size, *t.shape[1:]), t.dtype) for t in piece])
        traces = [_readings.traced(t.layer, *self._given_to(t, *blanks)) for t in terms]
        sizes = [math.prod(v.spec.shape or ()) for found in traces if found for v in found.values]
        return too_large if max(sizes, default=0) > _MOST_COMPUTED else None

    def _not_at_once(self, place: int, obstacle: str) -> SettingError:
        return SettingError(
            f"metrics: {self.names[place]!r} has to be given all rows at once, but {obstacle}. If "
            'it is a mean over rows, give its class the field reduction: str = "mean", and it is '
            "averaged over batches"
        )

    def weight(self, targets: Any, rows: int) -> float:
        if self.sums or len(self._terms) > 1:
            return rows
        return self._weight(self._terms[0], targets, rows)

    def _weight(self, term: Term, targets: Any, rows: int) -> float:
        """What a batch counts for in a mean: its rows, or the weights of the labels that count."""
        layer = term.layer
        if isinstance(targets, dict) and (term.output or not is_own(layer)):
            targets = target_for(targets, term.output)
        if not isinstance(layer, _Loss) or sums(layer) or not hasattr(targets, "dtype"):
            return rows
        are_labels = targets.dtype == bool and not self._one_hot
        return float(layer._mean_weight(targets.astype(np.int64) if are_labels else targets))

    def loss_of(self, outputs: Any, targets: Any, weights: Any = None) -> Tensor:
        """The loss as one number. `weights` has a number for each row, or for each label."""
        total = None
        for term in self._terms:
            value = one_number(term.layer, *self._given_to(term, outputs, targets), weights)
            value = value if term.factor == 1 else value * term.factor
            total = value if total is None else total + value
        assert total is not None
        return total

    def _trial_loss(self, outputs: Any, targets: Any, weights: Any = None) -> float:
        """Compute the loss outside a training step, and undo what a user's code changes in it."""
        with side_effects_undone(self.loss):
            return float(self.loss_of(outputs, targets, weights))

    def _given_to(self, term: Term, outputs: Any, targets: Any) -> tuple[Any, Any]:
        outputs, targets = term.given(outputs, targets)
        return outputs, self._fitted(term.layer, outputs, targets)

    def _metric_of(self, place: int, outputs: Any, targets: Any) -> Tensor:
        term = self._layers[place]
        return one_number(term.layer, *self._given_to(term, outputs, targets))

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
        if self._metrics:
            with scope.using(scope.tape, None), np.errstate(all="ignore"):
                for place, accuracy in self._accuracies.items():
                    labels = target_for(given, self._metrics[place].output)
                    found = accuracy(*self._read_by(place, outputs, targets), labels)
                    totals[2 * place], totals[2 * place + 1] = found
                for place, term in self._layers.items():
                    if place not in self.at_once:
                        share = self._weight(term, given, rows)
                        value = _number(self._metric_of(place, outputs, targets))
                        total = value * (1 if sums(term.layer) else share)
                        totals[2 * place], totals[2 * place + 1] = total, share
        return totals

    def replay_key(self, given: Any, rows: int) -> Hashable:
        """All that `totals` takes from the host, but the weight. None if it cannot be replayed."""
        if self.keeps_rows or not all(isinstance(metric, str) for _, metric in self._named):
            return None
        outputs = [metric.output for metric in self._metrics.values()]
        found = [
            a.replay_key(target_for(given, outputs[p - 1])) for p, a in self._accuracies.items()
        ]
        found += [self._weight(term, given, rows) for term in self._layers.values()]
        return None if None in found else (self._named, self.sums, *outputs, *found)

    def kept(self, outputs: Any, targets: Any, rows: int, weights: Any = None) -> list[Piece]:
        """What `finish` needs of a batch, if anything. Any weights come last in the piece."""
        if not self.keeps_rows or self.form is None:
            return []
        last = [as_tensor(weights)] if self._keeps_weights else []
        return [detached([*self.form.piece(outputs, targets, rows), *last])]

    def means(self, totals: Sequence[float]) -> dict[str, float]:
        """The scores that have a value so far."""
        pairs = zip(self.names, totals[::2], totals[1::2])
        return {name: total / weight for name, total, weight in pairs if weight}

    def finish(self, totals: Sequence[float], kept: list[Piece], of: str) -> dict[str, float]:
        """Every score of the set called `of`, from the totals and the kept rows of its batches."""
        totals = list(totals)
        if self.form is not None and kept:
            weights = None
            if self._keeps_weights:
                weights, kept = merge([p[-1:] for p in kept])[0][0], [p[:-1] for p in kept]
            if self.at_once:
                rows = sum(len(piece[-1]) for piece in kept)
                self._add_layers(totals, self.form.whole(kept), rows, weights)
            batches = list(map(self.form.filled, kept)) if self._whole_sets else []
            for place, metric in self._whole_sets.items():
                value = metric([self._read_by(place, *batch) for batch in batches])
                totals[2 * place : 2 * place + 2] = value, 1
        scores = self.means(totals)
        if missing := [name for name in self.names if name not in scores]:
            raise InputError(
                f"{missing[0]} has no value, as every label in {of} is ignored or has no weight"
            )
        return scores

    def _add_layers(
        self, totals: list[float], whole: tuple[Any, Any] | None, rows: int, weights: Any
    ) -> None:
        """Put in the totals of the layers that are given the whole set."""
        for place in self.at_once:
            if whole is None:
                if place:
                    raise self._not_at_once(place, "the batches' outputs differ in shape")
                continue
            value = self._metric_of(place, *whole) if place else self._trial_loss(*whole, weights)
            is_sum = sums(self._layers[place].layer) if place else self.sums
            total = float(value) * (1 if is_sum else rows)
            earlier = totals[2 * place : 2 * place + 2] if place else (0, 0)  # from version 1
            totals[2 * place : 2 * place + 2] = earlier[0] + total, earlier[1] + rows

    def undefined(self, scores: Mapping[str, float]) -> str | None:
        """The loss if it is not finite, or else a built-in mean that is NaN."""
        if not math.isfinite(scores.get("loss", 0)):
            return "loss"
        means = [*self._accuracies, *(p for p, t in self._layers.items() if not is_own(t.layer))]
        names = (self.names[place] for place in sorted(means))
        return next((name for name in names if math.isnan(scores.get(name, 0))), None)


def _loss_with(
    loss: Layer, given: Any, replaced: tuple[Tensor, Tensor], *made_up: Tensor
) -> Tensor:
    """The loss of twice the `given` rows, with `made_up` tensors for the `replaced` ones."""
    replacements = dict(zip(map(id, replaced), made_up))

    def doubled(leaf: Any) -> Any:
        if id(leaf) in replacements:
            return replacements[id(leaf)]
        return ops.concatenate([leaf, leaf]) if isinstance(leaf, Tensor) and leaf.shape else leaf

    with side_effects_undone(loss):
        return one_number(loss, *map_leaves(doubled, given))


def _number(value: Tensor) -> Array:
    """A float, or on a GPU a float64 that stays there."""
    backend = current_backend()
    return backend.number(value._on(backend))

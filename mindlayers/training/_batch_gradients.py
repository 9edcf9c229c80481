"""Computes the scores and the gradients of one batch, in one process or over several ranks."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mindlayers._backends import current_backend
from mindlayers._compile.step_cache import FINISHED, Pass, run_eagerly
from mindlayers._core.random import NoiseStream, using_noise
from mindlayers._core.tape import NoGradient
from mindlayers._core.tensor import Tensor, as_tensor
from mindlayers._dtypes import FLOATS, Array
from mindlayers._module.attributes import has_custom_code
from mindlayers._tree import map_leaves
from mindlayers.compat.reference.rounding import convert
from mindlayers.ops import astype, concatenate
from mindlayers.training._descent import Descent, update_weights
from mindlayers.training._divergence import is_finite
from mindlayers.training._optimizer import Optimizer
from mindlayers.training._ranks import Ranks
from mindlayers.training._rows import Piece, detached
from mindlayers.training._run import Run
from mindlayers.training._samples import Columns, Samples, apply
from mindlayers.training._scores import MOST_KEPT, Scorer
from mindlayers.training._shared_batch import SharedBatch
from mindlayers.training._slots import working_dtype
from mindlayers.training._weighting import is_own

_TRIED_SCALES = (2.0**14, 2.0**7, 1.0)


class Part(NamedTuple):
    """A rank's part of a batch. An idle rank has spare rows, which count for nothing."""

    columns: Columns
    first_row: int
    rows: int
    weight: float
    whole_rows: int
    whole_weight: float
    is_idle: bool = False


class Result(NamedTuple):
    totals: Array
    kept: list[Piece]  # for the metrics that are given the whole epoch at once


class BatchEvaluator:
    """Makes the forward and backward passes of one call of `fit`. It changes no weight."""

    def __init__(self, run: Run, scorer: Scorer, samples: Samples, ranks: Ranks) -> None:
        self._setup, self._state = setup, state = run
        self._scorer, self._samples, self._ranks = scorer, samples, ranks
        self._parameters = list(dict.fromkeys(setup.model.parameters() + setup.loss.parameters()))
        self.statistics = [p for p in self._parameters if p._buffer and p.dtype in FLOATS]
        self._has_custom_code = has_custom_code(setup.model) or has_custom_code(setup.loss)
        self._has_metrics = len(scorer.names) > 1
        # A metric, or a `predict` inside a user's forward, may draw noise outside the tape.
        self._draws_untaped = self._has_custom_code or isinstance(setup.metrics, Mapping)
        self._form = self._has_metrics, *samples.names  # a program also depends on these
        state.programs.make_room()

    def restore_statistics(self, arrays: list[Array]) -> None:
        for statistic, array in zip(self.statistics, arrays):
            statistic._replace(array, statistic.dtype)

    def scaled(
        self, part: Part, before: list[Array], first: bool
    ) -> tuple[Result, Mapping[Tensor, Tensor]]:
        """`evaluate` at the largest scale that does not overflow float16.

        This keeps small gradients from vanishing for an optimiser that has no `loss_scale`.
        """
        for scale in _TRIED_SCALES:
            if first:
                self.restore_statistics(before)
            result, gradients = self.evaluate(part, before, first, scale)
            if all(map(is_finite, gradients.values())):
                break
        return result, {p: astype(g, working_dtype(p)) / scale for p, g in gradients.items()}

    def evaluate(
        self,
        part: Part,
        before: list[Array],
        first: bool,
        scale: float = 1.0,
        finish: Callable[..., bool] | None = None,
    ) -> tuple[Result, Mapping[Tensor, Tensor]]:
        """The result and the gradients of the whole batch.

        Only a step's `first` call moves the running statistics. `before` holds their old arrays.
        `finish` is offered a captured pass. If it takes the whole step, what is given is empty.
        """
        noise = NoiseStream(self._setup.seed, self._state.step, part.first_row, part.rows)
        if self._ranks.count == 1:
            factors = () if scale == 1 else (scale,)
            if not self._draws_untaped:
                return self._own_rows(part, noise, first, factors, finish)
            with using_noise(noise):
                return self._own_rows(part, noise, first, factors, finish)
        shared = SharedBatch(self._ranks, part.is_idle)
        with using_noise(noise), shared.pooling_statistics():
            if self._loss_needs_all_rows(part):
                result, gradients = self._all_rows(part, noise, first, scale, shared)
            else:
                result, gradients = self._own_rows(part, noise, first, (self._share(part), scale))
                for piece in result.kept:
                    result = result._replace(kept=list(map(detached, shared.gather(piece))))
        totals, gradients = self._combine(result.totals, gradients, part, before, first)
        return result._replace(totals=totals), gradients

    def _own_rows(
        self,
        part: Part,
        noise: NoiseStream,
        first: bool,
        factors: tuple[float, ...],
        finish: Callable[..., bool] | None = None,
    ) -> tuple[Result, Mapping[Tensor, Tensor]]:
        """Score this rank's rows, and differentiate their loss times the `factors`.

        This is the pass that is captured, if it can be.
        """
        setup, scorer, split = self._setup, self._scorer, self._samples.split
        weights_in = self._samples.weights_in
        optimizer, has_metrics = setup.optimizer, self._has_metrics
        has_own_scale = type(optimizer).scale is not Optimizer.scale
        loss_scale = None if has_own_scale else optimizer._take_scale()
        columns = list(map(as_tensor, part.columns))
        count = len(columns)

        def objective(*tensors: Tensor) -> tuple[Tensor, Any]:
            inputs, targets = split(tensors[:count])
            outputs = apply(setup.model, inputs)
            value = loss = scorer.loss_of(outputs, targets, weights_in(tensors[:count]))
            multipliers: tuple[Tensor | float, ...] = (*factors, *tensors[count:])
            for factor in multipliers:
                value = value * factor
            value = optimizer.scale(value) if has_own_scale else value
            return value, ((loss, outputs) if has_metrics else loss)

        inputs = columns if loss_scale is None else [*columns, loss_scale]
        update = update_weights if type(optimizer).step is Descent.step else None
        programs = self._state.programs
        run = (
            programs.run_custom if self._has_custom_code or has_own_scale else programs.run_built_in
        )
        finish = finish and partial(finish, part, columns, noise)
        wanted = Pass(
            objective, inputs, self._parameters, noise, first, update, self._ranks.count > 1, finish
        )
        reported, gradients = found = run(wanted, (self._form, factors))
        if found is FINISHED:
            return Result(None, []), gradients
        if not has_metrics:
            totals = scorer.totals(reported, None, None, None, part.rows, part.weight)
            return Result(totals, []), gradients
        (loss, outputs), targets, given = reported, split(columns)[1], split(part.columns)[1]
        rows = self._samples.scored_rows(part.columns)
        totals = scorer.totals(loss, outputs, targets, given, rows, part.weight)
        return Result(totals, scorer.kept(outputs, targets, rows)), gradients

    def _share(self, part: Part) -> float:
        """What this rank's loss counts for in that of the whole batch."""
        if part.is_idle:
            return 0.0
        return 1.0 if self._scorer.sums else part.weight / (part.whole_weight or 1)

    def _loss_needs_all_rows(self, part: Part) -> bool:
        """Whether a user's loss or metric is to be given the rows of all ranks."""
        scorer, form = self._scorer, self._scorer.form
        assert form is not None
        fits = form.has_rows and form.values_per_row * part.whole_rows <= MOST_KEPT
        return fits and (is_own(scorer.loss) or bool(scorer.at_once))

    def _all_rows(
        self, part: Part, noise: NoiseStream, first: bool, scale: float, shared: SharedBatch
    ) -> tuple[Result, Mapping[Tensor, Tensor]]:
        """Gather the ranks' outputs, and give this rank's share of their totals and gradients."""
        setup, scorer, form = self._setup, self._scorer, self._scorer.form
        assert form is not None

        def objective() -> tuple[Tensor, Result]:
            inputs, given = self._samples.split(part.columns)
            outputs, targets = apply(setup.model, inputs), map_leaves(as_tensor, given)
            rows = self._samples.scored_rows(part.columns)
            weight, share, totals_share = part.weight, self._share(part), 1.0
            pieces = shared.gather(form.piece(outputs, targets, rows))
            weights = self._samples.weights_in(part.columns)
            all_weights = [] if weights is None else shared.gather([as_tensor(weights)])
            if not part.is_idle and (whole := form.whole(pieces)) is not None:
                (outputs, targets), weight = whole, part.whole_weight
                rows = sum(len(piece[-1]) for piece in pieces)
                given = map_leaves(Tensor._host_view, targets)
                weights = concatenate([w for (w,) in all_weights]) if all_weights else None
                share = totals_share = 1 / len(pieces)
                noise.first_row, noise.rows = 0, rows
            loss = scorer.loss_of(outputs, targets, weights)
            totals = scorer.totals(loss, outputs, targets, given, rows, weight) * totals_share
            kept = list(map(detached, pieces)) if scorer.keeps_rows else []
            return setup.optimizer.scale(loss * share * scale), Result(totals, kept)

        return run_eagerly(Pass(objective, (), self._parameters, noise, first, None))

    def _combine(
        self,
        totals: Array,
        gradients: Mapping[Tensor, Tensor],
        part: Part,
        before: list[Array],
        first: bool,
    ) -> tuple[Array, Mapping[Tensor, Tensor]]:
        """Add up the ranks' totals and gradients, and average their running statistics."""
        backend, gain = current_backend(), float(not part.is_idle)
        arrays = [g._on(backend).astype(working_dtype(p), copy=False) for p, g in gradients.items()]
        gains = [gain] * len(arrays)
        # Averaging the changes leaves a statistic that no rank has moved exactly as it is.
        moving = [(s, old) for s, old in zip(self.statistics, before) if first]
        for statistic, old in moving:
            dtype, new = working_dtype(statistic), statistic._on(backend)
            with np.errstate(all="ignore"):
                change = backend.xp.where(new == old, 0, new.astype(dtype) - old)
            arrays.append(change.astype(dtype, copy=False))
            gains.append(gain * part.rows / part.whole_rows)
        totals, *sums = self._ranks.add_arrays([totals, *arrays], [gain, *gains])
        for (statistic, old), change in zip(moving, sums[len(gradients) :]):
            k = backend.contexts[statistic.dtype, False]
            new = convert(k, backend.xp.asarray(old + change), statistic.dtype)
            statistic._replace(new, statistic.dtype)
        own = [gain * (type(g) is not NoGradient) for g in gradients.values()]
        kinds = [Tensor if ranks else NoGradient for ranks in self._ranks.add_numbers(own)]
        return totals, {p: kind._wrap(array) for p, kind, array in zip(gradients, kinds, sums)}

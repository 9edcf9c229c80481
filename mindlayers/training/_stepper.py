"""Takes one training step. A GPU's losses are queued, and read later."""

from __future__ import annotations

import math
from functools import partial
from operator import add
from typing import Any, NamedTuple

import numpy as np

from mindlayers._backends import current_backend, to_host
from mindlayers._compile.step import GradientArrays
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers.compat.reference.optimizers import squared_norm
from mindlayers.training._batch_gradients import BatchEvaluator, Part, Result
from mindlayers.training._descent import Descent, gradient_arrays
from mindlayers.training._optimizer import Optimizer, Outcome
from mindlayers.training._ranks import Ranks
from mindlayers.training._rows import Piece
from mindlayers.training._run import Run
from mindlayers.training._samples import Samples
from mindlayers.training._scaling import computes_in_float16
from mindlayers.training._scores import Scorer
from mindlayers.training._signals import uninterrupted
from mindlayers.training._slots import Buffers
from mindlayers.training._whole_step import WholeStep

_MOST_UNREAD = 50  # steps


class StepNotFinite(Exception):
    """A step's loss or gradient is not finite, and the trainer has been rolled back.

    The exception's argument is that loss.
    """


class _Before(NamedTuple):
    """The state that a step changes even if the GPU skips its update, as it was before the step."""

    step: int
    batch: int
    optimizer_steps: int
    optimizer_updates: int
    statistics: list[Array]  # an update replaces these arrays, so holding them is enough


class Stepper:
    """Takes the steps of a run, and adds their scores to its state.

    On a GPU, a loss or a gradient that is not finite sets a flag there, which stops every later
    update. `settle` reads the flags now and then, and rolls the run back to before the bad step.
    """

    def __init__(self, run: Run, scorer: Scorer, samples: Samples, ranks: Ranks) -> None:
        self._setup, self._state = run
        self._evaluator = BatchEvaluator(run, scorer, samples, ranks)
        self._sums, self._is_float16 = scorer.sums, computes_in_float16(run.setup.model)
        self._buffers = Buffers()
        self._whole_step = WholeStep(scorer, samples, self._evaluator.statistics, self._buffers)
        self._unread: list[tuple[_Before, Result, Array | None]] = []
        self._halted: Array | None = None
        self._backend = current_backend()  # where the unread results are

    def step(self, part: Part) -> None:
        """Train on one batch. If that fails, the run stays as it was."""
        state, optimizer, backend = self._state, self._setup.optimizer, current_backend()
        if backend is not self._backend:  # a callback has chosen another device
            self.settle()
            self._backend = current_backend()
        statistics = [statistic._on(backend) for statistic in self._evaluator.statistics]
        before = _Before(state.step, state.batch, optimizer._steps, optimizer._updates, statistics)
        versions = [statistic._version for statistic in self._evaluator.statistics]
        weight = 1.0 if self._sums else part.whole_weight
        # Only the built-in step heeds the device's flag, so any other waits to see a finite loss.
        is_built_in = type(optimizer).step is Descent.step
        reads_later = is_built_in and backend.reads_wait
        results: list[Result] = []
        try:
            if is_built_in:
                assert isinstance(optimizer, Descent)
                finish = partial(self._finish, optimizer, results) if reads_later else None
                result, gradients = self._evaluator.evaluate(part, statistics, True, 1.0, finish)
                if not results:
                    results.append(result)
                    check = self._halt_unless_finite if reads_later else self._refuse_unless_finite
                    screen = partial(check, result.totals)
                    uninterrupted(optimizer._step, gradients, weight, None, self._buffers, screen)
                    if reads_later:
                        self._keep_statistics_if_halted(statistics, versions)
            else:
                optimizer._minimize(partial(self._outcome, part, before, weight, results))
        finally:
            if optimizer._steps == before.optimizer_steps:
                self._evaluator.restore_statistics(before.statistics)
            else:  # the weights have changed, even if an interrupt is on its way out
                state.step, state.batch = before.step + 1, before.batch + 1
                self._unread.append((before, results[0], self._halted))
        average = self._setup.average
        if average is not None and optimizer._updates > before.optimizer_updates:
            self.settle()  # an average cannot be rolled back, so it waits to see a finite loss
            average.update(self._setup.model)
        elif not reads_later or len(self._unread) >= _MOST_UNREAD:
            self.settle()

    def _finish(self, optimizer: Descent, results: list[Result], *offer: Any) -> bool:
        """Try to take the whole step as one replay. If that works, add its result to `results`."""

        def take() -> None:
            taken = self._whole_step.take(optimizer, self._flag_unless_finite, self._halted, *offer)
            if taken is not None:
                totals, self._halted = taken
                results.append(Result(totals, []))

        uninterrupted(take)
        return bool(results)

    def _keep_statistics_if_halted(self, before: list[Array], versions: list[int]) -> None:
        """Have the GPU take back the moves of a bad step, as a callback may save the model."""
        backend, statistics = self._backend, self._evaluator.statistics
        moved = [n for n, statistic in enumerate(statistics) if statistic._version != versions[n]]
        new, old = [statistics[n]._on(backend) for n in moved], [before[n] for n in moved]
        for n, array in zip(moved, backend.unless(self._halted, new, old)):
            statistics[n]._replace(array, statistics[n].dtype)

    def _outcome(
        self, part: Part, before: _Before, weight: float, results: list[Result]
    ) -> Outcome:
        """Evaluate the batch for an optimiser that steps in its own way, and may ask again.

        The first evaluation's result, which is the step's, goes into `results`.
        """
        evaluator = self._evaluator
        searches = not isinstance(self._setup.optimizer, Descent)
        evaluate = evaluator.scaled if searches and self._is_float16 else evaluator.evaluate
        result, gradients = evaluate(part, before.statistics, not results)
        if not results:
            results.append(result)
            with np.errstate(all="ignore"):
                arrays = gradient_arrays(gradients, current_backend())[1]
                self._refuse_unless_finite(result.totals, arrays)
        loss = Tensor._wrap(result.totals[:1] / (weight or 1), "float64")
        own = gradients.copied() if type(gradients) is GradientArrays else gradients
        return Outcome(loss, own, weight, self._halted)

    def _refuse_unless_finite(self, totals: Array, gradients: list[Array]) -> None:
        if self._backend.shares_host_memory:  # the usual case, kept short
            squares = squared_norm(self._backend.contexts["float32", False], gradients)
            if math.isfinite(totals.item(0) + squares.item()):
                return
        flag = self._flag_unless_finite(totals, gradients)
        loss, is_bad = to_host(self._backend.xp.concatenate([totals[:1], flag])).tolist()
        if is_bad:
            raise StepNotFinite(loss)

    def _halt_unless_finite(self, totals: Array, gradients: list[Array]) -> Array:
        halted = self._flag_unless_finite(totals, gradients)
        for flag in (self._halted, self._backend.fault_flag()):
            halted = halted if flag is None else halted | flag
        self._halted = halted
        return halted

    def _flag_unless_finite(self, totals: Array, gradients: list[Array]) -> Array:
        """One integer on the device, which is 1 if this step would spoil the weights."""
        optimizer, xp = self._setup.optimizer, self._backend.xp
        is_bad = ~xp.isfinite(totals[:1])
        has_own_scale = type(optimizer).scale is not Optimizer.scale
        # Under a loss scale, gradients are expected to overflow, and those updates are skipped.
        if gradients and not has_own_scale and getattr(optimizer, "loss_scale", None) is None:
            squares = squared_norm(self._backend.contexts["float32", False], gradients)
            clips_infinity = (
                isinstance(optimizer, Descent)
                and optimizer.clip_value is not None
                and optimizer.clip_norm is None
            )
            is_bad |= xp.isnan(squares) if clips_infinity else ~xp.isfinite(squares)
        return is_bad.astype(np.int64)

    def settle(self) -> None:
        """Add the totals of the steps so far to the epoch's, and raise if one of them failed."""
        unread, self._unread = self._unread, []
        if self._halted is None or not unread:
            for _, result, _ in unread:
                self._count(to_host(result.totals).tolist(), result.kept)
            return
        fault = None
        self._backend.select()
        xp, self._halted = self._backend.xp, None
        stacked = xp.stack([result.totals for _, result, _ in unread])
        try:
            rows = to_host(stacked).tolist()
        except InputError as error:  # a bad index that was found on the device
            fault, rows = error, to_host(stacked).tolist()
        flags = to_host(xp.concatenate([halted for _, _, halted in unread])).tolist()
        setup, state = self._setup, self._state
        for (before, result, _), totals, halted in zip(unread, rows, flags):
            if halted:
                self._evaluator.restore_statistics(before.statistics)
                state.step, state.batch = before.step, before.batch
                setup.optimizer._rewind(before.optimizer_steps, before.optimizer_updates)
                raise fault or StepNotFinite(totals[0])
            self._count(totals, result.kept)
        if fault is not None:
            raise fault

    def _count(self, totals: list[float], kept: list[Piece]) -> None:
        self._state.totals = list(map(add, self._state.totals, totals))
        self._state.kept += kept

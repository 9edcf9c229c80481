"""One training step, and the account of steps whose results a GPU has yet to report."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mindlayers._backends import HOST, current_backend, to_host
from mindlayers._core.parameter import Parameter
from mindlayers._core.random import NoiseStream
from mindlayers._core.tape import Tape
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS, Array
from mindlayers._errors import InputError
from mindlayers.compat.rounding import convert
from mindlayers.training._descent import Descent
from mindlayers.training._optimizer import Outcome, tensors_in
from mindlayers.training._ranks import Ranks
from mindlayers.training._samples import Columns, Samples, apply
from mindlayers.training._scores import Scorer
from mindlayers.training._slots import working_dtype

if TYPE_CHECKING:
    from mindlayers.training._trainer import Trainer

_MOST_UNREAD = 50  # steps


class LossNotFinite(Exception):
    """The trainer stands before the step whose loss is this error's argument."""


class Part(NamedTuple):
    """A rank's part of a batch."""

    columns: Columns
    first_row: int
    rows: int
    weight: float
    whole_rows: int
    whole_weight: float


class _Before(NamedTuple):
    """What a step changes even when the device holds its update back."""

    step: int
    batch: int
    optimizer: tuple[int, int]
    statistics: list[Array]  # an update replaces these arrays, so holding them is enough


class Stepper:
    """On a GPU, a loss that is not finite sets a flag there, which stops every later update.

    `settle` reads the losses now and then, and winds the trainer back to the first bad step.
    """

    def __init__(self, trainer: Trainer, scorer: Scorer, samples: Samples, ranks: Ranks) -> None:
        self._trainer, self._scorer, self._samples, self._ranks = trainer, scorer, samples, ranks
        self._parameters = tensors_in([trainer.model, trainer.loss])
        self._statistics = [
            p
            for p in self._parameters
            if isinstance(p, Parameter) and p._buffer and p.dtype in FLOATS
        ]
        self._unread: list[tuple[_Before, Array, Array | None]] = []
        self._halted: Array | None = None

    def step(self, part: Part) -> None:
        trainer, optimizer, backend = self._trainer, self._trainer.optimizer, current_backend()
        before = _Before(
            trainer._step,
            trainer._batch,
            (optimizer._steps, optimizer._updates),
            [statistic._on(backend) for statistic in self._statistics],
        )
        searches = not isinstance(optimizer, Descent)  # only a line search uses the loss's value
        # Only the built-in step heeds the device's flag, so any other waits to see a finite loss.
        at_once = backend is HOST or type(optimizer).step is not Descent.step
        firsts: list[Array] = []

        def evaluate() -> Outcome:
            totals, gradients = self._evaluate(part, before, first=not firsts)
            if not firsts:
                firsts.append(totals)
                if not at_once:
                    self._halt_unless_finite(totals)
                elif not math.isfinite(loss := to_host(totals)[0]):
                    raise LossNotFinite(loss)
            weight = 1.0 if self._scorer.sums else part.whole_weight
            value = totals[:1] / weight if searches and weight else totals[:1]
            return Outcome(Tensor._wrap(value, "float64"), gradients, weight, self._halted)

        try:
            optimizer._minimize(evaluate)
        except BaseException:
            self._restore_statistics(before)
            raise
        self._unread.append((before, firsts[0], self._halted))
        trainer._step, trainer._batch = before.step + 1, before.batch + 1
        if at_once or len(self._unread) >= _MOST_UNREAD:
            self.settle()

    def _evaluate(
        self, part: Part, before: _Before, first: bool
    ) -> tuple[Array, dict[Tensor, Tensor]]:
        """The totals and the gradients of the whole batch."""
        trainer, scorer = self._trainer, self._scorer
        if not part.rows:
            trainer.optimizer.scale(Tensor(0.0))
            return self._combine(scorer.zeros(), self._zero_gradients(), part, before, first)
        inputs, targets = self._samples.split(part.columns)
        with Tape(training=True) as tape:
            tape._noise = NoiseStream(trainer.seed, before.step, part.first_row, part.rows)
            outputs = apply(trainer.model, inputs)
            loss, totals = scorer.score(outputs, targets, part.rows, part.weight)
            scaled = trainer.optimizer.scale(loss)
            if not first:
                tape._updates.clear()  # running statistics move once in a step
        del outputs
        gradients = tape.gradients(scaled, self._parameters)
        if self._ranks.count == 1:
            return totals, gradients
        return self._combine(totals, gradients, part, before, first)

    def _zero_gradients(self) -> dict[Tensor, Tensor]:
        xp = current_backend().xp
        trainable = [p for p in self._parameters if isinstance(p, Parameter) and p.trainable]
        return {p: Tensor._wrap(xp.zeros(p.shape, working_dtype(p))) for p in trainable}

    def _combine(
        self,
        totals: Array,
        gradients: dict[Tensor, Tensor],
        part: Part,
        before: _Before,
        first: bool,
    ) -> tuple[Array, dict[Tensor, Tensor]]:
        """Add up the ranks' totals, and average their gradients and running statistics."""
        backend = current_backend()
        arrays = [g._on(backend).astype(working_dtype(p), copy=False) for p, g in gradients.items()]
        share = 1.0 if self._scorer.sums else part.weight / (part.whole_weight or 1)
        gains = [share] * len(arrays)
        # Averaging the changes leaves a statistic that no rank has moved exactly as it is.
        moving = [(s, old) for s, old in zip(self._statistics, before.statistics) if first]
        for statistic, old in moving:
            dtype, new = working_dtype(statistic), statistic._on(backend)
            with np.errstate(all="ignore"):
                change = backend.xp.where(new == old, 0, new.astype(dtype) - old)
            arrays.append(change.astype(dtype, copy=False))
            gains.append(part.rows / part.whole_rows)
        totals, *sums = self._ranks.add_arrays([totals, *arrays], [1.0, *gains])
        for (statistic, old), change in zip(moving, sums[len(gradients) :]):
            k = backend.contexts[statistic.dtype, False]
            new = convert(k, backend.xp.asarray(old + change), statistic.dtype)
            statistic._replace(new, statistic.dtype)
        return totals, {p: Tensor._wrap(array) for p, array in zip(gradients, sums)}

    def _halt_unless_finite(self, totals: Array) -> None:
        backend = current_backend()
        halted = (~backend.xp.isfinite(totals[:1])).astype(np.int64)
        for flag in (self._halted, backend.fault_flag()):
            halted = halted if flag is None else halted | flag
        self._halted = halted

    def settle(self) -> None:
        """Add the totals of the steps so far to the epoch's, and raise if one of them failed."""
        unread, self._unread = self._unread, []
        if not unread:
            return
        fault = None
        if self._halted is None:
            rows, flags = [to_host(totals).tolist() for _, totals, _ in unread], [0] * len(unread)
        else:
            xp, self._halted = current_backend().xp, None
            stacked = xp.stack([totals for _, totals, _ in unread])
            try:
                rows = to_host(stacked).tolist()
            except InputError as error:  # a bad index that was found on the device
                fault, rows = error, to_host(stacked).tolist()
            flags = to_host(xp.concatenate([halted for _, _, halted in unread])).tolist()
        trainer = self._trainer
        for (before, _, _), totals, halted in zip(unread, rows, flags):
            if halted:
                self._restore_statistics(before)
                trainer._step, trainer._batch = before.step, before.batch
                trainer.optimizer._rewind(*before.optimizer)
                raise fault or LossNotFinite(totals[0])
            trainer._totals = [so_far + more for so_far, more in zip(trainer._totals, totals)]
        if fault is not None:
            raise fault

    def _restore_statistics(self, before: _Before) -> None:
        for statistic, array in zip(self._statistics, before.statistics):
            statistic._replace(array, statistic.dtype)

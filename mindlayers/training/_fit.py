"""One call of `Trainer.fit`: the loop over epochs and batches."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from mindlayers._backends import current_backend
from mindlayers._core.parameter import Parameter
from mindlayers._core.random import NoiseStream
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers.compat.threads import limited_blas
from mindlayers.training._callback import Callback
from mindlayers.training._divergence import diverged, find_cause, weights_not_finite
from mindlayers.training._evaluation import total_scores
from mindlayers.training._order import Layout
from mindlayers.training._progress import Progress, describe
from mindlayers.training._ranks import Ranks
from mindlayers.training._samples import Columns, Samples
from mindlayers.training._scores import Scorer
from mindlayers.training._signals import STOP_SIGNALS, HeldSignals
from mindlayers.training._stepper import LossNotFinite, Part, Stepper

if TYPE_CHECKING:
    from mindlayers.training._trainer import Trainer

_log = logging.getLogger("mindlayers.training")

_LEAST_ROWS = 2  # on a rank, as batch statistics need two


@dataclass
class Fit:
    trainer: Trainer
    ranks: Ranks
    scorer: Scorer
    samples: Samples
    validation: Samples | None
    layout: Layout
    epochs: int | None
    max_steps: int | None
    callbacks: Sequence[Callback]
    checkpoint: str | os.PathLike[str] | None
    checkpoint_every: int | None
    progress: Progress
    stop_wanted: bool = False
    signals: HeldSignals = field(default_factory=HeldSignals)

    def run(self) -> None:
        self._stepper = Stepper(self.trainer, self.scorer, self.samples, self.ranks)
        # A weight may be infinite by design, as a forbidden transition is.
        self._excused = {name for name, w in self._not_finite().items() if not np.isnan(w).any()}
        self._saved_at: int | None = None
        self._stopped = False
        with self.signals, self.ranks.in_lockstep(), limited_blas():
            try:
                with self._explaining(), current_backend().explaining_out_of_memory():
                    while not self._stopped and (self._epoch_is_full() or not self._finished()):
                        self._run_epoch()
                    self._save()
                    self._agree(0.0)
            finally:
                self.progress.close()
                with suppress(LossNotFinite, InputError):
                    self._stepper.settle()  # only an error on its way out leaves anything here
        self.signals.deliver()

    def settle(self) -> None:
        with self._explaining():
            self._stepper.settle()

    def _finished(self) -> bool:
        trainer = self.trainer
        return (
            (self.epochs is not None and trainer._epoch >= self.epochs)
            or (self.max_steps is not None and trainer._step >= self.max_steps)
            or trainer.stopped_early
        )

    def _epoch_is_full(self) -> bool:
        return self.trainer._batch >= self.layout.batch_count

    def _run_epoch(self) -> None:
        trainer = self.trainer
        if self._epoch_is_full():  # validation failed at the end of an earlier call
            self._end_epoch()
            return
        batches = self.layout.batches(trainer.seed, trainer._epoch, trainer._batch)
        self.progress.start(
            trainer._epoch + 1, self.epochs, trainer._batch, self.layout.batch_count
        )
        if self.max_steps is not None:
            batches = batches[: self.max_steps - trainer._step]
        for rows, columns in zip(batches, current_backend().prefetch(map(self._load, batches))):
            own = self.ranks.share(len(rows), _LEAST_ROWS)
            count = len(rows[own])
            weight = self.scorer.weight(self.samples.split(columns)[1], count) if count else 0.0
            whole_weight = self._agree(weight)
            if self._stopped:
                return
            self._stepper.step(Part(columns, own.start, count, weight, len(rows), whole_weight))
            self._after_step()

    def _load(self, rows: Array) -> Columns:
        own = rows[self.ranks.share(len(rows), _LEAST_ROWS)]
        return self.samples.take(own) if len(own) else ()

    def _agree(self, weight: float) -> float:
        """Add up the ranks' weights, and stop if any of them was asked to."""
        if self.ranks.count == 1:
            self._stopped = self.stop_wanted or bool(self.signals.received)
            return weight
        signals = [float(self.signals.received == number) for number in STOP_SIGNALS]
        weight, stop, *signals = self.ranks.add_numbers([weight, self.stop_wanted, *signals])
        for number, count in zip(STOP_SIGNALS, signals):
            if count:
                self.signals.received = self.signals.received or number
        self._stopped = bool(stop) or any(signals)
        return weight

    def _after_step(self) -> None:
        trainer = self.trainer
        self.progress.advance(lambda: self.scorer.means(trainer._totals))
        for callback in self.callbacks:
            callback.on_step(trainer)
        ended = self._epoch_is_full()
        if ended:
            self._end_epoch()
        due = ended if self.checkpoint_every is None else trainer._step % self.checkpoint_every == 0
        if due and self.checkpoint is not None:
            self._save()

    def _end_epoch(self) -> None:
        trainer = self.trainer
        self._stepper.settle()
        scores = self.scorer.means(trainer._totals)
        if self.validation is not None:
            size = self.layout.batch_size
            totals = total_scores(trainer.model, self.scorer, self.validation, size, self.ranks)
            means = self.scorer.means(self.ranks.add_numbers(totals))
            scores.update((f"val_{name}", value) for name, value in means.items())
        trainer._end_epoch(scores)
        self.progress.close(scores)
        if self.ranks.rank == 0:
            _log.info("epoch %d: %s", trainer._epoch, describe(scores))
        for callback in self.callbacks:
            callback.on_epoch(trainer, dict(trainer._history[-1]))

    def _save(self) -> None:
        """Check the weights, and write the checkpoint if there is to be one."""
        trainer = self.trainer
        self._stepper.settle()
        if self._saved_at == trainer._step:
            return
        if bad := [name for name in self._not_finite() if name not in self._excused]:
            finding = f"the loss was finite, but {bad[0]} is not finite after the update"
            raise diverged(trainer._step, finding + self._remedy())
        if self.checkpoint is not None:
            if self.ranks.rank == 0:
                trainer._write(self.checkpoint, durable=True)
            self._saved_at = trainer._step

    def _not_finite(self) -> dict[str, Parameter]:
        """The weights that are not finite, by what an error calls them."""
        owners = {"": self.trainer.model, "the loss's ": self.trainer.loss}
        return {
            f"{whose}{name!r}": weight
            for whose, layer in owners.items()
            for name, weight in weights_not_finite(layer).items()
        }

    def _remedy(self) -> str:
        if self.checkpoint is None or self._saved_at is None:
            return ""
        return f". {os.fspath(self.checkpoint)!r} still holds step {self._saved_at}"

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except LossNotFinite as failure:
            trainer = self.trainer
            rows = self.layout.batches(trainer.seed, trainer._epoch, trainer._batch)[0]
            own = self.ranks.share(len(rows), _LEAST_ROWS)
            cause = None
            if count := len(rows[own]):
                noise = NoiseStream(trainer.seed, trainer._step, own.start, count)
                cause = find_cause(trainer.model, trainer.loss, self.samples, rows[own], noise)
            causes = filter(None, self.ranks.gather(cause))
            finding = next(causes, "it was finite when the batch was run again")
            raise diverged(
                trainer._step + 1, f"the loss is {failure.args[0]}; {finding}{self._remedy()}"
            ) from None

"""One call of `Trainer.fit`: the loop over epochs and batches."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from mindlayers._backends import current_backend
from mindlayers._core.attributes import has_custom_code
from mindlayers._core.parameter import Parameter
from mindlayers._core.random import NoiseStream
from mindlayers._core.registry import is_built_in
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers.compat.threads import limited_blas
from mindlayers.training._callback import Callback
from mindlayers.training._checkpoints import nowhere
from mindlayers.training._divergence import diverged, find_cause, weights_not_finite
from mindlayers.training._evaluation import own_tally, scores_of, undefined_score
from mindlayers.training._monitoring import Followed, followed
from mindlayers.training._order import Layout
from mindlayers.training._progress import Progress, describe
from mindlayers.training._ranks import Ranks
from mindlayers.training._samples import Columns, Samples
from mindlayers.training._scaling import LossScale
from mindlayers.training._scores import Scorer
from mindlayers.training._shared_batch import with_pooling_kernels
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
    validation: tuple[Scorer, Samples] | None
    layout: Layout
    epochs: int | None
    max_steps: int | None
    callbacks: Sequence[Callback]
    checkpoint: str | os.PathLike[str] | None
    checkpoint_every: int | None
    overwrite: bool
    new_epoch: bool
    progress: Progress
    digests: dict[str, str | None]  # of the data and the validation data, by their scores' prefix
    saved_at: tuple[int, int] | None = None  # the step and the epoch that the checkpoint holds
    stop_wanted: bool = False
    signals: HeldSignals = field(default_factory=HeldSignals)

    def run(self) -> None:
        self._stepper = Stepper(self.trainer, self.scorer, self.samples, self.ranks)
        # A weight may be infinite by design, as a forbidden transition is.
        self._excused = {
            name
            for name, weight in self._not_finite().items()
            if weight._buffer or not np.isnan(weight._host_view()).any()
        }
        self._stopped, self._first_step = False, self.trainer._step
        kernels = with_pooling_kernels() if self.ranks.count > 1 else nullcontext()
        with self.signals, self.ranks.in_lockstep(), limited_blas(), kernels:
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

    def followed(self, monitor: str | None, mode: str) -> Followed:
        maximizes = getattr(self.trainer.optimizer, "maximize", False)
        return followed(monitor, mode, self.scorer, self.digests, maximizes)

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
            count, is_idle = len(columns[0]), not len(rows[own])
            weight = self.scorer.weight(self.samples.split(columns)[1], count)
            whole = len(rows), self._agree(0.0 if is_idle else weight)
            if self._stopped:
                return
            self._stepper.step(Part(columns, own.start, count, weight, *whole, is_idle))
            self._after_step()

    def _load(self, rows: Array) -> Columns:
        own = rows[self.ranks.share(len(rows), _LEAST_ROWS)]
        return self.samples.take(own if len(own) else rows[:_LEAST_ROWS])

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
        if trainer._step == self._first_step + 1:
            trainer._just_loaded = False
            is_custom = has_custom_code(trainer.model) or not is_built_in(type(trainer.optimizer))
            if self.checkpoint is not None and is_custom:
                trainer._write(nowhere())  # refuses state that the step made and no file holds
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
        self._check_loss_scale()
        scores = self.scorer.finish(trainer._totals, trainer._kept, self.samples.names[-1])
        if self.validation is not None:
            scores |= {f"val_{name}": v for name, v in self._validate(*self.validation).items()}
        trainer._end_epoch(scores, self)
        self.progress.close(scores)
        if self.ranks.rank == 0:
            _log.info("epoch %d: %s", trainer._epoch, describe(scores))
        for callback in self.callbacks:
            callback.on_epoch(trainer, dict(trainer._history[-1]))

    def _check_loss_scale(self) -> None:
        scale = getattr(self.trainer.optimizer, "loss_scale", None)
        if isinstance(scale, LossScale) and scale._exhausted:
            finding = "the gradients are not finite at any loss scale, so every update is skipped"
            raise diverged(self.trainer._step, finding + self._remedy())

    def _validate(self, scorer: Scorer, samples: Samples) -> dict[str, float]:
        model, size = self.trainer.model, self.layout.batch_size
        tallies = self.ranks.gather(own_tally(model, scorer, samples, size, self.ranks))
        scores = scores_of(scorer, samples, tallies)
        if (fault := undefined_score(model, scorer, samples, size, scores)) is not None:
            raise diverged(self.trainer._step, f"val_{fault}{self._remedy()}")
        return scores

    def _save(self) -> None:
        """Check the weights, and write the checkpoint if there is to be one."""
        trainer = self.trainer
        self._stepper.settle()
        if self.saved_at == (trainer._step, trainer._epoch):
            return
        if bad := [name for name in self._not_finite() if name not in self._excused]:
            finding = f"the loss was finite, but {bad[0]} is not finite after the update"
            raise diverged(trainer._step, finding + self._remedy())
        if self.checkpoint is not None:
            if self.ranks.rank == 0:
                trainer._replace_file(self.checkpoint, durable=True, overwrite=self.overwrite)
            self.saved_at = trainer._step, trainer._epoch

    def _not_finite(self) -> dict[str, Parameter]:
        """The weights that are not finite, by what an error calls them."""
        owners = {"": self.trainer.model, "the loss's ": self.trainer.loss}
        return {
            f"{whose}{name!r}": weight
            for whose, layer in owners.items()
            for name, weight in weights_not_finite(layer).items()
        }

    def _remedy(self) -> str:
        if self.checkpoint is None or self.saved_at is None:
            return ""
        return f". {os.fspath(self.checkpoint)!r} still holds step {self.saved_at[0]}"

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

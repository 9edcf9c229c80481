"""One call of `Trainer.fit`: the loop over epochs and batches."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from mindlayers._backends import current_backend
from mindlayers._core.parameter import Parameter
from mindlayers._core.random import NoiseStream
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._host.threads import limited_blas
from mindlayers._module.attributes import has_custom_code
from mindlayers._module.registry import is_built_in
from mindlayers.training import _best
from mindlayers.training._admission import note_kind_of_scores
from mindlayers.training._callback import Callback, stop_mark
from mindlayers.training._checkpoints import nowhere
from mindlayers.training._divergence import DivergedError, diverged, find_cause, weights_not_finite
from mindlayers.training._evaluation import own_tally, scores_of, undefined_score
from mindlayers.training._monitoring import Followed, followed
from mindlayers.training._optimizer import tensors_in
from mindlayers.training._order import Layout
from mindlayers.training._progress import Progress, describe
from mindlayers.training._ranks import Ranks
from mindlayers.training._samples import Columns, Samples
from mindlayers.training._scaling import LossScale
from mindlayers.training._scores import Scorer
from mindlayers.training._settings import Settings, following_unseeded, settings_of_layout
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
    stopped_by: str | None = None  # the mark of the callback that asked for that
    is_over: bool = False  # a callback ended this call before the script was restarted
    signals: HeldSignals = field(default_factory=HeldSignals)

    def __post_init__(self) -> None:
        self.stop_marks = [stop_mark(c, (self.epochs, self.max_steps)) for c in self.callbacks]

    @property
    def data(self) -> Settings:
        """The call's rows and batches, as the log of calls records them."""
        digests = {"rows": self.digests[""], "validation": self.digests.get("val_")}
        return {name: str(v) for name, v in digests.items()} | settings_of_layout(self.layout)

    def begin(self) -> None:
        """Make this the run's latest call, whether it is trained or replayed."""
        trainer = self.trainer
        trainer._log.begin(self)
        note_kind_of_scores(trainer)
        if self.new_epoch:
            trainer._start_epoch()
        _best.follow(self)
        trainer._layout, trainer._data = self.layout[:], self.digests[""]

    def run(self, is_restart: bool) -> None:
        trainer = self.trainer
        self.begin()
        with self.ranks.in_lockstep():
            self.ranks.copy_from_first(tensors_in([trainer.model, trainer.loss]))
        lost = (self.checkpoint_every or self.layout.batch_count) if is_restart else 0
        trainer._lineage.repeated = range(trainer._step + 1, trainer._step + 1 + lost)
        try:
            trainer._fit = self
            with following_unseeded(trainer, is_saved=self.checkpoint is not None):
                self._train()
        except BaseException as error:
            trainer._log.has_failed = True
            if isinstance(error, InputError | DivergedError):
                trainer._data = None  # the user may mend the row that failed, and go on
            raise
        finally:
            trainer._fit, trainer._lineage.repeated = None, range(0)
            trainer._log.update(trainer, self.stopped_by)

    def _train(self) -> None:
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
            is_custom = has_custom_code(trainer.model) or not is_built_in(type(trainer.optimizer))
            if self.checkpoint is not None and is_custom:
                trainer._write(nowhere())  # refuses state that the step made and no file holds
        self._tell(lambda callback: callback.on_step(trainer))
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
        _best.judge(self, scores, trainer.keep_best)
        trainer._epoch += 1
        trainer._start_epoch()
        position = {"epoch": trainer._epoch, "step": trainer._step}
        trainer._history.append({**position, "lr": trainer.optimizer.current_lr, **scores})
        self.progress.close(scores)
        if self.ranks.rank == 0:
            _log.info("epoch %d: %s", trainer._epoch, describe(scores))
        self._tell(lambda callback: callback.on_epoch(trainer, dict(trainer._history[-1])))

    def _tell(self, call_hook: Callable[[Callback], None]) -> None:
        for callback, mark in zip(self.callbacks, self.stop_marks):
            was_wanted = self.stop_wanted
            call_hook(callback)
            if self.stop_wanted and not was_wanted:
                self.stopped_by = mark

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

"""The loop over the epochs and batches of one call of `Trainer.fit`."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import islice, repeat

import numpy as np

from mindlayers._backends import current_backend
from mindlayers._core.parameter import Parameter
from mindlayers._core.random import NoiseStream, using_noise
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._host.threads import limited_blas
from mindlayers._module.attributes import has_custom_code
from mindlayers._module.registry import is_built_in
from mindlayers._module.walk import layers_in
from mindlayers.layers import BCEWithLogitsLoss, CrossEntropyLoss
from mindlayers.training import _best
from mindlayers.training._batch_gradients import Part
from mindlayers.training._checkpoints import nowhere
from mindlayers.training._divergence import (
    DivergedError,
    diverged,
    find_cause,
    find_gradient_cause,
    weights_not_finite,
)
from mindlayers.training._evaluation import own_tally, scores_of, undefined_score
from mindlayers.training._fit import Fit
from mindlayers.training._hooks import Hook
from mindlayers.training._optimizer import tensors_in
from mindlayers.training._progress import describe
from mindlayers.training._samples import Columns, Samples
from mindlayers.training._scaling import LossScale
from mindlayers.training._scores import Scorer
from mindlayers.training._settings import (
    digest_of_weights,
    following_unseeded,
    seeds_of,
)
from mindlayers.training._setup import Setup
from mindlayers.training._shared_batch import with_pooling_kernels
from mindlayers.training._signals import STOP_SIGNALS, HeldSignals
from mindlayers.training._stepper import StepNotFinite, Stepper

_log = logging.getLogger("mindlayers.training")

_LEAST_ROWS = 2  # on a rank, as batch statistics need two
_MOST_DRAWS = 1 << 32  # of noise in one step or one validation, so the two never overlap


def begin(fit: Fit) -> None:
    """Make this the run's latest call, whether it is trained or replayed."""
    setup, state = fit.run
    state.log.begin(
        fit.asked(),
        has_checkpoint=fit.checkpoint is not None,
        may_mend=state.data is None,
        first_weights=lambda: digest_of_weights(setup, seeds_of(setup)),
    )
    _note_kind_of_scores(setup)
    if fit.new_epoch:
        state.start_epoch()
    _best.follow(fit)
    state.layout, state.data = fit.layout[:], fit.digests[""]


def _note_kind_of_scores(setup: Setup) -> None:
    """Record that the outputs are independent logits, as nothing in the model itself shows it."""
    metadata, kind = setup.model.metadata, "multilabel-logits"
    if isinstance(setup.loss, BCEWithLogitsLoss) and metadata.get("scores") in (None, "logits"):
        metadata["scores"] = kind
    elif isinstance(setup.loss, CrossEntropyLoss) and any(
        layer.metadata.get("scores") == kind for layer in layers_in(setup.model)
    ):
        metadata["scores"] = "logits"


class Loop:
    """Takes the steps of one call, and validates, reports and saves between them."""

    def __init__(self, fit: Fit) -> None:
        self._fit, self._ranks, (self._setup, self._state) = fit, fit.ranks, fit.run
        self._stepper = Stepper(fit.run, fit.scorer, fit.samples, fit.ranks)
        self._batch_count = fit.layout.batch_count
        self._signals = HeldSignals()
        self._latest = fit.samples, np.arange(0), slice(0)  # the batch, and this rank's part of it
        self._saved_at: tuple[int, int] | None = None  # the checkpoint's step and epoch
        self._stopped, self._first_step = False, fit.state.step

    def run(self, is_restart: bool) -> None:
        fit, (setup, state) = self._fit, self._fit.run
        begin(fit)
        with self._ranks.in_lockstep():
            self._ranks.copy_from_first(tensors_in([setup.model, setup.loss]))
        lost = (fit.checkpoint_every or fit.layout.batch_count) if is_restart else 0
        state.lineage.repeated = range(state.step + 1, state.step + 1 + lost)
        try:
            state.is_fitting = True
            with following_unseeded(setup, is_saved=fit.checkpoint is not None):
                self._train()
        except BaseException as error:
            state.log.has_failed = True
            if isinstance(error, InputError | DivergedError):
                state.data = None  # the user may mend the row that failed, and go on
            raise
        finally:
            state.is_fitting, state.lineage.repeated = False, range(0)
            fit.run.update_log(state.stopped_by)

    def _train(self) -> None:
        # A weight may be infinite by design, as a forbidden transition is.
        self._excused = {
            name
            for name, weight in self._not_finite().items()
            if weight._buffer or not np.isnan(weight._host_view()).any()
        }
        kernels = with_pooling_kernels() if self._ranks.count > 1 else nullcontext()
        with self._signals, self._ranks.in_lockstep(), limited_blas(), kernels:
            try:
                with self._explaining(), current_backend().explaining_out_of_memory():
                    while not self._stopped and (self._epoch_is_full() or not self._finished()):
                        self._run_epoch()
                    self._save()
                    self._agree(0.0)
            finally:
                self._fit.progress.close()
                with suppress(StepNotFinite, InputError):
                    self._stepper.settle()  # steps are left unread only after an error
        self._signals.deliver()

    def settle(self) -> None:
        with self._explaining():
            self._stepper.settle()

    def _finished(self) -> bool:
        fit, state = self._fit, self._state
        return (
            (fit.epochs is not None and state.epoch >= fit.epochs)
            or (fit.max_steps is not None and state.step >= fit.max_steps)
            or fit.run.stopped_early
        )

    def _epoch_is_full(self) -> bool:
        return self._state.batch >= self._batch_count

    def _run_epoch(self) -> None:
        fit, state = self._fit, self._state
        if self._epoch_is_full():  # validation failed at the end of an earlier call
            self._end_epoch()
            return
        count = self._batch_count if fit.stream is None else fit.stream.length
        fit.progress.start(state.epoch + 1, fit.epochs, state.batch, count)
        weight_of, split, scored_rows = (
            fit.scorer.weight,
            fit.samples.split,
            fit.samples.scored_rows,
        )
        for columns in current_backend().prefetch(self._loaded()):
            _, rows, own = self._latest
            is_idle = own.start >= own.stop
            weight = weight_of(split(columns)[1], scored_rows(columns))
            whole_weight = self._agree(0.0 if is_idle else weight)
            if self._stopped:
                return
            count = len(columns[0])
            self._stepper.step(
                Part(columns, own.start, count, weight, len(rows), whole_weight, is_idle)
            )
            self._after_step()
        if fit.stream is not None and state.step != fit.max_steps:
            self._end_epoch()
            if fit.checkpoint is not None and fit.checkpoint_every is None:
                self._save()

    def _loaded(self) -> Iterator[Columns]:
        """This rank's rows of each batch left in the epoch, or spare ones if it has none."""
        fit, (setup, state) = self._fit, self._fit.run
        batches: Iterator[tuple[Samples, Array]]
        if fit.stream is None:
            batches = zip(
                repeat(fit.samples), fit.layout.batches(setup.seed, state.epoch, state.batch)
            )
        else:
            batches = ((b, np.arange(b.size)) for b in fit.stream.batches(state.epoch, state.batch))
        left = None if fit.max_steps is None else fit.max_steps - state.step
        for samples, rows in islice(batches, left):
            if self._ranks.count == 1:
                self._latest = samples, rows, slice(0, len(rows))
                yield samples.take(rows)
            else:
                own = self._ranks.share(len(rows), _LEAST_ROWS)
                self._latest = samples, rows, own
                yield samples.take_part(rows, own if own.start < own.stop else slice(_LEAST_ROWS))

    def _agree(self, weight: float) -> float:
        """Add up the ranks' weights, and stop if any of them was asked to."""
        if self._ranks.count == 1:
            self._stopped = self._state.stop_wanted or bool(self._signals.received)
            return weight
        signals = [float(self._signals.received == number) for number in STOP_SIGNALS]
        weight, stop, *signals = self._ranks.add_numbers(
            [weight, self._state.stop_wanted, *signals]
        )
        for number, count in zip(STOP_SIGNALS, signals):
            if count:
                self._signals.received = self._signals.received or number
        self._stopped = bool(stop) or any(signals)
        return weight

    def _after_step(self) -> None:
        fit, (setup, state) = self._fit, self._fit.run
        fit.progress.advance(lambda: fit.scorer.means(state.totals))
        if state.step == self._first_step + 1:
            is_custom = has_custom_code(setup.model) or not is_built_in(type(setup.optimizer))
            if fit.checkpoint is not None and is_custom:
                fit.run.write(nowhere())  # refuses state that the step made and no file holds
        if fit.hooks:
            self._tell(lambda hook: hook.on_step())
        ended = state.batch >= self._batch_count
        if ended:
            self._end_epoch()
        due = ended if fit.checkpoint_every is None else state.step % fit.checkpoint_every == 0
        if due and fit.checkpoint is not None:
            self._save()

    def _end_epoch(self) -> None:
        fit, (setup, state) = self._fit, self._fit.run
        self._stepper.settle()
        self._check_loss_scale()
        with using_noise(self._scoring_noise(0)):
            scores = fit.scorer.finish(state.totals, state.kept, fit.samples.names[-1])
            if fit.validation is not None:
                scores |= {f"val_{name}": v for name, v in self._validate(*fit.validation).items()}
        _best.judge(fit, scores, setup.keep_best)
        state.epoch += 1
        state.start_epoch()
        position = {"epoch": state.epoch, "step": state.step}
        state.history.append({**position, "lr": setup.optimizer.current_lr, **scores})
        fit.progress.close(scores)
        if self._ranks.rank == 0 and _log.isEnabledFor(logging.INFO):
            _log.info("epoch %d: %s", state.epoch, describe(scores))
        self._tell(lambda hook: hook.on_epoch(dict(state.history[-1])))

    def _scoring_noise(self, number: int) -> NoiseStream:
        """A stream for random ops at the end of this epoch. A resumed run has the same one."""
        return NoiseStream(self._setup.seed, self._state.step, drawn=(1 + number) * _MOST_DRAWS)

    def _tell(self, call_hook: Callable[[Hook], None]) -> None:
        state = self._state
        for hook in self._fit.hooks:
            was_wanted = state.stop_wanted
            call_hook(hook)
            if state.stop_wanted and not was_wanted:
                state.stopped_by = hook.mark

    def _check_loss_scale(self) -> None:
        scale = getattr(self._setup.optimizer, "loss_scale", None)
        if isinstance(scale, LossScale) and scale._exhausted:
            finding = "the gradients are not finite at any loss scale, so every update is skipped"
            raise diverged(self._state.step, finding + self._remedy())

    def _validate(self, scorer: Scorer, samples: Samples) -> dict[str, float]:
        model, size = self._setup.model, self._fit.layout.batch_size
        with using_noise(self._scoring_noise(1 + self._ranks.rank)):
            stream = self._fit.validation_stream
            tallies = self._ranks.gather(
                own_tally(model, scorer, samples, size, self._ranks, stream)
            )
        scores = scores_of(scorer, samples, tallies)
        if (fault := undefined_score(model, scorer, samples, size, scores)) is not None:
            raise diverged(self._state.step, f"val_{fault}{self._remedy()}")
        return scores

    def _save(self) -> None:
        """Check the weights, and write the checkpoint if there is to be one."""
        fit, state = self._fit, self._state
        self._stepper.settle()
        if self._saved_at == (state.step, state.epoch):
            return
        if bad := [name for name in self._not_finite() if name not in self._excused]:
            finding = f"the loss was finite, but {bad[0]} is not finite after the update"
            raise diverged(state.step, finding + self._remedy())
        if fit.checkpoint is not None:
            if self._ranks.rank == 0:
                fit.run.replace_file(fit.checkpoint, durable=True, overwrite=fit.overwrite)
            self._saved_at = state.step, state.epoch

    def _not_finite(self) -> dict[str, Parameter]:
        """The weights that are not finite, by what an error calls them."""
        owners = {"": self._setup.model, "the loss's ": self._setup.loss}
        return {
            f"{whose}{name!r}": weight
            for whose, layer in owners.items()
            for name, weight in weights_not_finite(layer).items()
        }

    def _remedy(self) -> str:
        if self._fit.checkpoint is None or self._saved_at is None:
            return ""
        return f". {os.fspath(self._fit.checkpoint)!r} still holds step {self._saved_at[0]}"

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except StepNotFinite as failure:
            fit, (setup, state) = self._fit, self._fit.run
            samples, rows, _ = self._latest
            if fit.stream is None:  # a GPU reports the loss some batches later
                rows = fit.layout.batches(setup.seed, state.epoch, state.batch)[0]
            own = self._ranks.share(len(rows), _LEAST_ROWS)
            loss, cause = failure.args[0], None
            find = find_gradient_cause if math.isfinite(loss) else find_cause
            if count := len(rows[own]):
                noise = NoiseStream(setup.seed, state.step, own.start, count)
                cause = find(setup.model, setup.loss, samples, rows[own], noise)
            causes = filter(None, self._ranks.gather(cause))
            finding = next(causes, "it was finite when the batch was run again")
            what = "finite, but its gradient is not" if math.isfinite(loss) else loss
            raise diverged(
                state.step + 1, f"the loss is {what}; {finding}{self._remedy()}"
            ) from None

"""The public classes `Trainer` and `Callback`."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, final

from mindlayers._compile.step_cache import StepCache
from mindlayers._core.refcount import Counted
from mindlayers._errors import FormatError, SettingError
from mindlayers._layer.layer import Layer
from mindlayers._module import walk, withheld
from mindlayers._module.attributes import has_custom_code
from mindlayers.serialization.fields import Count, Referenced, checked_argument
from mindlayers.training import _admission, _resuming
from mindlayers.training._checkpoints import SECTION, File, read_run
from mindlayers.training._configured import Record
from mindlayers.training._digests import digest
from mindlayers.training._evaluation import evaluate
from mindlayers.training._fit import Fit
from mindlayers.training._given import data_of, weigh_classes, with_validation
from mindlayers.training._given_scores import GivenLoss, GivenMetrics, give_functions, read_scores
from mindlayers.training._habits import no_such_attribute, refuse_names, with_argument_hints
from mindlayers.training._hooks import Hook, stop_mark
from mindlayers.training._job import end_job_on_uncaught_errors
from mindlayers.training._lineage import Lineage
from mindlayers.training._loop import Loop
from mindlayers.training._mpi import ranks_for
from mindlayers.training._optimizer import Optimizer
from mindlayers.training._order import UNCOUNTED
from mindlayers.training._progress import Progress
from mindlayers.training._ranks import ALONE
from mindlayers.training._run import SAVED_STATE, Run, RunState
from mindlayers.training._scores import Scorer
from mindlayers.training._settings import weights_of
from mindlayers.training._setup import Setup
from mindlayers.training._sources import Reading
from mindlayers.training._tables import metadata_kept_on_failure


class Callback(Referenced):
    """Runs your own code during `Trainer.fit`. Override `on_step`, `on_epoch` or both.

    Either may read the trainer, change its settings, and call its `save` or `stop`. Callbacks are
    not saved in checkpoints. Under MPI they run in every process.
    """

    def on_step(self, trainer: Trainer) -> None:
        """Called after each step."""

    def on_epoch(self, trainer: Trainer, scores: dict[str, float]) -> None:
        """Called after each epoch and its validation. `scores` is the epoch's history entry."""


@final
class Trainer(Setup, Counted, type="Trainer"):
    """Trains `model` to lower `loss(model(x), y)`. A saved trainer resumes bit for bit.

    `loss` is a layer or a function, or a dict of them for a model that gives a dict. `metrics` are
    names ("accuracy", "auc", "f1", "precision", "recall", "r2", "mae", "mse", "rmse"), or a dict
    from your own names to these, to layers or to functions of `(y_true, y_score)`. `seed` decides
    the order of the data and the dropout masks. A `WeightAverage` given as `average` keeps an
    average of the weights, which `averaged_model` gives.

    After each epoch the trainer looks at the score `monitor`, by default "val_loss", or "loss"
    without validation. It stops once `patience` epochs in a row have not beaten the best by
    `min_delta`, and with `keep_best` it keeps the best model for `best_model`. Built-in scores
    know whether they should rise or fall; to monitor one of your own, give `mode`.

    >>> import numpy as np
    >>> from mindlayers import layers, training
    >>> x = np.linspace(-1, 1, 32)[:, None]
    >>> trainer = Trainer(layers.Linear(1, 1), layers.MSELoss(), training.SGD(lr=0.5))
    >>> trainer.fit(x, 3 * x, epochs=20, batch_size=8)[-1]["loss"] < 1e-6
    True
    """

    _saved = SAVED_STATE

    def _start(self) -> None:
        end_job_on_uncaught_errors()
        self._run_state = RunState([0.0] * (2 * len(Scorer(self.loss, self.metrics).names)))
        self._ranks = ALONE
        self._loop: Loop | None = None
        self._start_counting()
        for part in self._owned():
            part._add_owner(self)

    @property
    def _run(self) -> Run:
        return Run(self, self._run_state)  # not kept, as that would be a reference cycle

    def _checked(self, name: str, value: Any) -> Any:
        refuse_names(name, value)
        return super()._checked(name, value)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise no_such_attribute(name)

    def _assign(self, name: str, value: Any) -> None:
        if name == "model":
            return self._rewire(value)
        if name in ("loss", "metrics"):
            raise SettingError(f"a trainer's {name} cannot be changed; make a new trainer instead")
        if name == "seed" and self._run_state.batch and value != self.seed:
            raise SettingError(
                "seed: changing it in mid-epoch would skip or repeat rows. Finish the epoch first"
            )
        super()._assign(name, value)

    def _rewire(self, model: Any) -> None:
        """Take a model with the same weights, such as this one without its last softmax."""
        earlier = self.model
        if self._loop or not isinstance(model, Layer) or model.parameters() != earlier.parameters():
            raise SettingError(
                "a trainer's model can be replaced only between calls of fit(), by one with the "
                "same weights; make a new trainer for any other"
            )
        if model is not earlier:
            del earlier._owners[id(self)]
            model._add_owner(self)
            self.__dict__["model"] = model
            self._run_state.programs = StepCache()
            self._run_state.basis = ""  # its scores cannot be compared with the earlier ones
            if (plateau := self._run.plateau) is not None:
                plateau._basis = ""

    def _owned(self) -> Iterable[Counted]:
        metrics = self.metrics.values() if isinstance(self.metrics, Mapping) else ()
        return [self.model, self.loss, *(m for m in metrics if isinstance(m, Layer))]

    def _drop_arrays(self) -> None:
        state = self._run_state
        state.best_model, state.kept, state.ahead, state.programs = None, [], None, StepCache()

    def __repr__(self) -> str:
        parts = f"{self.model._describe()}, {self.loss._describe()}, {self.optimizer!r}"
        return f"<Trainer of {parts} at step {self._run_state.step}>"

    @property
    def step(self) -> int:
        """How many batches the run has trained on."""
        return self._run_state.step

    @property
    def epoch(self) -> int:
        """How many epochs the run has finished."""
        return self._run_state.epoch

    @property
    def history(self) -> list[dict[str, float]]:
        """A dict for each finished epoch, with "epoch", "step", "lr", "loss" and the metrics.

        The names of validation scores begin with "val_".
        """
        return [dict(entry) for entry in self._run_state.history]

    @property
    def best_epoch(self) -> int | None:
        """The epoch, counted from 1, with the best monitored score."""
        return None if self._run_state.best is None else self._run_state.best[2]

    @property
    def stopped_early(self) -> bool:
        """Whether `patience` has run out. To train further, raise `patience`."""
        return self._run.stopped_early

    def best_model(self) -> Layer:
        """Give a copy of the model as it was after the best epoch. This needs `keep_best=True`.

        The copy also has any metadata that was added since then.
        """
        self._check_alive()
        withheld.check(self.model)
        if self._run_state.best_model is None:
            raise SettingError(
                "there is no best model yet: set keep_best=True, and train for at least one epoch"
            )
        best = copy.deepcopy(self._run_state.best_model)
        for layer, latest in zip(walk.layers_in(best), walk.layers_in(self.model)):
            # A user's `forward` may read metadata, so there the best epoch's values stay.
            kept = layer.metadata if has_custom_code(best) else {}
            layer.metadata = {**layer.metadata, **copy.deepcopy(latest.metadata), **kept}
        return best

    def averaged_model(self, x: Any = None, *, batch_size: int = 256) -> Layer:
        """Give a copy of the model with the averaged weights. This needs the setting `average`.

        Give the training inputs as `x` to measure batch norm's statistics anew for those weights.
        """
        self._check_alive()
        if self.average is None:
            raise SettingError(
                "the trainer keeps no average: give it average=WeightAverage() before training"
            )
        return self.average.averaged(self.model, x, batch_size=batch_size)

    @with_argument_hints
    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        max_steps: int | None = None,
        validation: Any = None,
        sample_weight: Any = None,
        class_weight: Mapping[Any, float] | Literal["balanced"] | None = None,
        shuffle: bool | None = None,
        drop_last: bool | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
        resume: bool = False,
        overwrite: bool = False,
        callbacks: Sequence[Callback] = (),
        progress: bool = True,
        distributed: bool = False,
        check_labels: bool = True,
        new_epoch: bool = False,
    ) -> list[dict[str, float]]:
        """Train until the run has `epochs` epochs or `max_steps` steps, and give its history.

        Both are totals for the whole run, so a second call goes on where the first stopped. A
        call that would take no step is refused. With neither total, the current epoch is finished.
        `batch_size`, `shuffle` and `drop_last` stay as they last were, and are at first 32, true
        and false. A model that declares a fixed batch size is trained with that.

        `x` and `y` are arrays, tables or anything indexable by row; several go in a tuple, or in
        a dict by name. Without `y`, each item of `x` is `(input, target)`. Raw input is taken if
        the model takes it, and sequences of different lengths are padded within each batch. `x`
        may also be an iterable of `(x, y)` or `(x, y, weights)` batches, or a function that gives
        one for each epoch.

        Labels that are text or booleans are matched to the model's `metadata["classes"]`, which
        is set if there is none. Each row's loss is multiplied by its `sample_weight` and by its
        `class_weight`, a dict by label or "balanced". All labels are checked before training,
        unless `check_labels` is false.

        `validation` is the data to score after each epoch: `(x, y)`, `(x, y, weights)`, or any
        other form above. A fraction such as 0.2 holds out that share of each class, chosen by the
        seed. `new_epoch` starts the current epoch again, which lets you change the data or batches.

        The file `checkpoint` is written after each epoch, or every `checkpoint_every` steps. It is
        also written at the end, and before Ctrl-C or SIGTERM takes effect. A file that holds
        anything but this run is refused, unless `overwrite` is true. If the file exists, `resume`
        continues its run in this trainer's own model and optimiser, and skips the calls of `fit`
        that the run has already finished.

        Under `mpiexec`, `distributed=True` splits each batch over the ranks.
        """
        ranks = ranks_for(distributed)
        self._check_alive()
        if self._loop is not None:
            raise SettingError(
                "fit() was called while this trainer was fitting: wait for the first call to return"
            )
        _admission.check_file_settings(checkpoint, checkpoint_every, resume, overwrite)
        _admission.scale_float16(self)
        run, state = self._run, self._run_state
        is_in_file, saved = False, state.ahead
        if resume:
            is_in_file, saved = _resuming.saved_run(
                state, checkpoint, ranks, lambda file: Trainer.load(file)._run
            )
        model = (saved.run.setup if saved else self).model  # the one that knows the tables' columns
        prepared: list[Fit] = []

        def new_fit() -> Fit:
            is_endless = epochs is None and max_steps is not None
            earlier = (saved.run.state if saved else state).layout
            wants_rows = any([batch_size, shuffle, drop_last, isinstance(validation, float)])
            wants_rows |= earlier is not None and earlier[0] != UNCOUNTED
            reading = Reading(model, self.loss, True)
            data = data_of(x, y, reading, "", sample_weight, is_endless, wants_rows)
            data, held = with_validation(data, validation, Reading(model, self.loss), self.seed)
            weigh_classes(data, class_weight)
            samples, held_out = data.samples, held and held.samples
            layout = _admission.layout_of(
                data, state, batch_size=batch_size, shuffle=shuffle, drop_last=drop_last
            )
            last = state.epoch + 1 if epochs is None and max_steps is None else epochs
            totals = (
                checked_argument("epochs", last, Count | None),
                checked_argument("max_steps", max_steps, Count | None),
            )
            listeners = checked_argument("callbacks", callbacks, Sequence[Callback])
            return Fit(
                run,
                ranks,
                Scorer(self.loss, self.metrics, samples.size, training=True),
                samples,
                (Scorer(self.loss, self.metrics, held_out.size), held_out) if held_out else None,
                layout,
                *totals,
                [_bound(callback, self, totals) for callback in listeners],
                checkpoint,
                checkpoint_every,
                overwrite,
                checked_argument("new_epoch", new_epoch, bool),
                Progress(checked_argument("progress", progress, bool) and ranks.rank == 0),
                {"": digest(samples), **({"val_": digest(held_out)} if held_out else {})},
                data.stream,
                held.stream if held else None,
            )

        def prepare() -> dict[str, object]:
            scan_labels = checked_argument("check_labels", check_labels, bool)
            if saved is not None:
                _resuming.check_same_layers(run, saved)
            fit = new_fit()
            if _resuming.has_work(fit, saved, is_in_file):
                _admission.check(fit, scan_labels)
                prepared.append(fit)
            return _admission.fingerprint(fit)

        with metadata_kept_on_failure(model):
            _admission.check_agreement(ranks.together("fit", prepare))
        self._ranks = ranks
        if prepared and not ranks.gather(prepared[0].is_over)[0]:
            state.stop_wanted, state.stopped_by = False, None
            try:
                self._loop = Loop(prepared.pop())
                self._loop.run(is_restart=resume or state.log.is_loaded)
            finally:
                self._loop = None
        elif not withheld.holds_any(weights_of(self).values()):
            state.log.is_loaded = False
            if checkpoint is not None and not is_in_file:
                self.save(checkpoint, overwrite=overwrite)
        return self.history

    def stop(self) -> None:
        """Make `fit` return before its next step. Callbacks and other threads may call this."""
        self._run_state.stop_wanted = True  # each call of `fit` starts by clearing it

    @with_argument_hints
    def evaluate(
        self,
        x: Any,
        y: Any = None,
        *,
        sample_weight: Any = None,
        batch_size: int = 256,
        distributed: bool = False,
    ) -> dict[str, float]:
        """Give the loss and the metrics on some data, in any form that `fit` takes.

        As in `predict`, dropout is off and batch norm uses its running statistics.
        """
        return evaluate(
            self.model, self.loss, self.metrics, x, y, sample_weight, batch_size, distributed
        )

    def save(self, path: File, *, durable: bool = True, overwrite: bool = False) -> None:
        """Write the whole run, atomically. `mindlayers.load` reads the model from the same file.

        A file that holds anything but an earlier state of this run is refused, unless `overwrite`
        is true. After distributed training only rank 0 writes, and any other rank that calls this
        waits for it. `durable=False` does not wait for the disk.
        """
        self._check_alive()
        checked_argument("overwrite", overwrite, bool)
        if self._loop is not None:
            self._loop.settle()
        write = partial(self._run.replace_file, path, durable=durable, overwrite=overwrite)
        self._ranks.write_once(self._run_state.step, write)

    @classmethod
    def load(
        cls,
        path: File,
        verify: bool = True,
        *,
        loss: GivenLoss | None = None,
        metrics: GivenMetrics | None = None,
    ) -> Trainer:
        """Read the run that `save` or `fit` wrote. It can go on with any device or number of ranks.

        A file holds no code, so if the run's `loss` or `metrics` has functions, give them again.
        `verify=False` skips the file's checksums, and accepts functions that have changed.
        """
        trainer = read_run(path, verify, cls._from_section)
        for name, given in ("loss", loss), ("metrics", metrics):
            if given is not None:
                give_functions(name, getattr(trainer, name), given, verify)
        return trainer

    @classmethod
    def _from_section(
        cls, model: Layer, optimizer: Optimizer, section: Record, lineage: Lineage
    ) -> Trainer:
        if "trainer" not in section:
            raise FormatError(
                "expected a trainer's checkpoint, found one from training.save: use training.load"
            )
        record, place = section["trainer"], f"{SECTION}.trainer"
        given = {"model": model, "optimizer": optimizer, **read_scores(record, place)}
        trainer = cls._from_record(record, place, given)
        trainer._run_state.lineage.headers = lineage.headers
        return trainer

    def _state(self) -> Record:
        return self._run.saved_state()

    def _set_state(self, state: Record) -> None:
        self._run.restore_state(state)


def _bound(callback: Callback, trainer: Trainer, totals: object) -> Hook:
    """The callback's methods, bound to the trainer, for a call that asks for these totals."""
    methods = {getattr(hook, "__func__", None) for hook in (callback.on_step, callback.on_epoch)}
    return Hook(
        type(callback).__name__,
        lambda: callback.on_step(trainer),
        lambda scores: callback.on_epoch(trainer, scores),
        stop_mark(callback, totals),
        type(callback) is not Callback and methods == {Callback.on_step, Callback.on_epoch},
    )

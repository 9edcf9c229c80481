"""The trainer: a run's settings, where it stands, and what it has seen."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY
from functools import partial
from typing import Any, Literal, final

from mindlayers._core.refcount import Counted
from mindlayers._core.tensor import Tensor
from mindlayers._errors import FormatError, SettingError
from mindlayers._layer.layer import Layer
from mindlayers._module import walk, withheld
from mindlayers._module.attributes import has_custom_code
from mindlayers.serialization.fields import Count, Size
from mindlayers.training import _admission, _resuming
from mindlayers.training._callback import Callback
from mindlayers.training._calls import SAVED_CALL, CallLog, Position
from mindlayers.training._checkpoints import SECTION, File, Seed, read_run, write_run
from mindlayers.training._configured import Configured, Rate, Record, checked_argument
from mindlayers.training._digests import digest
from mindlayers.training._evaluation import evaluate
from mindlayers.training._fit import Fit
from mindlayers.training._lineage import Lineage, Mark
from mindlayers.training._matching import Saved
from mindlayers.training._optimizer import Optimizer
from mindlayers.training._order import Layout
from mindlayers.training._progress import Progress
from mindlayers.training._ranks import ALONE, ranks_for
from mindlayers.training._rows import Piece, merge
from mindlayers.training._samples import labelled
from mindlayers.training._schedules import PlateauSchedule
from mindlayers.training._scores import Metrics, Scorer
from mindlayers.training._settings import weights_of
from mindlayers.training._tables import Tables, metadata_kept_on_failure


@final
class Trainer(Configured, Counted, type="Trainer"):
    """Trains `model` to lower `loss(model(x), y)`. A saved trainer resumes bit for bit.

    `seed` decides the order of the data and the dropout masks. `metrics` are names ("accuracy",
    "top5_accuracy", "mae", "mse"), or a dict from your own names to these or to layers.

    After each epoch the trainer looks at the score `monitor`, by default "val_loss", or "loss"
    without validation. It stops once `patience` epochs in a row have not beaten the best by
    `min_delta`, and with `keep_best` it keeps the best model for `best_model`. Built-in scores
    know whether they should rise or fall; to monitor a layer of your own, give `mode`.

    >>> import numpy as np
    >>> from mindlayers import layers, training
    >>> x = np.linspace(-1, 1, 32)[:, None]
    >>> trainer = Trainer(layers.Linear(1, 1), layers.MSELoss(), training.SGD(lr=0.5))
    >>> trainer.fit(x, 3 * x, epochs=20, batch_size=8)[-1]["loss"] < 1e-6
    True
    """

    model: Layer
    loss: Layer
    optimizer: Optimizer
    seed: Seed = 0
    _: KW_ONLY
    metrics: Metrics = ()
    monitor: str | None = None
    mode: Literal["auto", "min", "max"] = "auto"
    patience: Size | None = None
    min_delta: Rate = 0.0
    keep_best: bool = False

    _saved = {
        "step": Count,
        "epoch": Count,
        "batch": Count,
        "layout": tuple[Size, Size, bool, bool] | None,
        "data": str | None,
        "calls": list[SAVED_CALL],
        "totals": list[float],
        "kept": list[list[Tensor]],
        "history": list[dict[str, int | float]],
        "best": tuple[str, float, Size] | None,
        "basis": str | None,
        "to_beat": float | None,
        "waited": Count,
        "best_model": Layer | None,
    }

    def _start(self) -> None:
        self._step = self._epoch = self._batch = self._waited = 0
        self._layout: tuple[int, int, bool, bool] | None = None
        self._totals: list[float] = [0.0] * (2 * len(Scorer(self.loss, self.metrics).names))
        self._kept: list[Piece] = []  # this epoch's rows, for metrics that need them all
        self._data: str | None = None  # a digest
        self._history: list[dict[str, float]] = []
        self._best: tuple[str, float, int] | None = None  # the score's name, value and epoch
        self._basis: str | None = None  # which score that is, and of which data
        self._to_beat: float | None = None  # the score from which patience counts
        self._best_model: Layer | None = None
        self._lineage = Lineage()
        self._log = CallLog()
        self._ahead: Saved | None = None  # the file whose calls the script is repeating
        self._ranks = ALONE
        self._fit: Fit | None = None
        self._start_counting()
        for part in self._owned():
            part._add_owner(self)

    def _validate(self) -> None:
        Scorer(self.loss, self.metrics)

    def _checked(self, name: str, value: Any) -> Any:
        if name == "loss" and callable(value) and not isinstance(value, Layer):
            raise SettingError(
                f"loss: expected a layer such as CrossEntropyLoss(), found {value!r:.60}; "
                "a checkpoint can hold a layer, but not a function or a class"
            )
        return super()._checked(name, value)

    def _assign(self, name: str, value: Any) -> None:
        if name == "model":
            return self._rewire(value)
        if name in ("loss", "metrics"):
            raise SettingError(f"a trainer keeps its {name}; make a new trainer for another")
        if name == "seed" and self._batch and value != self.seed:
            raise SettingError("seed: another order in mid-epoch would skip or repeat rows")
        super()._assign(name, value)

    def _rewire(self, model: Any) -> None:
        """Take a model with the same weights, such as this one without its last softmax."""
        earlier = self.model
        if self._fit or not isinstance(model, Layer) or model.parameters() != earlier.parameters():
            raise SettingError("a trainer keeps its model's weights; make a new trainer for others")
        if model is not earlier:
            del earlier._owners[id(self)]
            model._add_owner(self)
            self.__dict__["model"] = model
            for follower in self._followers():
                follower._basis = ""  # its scores cannot be compared with the earlier ones

    def _owned(self) -> Iterable[Counted]:
        metrics = self.metrics.values() if isinstance(self.metrics, Mapping) else ()
        return [self.model, self.loss, *(m for m in metrics if isinstance(m, Layer))]

    def _drop_arrays(self) -> None:
        self._best_model, self._kept, self._ahead = None, [], None

    def __repr__(self) -> str:
        parts = f"{self.model._describe()}, {self.loss._describe()}, {self.optimizer!r}"
        return f"<Trainer of {parts} at step {self._step}>"

    @property
    def _position(self) -> Position:
        return Position(self._step, self._epoch, self._batch)

    @property
    def step(self) -> int:
        """How many batches the run has trained on."""
        return self._step

    @property
    def epoch(self) -> int:
        """How many epochs it has finished."""
        return self._epoch

    @property
    def history(self) -> list[dict[str, float]]:
        """For each finished epoch: "epoch", "step", "lr", "loss", metrics and "val_" forms."""
        return [dict(entry) for entry in self._history]

    @property
    def best_epoch(self) -> int | None:
        """The epoch, counted from 1, with the best monitored score."""
        return None if self._best is None else self._best[2]

    @property
    def stopped_early(self) -> bool:
        """Whether `patience` has run out. Raise it to train on."""
        return self.patience is not None and self._waited >= self.patience

    def best_model(self) -> Layer:
        """A copy of the model as it was after the best epoch, with any metadata added since."""
        self._check_alive()
        withheld.check(self.model)
        if self._best_model is None:
            raise SettingError(
                "expected keep_best=True and a finished epoch, found no best weights"
            )
        best = copy.deepcopy(self._best_model)
        for layer, latest in zip(walk.layers_in(best), walk.layers_in(self.model)):
            # A user's `forward` may read metadata, so there the best epoch's values stay.
            kept = layer.metadata if has_custom_code(best) else {}
            layer.metadata = {**layer.metadata, **copy.deepcopy(latest.metadata), **kept}
        return best

    def fit(
        self,
        x: Any,
        y: Any = None,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        max_steps: int | None = None,
        validation: Any = None,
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

        Both count from the start of the run, so a second call goes on where the first stopped,
        and one that would take no step is refused. With neither, the current epoch is finished.
        `batch_size`, `shuffle` and `drop_last` stay as they last were, and are at first 32, true
        and false.

        `x` and `y` are arrays, tables or anything indexable by row; several go in a tuple, or in
        a dict by name. Without `y`, each item of `x` is `(input, target)`. `validation` is `(x, y)`
        or such a data set. Labels are all read once beforehand unless `check_labels` is false.
        `new_epoch` starts the current epoch afresh, which allows other data or batches.

        `checkpoint` is written after each epoch, or every `checkpoint_every` steps; at the end; and
        on Ctrl-C or SIGTERM, which take effect after that. A file that holds anything but this
        run is refused, unless `overwrite` is true. `resume` continues the run in the file, if there
        is one, in this trainer's own model and optimiser, and passes over calls that it has made.

        Under `mpiexec`, `distributed=True` splits each batch over the ranks.
        """
        ranks = ranks_for(distributed)
        self._check_alive()
        if self._fit is not None:
            raise SettingError("fit() was called while this trainer was fitting")
        _admission.check_file_settings(checkpoint, checkpoint_every, resume, overwrite)
        _admission.scale_float16(self)
        is_in_file, saved = False, self._ahead
        if resume:
            is_in_file, saved = _resuming.saved_run(self, checkpoint, ranks)
        model = saved.run.model if saved else self.model  # the one that knows the tables' columns
        prepared: list[Fit] = []

        def new_fit() -> Fit:
            samples = labelled(x, y, Tables(model, records=True))
            held_out = _admission.validation_samples(validation, Tables(model))
            earlier = self._layout[1:] if self._layout else (32, True, False)
            given = batch_size, shuffle, drop_last
            batching = [old if new is None else new for old, new in zip(earlier, given)]
            last = self._epoch + 1 if epochs is None and max_steps is None else epochs
            return Fit(
                self,
                ranks,
                Scorer(self.loss, self.metrics, samples.size, training=True),
                samples,
                (Scorer(self.loss, self.metrics, held_out.size), held_out) if held_out else None,
                Layout.checked(samples.size, *batching),
                checked_argument("epochs", last, Count | None),
                checked_argument("max_steps", max_steps, Count | None),
                checked_argument("callbacks", callbacks, Sequence[Callback]),
                checkpoint,
                checkpoint_every,
                overwrite,
                checked_argument("new_epoch", new_epoch, bool),
                Progress(checked_argument("progress", progress, bool) and ranks.rank == 0),
                {"": digest(samples), **({"val_": digest(held_out)} if held_out else {})},
            )

        def prepare() -> dict[str, object]:
            scan_labels = checked_argument("check_labels", check_labels, bool)
            if saved is not None:
                _resuming.check_same_layers(self, saved)
            fit = new_fit()
            if _resuming.has_work(fit, saved, is_in_file):
                _admission.check(fit, scan_labels)
                prepared.append(fit)
            return _admission.fingerprint(fit)

        with metadata_kept_on_failure(model):
            _admission.check_agreement(ranks.together("fit", prepare))
        self._ranks = ranks
        if prepared and not ranks.gather(prepared[0].is_over)[0]:
            prepared.pop().run(is_restart=resume or self._log.is_loaded)
        elif not withheld.holds_any(weights_of(self).values()):
            self._log.is_loaded = False
            if checkpoint is not None and not is_in_file:
                self.save(checkpoint, overwrite=overwrite)
        return self.history

    def stop(self) -> None:
        """Make `fit` return before its next step. Callbacks and other threads may call this."""
        if (fit := self._fit) is not None:
            fit.stop_wanted = True

    def evaluate(
        self, x: Any, y: Any = None, *, batch_size: int = 256, distributed: bool = False
    ) -> dict[str, float]:
        """The loss and the metrics on some data, without dropout or batch statistics."""
        return evaluate(self.model, self.loss, self.metrics, x, y, batch_size, distributed)

    def _plateau(self) -> PlateauSchedule | None:
        schedule = self.optimizer.schedule
        return None if schedule is None else schedule._plateau()

    def _followers(self) -> list[Trainer | PlateauSchedule]:
        """The parts of the run that remember a best score."""
        return [self] if (plateau := self._plateau()) is None else [self, plateau]

    def _start_epoch(self) -> None:
        self._batch, self._totals, self._kept = 0, [0.0] * len(self._totals), []

    def save(self, path: File, *, durable: bool = True, overwrite: bool = False) -> None:
        """Write the whole run, atomically. `mindlayers.load` reads the model from the same file.

        A file that holds anything but an earlier state of this run is refused, unless `overwrite`
        is true. After distributed training only rank 0 writes, and any other rank that calls this
        waits for it. `durable=False` skips fsync.
        """
        self._check_alive()
        checked_argument("overwrite", overwrite, bool)
        if self._fit is not None:
            self._fit.settle()
        write = partial(self._replace_file, path, durable=durable, overwrite=overwrite)
        self._ranks.write_once(self._step, write)

    def _mark(self) -> Mark:
        return Mark(self.optimizer._origin, self._step, [e.get("loss") for e in self._history])

    def _check_may_replace(self, path: File, hint: str) -> None:
        self._lineage.check(path, self._mark(), self._write, hint)

    def _replace_file(self, path: File, *, durable: bool, overwrite: bool) -> None:
        if not overwrite:
            self._check_may_replace(path, "continue it with Trainer.load")
        self._write(path, durable=durable)
        self._lineage.note(path)

    def _write(self, path: File, *, durable: bool = False) -> None:
        apart = ("model", "optimizer")
        settings = {name: getattr(self, name) for name in self._fields if name not in apart}
        record = {"type": "Trainer", "settings": settings, "parts": {}, "state": self._state()}
        write_run(path, self.model, self.optimizer, {"trainer": record}, durable=durable)

    @classmethod
    def load(cls, path: File, verify: bool = True) -> Trainer:
        """The run that `save` or `fit` wrote, ready to go on, on any device or number of ranks."""
        return read_run(path, verify, cls._from_section)

    @classmethod
    def _from_section(
        cls, model: Layer, optimizer: Optimizer, section: Record, lineage: Lineage
    ) -> Trainer:
        if "trainer" not in section:
            raise FormatError(
                "expected a trainer's checkpoint, found that of a plain loop: use training.load"
            )
        given = {"model": model, "optimizer": optimizer}
        trainer = cls._from_record(section["trainer"], f"{SECTION}.trainer", given)
        trainer._lineage.headers = lineage.headers
        return trainer

    def _state(self) -> Record:
        if self._fit is not None:
            self._log.update(self, self._fit.stopped_by)
        return {**super()._state(), "kept": merge(self._kept)}

    @property
    def _calls(self) -> list[tuple[Any, ...]]:
        return [(tuple(end), *rest) for end, *rest in self._log.calls]

    def _set_state(self, state: Record) -> None:
        batches = 0 if state["layout"] is None else Layout(*state["layout"]).batch_count
        if len(state["totals"]) != len(self._totals):
            raise SettingError("totals: expected two numbers for the loss and for each metric")
        if state["batch"] > batches:
            raise SettingError(f"batch: expected at most {batches}, found {state['batch']}")
        calls = state.pop("calls")
        super()._set_state(state)
        self._log, self._lineage.loaded = CallLog.loaded(self, calls), self._mark()

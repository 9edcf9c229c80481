"""The trainer: a run's settings, where it stands, and what it has seen."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, Literal, final

import numpy as np

from mindlayers._backends import to_host
from mindlayers._core.layer import Layer
from mindlayers._core.refcount import Counted
from mindlayers._core.tensor import Tensor
from mindlayers._errors import FormatError, SettingError
from mindlayers.serialization.fields import Count, Size
from mindlayers.training import _admission
from mindlayers.training._callback import Callback
from mindlayers.training._checkpoints import SECTION, File, Seed, read_run, write_run
from mindlayers.training._configured import Configured, Rate, Record, checked_argument
from mindlayers.training._evaluation import evaluate
from mindlayers.training._fit import Fit
from mindlayers.training._optimizer import Optimizer, tensors_in
from mindlayers.training._order import Layout
from mindlayers.training._progress import Progress
from mindlayers.training._ranks import ALONE, ranks_for
from mindlayers.training._samples import labelled
from mindlayers.training._schedules import improves, monitored
from mindlayers.training._scores import Metrics, Scorer


@final
class Trainer(Configured, Counted, type="Trainer"):
    """Trains `model` to lower `loss(model(x), y)`. A saved trainer resumes bit for bit.

    `seed` decides the order of the data and the dropout masks. `metrics` are names ("accuracy",
    "top5_accuracy", "mae", "mse"), or a dict from your own names to these or to layers.

    After each epoch the trainer looks at the score `monitor`, by default "val_loss", or "loss"
    without validation. It stops once `patience` epochs in a row have not beaten the best by
    `min_delta`, and with `keep_best` it keeps the best weights for `best_model`. In mode "auto",
    accuracies should rise and other scores fall.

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
        "totals": list[float],
        "history": list[dict[str, int | float]],
        "best": tuple[str, float, Size] | None,
        "waited": Count,
        "best_weights": list[Tensor],
    }

    def _start(self) -> None:
        self._step = self._epoch = self._batch = self._waited = 0
        self._layout: tuple[int, int, bool, bool] | None = None
        self._totals: list[float] = [0.0] * (2 * len(Scorer(self.loss, self.metrics).names))
        self._history: list[dict[str, float]] = []
        self._best: tuple[str, float, int] | None = None  # the score's name, value and epoch
        self._best_weights: list[Tensor] = []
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
        if name in ("model", "loss", "metrics"):
            raise SettingError(f"a trainer keeps its {name}; make a new trainer for another")
        super()._assign(name, value)

    def _owned(self) -> Iterable[Counted]:
        metrics = self.metrics.values() if isinstance(self.metrics, Mapping) else ()
        return [self.model, self.loss, *(m for m in metrics if isinstance(m, Layer))]

    def _drop_arrays(self) -> None:
        self._best_weights = []

    def __repr__(self) -> str:
        parts = f"{self.model._describe()}, {self.loss._describe()}, {self.optimizer!r}"
        return f"<Trainer of {parts} at step {self._step}>"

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
        """A copy of the model as it was after the best epoch. The run itself is not touched."""
        self._check_alive()
        if not self._best_weights:
            raise SettingError(
                "expected keep_best=True and a finished epoch, found no best weights"
            )
        best = copy.deepcopy(self.model)
        for parameter, values in zip(best.parameters(), self._best_weights):
            parameter.assign(values)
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
        callbacks: Sequence[Callback] = (),
        progress: bool = True,
        distributed: bool = False,
        check_labels: bool = True,
        new_epoch: bool = False,
    ) -> list[dict[str, float]]:
        """Train until the run has `epochs` epochs or `max_steps` steps, and give its history.

        Both count from the start of the run, so a second call goes on where the first stopped.
        With neither, the current epoch is finished. `batch_size`, `shuffle` and `drop_last` stay
        as they last were, and are at first 32, true and false.

        `x` and `y` are arrays, mapped or not, or anything indexable by row; several go in a tuple,
        or in a dict by name. Without `y`, each item of `x` is `(input, target)`. `validation` is
        `(x, y)` or such a data set. Labels are all read once beforehand unless `check_labels` is
        false. `new_epoch` starts the current epoch afresh, which allows other data or batches.

        `checkpoint` is written after each epoch, or every `checkpoint_every` steps; at the end; and
        on Ctrl-C or SIGTERM, which take effect after that. Under `mpiexec`, `distributed=True`
        splits each batch over the ranks.
        """
        ranks = ranks_for(distributed)
        prepared: list[Fit] = []

        def prepare() -> dict[str, object]:
            self._check_alive()
            if self._fit is not None:
                raise SettingError("fit() was called while this trainer was fitting")
            samples = labelled(x, y)
            earlier = self._layout[1:] if self._layout else (32, True, False)
            given = batch_size, shuffle, drop_last
            batching = [old if new is None else new for old, new in zip(earlier, given)]
            last = self._epoch + 1 if epochs is None and max_steps is None else epochs
            fit = Fit(
                self,
                ranks,
                Scorer(self.loss, self.metrics),
                samples,
                _admission.validation_samples(validation),
                Layout.checked(samples.size, *batching),
                checked_argument("epochs", last, Count | None),
                checked_argument("max_steps", max_steps, Count | None),
                checked_argument("callbacks", callbacks, Sequence[Callback]),
                checkpoint,
                checked_argument("checkpoint_every", checkpoint_every, Size | None),
                Progress(checked_argument("progress", progress, bool) and ranks.rank == 0),
            )
            scan_labels = checked_argument("check_labels", check_labels, bool)
            _admission.check(fit, scan_labels, checked_argument("new_epoch", new_epoch, bool))
            prepared.append(fit)
            return _admission.fingerprint(fit)

        _admission.check_agreement(ranks.together("fit", prepare))
        with ranks.in_lockstep():
            ranks.copy_from_first(tensors_in([self.model, self.loss]))
        _admission.scale_float16(self)
        if new_epoch:
            self._batch, self._totals = 0, [0.0] * len(self._totals)
        self._ranks, self._fit = ranks, prepared.pop()
        self._layout = self._fit.layout[:]
        try:
            self._fit.run()
        finally:
            self._fit = None
        return self.history

    def stop(self) -> None:
        """Make `fit` return before its next step. Callbacks and other threads may call this."""
        if (fit := self._fit) is not None:
            fit.stop_wanted = True

    def evaluate(
        self, x: Any, y: Any = None, *, batch_size: int = 256, distributed: bool = False
    ) -> dict[str, float]:
        """The loss and the metrics on some data, without dropout or batch statistics."""
        return evaluate(self.model, Scorer(self.loss, self.metrics), x, y, batch_size, distributed)

    def _end_epoch(self, scores: dict[str, float]) -> None:
        self._epoch, self._batch, self._totals = self._epoch + 1, 0, [0.0] * len(self._totals)
        schedule = self.optimizer.schedule
        if schedule is not None and (plateau := schedule._plateau()):
            plateau.observe(scores[monitored(plateau.monitor, scores)])
        position = {"epoch": self._epoch, "step": self._step, "lr": self.optimizer.current_lr}
        self._history.append({**position, **scores})
        name = monitored(self.monitor, scores)
        best = self._best[1] if self._best is not None and self._best[0] == name else None
        if not improves(scores[name], best, self.min_delta, self.mode, name):
            self._waited += 1
            return
        self._best, self._waited = (name, scores[name], self._epoch), 0
        kept = self.model.parameters() if self.keep_best else []
        self._best_weights = [Tensor._wrap(np.array(to_host(p._data)), p.dtype) for p in kept]

    def save(self, path: File, *, durable: bool = True) -> None:
        """Write the whole run, atomically. `mindlayers.load` reads the model from the same file.

        After distributed training only rank 0 writes, and any other rank that calls this waits for
        it. `durable=False` skips fsync.
        """
        self._check_alive()
        if self._fit is not None:
            self._fit.settle()
        self._ranks.write_once(self._step, lambda: self._write(path, durable=durable))

    def _write(self, path: File, *, durable: bool) -> None:
        apart = ("model", "optimizer")
        settings = {name: getattr(self, name) for name in self._fields if name not in apart}
        record = {"type": "Trainer", "settings": settings, "parts": {}, "state": self._state()}
        write_run(path, self.model, self.optimizer, {"trainer": record}, durable=durable)

    @classmethod
    def load(cls, path: File, verify: bool = True) -> Trainer:
        """The run that `save` or `fit` wrote, ready to go on, on any device or number of ranks."""
        return read_run(path, verify, cls._from_section)

    @classmethod
    def _from_section(cls, model: Layer, optimizer: Optimizer, section: Record) -> Trainer:
        if "trainer" not in section:
            raise FormatError(
                "expected a trainer's checkpoint, found that of a plain loop: use training.load"
            )
        given = {"model": model, "optimizer": optimizer}
        return cls._from_record(section["trainer"], f"{SECTION}.trainer", given)

    def _set_state(self, state: Record) -> None:
        shapes = [weight.shape for weight in state["best_weights"]]
        batches = 0 if state["layout"] is None else Layout(*state["layout"]).batch_count
        if len(state["totals"]) != len(self._totals):
            raise SettingError("totals: expected two numbers for the loss and for each metric")
        if shapes and shapes != [parameter.shape for parameter in self.model.parameters()]:
            raise SettingError("best_weights: expected the shapes of the model's parameters")
        if state["batch"] > batches:
            raise SettingError(f"batch: expected at most {batches}, found {state['batch']}")
        super()._set_state(state)

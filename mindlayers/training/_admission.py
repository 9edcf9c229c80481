"""Whether a call of `fit` may start, or go on from where its trainer stands."""

from __future__ import annotations

import io
import os
import warnings
from typing import TYPE_CHECKING, Any

from mindlayers._core import precision, walk
from mindlayers._errors import FormatError, InputError, MindLayersWarning, SettingError
from mindlayers.training._descent import Descent
from mindlayers.training._optimizer import tensors_in
from mindlayers.training._order import Layout
from mindlayers.training._preflight import check_data, check_single_row
from mindlayers.training._samples import Samples, labelled
from mindlayers.training._scaling import LossScale
from mindlayers.training._schedules import monitored

if TYPE_CHECKING:
    from mindlayers.training._fit import Fit
    from mindlayers.training._trainer import Trainer


def validation_samples(validation: Any) -> Samples | None:
    if validation is None:
        return None
    pair = isinstance(validation, tuple | list) and len(validation) == 2
    if pair and isinstance(validation, list):  # or else a data set of two items
        pair = not isinstance(validation[1], tuple | list)
    x, y = validation if pair else (validation, None)
    return labelled(x, y, "validation ")


def check(fit: Fit, scan_labels: bool, new_epoch: bool) -> None:
    trainer, layout = fit.trainer, fit.layout
    if not new_epoch:
        _check_continuation(trainer, layout)
    _check_monitors(fit)
    for samples in filter(None, (fit.samples, fit.validation)):
        check_data(trainer.model, fit.scorer, samples, scan_labels)
    epoch_end = trainer.step + layout.batch_count - (0 if new_epoch else trainer._batch)
    reaches_last = not layout.drop_last and (fit.max_steps is None or fit.max_steps >= epoch_end)
    if layout.batch_size == 1 or (reaches_last and layout.size % layout.batch_size == 1):
        check_single_row(trainer.model, fit.samples)
    _check_checkpoint(fit)
    parameters = [*trainer.model.parameters(), *trainer.loss.parameters()]
    if not any(parameter.trainable for parameter in parameters):
        message = "the model has no trainable parameter, so fit() will not change it"
        warnings.warn(message, MindLayersWarning, stacklevel=5)


def _check_continuation(trainer: Trainer, layout: Layout) -> None:
    if trainer._layout is None:
        return
    earlier = Layout(*trainer._layout)
    if layout.size != earlier.size:
        raise InputError(
            f"expected the {earlier.size:,} rows that this run has trained on, found "
            f"{layout.size:,}: the order of the data depends on their number. "
            "Pass new_epoch=True to go on with other data"
        )
    for name, old, new in zip(Layout._fields, earlier, layout):
        if old != new and trainer._batch:
            raise SettingError(
                f"expected {name}={old}, found {new}: the run is {trainer._batch} batches into "
                f"epoch {trainer._epoch + 1}, and other batches would skip or repeat rows. "
                "Finish the epoch as it began, or pass new_epoch=True to start it afresh"
            )


def _check_monitors(fit: Fit) -> None:
    names = dict.fromkeys(fit.scorer.names)
    if fit.validation is not None:
        names.update((f"val_{name}", None) for name in fit.scorer.names)
    trainer = fit.trainer
    followed = monitored(trainer.monitor, names)
    implicit = trainer.monitor is None and (trainer.keep_best or trainer.patience is not None)
    if implicit and trainer._best is not None and trainer._best[0] != followed:
        raise SettingError(
            f"this run follows {trainer._best[0]!r}, and would now follow {followed!r}: "
            "give fit() the validation data that it had before, or set trainer.monitor"
        )
    schedule = trainer.optimizer.schedule
    if schedule is not None and (plateau := schedule._plateau()):
        monitored(plateau.monitor, names)


class _Discard(io.RawIOBase):
    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        return memoryview(data).nbytes


def _check_checkpoint(fit: Fit) -> None:
    """Find out now, and not after hours, whether the run can be saved."""
    if fit.checkpoint is None:
        if fit.checkpoint_every is not None:
            raise SettingError("checkpoint_every: expected a path as checkpoint too, found none")
        return
    if not isinstance(fit.checkpoint, str | os.PathLike):
        raise SettingError(f"checkpoint: expected a path, found {fit.checkpoint!r:.60}")
    path = os.fspath(fit.checkpoint)
    if fit.ranks.rank == 0:
        folder = os.path.dirname(os.path.abspath(path))
        if os.path.isdir(path) or not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
            raise FormatError(f"checkpoint: expected a file in a writable folder, found {path!r}")
        fit.trainer._write(io.BufferedWriter(_Discard()), durable=False)


def scale_float16(trainer: Trainer) -> None:
    optimizer = trainer.optimizer
    if isinstance(optimizer, Descent) and optimizer.loss_scale is None:
        layers = walk.layers_in(trainer.model)
        if any((layer.precision or precision.implied(layer)) == "float16" for layer in layers):
            optimizer.loss_scale = LossScale()


def fingerprint(fit: Fit) -> dict[str, object]:
    """What every rank must agree on."""
    trainer = fit.trainer
    parameters = tensors_in([trainer.model, trainer.loss])
    return {
        "number of rows, batch size, shuffle and drop_last": tuple(fit.layout),
        "number of validation rows": fit.validation and fit.validation.size,
        "seed": trainer.seed,
        "step": (trainer.step, trainer.optimizer.steps),
        "epochs and max_steps": (fit.epochs, fit.max_steps),
        "optimiser": repr(trainer.optimizer),
        "scores": (fit.scorer.names, trainer.monitor, trainer.mode, trainer.patience),
        "parameters": [(p.shape, p.dtype, getattr(p, "trainable", True)) for p in parameters],
        "checkpoint_every": (fit.checkpoint is None, fit.checkpoint_every),
    }


def check_agreement(fingerprints: list[dict[str, object]]) -> None:
    for rank, other in enumerate(fingerprints):
        for what, value in fingerprints[0].items():
            if other[what] != value:
                raise InputError(
                    f"expected the same {what} on every rank, found {value!r:.200} on rank 0 and "
                    f"{other[what]!r:.200} on rank {rank}. Each rank is given the whole run, "
                    "and takes its own part of each batch"
                )

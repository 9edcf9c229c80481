"""Checks a call of `fit` before its first step, and refuses one that could not go well."""

from __future__ import annotations

import copy
import os
from typing import Any

import numpy as np

from mindlayers._errors import FormatError, InputError, SettingError
from mindlayers._module import ownership, withheld
from mindlayers._module.walk import layers_in
from mindlayers.serialization.atomic import try_replacing
from mindlayers.serialization.errors import naming_file
from mindlayers.serialization.fields import Size, checked_argument
from mindlayers.training import _best, _remaining
from mindlayers.training._checkpoints import nowhere
from mindlayers.training._descent import Descent
from mindlayers.training._evaluation import find_undefined
from mindlayers.training._fit import Fit
from mindlayers.training._fixed_batch import fixed_batch
from mindlayers.training._functions import functions_in
from mindlayers.training._given import Data
from mindlayers.training._hooks import check_hooks
from mindlayers.training._optimizer import tensors_in
from mindlayers.training._order import UNCOUNTED, Layout
from mindlayers.training._preflight import check_data, check_single_row, rows_not_finite
from mindlayers.training._run import RunState
from mindlayers.training._scaling import LossScale, computes_in_float16
from mindlayers.training._setup import Setup
from mindlayers.training._streams import GIVE_A_FUNCTION

_TRIED_ROWS = 64  # of the validation rows that are not finite


def layout_of(data: Data, state: RunState, **given: object) -> Layout:
    """How the data is cut into batches. A setting that is None stays as it last was."""
    earlier = state.layout[1:] if state.layout else (32, True, False)
    if (fixed := fixed_batch(data.samples.source.reading.model)) is not None:
        earlier = (fixed, *earlier[1:])
    batching = [old if new is None else new for old, new in zip(earlier, given.values())]
    if data.stream is None:
        layout = Layout.checked(data.samples.size, *batching)
        if fixed is not None:
            _check_fixed_batch(layout, fixed)
        return layout
    for name, value in given.items():
        if value is not None and (value is not False or name == "batch_size"):
            raise SettingError(
                f"{name}: the data comes in batches, so set this where they are made"
            )
    return Layout(UNCOUNTED, *earlier)


def _check_fixed_batch(layout: Layout, fixed: int) -> None:
    if layout.batch_size != fixed:
        raise SettingError(
            f"batch_size: the model takes batches of exactly {fixed}, found {layout.batch_size}. "
            "Leave batch_size out, or make the model with a free batch axis, as "
            "torch.onnx.export does when it is given dynamic_shapes or dynamic_axes"
        )
    if layout.size % fixed and not layout.drop_last:
        raise SettingError(
            f"the model takes batches of exactly {fixed}, but the last batch of {layout.size:,} "
            f"rows would have {layout.size % fixed}: pass drop_last=True"
        )


def check_file_settings(checkpoint: Any, every: Any, resume: Any, overwrite: Any) -> None:
    given = {
        "checkpoint_every": checked_argument("checkpoint_every", every, Size | None),
        "resume": checked_argument("resume", resume, bool),
        "overwrite": checked_argument("overwrite", overwrite, bool),
    }
    if checkpoint is None:
        for name in filter(given.get, given):
            raise SettingError(
                f"{name}: expected a path as checkpoint too, found none. Pass "
                "checkpoint='run.json', for example"
            )
    elif not isinstance(checkpoint, str | os.PathLike):
        raise SettingError(f"checkpoint: expected a path, found {checkpoint!r:.60}")
    if resume and overwrite:
        raise SettingError(
            "expected resume or overwrite, found both: resume continues the run in the file, and "
            "overwrite replaces it"
        )


def check(fit: Fit, scan_labels: bool) -> None:
    (setup, state), layout = fit.run, fit.layout
    withheld.check(setup.model)
    if not fit.new_epoch:
        _check_continuation(fit)
    _check_one_shots(fit)
    _check_monitors(fit)
    check_hooks(fit.hooks)
    _remaining.check_weights_would_move(fit)
    size = layout.batch_size if fit.stream is None else fit.samples.size
    check_data(setup.model, fit.scorer, fit.samples, size, scan_labels, training=True)
    _check_all_weights_are_owned(setup)
    _check_groups(setup)
    if fit.validation is not None:
        check_data(setup.model, *fit.validation, size, scan_labels, training=False)
        # Try such rows on the model, since it may take NaN to mean a missing value.
        rows = rows_not_finite(fit.validation[1], _TRIED_ROWS)
        batches = np.array_split(rows, -(-len(rows) // layout.batch_size)) if len(rows) else []
        if (fault := find_undefined(setup.model, *fit.validation, batches)) is not None:
            raise InputError(f"{fault}, so there would be no score: fill it in, or leave it out")
    epoch_end = state.step + layout.batch_count - (0 if fit.new_epoch else state.batch)
    reaches_last = not layout.drop_last and (fit.max_steps is None or fit.max_steps >= epoch_end)
    has_single = layout.batch_size == 1 or (reaches_last and layout.size % layout.batch_size == 1)
    if has_single and fit.stream is None:
        check_single_row(setup.model, fit.samples)
    if setup.keep_best and state.best_model is None:
        copy.deepcopy(setup.model)  # which may be refused
    _check_checkpoint(fit)


def _check_continuation(fit: Fit) -> None:
    state, layout = fit.state, fit.layout
    if state.layout is None:
        return
    earlier = Layout(*state.layout)
    if (layout.size == UNCOUNTED) != (earlier.size == UNCOUNTED):
        raise InputError(
            "expected data of the kind that this run has trained on, but one comes as rows and the "
            "other as batches. Pass new_epoch=True to go on with other data"
        )
    is_resumed = state.batch or (state.log.is_loaded and state.step)
    if fit.stream is not None and is_resumed and not fit.stream.repeats():
        raise InputError(
            "this run cannot be resumed exactly, as its batches would not be the same again: "
            "they are shuffled or random, or can be read only once. Pass new_epoch=True to go on "
            "from the start of the epoch. To resume exactly, give fit() the rows instead of "
            "batches, or a function that takes the epoch's number and seeds the batches with it"
        )
    if layout.size != earlier.size:
        raise InputError(
            f"expected the {earlier.size:,} rows that this run has trained on, found "
            f"{layout.size:,}: the order of the data depends on their number. "
            "Pass new_epoch=True to go on with other data"
        )
    if state.data not in (None, fit.digests[""]) and (state.batch or state.log.is_loaded):
        raise InputError(
            "expected the rows that this run has trained on, found others or another order, so "
            "the run cannot continue exactly. Pass new_epoch=True to go on with other data"
        )
    if fit.samples.chosen is not None and state.data not in (None, fit.digests[""]):
        raise InputError(
            "with another seed or other data, validation could get rows that this run has "
            "trained on. Use the same seed and data as before, or pass new_epoch=True to accept "
            "that"
        )
    for name, old, new in zip(Layout._fields, earlier, layout):
        if old != new and state.batch:
            raise SettingError(
                f"expected {name}={old}, found {new}: the run is {state.batch} batches into "
                f"epoch {state.epoch + 1}, and other batches would skip or repeat rows. "
                "Finish the epoch as it began, or pass new_epoch=True to start it afresh"
            )


def _check_one_shots(fit: Fit) -> None:
    """Refuse an iterator that would be empty in the second epoch."""
    epochs = (fit.epochs or 0) - fit.state.epoch
    if fit.epochs is None and fit.stream is None:
        epochs = _remaining.steps_left(fit.state.position, fit) // fit.layout.batch_count
    for name, stream in ("x", fit.stream), ("validation", fit.validation_stream):
        if stream is not None and stream.is_one_shot and epochs > 1:
            raise InputError(
                f"{name}: an iterator can be read only once, but fit() has to train for {epochs} "
                f"epochs. {GIVE_A_FUNCTION}"
            )


def _check_monitors(fit: Fit) -> None:
    setup, state = fit.run
    followed = fit.followed(setup.monitor, setup.mode)
    if (plateau := fit.run.plateau) is not None:
        fit.followed(plateau.monitor, plateau.mode)
    if setup.min_delta and setup.patience is None and not state.step:
        raise SettingError("min_delta has no effect without patience: set patience too")
    if state.best is None or fit.new_epoch or not _best.starts_anew(fit):
        return
    name, _, epoch = state.best
    if name != followed.name:
        if setup.monitor is None and (setup.keep_best or setup.patience is not None):
            raise SettingError(
                f"this run monitors {name!r}, but would now monitor {followed.name!r}: "
                "give fit() the validation data that it had before, or set trainer.monitor"
            )
    elif state.best_model is not None and followed.is_on_other_data(state.basis):
        raise InputError(
            f"the best model, from epoch {epoch}, was chosen by {name} on other data, so new "
            "scores cannot be compared with it. Give the earlier data, or save best_model() and "
            "pass new_epoch=True to look for a new best"
        )


def _check_all_weights_are_owned(setup: Setup) -> None:
    """Refuse a model whose `forward` uses a trainable weight that the trainer would not update."""
    trained = {tensor._key for tensor in tensors_in([setup.model, setup.loss])}
    for layer in [*layers_in(setup.model), *functions_in(setup.loss)]:
        outside = ownership.unowned_weights(layer) if layer._is_custom else []
        if any(p is not None and p.trainable and p._key not in trained for p in outside):
            raise SettingError(
                f"{layer._describe()} uses a weight that none of its fields holds, which would not "
                f"be trained: {ownership.REMEDY}, or freeze it"
            )


def _check_groups(setup: Setup) -> None:
    trained = {tensor._key for tensor in tensors_in([setup.model, setup.loss])}
    for number, group in enumerate(setup.optimizer.groups):
        if not group._entries or not all(entry & trained for entry in group._entries):
            found = "weights that are not the model's" if group._keys else "no weights"
            raise SettingError(
                f"groups[{number}] lists {found}, so its settings would have no effect. Build it "
                "from the trainer's own model: a copy or a loaded model has weights of its own"
            )


def _check_checkpoint(fit: Fit) -> None:
    """Check before training that the checkpoint can be written."""
    if fit.checkpoint is None:
        return
    path = os.fspath(fit.checkpoint)
    if fit.ranks.rank == 0:
        folder = os.path.dirname(os.path.abspath(path))
        is_folder = os.path.isdir(path) or not os.path.basename(path)
        if is_folder or not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
            raise FormatError(f"checkpoint: expected a file in a writable folder, found {path!r}")
        if os.path.isfile(path) and not os.access(path, os.W_OK):
            raise FormatError(
                f"checkpoint: {path!r} is write-protected, so the run could not be saved. Allow "
                "writing to it, or open it with Trainer.load and give another checkpoint"
            )
        with naming_file(path, "written"):
            try_replacing(path)
        if not fit.overwrite:
            fit.run.check_may_replace(path, "pass resume=True to continue it")
        fit.run.write(nowhere())


def scale_float16(setup: Setup) -> None:
    optimizer = setup.optimizer
    if isinstance(optimizer, Descent) and computes_in_float16(setup.model):
        optimizer.loss_scale = optimizer.loss_scale or LossScale()


def fingerprint(fit: Fit) -> dict[str, object]:
    """What every rank must agree on."""
    setup, state = fit.run
    parameters = tensors_in([setup.model, setup.loss])
    return {
        "number of rows, batch size, shuffle and drop_last": tuple(fit.layout),
        "number of validation rows": fit.validation and fit.validation[1].size,
        "digests of the data": fit.digests,
        "seed": setup.seed,
        "step": (state.step, setup.optimizer.steps),
        "epochs and max_steps": (fit.epochs, fit.max_steps),
        "optimiser": repr(setup.optimizer),
        "average": repr(setup.average),
        "scores": (fit.scorer.names, setup.monitor, setup.mode, setup.patience),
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

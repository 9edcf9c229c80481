"""Brings the run in a checkpoint of version 1 to today's form.

That version did not record of which data a best score is. The next `fit` finds out.
"""

from __future__ import annotations

import copy
import math
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from mindlayers._core.tensor import Tensor
from mindlayers._errors import FormatError
from mindlayers._layer.layer import Layer
from mindlayers.training._calls import CallLog
from mindlayers.training._configured import Record
from mindlayers.training._evaluation import own_tally, scores_of
from mindlayers.training._ranks import ALONE
from mindlayers.training._scores import Scorer

if TYPE_CHECKING:
    from mindlayers.training._fit import Fit
    from mindlayers.training._trainer import Trainer

_UNKNOWN = "unknown"  # in place of the data's digest, at the end of a basis


def upgrade_from_version_1(section: Record, model: Layer) -> None:
    """Add what version 1 did not record, as unknown. Later checks report a malformed section."""
    part, run = section.get("optimizer"), section.get("trainer")
    _state_of(part)["origin"] = None
    while isinstance(part, dict) and isinstance(parts := part.get("parts"), dict):
        part = parts.get("schedule", parts.get("then"))
        if isinstance(part, dict) and part.get("type") == "PlateauSchedule":
            _state_of(part)["basis"] = _basis(part, run)
    state = _state_of(run)
    best = state.get("best")
    state.update(data=None, basis=_basis(run, run), calls=[], kept=[])
    state["to_beat"] = best[1] if isinstance(best, tuple | list) and len(best) > 1 else None
    weights = state.pop("best_weights", None)
    state["best_model"] = _with_weights(model, weights) if weights else None


def _basis(record: Any, run: Any) -> str | None:
    """The score that a trainer or a schedule followed, and the direction that version 1 took."""
    with suppress(LookupError, TypeError):
        monitor, mode = record["settings"]["monitor"], record["settings"]["mode"]
        name = monitor or ("val_loss" if "val_loss" in run["state"]["history"][-1] else "loss")
        by_name = "max" if "accuracy" in name else "min"
        return f"{name} {by_name if mode == 'auto' else mode} {_UNKNOWN}"
    return None


def take_modes(saved: Trainer, script: Trainer) -> None:
    """Let a resuming script give the `mode` that version 1 guessed from a score's name."""
    for old, new in zip(saved._followers(), script._followers()):
        if old.mode == "auto" and (old._basis or "").endswith(_UNKNOWN):
            old.mode = new.mode
            saved._log = CallLog.loaded(saved, [])


def recognise_data(fit: Fit) -> None:
    """Let the best scores of version 1 count on, if the call has the data that they are of."""
    for follower in fit.trainer._followers():
        if (basis := follower._basis) is not None and basis.endswith(_UNKNOWN):
            prefix = "val_" if basis.startswith("val_") else ""
            if prefix in fit.digests and _is_same_data(fit, prefix):
                follower._basis = f"{basis.removesuffix(_UNKNOWN)}{fit.digests[prefix]}"


def _is_same_data(fit: Fit, prefix: str) -> bool:
    """Whether the weights of some epoch give its validation loss again.

    Where the file has no such weights, the caller's word counts: other data needs `new_epoch`.
    """
    trainer, losses = fit.trainer, dict(enumerate(fit.trainer._history, 1))
    model, epoch = trainer._best_model, trainer.best_epoch
    if model is None:
        model, epoch = trainer.model, None if trainer._batch else trainer._epoch
    if not prefix or fit.validation is None or "val_loss" not in losses.get(epoch or 0, {}):
        return not fit.new_epoch
    samples = fit.validation[1]
    scorer = Scorer(trainer.loss, (), samples.size)
    tally = own_tally(model, scorer, samples, fit.layout.batch_size, ALONE)
    found = scores_of(scorer, samples, [tally])["loss"]
    return math.isclose(found, losses[epoch or 0]["val_loss"], rel_tol=1e-3, abs_tol=1e-7)


def _state_of(record: Any) -> Record:
    state = record.get("state") if isinstance(record, dict) else None
    return state if isinstance(state, dict) else {}


def _with_weights(model: Layer, weights: Any) -> Layer:
    twin = copy.deepcopy(model)
    shapes = [isinstance(w, Tensor) and w.shape for w in weights] if type(weights) is list else None
    if shapes != [parameter.shape for parameter in twin.parameters()]:
        raise FormatError("best_weights: expected the shapes of the model's parameters")
    for parameter, values in zip(twin.parameters(), weights):
        parameter._replace(values._data, values.dtype)
    return twin

"""Brings the run in a checkpoint of version 1 to today's form.

That version did not record of which data a best score is. The next `fit` finds out.
"""

from __future__ import annotations

import copy
from contextlib import suppress
from typing import Any

from mindlayers._core.tensor import Tensor
from mindlayers._errors import FormatError
from mindlayers._layer.layer import Layer
from mindlayers.training._configured import Record

UNKNOWN = "unknown"  # in place of the data's digest, at the end of a basis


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
        return f"{name} {by_name if mode == 'auto' else mode} {UNKNOWN}"
    return None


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

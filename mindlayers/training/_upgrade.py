"""Brings the run in a checkpoint of version 1 to today's form."""

import copy
from typing import Any

from mindlayers._core.layer import Layer
from mindlayers._core.tensor import Tensor
from mindlayers._errors import FormatError
from mindlayers.training._configured import Record


def upgrade_from_version_1(section: Record, model: Layer) -> None:
    """Add what version 1 did not record, as unknown. Later checks report a malformed section."""
    part = section.get("optimizer")
    _state_of(part)["origin"] = None
    while isinstance(part, dict) and isinstance(parts := part.get("parts"), dict):
        part = parts.get("schedule", parts.get("then"))
        if isinstance(part, dict) and part.get("type") == "PlateauSchedule":
            _state_of(part)["basis"] = None
    state = _state_of(section.get("trainer"))
    best = state.get("best")
    state.update(data=None, validation=None, basis=None, stages=[], kept=[])
    state["to_beat"] = best[1] if isinstance(best, tuple | list) and len(best) > 1 else None
    weights = state.pop("best_weights", None)
    state["best_model"] = _with_weights(model, weights) if weights else None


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

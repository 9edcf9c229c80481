"""What `to_onnx` adds to a file as text for `from_onnx`: the metadata, and notes on training."""

import json
from collections.abc import Mapping
from typing import Any

from mindlayers._errors import FormatError

# The property that lists the model's own keys, each with "text" or "json".
_OWN_KEYS = "mindlayers.metadata"


# A tensor, a node or a graph keeps its notes in its description, where runtimes ignore them.
_NOTES = "mindlayers: "
ROLE = "role"  # of a tensor: "weight", "frozen" or "constant"
PADDING = "padding_idx"  # of a Gather: the row that gets no gradient
STOP = "stop_gradient"  # on an Identity
FIXED = "fixed_statistics"  # on a BatchNormalization that uses its running statistics in training
# Any other note on a graph is a way in which it trains differently, and says where that shows.


def to_notes(notes: Mapping[str, str]) -> str:
    return _NOTES + json.dumps(notes) if notes else ""


def from_notes(description: str) -> dict[str, str]:
    if not description.startswith(_NOTES):
        return {}
    try:
        return {str(k): str(v) for k, v in json.loads(description.removeprefix(_NOTES)).items()}
    except (AttributeError, ValueError, RecursionError):
        raise FormatError(
            f"expected JSON in the notes that to_onnx wrote, found {description!r:.80}"
        ) from None


def to_properties(metadata: Mapping[str, Any]) -> dict[str, str]:
    properties, kinds = {}, {}
    for key, value in metadata.items():
        is_text = isinstance(value, str)
        properties[key] = value if is_text else json.dumps(value, default=_plain)
        kinds[key] = "text" if is_text else "json"
    return {**properties, _OWN_KEYS: json.dumps(kinds)} if kinds else {}


def from_properties(properties: Mapping[str, str]) -> tuple[dict[str, Any], dict[str, str]]:
    """The metadata that `to_properties` wrote, and the other properties.

    A value that another tool has left unreadable counts among the others.
    """
    own, others = {}, dict(properties)
    try:
        kinds = dict(json.loads(others[_OWN_KEYS]))
    except (KeyError, TypeError, ValueError, RecursionError):
        return {}, others
    del others[_OWN_KEYS]
    for key, kind in kinds.items():
        try:
            own[key] = json.loads(others[key]) if kind == "json" else others[key]
        except (KeyError, ValueError, RecursionError):
            continue
        del others[key]
    return own, others


def _plain(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"found {type(value).__name__}")
    return value.tolist()

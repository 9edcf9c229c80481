"""A model's metadata as the properties of an ONNX file, which hold only text, and back."""

import json
from collections.abc import Mapping
from typing import Any

# The property that lists the model's own keys, each with "text" or "json".
_OWN_KEYS = "mindlayers.metadata"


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

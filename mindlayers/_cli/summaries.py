"""Short descriptions of the long settings of `Columns` and `Tokenizer`, read from a file's records.

A record may be damaged or edited, so one that is not as expected is shown as it is.
"""

import json
from collections import Counter
from contextlib import suppress
from typing import Any

import xxhash

from mindlayers._cli._output import brief
from mindlayers.serialization.differences import Change
from mindlayers.serialization.reader import Document

_MOST_NAMES = 6


def summarized(layer_type: str, settings: dict[str, Any]) -> dict[str, Any]:
    """The settings, with a count of each kind of column, or the size of a vocabulary."""
    if layer_type == "Tokenizer" and "definition" in settings:
        return settings | {"definition": _tokenizer(settings["definition"])}
    if columns := columns_of(layer_type, settings):
        kinds = Counter(kind for _, kind, _ in columns)
        return settings | {"columns": ", ".join(f"{n} {kind}" for kind, n in kinds.items())}
    return settings


def columns_of(layer_type: str, settings: dict[str, Any]) -> list[tuple[str, str, str]]:
    """The name, the kind and the fitted values of each column that the layer reads."""
    columns = settings.get("columns") if layer_type == "Columns" else None
    if not isinstance(columns, dict):
        return []
    entries = [(name, entry) for name, entry in columns.items() if isinstance(entry, dict)]
    return [(name, str(entry.get("kind")), _fitted(entry)) for name, entry in entries]


def _fitted(entry: dict[str, Any]) -> str:
    parts = []
    for key, value in entry.items():
        if key == "categories" and isinstance(value, list):
            parts.append(f"{len(value):,} categories: {_some(value)}")
        elif isinstance(value, float):
            parts.append(f"{key}={value:.6g}")
        elif key != "kind" and value is not False and value != []:
            parts.append(f"{key}={brief(value, 60)}")
    return " ".join(parts)


def _some(names: list[Any]) -> str:
    shown = [brief(name, 24) for name in names[:_MOST_NAMES]]
    return ", ".join(shown + ["..."] * (len(names) > _MOST_NAMES))


def _tokenizer(definition: Any) -> Any:
    """A tokeniser's algorithm and size, and a digest that tells it from others of that size."""
    with suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        model, digest = json.loads(definition)["model"], xxhash.xxh32_hexdigest(definition.encode())
        return f"{model.get('type', 'a model')} of {len(model['vocab']):,} tokens, #{digest}"
    return definition


def summarized_change(change: Change, new: Document | None) -> Change:
    """A changed setting in a form that shows the difference, which long values would hide."""
    layer_type = new.layers.get(change["layer"], {}).get("type") if new else None
    old, now = change["old"], change["new"]
    if layer_type == "Tokenizer" and change["setting"] == "definition":
        return change | {"old": _tokenizer(old), "new": _tokenizer(now)}
    if layer_type == "Columns" and isinstance(old, list) and isinstance(now, list):
        before, after = ({brief(name): name for name in names} for names in (old, now))
        if change["setting"].endswith(".categories") and before.keys() != after.keys():
            return change | {"old": _only_in(before, after), "new": _only_in(after, before)}
    return change


def _only_in(these: dict[str, Any], others: dict[str, Any]) -> str:
    own = [str(name) for key, name in these.items() if key not in others]
    return f"{len(these):,} in all" + f", with {', '.join(own)}" * bool(own)

"""A run's history in the form that a checkpoint holds.

Each full block of epochs is one string of JSON, which is made once. The epochs since then are plain
entries. So writing a checkpoint takes about as long late in a run as early in it.
"""

import json
from collections.abc import Sequence
from typing import Any, TypeAlias

from mindlayers._errors import FormatError
from mindlayers.serialization.fields import field_type
from mindlayers.serialization.values import decode, encode

Entry: TypeAlias = dict[str, float]  # one epoch's position, rate and scores

SAVED_HISTORY = list[dict[str, int | float] | str]
_BLOCK = 50


class HistoryPacker:
    """Packs one history, which may only grow."""

    def __init__(self) -> None:
        self._blocks: list[str] = []

    def packed(self, history: list[Entry]) -> list[Entry | str]:
        while (start := len(self._blocks) * _BLOCK) + _BLOCK <= len(history):
            block = history[start : start + _BLOCK]
            self._blocks.append(json.dumps(block, separators=(",", ":"), default=float))
        return [*self._blocks, *history[start:]]


def unpacked(saved: Sequence[Any]) -> list[Any]:
    """One entry for each epoch of a saved history, which may come from any file."""
    return [entry for item in saved for entry in (_parsed(item) if type(item) is str else [item])]


def unpacked_json(saved: list[Any]) -> list[Any]:
    """A history as parsed from a file, spelt as it would be if none of its epochs were packed."""
    return list(encode(unpacked(decode(saved, {})), field_type(SAVED_HISTORY), repr))


def _parsed(block: str) -> list[Entry]:
    try:
        entries = json.loads(block)
    except (ValueError, RecursionError):
        entries = None
    if type(entries) is not list or not all(map(_is_entry, entries)):
        raise FormatError(f"history: expected a list of epochs as JSON, found {block!r:.60}")
    return entries


def _is_entry(entry: Any) -> bool:
    return type(entry) is dict and all(type(value) in (int, float) for value in entry.values())

"""Printing reports. Text from a file stays text, whatever the terminal."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from mindlayers._errors import printable
from mindlayers._table import aligned_lines


def shown(text: str) -> str:
    """The text with control characters escaped, and any that standard output cannot encode."""
    encoding = sys.stdout.encoding or "utf-8"
    text = text if text.isprintable() else printable(text)
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(line: str = "") -> None:
    print(shown(line))


def say_json(report: Any) -> None:
    print(json.dumps(report, indent=2, allow_nan=False))


def say_table(rows: Iterable[Sequence[str]], right_aligned: Sequence[int] = ()) -> None:
    for line in aligned_lines([list(map(printable, row)) for row in rows], right_aligned):
        say(line)


def brief(value: Any, most: int = 70) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= most else text[: most - 3] + "..."


def byte_size(count: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} GB"

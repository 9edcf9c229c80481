"""Building HTML. Every plain string is escaped, so that a file's text can only be text."""

import html
from collections.abc import Iterable
from functools import cache
from typing import Any

from mindlayers._errors import printable

FOLD = 100  # a browser lays out only what is open, so longer lists fold in runs of this many


class Markup(str):
    """Text that is HTML already."""


def join(*content: Any) -> Markup:
    """Join markup, plain strings and iterables of either. Empty and false items are left out."""
    return Markup(_joined(content))


def _joined(content: Iterable[Any]) -> str:
    parts = [
        item if type(item) is Markup else _escape(item) if isinstance(item, str) else _joined(item)
        for item in content
        if item
    ]
    return "".join(parts)


def _escape(text: str) -> str:
    return html.escape(text if text.isprintable() else printable(text))


def tag(spec: str, /, *content: Any, **attributes: str | float | None) -> Markup:
    """Make an element. `spec` is its name and then its classes, as in "span.chip.shared"."""
    name, _, classes = spec.partition(".")
    opening = f'{name} class="{classes.replace(".", " ").strip()}"' if classes else name
    for key, value in attributes.items():
        if value is not None and value is not False:
            text = "" if value is True else _escape(value) if isinstance(value, str) else value
            opening += f' {key.replace("_", "-")}="{text}"'
    return Markup(f"<{opening}>{_joined(content)}</{name}>")


def cells(*content: Any, numbers: int = 0) -> list[Markup]:
    """Make the cells of a row. The last `numbers` cells are aligned as figures."""
    first = len(content) - numbers
    return [tag("td.number" if i >= first else "td", item) for i, item in enumerate(content)]


def table(headings: tuple[str, ...], rows: Iterable[Markup], numbers: int = 0) -> Markup:
    def run(part: list[Markup]) -> Markup:
        return tag("div.scroll", tag("table", _head(headings, numbers), tag("tbody", part)))

    listed = list(rows)
    if len(listed) <= 2 * FOLD:
        return run(listed) if listed else join()
    return join(
        fold(f"Rows {i + 1:,} to {min(i + FOLD, len(listed)):,}", run(listed[i : i + FOLD]))
        for i in range(0, len(listed), FOLD)
    )


@cache
def _head(headings: tuple[str, ...], numbers: int) -> Markup:
    first = len(headings) - numbers
    row = (tag("th.number" if i >= first else "th", text) for i, text in enumerate(headings))
    return tag("thead", tag("tr", row))


def fold(heading: str, content: Markup, opened: bool = False) -> Markup:
    return content and tag("details.fold", tag("summary", heading), content, open=opened)


def definitions(pairs: Iterable[tuple[str, Any]]) -> Markup:
    items = join(tag("div", tag("dt", term), tag("dd", meaning)) for term, meaning in pairs)
    return items and tag("dl", items)


def chip(kind: str, text: str) -> Markup:
    return tag(f"span.chip.{kind}", text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def shape_text(sizes: Iterable[object]) -> str:
    return " \N{MULTIPLICATION SIGN} ".join(map(str, sizes)) or "scalar"

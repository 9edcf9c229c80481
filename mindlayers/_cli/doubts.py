"""Rows of a CSV file that would pass for samples or comments, but may be headers or totals."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from mindlayers._cli.cells import DELIMITERS, Row, is_name, is_number, name_key, split, value_of
from mindlayers._cli.spool import Spool, blocks
from mindlayers._errors import FormatError

_STEMS = "total", "totaal", "sum", "somme", "gesamt", "итог", "合计", "合計"
_TOTAL = r"(sub)?total(s|e|es)?|totaal|(zwischen)?summe|suma?|somme|gesamt\w*|итого?|合计|合計"
# These also name ordinary samples, so they count only in the first and the last row.
_SUMMARY = (
    rf"({_TOTAL})\b.*|(all|overall|average|avg|mean|median|min(imum)?|max(imum)?|std"
    r"|mittelwert|moyenne)\W*"
)


def counts(cells: Sequence[str]) -> bool:
    """Whether the cells count up from zero: 0, 1, 2 and so on."""
    return list(cells) == list(map(str, range(len(cells))))


@np.errstate(invalid="ignore")
def could_be_header(top: list[str], below: list[list[str]], numeric: list[int]) -> bool:
    """Whether a first row of numbers looks more like names than like the rows below it."""
    if not below or not numeric or not all(is_number(top[c]) for c in numeric[1:] or numeric):
        return False
    names, *rows = ([cells[c] for c in numeric] for cells in (top, *below[:20]))
    if counts(names) or names == ["False", "True"] or is_name(names[0]):  # or "id,1,2"
        return not counts(names + rows[0])
    values = np.array([[*map(value_of, cells)] for cells in (names, *rows)])
    first, rest, steps = values[0], values[1:], np.diff(values)
    ordered: Any = (steps > 0).all(1) | (steps < 0).all(1)
    even = ordered & np.isclose(steps, steps[:, :1]).all(1)
    whole = all(map(str.isdecimal, names)) and len({*names}) == len(names)
    alike = (first.min() / 2 <= rest) & (rest <= first.max() * 2)
    like_years = first.min() >= 100 and first.max() < 10_000 and not alike.any()
    above_fractions = rest.size >= 6 and not any(c.lstrip("-").isdecimal() for r in rows for c in r)
    run = ordered if len(names) >= 7 else even  # an order that is too long to be chance
    return bool(
        (like_years and (whole or (ordered[0] and len(names) > 1)))
        or (above_fractions and whole and len(names) > 1)
        or (len(names) >= 4 and run[0] and run[1:].mean() < 0.5)
    )


def could_be_amounts(names: Sequence[str], below: Sequence[Sequence[str]]) -> bool:
    """Whether names such as "5kg" may be a sample with units, as the numbers below are similar."""
    for name, column in zip(names, zip(*below[:20])):
        amount = re.fullmatch(r"([-+]?\d[\d.,]*)(?!(st|nd|rd|th)$)[^\d.,_][^\d_]*", name)
        sizes = [abs(value_of(cell)) for cell in column if is_number(cell)]
        if not (
            amount and sizes and min(sizes) / 10 <= abs(value_of(amount[1])) <= max(sizes) * 10
        ):
            return False
    return bool(names and below)


def header_or_sample(line: int) -> FormatError:
    return FormatError(
        f"line {line} could name the columns or be a sample; say --header or --no-header"
    )


def names_in_comment(row: Row, delimiter: str, width: int, sought: list[str] | None) -> Row | None:
    """The names in a line such as `# a,b`, or None if it is a remark.

    Words that only spaces separate may be either. They count as names if `sought` has one of them,
    or if `sought` is None.
    """
    text, known = row.text.lstrip("#% "), {*(sought or ())}
    readings = [split(text, other) for other in (delimiter, *DELIMITERS)]
    readings += [row.cells] * (row.cells[0] != "#")  # as in "# of rooms,area"
    fitting = [cells for cells in readings if len(cells) == width]
    cells = max(fitting, key=lambda cells: len(known & {*map(name_key, cells)}), default=[""])
    is_list = width > 1 and (sought is None or not re.search(r"[^,;|\s] +[^,;|\s]", text))
    is_list = all(map(is_number, cells)) or (is_list and all(map(is_name, cells)))
    words = [*dict.fromkeys(w for w in map(name_key, re.findall(r"\w+", text)) if w in known)]
    is_reordered = len(words) == len(known) > 1 and words != sought  # as in "# b [m] a [kg]"
    if is_list or is_reordered or known & {*map(name_key, cells)} - {""}:
        return row._replace(cells=cells if fitting else [text])
    return None


def mentions_a_total(text: str) -> bool:
    """Whether the text may have a word such as "total". This is quicker than `find_total`."""
    return any(map(text.lower().__contains__, _STEMS))


def find_total(texts: list[str], delimiter: str) -> int | None:
    """The first line with a cell such as "Total" or "East total"."""
    lowered, edge = "\n".join(texts).lower(), re.escape(delimiter)
    if not mentions_a_total(lowered):
        return None
    found = re.search(rf'(^|{edge})[" ]*(\w+ )?({_TOTAL})[:" ]*($|{edge})', lowered, re.M)
    return found and lowered.count("\n", 0, found.start())


def is_summary(row: Row, others: list[str]) -> bool:
    """Whether the row has a label such as "Mean". One that other lines have too is a category."""
    labels = [cell for cell in row.cells if re.fullmatch(_SUMMARY, cell, re.I)]
    words = [re.compile(rf"\b{re.escape(label)}(?!\w)") for label in labels]
    return any(not any(word.search(text) for text in others if text != row.text) for word in words)


@np.errstate(all="ignore")
def ends_with_sum(samples: Spool) -> bool:
    """Whether the last row is the sum of the rows above it.

    To rule out chance, at least two columns must each add up three or more values other than zero.
    """
    last: Any = samples[-1:][0]
    above = sum(block.sum(0, np.float64) for block in blocks(samples)) - last
    if len(samples) < 4 or not np.allclose(above, last, 1e-4, 0):
        return False
    terms = sum((block != 0).sum(0) for block in blocks(samples))
    return int(np.count_nonzero(terms > 3)) > 1

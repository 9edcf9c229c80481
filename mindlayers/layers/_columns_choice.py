"""Chooses the kind of a column from its values, when the user has not named one."""

import datetime as dt
import re
from collections import Counter

import numpy as np

from mindlayers._core.cells import Cells, Plain
from mindlayers.layers._columns_kinds import (
    Boolean,
    Category,
    Column,
    Date,
    Embedded,
    Ignored,
    Number,
    Text,
    count_categories,
    has_gaps,
    words_of,
)
from mindlayers.layers._columns_values import BOOLEAN_WORDS, ISO_DATE, NUMBER, is_gap_word

_MOST_ONE_HOT = 32  # categories; a column with more gets an embedding
_MOST_EMBEDDED = 10_000  # categories; rarer ones share the code for unseen categories
_IDENTIFYING = 0.9  # the share of distinct values above which text is an id or free text
# A word becomes a feature only if it recurs more often than the parts of random ids do by chance.
_FEWEST_ROWS, _SMALLEST_SHARE = 5, 0.01

_CODE = re.compile(r"0\d+", re.A)  # such as the postcode 0150
_LOCAL_NUMBER = re.compile(r"[-+]?[$€£]?\d[\d.,]*%?", re.A)
_LOCAL_DATE = re.compile(
    r"(\d\d?([/.-])\d\d?\2\d{4}|\d\d?/\d\d?/\d\d|\d{4}/\d\d?/\d\d?)( .*)?", re.A
)
_FITS = {"number": Number.fit, "boolean": Boolean.fit, "date": Date.fit}


def fit_column(cells: Cells) -> Column:
    """Fit the kind that the values suggest. Text is judged by what it says, as in a CSV file."""
    if not len(cells.values):
        return Ignored("it held no values")
    if _is_row_index(cells):
        return Ignored("it looks like the row numbers that pandas saves with a table")
    if cells.is_categorical:
        return _fit_categories(cells)
    if isinstance(cells.values, np.ndarray):
        return _FITS[{"b": "boolean", "M": "date"}.get(cells.values.dtype.kind, "number")](cells)
    looks = list(map(_looks_like, cells.values))
    found = Counter(looks)
    del found["gap"]
    if not found:
        return Ignored("it held no values")
    if len(found) == 1 and (only := next(iter(found))) in _FITS:
        return _FITS[only](cells)
    if "code" not in found:
        _refuse_spoilt(cells, looks, found)
    return _fit_categories(cells)


def _is_row_index(cells: Cells) -> bool:
    """Such a column would give away the labels of a table that was sorted by them."""
    if cells.name not in ("__index_level_0__", "Unnamed: 0", ""):
        return False
    values = cells.distinct().values
    return len(values) == len(cells) and all(str(value).isdecimal() for value in values)


def _looks_like(value: Plain) -> str:
    if not isinstance(value, str):
        return {bool: "boolean", dt.datetime: "date"}.get(type(value), "number")
    if NUMBER.fullmatch(value):
        return "code" if _CODE.fullmatch(value) else "number"
    if value[0].isalpha() or is_gap_word(value):
        is_boolean = value.lower() in BOOLEAN_WORDS
        return "boolean" if is_boolean else "gap" if is_gap_word(value) else "text"
    if ISO_DATE.fullmatch(value):
        return "date"
    if _LOCAL_DATE.fullmatch(value):
        return "local date"
    return "local number" if _LOCAL_NUMBER.fullmatch(value) and value.count(".") < 2 else "text"


def _refuse_spoilt(cells: Cells, looks: list[str], found: Counter[str]) -> None:
    """Refuse numbers or dates with unreadable cells among them, which would become categories."""
    total, numbers = found.total(), found["number"] + found["local number"]
    fractions = (
        look == "number" and not float(value).is_integer()  # type: ignore[arg-type]
        for value, look in zip(cells.values, looks)
        if not isinstance(value, int)
    )
    if found["date"] + found["local date"] > total / 2:
        kind, expected = "date", "a date, or ISO text such as 2024-03-01"
    elif numbers >= 0.9 * total or (numbers > total / 2 and any(fractions)):
        kind, expected = "number", "a number such as 1234.5"
    else:
        return
    place = next(i for i, look in enumerate(looks) if look not in (kind, "gap"))
    advice = f"; correct it, write None for a gap, or pass kinds={{{cells.name!r}: 'category'}}"
    raise cells.error(place, f"{expected}, as the column seems to hold {kind}s", advice)


def _fit_categories(cells: Cells) -> Column:
    counts = count_categories(cells)
    if len(counts) <= _MOST_ONE_HOT:
        return Category(sorted(counts), has_gaps(cells))
    total = counts.total()
    is_nearly_unique = len(counts) > _IDENTIFYING * total
    phrases_seen_once = (count == 1 and len(words_of(name)) > 1 for name, count in counts.items())
    may_be_prose = is_nearly_unique or sum(phrases_seen_once) > total / 2
    fewest_rows = max(_FEWEST_ROWS, round(_SMALLEST_SHARE * total))
    if may_be_prose and (text := Text.fit_if_prose(cells, fewest_rows)):
        return text
    if is_nearly_unique:
        return Ignored("it looks like an id: nearly every row has a value of its own")
    # Values that occur once are left to train the code for unseen ones.
    repeated = sorted((name for name in counts if counts[name] > 1), key=lambda n: (-counts[n], n))
    return Embedded.of(sorted(repeated[:_MOST_EMBEDDED]), has_gaps(cells))

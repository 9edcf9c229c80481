"""Reads a column's cells as numbers, booleans, times or category names.

A value gives the same result whether it arrives typed or as the text of a CSV file.
"""

import datetime as dt
import math
import re
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers._core.cells import Cells, Plain, in_utc

# How other programs write a gap. Among categories these are gaps only if no category is so named.
GAP_WORDS = frozenset(("nan", "na", "n/a", "#n/a", "<na>", "nat", "null", "none"))
BOOLEAN_WORDS = {"true": True, "false": False, "yes": True, "no": False}
NUMBER = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|inf(?:inity)?)", re.I | re.A)
ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[Tt ]\d.*)?", re.A)
EPOCH = dt.datetime(1970, 1, 1)

_WHOLE_NUMBER = re.compile(r"([-+]?\d{1,100})(?:\.0*)?", re.A)
# In "-1 days +23:00:00", as pandas and Python write it, the minus belongs to the days alone.
_CLOCK_DURATION = re.compile(
    r"(?:(?P<days>-?\d+) days?,? ?\+?|(?P<minus>-))?"
    r"(?:(?P<hours>\d+):(?P<minutes>[0-5]\d):(?P<seconds>[0-5]\d(?:\.\d+)?))?",
    re.A,
)
_ISO_DURATION = re.compile(
    r"(?P<minus>-)?P(?:(?P<days>-?\d+)D)?"
    r"(?:T(?:(?P<hours>\d+)H)?(?:(?P<minutes>\d+)M)?(?:(?P<seconds>\d+(?:\.\d+)?)S)?)?",
    re.A,
)
_BOOLEAN_SPELLINGS = {**BOOLEAN_WORDS, "t": True, "f": False, "y": True, "n": False}


def is_gap_word(value: Plain) -> bool:
    return isinstance(value, str) and value.lower() in GAP_WORDS


def duration_of(text: str) -> float | None:
    """The seconds in "1 days 02:30:00", "26:30:00" or "P1DT2H30M", or None for other text."""
    found = _CLOCK_DURATION.fullmatch(text) or _ISO_DURATION.fullmatch(text)
    if not found or not any(parts := found.group("days", "hours", "minutes", "seconds")):
        return None
    seconds = sum(float(part or 0) * unit for part, unit in zip(parts, (86_400, 3600, 60, 1)))
    return -seconds if found["minus"] else seconds


def as_numbers(
    cells: Cells, takes_booleans: bool = True, takes_durations: bool = False
) -> NDArray[np.float64]:
    """A number for each row, and NaN for a gap."""

    def number(value: Any) -> float:
        if type(value) is str:
            if NUMBER.fullmatch(value):
                return float(value)
            if is_gap_word(value):
                return math.nan
            if takes_durations and (seconds := duration_of(value)) is not None:
                return seconds
            value = BOOLEAN_WORDS.get(value.lower())
        if type(value) in (int, float) or (takes_booleans and type(value) is bool):
            return float(value)
        raise ValueError

    kinds = "iufb" if takes_booleans else "iuf"
    if isinstance(cells.values, np.ndarray) and cells.values.dtype.kind in kinds:
        values = cells.values.astype(np.float64)
    else:
        cells = cells.distinct()
        values = np.array(cells.read(number, "a number"), np.float64)
    if (infinite := np.isinf(values)).any():
        raise cells.error(int(infinite.argmax()), "a finite number", "; write None for a gap")
    return cells.by_row(values, math.nan)


def as_booleans(cells: Cells) -> NDArray[np.float64]:
    """1 or 0 for each row, and NaN for a gap."""
    cells = cells.distinct()
    values = cells.read(_boolean, "true or false, yes or no, or 1 or 0")
    return cells.by_row(np.array(values, np.float64), math.nan)


def _boolean(value: Any) -> float:
    if is_gap_word(value):
        return math.nan
    if isinstance(value, str):
        value = float(value) if NUMBER.fullmatch(value) else _BOOLEAN_SPELLINGS.get(value.lower())
    if value not in (0, 1):
        raise ValueError
    return float(value)


def as_seconds(cells: Cells) -> NDArray[np.float64]:
    """The seconds since the start of 1970 in UTC for each row, and NaN for a gap."""
    if isinstance(cells.values, np.ndarray) and cells.values.dtype.kind == "M":
        return cells.by_row(cells.values.astype(np.int64) / 1e6, math.nan)
    cells = cells.distinct()
    values = cells.read(seconds_of, "a date, or ISO text such as 2024-03-01 or 2024-03-01T14:30Z")
    return cells.by_row(np.array(values, np.float64), math.nan)


def seconds_of(value: Plain) -> float:
    if isinstance(value, str) and ISO_DATE.fullmatch(value):
        value = _parsed_time(value)
    if isinstance(value, dt.datetime):
        return (value - EPOCH).total_seconds()
    if is_gap_word(value):
        return math.nan
    raise ValueError


def _parsed_time(text: str) -> dt.datetime:
    return in_utc(dt.datetime.fromisoformat(text.upper().replace(" UTC", "Z")))


def category_name(value: Plain) -> str:
    """The text by which a file lists a category. 3, 3.0 and "3" are all "3"."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, dt.datetime):
        return value.isoformat().removesuffix("T00:00:00")
    return str(value)


def meaning_of(name: str) -> str | None:
    """One name for all spellings of a number, a boolean or a time, or None for other text."""
    if whole := _WHOLE_NUMBER.fullmatch(name):
        return str(int(whole[1]))
    if NUMBER.fullmatch(name):
        number = float(name)
        # A float32 0.1 becomes 0.10000000149011612 in a list of rows, and is still the same.
        is_widened = abs(number) < 2**23 and float(np.float32(number)) == number
        return category_name(float(str(np.float32(number))) if is_widened else number)
    if ISO_DATE.fullmatch(name):
        with suppress(ValueError, OverflowError):
            return category_name(_parsed_time(name))
    truth = BOOLEAN_WORDS.get(name.lower())
    return None if truth is None else category_name(truth)

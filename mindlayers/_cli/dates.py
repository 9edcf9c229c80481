"""Reads dates as people spell them, and refuses those that could be two different days."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime

from mindlayers._errors import FormatError

# Years have four digits, as two leave the century in doubt.
_DAYS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d. %m. %Y"),
    *("%d/%m/%Y", "%m/%d/%Y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d/%b/%Y", "%d. %b %Y", "%d. %B %Y"),
    *("%b %d, %Y", "%B %d, %Y", "%b %d %Y", "%B %d %Y", "%A, %B %d, %Y", "%A, %d %B %Y"),
)
_TIMES = "%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M:%S %p"
_TIME_AT_THE_END = re.compile(r",?\s+(\d\d?:\d\d.*)")
_ISO = re.compile(r"\d{4}-?\d\d-?\d\d($|[T ])")


class Dates:
    """The dates of one column. A cell such as 31/01/2024 settles the order for the others."""

    def __init__(self, spelling: str | None) -> None:
        self._spelling = spelling  # from --date-format
        self._ruled_out: set[str] = set()
        self._readings: dict[str, dict[str, datetime]] = {}

    def study(self, cells: Iterable[str]) -> None:
        """Look at the next cells, before `read` is given any of them."""
        self._readings = {cell: self._possible(cell) for cell in dict.fromkeys(cells)}
        for readings in self._readings.values():
            if len(readings) == 1 and not readings.keys() <= self._ruled_out:
                self._ruled_out |= {_swapped(*readings)} - readings.keys()

    def read(self, cell: str) -> datetime:
        readings = self._readings[cell]
        found = {day for spelling, day in readings.items() if spelling not in self._ruled_out}
        if len(found) == 1:
            return found.pop()
        if found:
            options = " or ".join(f"--date-format '{spelling}'" for spelling in readings)
            raise FormatError(f"{cell} could have the day or the month first; say {options}")
        if readings:
            raise FormatError(
                f"{cell} has its day and month in the opposite order to other cells of the column; "
                "write all dates in one way"
            )
        raise FormatError(
            f"expected a date such as 2024-12-31, found {cell!r:.40}; correct it, or name its "
            "spelling, as in --date-format '%d/%m/%y'"
        )

    def _possible(self, cell: str) -> dict[str, datetime]:
        """The moment that the cell stands for in each spelling that fits it."""
        if self._spelling and (whole := _fitting(cell, [self._spelling])):
            return whole
        if _ISO.match(cell):
            with suppress(ValueError):
                return {"ISO": datetime.fromisoformat(cell.replace(" UTC", "Z"))}
        day, *rest = _TIME_AT_THE_END.split(" ".join(cell.split()))
        days = _fitting(day, [self._spelling] if self._spelling else _like(day))
        if not rest:
            return days
        times = [found.time() for found in _fitting(rest[0], _TIMES).values()]
        return {key: datetime.combine(d, time) for key, d in days.items() for time in times}


def _swapped(spelling: str) -> str:
    return spelling.replace("%d", "%_").replace("%m", "%d").replace("%_", "%m")


_BY_MARKS: dict[str, list[str]] = {}
for _spelling in _DAYS:
    _BY_MARKS.setdefault(re.sub(r"%\w", "", _spelling), []).append(_spelling)


def _like(day: str) -> list[str]:
    """The spellings with the same punctuation. Trying all of them would be slow."""
    return _BY_MARKS.get(re.sub(r"\w", "", day), [])


def _fitting(text: str, spellings: Iterable[str]) -> dict[str, datetime]:
    found = {}
    for spelling in spellings:
        with suppress(ValueError, re.error):
            found[spelling] = datetime.strptime(text, spelling)
    return found

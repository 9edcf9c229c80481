"""One column of a raw table, in the same form whichever library or file it came from."""

from __future__ import annotations

import datetime as dt
import math
import sys
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from enum import Enum
from numbers import Real
from types import NoneType
from typing import Any, TypeAlias
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from mindlayers._core.frames import table_library
from mindlayers._errors import InputError

# A cell's value in plain Python. None is a gap, and a `datetime` is in UTC, without a zone.
Plain: TypeAlias = bool | int | float | str | dt.datetime | None

_EXACT_INTEGERS = 2**53  # float64 holds every integer below this


class CellError(InputError):
    """A cell that cannot be read. Rows count from 0."""

    def __init__(self, column: str, row: int, problem: str) -> None:
        super().__init__(column, row, problem)
        self.column, self.row, self.problem = column, row, problem
        self.args = (f"column {column!r}, row {row}: {problem}",)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.column, self.row, self.problem), self.__dict__


@dataclass(frozen=True)
class Cells:
    """A column as its values, and for each row the place of its value among them.

    The values are an array of numbers, booleans or times, or else a list of distinct plain values,
    so that work in Python is done once for each value and not once for each row.
    """

    name: str
    values: NDArray[Any] | list[Plain]
    places: NDArray[np.intp]  # -1 for a gap
    is_categorical: bool = False  # whether the table library says that it holds categories
    are_durations: bool = False  # whether its numbers are seconds that came as lengths of time

    def __len__(self) -> int:
        return len(self.places)

    def distinct(self) -> Cells:
        """The same column, with a list of plain values."""
        if isinstance(self.values, list):
            return self
        values, places = np.unique(self.values, return_inverse=True)
        is_exact = values.dtype.kind != "f" or values.dtype == np.float64
        listed = list(map(_plain, values.tolist() if is_exact else values))
        return replace(self, values=listed, places=self.by_row(places, -1))

    def by_row(self, per_value: NDArray[Any], gap: Any) -> NDArray[Any]:
        """Spread one result for each value over the rows."""
        return np.append(per_value, gap)[self.places]

    def counts(self) -> list[int]:
        """The number of rows that hold each value."""
        return list(np.bincount(self.places + 1, minlength=len(self.values) + 1)[1:].tolist())

    def read(self, reader: Callable[[Any], Any], expected: str) -> list[Any]:
        """Apply `reader` to each value. If it raises `ValueError`, say what was `expected`."""
        results = []
        try:
            for value in self.values:
                results.append(reader(value))
        except (ValueError, OverflowError):
            raise self.error(len(results), expected) from None
        return results

    def error(self, place: int, expected: str, advice: str = "") -> CellError:
        """An error about the first row that holds the value at this place."""
        value = self.values[place]
        shown = repr(value) if isinstance(value, str) else str(value)
        row = int(np.argmax(self.places == place))
        return CellError(self.name, row, f"expected {expected}, found {shown:.60}{advice}")


def cells_of(name: str, column: Any) -> Cells:
    """Read a list, an array, or a column of pandas, Polars or Arrow."""
    if table_library(column) is not None and not isinstance(getattr(column, "dtype", 0), np.dtype):
        return _from_series(name, column)
    if not hasattr(column, "__array__"):
        return _from_objects(name, list(column))
    array = np.asarray(column)
    if array.ndim != 1:
        raise InputError(f"column {name!r}: expected one value per row, found shape {array.shape}")
    if type(column) is not np.ndarray and np.ma.is_masked(column):
        return _with_gaps(_from_array(name, array[~column.mask]), column.mask)
    return _from_array(name, array)


def _from_series(name: str, column: Any) -> Cells:
    import narwhals as nw

    if table_library(column) == "pyarrow" and not hasattr(column, "chunks"):
        column = sys.modules["pyarrow"].chunked_array([column])
    elif table_library(column) == "pandas" and not hasattr(column, "iloc"):
        column = sys.modules["pandas"].Series(column)
    series = nw.from_native(column, series_only=True)
    dtype, gaps = series.dtype, np.asarray(series.is_null().to_numpy(), bool)
    # With its gaps left in, a column of integers would become floats and lose its large values.
    present = series.filter(~series.is_null()) if gaps.any() else series
    if isinstance(dtype, nw.Datetime) and dtype.time_zone is not None:
        present = present.dt.convert_time_zone("UTC").dt.replace_time_zone(None)
    is_number = (dtype.is_integer() and dtype != nw.Int128) or dtype.is_float()
    try:
        if is_number or dtype in (nw.Boolean, nw.Date, nw.Datetime, nw.Duration):
            cells = _from_array(name, present.to_numpy())
        else:
            cells = _from_objects(name, present.to_list())
    except CellError as error:
        raise CellError(name, int(np.flatnonzero(~gaps)[error.row]), error.problem) from None
    return replace(_with_gaps(cells, gaps), is_categorical=dtype in (nw.Categorical, nw.Enum))


def _with_gaps(present: Cells, gaps: NDArray[np.bool_]) -> Cells:
    places = np.full(len(gaps), -1, np.intp)
    places[~gaps] = present.places
    return replace(present, places=places)


def _from_array(name: str, array: NDArray[Any]) -> Cells:
    kind = array.dtype.kind
    if kind not in "biufmM":
        return _from_objects(name, array.tolist())
    if kind == "m":
        return replace(_from_array(name, array / np.timedelta64(1, "s")), are_durations=True)
    if kind == "M":
        array = array.astype("datetime64[us]")
    if kind in "fM" and (gaps := np.isnan(array)).any():
        return _with_gaps(_from_array(name, array[~gaps]), gaps)
    return Cells(name, array, np.arange(len(array)))


def _from_objects(name: str, objects: Sequence[Any]) -> Cells:
    types = set(map(type, objects))
    are_durations = any(issubclass(kind, dt.timedelta | np.timedelta64) for kind in types)
    if float in types and types <= {float, int, NoneType} and _fit_float64(objects, types):
        return _from_array(name, np.array(objects, np.float64))
    if not types <= {str, int, NoneType}:  # Plain values first, as True == 1 and NaN != NaN.
        objects = _all_plain(name, objects)
        if bool in (types := set(map(type, objects))) and types & {int, float}:
            objects = [str(value).lower() if type(value) is bool else value for value in objects]
    values: dict[Plain, int] = {}
    place_of = {
        given: -1 if (value := _plain(given)) is None else values.setdefault(value, len(values))
        for given in dict.fromkeys(objects)
    }
    places = np.fromiter(map(place_of.__getitem__, objects), np.intp, len(objects))
    return Cells(name, list(values), places, are_durations=are_durations)


def _fit_float64(objects: Sequence[Any], types: set[type]) -> bool:
    return int not in types or all(abs(v) < _EXACT_INTEGERS for v in objects if type(v) is int)


def _all_plain(name: str, objects: Sequence[Any]) -> list[Plain]:
    values: list[Plain] = []
    try:
        for value in objects:
            values.append(_plain(value))
    except (TypeError, ValueError, OverflowError):
        found = f"{objects[len(values)]!r:.60}"
        problem = f"expected a number, a boolean, text or a date, found {found}"
        raise CellError(name, len(values), problem) from None
    return values


def _plain(value: Any) -> Plain:
    """Convert a cell to a plain value. Raises `TypeError` if it cannot be one, as for a list."""
    kind = type(value)
    if kind is str:
        return (value if value.isascii() else unicodedata.normalize("NFC", value)).strip() or None
    if value is None or kind is int or kind is bool:
        return value  # type: ignore[no-any-return]
    if kind is float:
        return None if math.isnan(value) else value
    if kind.__name__ in ("NAType", "NaTType", "MaskedConstant"):
        return None
    if isinstance(value, dt.date):
        return in_utc(value)
    return _plain(_simpler(value))


def _simpler(value: Any) -> Any:
    """The built-in value for which an object of NumPy, Arrow or the standard library stands."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, np.datetime64):
        return value.astype("datetime64[us]").item()
    if isinstance(value, np.timedelta64):
        return float(value / np.timedelta64(1, "s"))
    if isinstance(value, dt.timedelta):
        return value.total_seconds()
    if isinstance(value, np.floating):
        return float(str(value))  # A float32 0.1 is the same category as the text "0.1".
    if isinstance(value, Decimal | Real) and not isinstance(value, np.generic):
        is_whole = math.isfinite(value) and value == math.floor(value)
        return math.floor(value) if is_whole else float(value)
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, str):
        return str.__str__(value)  # `str` would keep the type of some subclasses.
    if isinstance(value, dt.time | UUID) or type(value).__name__ in ("Interval", "Period"):
        return str(value)
    if table_library(value) == "pyarrow" and hasattr(value, "as_py"):
        return value.as_py()
    if getattr(value, "shape", None) == () and not isinstance(value, np.clongdouble):
        return value.item()
    raise TypeError


def in_utc(moment: dt.date) -> dt.datetime:
    """A plain `datetime` in UTC, without a zone. A time that has no zone counts as UTC."""
    if not isinstance(moment, dt.datetime):
        return dt.datetime(moment.year, moment.month, moment.day)
    offset = moment.utcoffset()
    if offset is None and type(moment) is dt.datetime:
        return moment
    return dt.datetime.combine(moment.date(), moment.time()) - (offset or dt.timedelta())

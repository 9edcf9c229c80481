"""Takes columns by name from a raw table: a data frame, a dict of columns, or rows."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np

from mindlayers._core.cells import CellError, Cells, cells_of
from mindlayers._core.frames import (
    find_columns,
    is_labelled_row,
    is_table,
    table_labels,
    table_library,
)
from mindlayers._errors import InputError

EXPECTED_TABLE = (
    "expected a table with named columns (a pandas, Polars or Arrow table, a dict of columns, or a "
    "list of dicts)"
)


class RawTable:
    """A table in any of its forms. Columns without names are called "0", "1" and so on."""

    def __init__(self, table: Any) -> None:
        self._rows: list[Mapping[Any, Any]] | None = None
        if table_library(table) == "polars" and hasattr(table, "collect"):
            table = table.collect()
        if (row := _as_row(table)) is not None and not isinstance(table, Mapping):
            table = [row]
        if isinstance(table, list | tuple):
            table = self._from_list(table)
        elif isinstance(table, np.ndarray) and table.ndim == 1 and table.dtype == object:
            table = self._from_list(table.tolist())
        self._table = table
        self._labels: list[Any]
        if self._rows is not None:
            self._labels = list(self._rows[0]) if self._rows else []
        elif isinstance(table, Mapping):
            self._labels = list(table)
        elif (labels := table_labels(table)) is not None:
            self._labels = labels
        elif hasattr(table, "__array__") and np.ndim(table) == 2:
            self._table = np.asanyarray(table) if type(table) is not np.matrix else table.A
            self._labels = list(range(self._table.shape[1]))
        else:
            shape = f" of shape {tuple(table.shape)}" if hasattr(table, "shape") else ""
            raise InputError(f"{EXPECTED_TABLE}, found {type(table).__name__}{shape}")

    def _from_list(self, items: Sequence[Any]) -> Any:
        """Keep rows that have names, and turn rows without any into a dict of columns."""
        are_dicts = set(map(type, items)) <= {dict}
        rows: Sequence[Any] = items if are_dicts else list(map(_as_row, items))
        if not rows or rows[0] is not None:
            if (wrong := next((i for i, row in enumerate(rows) if row is None), None)) is not None:
                raise InputError(f"row {wrong}: expected a dict, found {items[wrong]!r:.60}")
            self._rows = list(rows)
            return None
        for number, item in enumerate(items):
            if not _is_column(item) or is_table(item):
                raise InputError(f"{EXPECTED_TABLE}, found {item!r:.60} as row {number}")
            if len(item) != len(items[0]):
                raise InputError(
                    f"row {number}: expected {len(items[0])} values like row 0, found {len(item)}"
                )
        return dict(enumerate(zip(*items)))

    @property
    def has_names(self) -> bool:
        return not self._labels or self._labels != list(range(len(self._labels)))

    @property
    def names(self) -> list[str]:
        """The names of all the columns. For rows, these are the names that any row has."""
        labels: Iterable[Any] = self._labels
        if self._rows is not None:
            labels = dict.fromkeys(chain.from_iterable(self._rows))
        return list(map(str, labels))

    def columns(self, wanted: Sequence[str]) -> list[Cells]:
        """The wanted columns, whatever their order in the table and whatever else it holds."""
        if self._rows is not None:
            return [cells_of(name, _from_rows(self._rows, name, wanted)) for name in wanted]
        columns = [self._column(position) for position in find_columns(wanted, self.names)]
        if not any(map(_is_column, columns)):  # a dict that is a single row
            columns = [[value] for value in columns]
        for name, column in zip(wanted, columns):
            if not _is_column(column):
                raise InputError(
                    f"column {name!r}: expected a list like the other columns, found {column!r:.60}"
                )
            if len(column) != len(columns[0]):
                raise InputError(
                    f"column {name!r}: expected {len(columns[0]):,} rows like {wanted[0]!r}, "
                    f"found {len(column):,}"
                )
        if isinstance(self._table, Mapping):
            _refuse_other_orders(dict(zip(wanted, columns)))
        return list(map(cells_of, wanted, columns))

    def _column(self, position: int) -> Any:
        table = self._table
        if isinstance(table, np.ndarray) and table.dtype.names is None:
            return table[:, position]
        if table_library(table) == "pandas":
            return table.iloc[:, position]
        return table[position if table_library(table) == "pyarrow" else self._labels[position]]


def _refuse_other_orders(columns: dict[str, Any]) -> None:
    """Raise if pandas would pair the rows of these columns in another way than by position."""
    indexes = [(name, c.index) for name, c in columns.items() if hasattr(c, "iloc")]
    for name, index in indexes[1:]:
        if not index.equals(indexes[0][1]) and index.isin(indexes[0][1]).all():
            raise InputError(
                f"column {name!r} has its rows in another order than {indexes[0][0]!r}; pair them "
                "by index with pd.DataFrame(columns), or by position with .to_numpy()"
            )


def _as_row(value: Any) -> Mapping[Any, Any] | None:
    """The cells by name, if the value is one row whose cells have names."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value))
    if isinstance(value, np.void) and value.dtype.names:
        return {name: value[name] for name in value.dtype.names}
    return dict(value.items()) if is_labelled_row(value) else None


def _is_column(value: Any) -> bool:
    is_sequence = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    is_one_value = isinstance(value, str | bytes | Mapping) or hasattr(value, "as_py")
    return is_sequence and not is_one_value and getattr(value, "shape", None) != ()


def _from_rows(rows: list[Mapping[Any, Any]], name: str, wanted: Sequence[str]) -> list[Any]:
    if all(name in row for row in rows):
        return list(map(itemgetter(name), rows))
    values, key = [], name
    for number, row in enumerate(rows):
        if name not in row and key not in row:  # It may differ in case or spacing.
            others = [label for label in row if str(label) == name or str(label) not in wanted]
            try:
                key = others[find_columns([name], list(map(str, others)))[0]]
            except InputError:
                problem = f"the row lacks this column (write None for a gap); it has {list(row)}"
                raise CellError(name, number, f"{problem:.300}") from None
        values.append(row[name if name in row else key])
    return values

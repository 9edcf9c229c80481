"""Reads tables with named columns: pandas, Polars and Arrow tables, and structured arrays."""

import unicodedata
from collections.abc import Sequence
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers._errors import InputError

_TABLE_LIBRARIES = ("pandas", "polars", "pyarrow")


def table_library(value: object) -> str | None:
    """The table library that defines the value's class or one of its bases."""
    modules = (base.__module__.partition(".")[0] for base in type(value).__mro__)
    return next((module for module in modules if module in _TABLE_LIBRARIES), None)


def table_labels(value: Any) -> list[Any] | None:
    if isinstance(value, np.ndarray | np.void):
        return value.dtype.names and list(value.dtype.names)  # type: ignore[return-value]
    if isinstance(value, list):
        return _row_labels(value[0]) if value else None
    if table_library(value) is None or not hasattr(value, "shape"):
        return None
    if len(value.shape) == 2:
        return list(value.column_names if table_library(value) == "pyarrow" else value.columns)
    return None


def _row_labels(row: Any) -> list[Any] | None:
    if isinstance(row, tuple) and hasattr(row, "_fields"):  # as `frame.itertuples()` gives
        return list(row._fields) if any(isinstance(cell, Real) for cell in row) else None
    return list(row.index) if is_labelled_row(row) else None


def is_table(value: object) -> bool:
    """Whether the value is a table of columns, or a list of the labelled rows of one."""
    return table_labels(value) is not None


def column_names(value: Any) -> list[str] | None:
    """The names of a table's columns. pandas' default labels 0, 1, 2... are not names."""
    labels = table_labels(value)
    if labels is None or labels == list(range(len(labels))):
        return None
    return [str(label) for label in labels]


def is_labelled_row(value: Any) -> bool:
    """Whether the value is a pandas Series that is labelled with text, as `frame.iloc[0]` is."""
    is_series = table_library(value) == "pandas" and hasattr(value, "to_frame") and value.ndim == 1
    return is_series and getattr(value, "index", value).inferred_type == "string"


def comparable_name(name: str) -> str:
    """The name without differences of case, spacing or Unicode spelling."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def find_columns(wanted: Sequence[str], found: Sequence[str]) -> list[int]:
    """The position in `found` of each wanted name. An exact match wins over a similar one."""
    exact: dict[str, list[int]] = {}
    similar: dict[str, list[int]] = {}
    for position, name in enumerate(found):
        exact.setdefault(name, []).append(position)
        if name not in wanted:
            similar.setdefault(comparable_name(name), []).append(position)
    matches = {name: exact.get(name) or similar.get(comparable_name(name), []) for name in wanted}
    if missing := [name for name, positions in matches.items() if not positions]:
        raise InputError(f"the table lacks the columns {missing!r:.200}; it has {found!r:.300}")
    for name, positions in matches.items():
        if len(positions) > 1:
            raise InputError(
                f"{name!r} could be column {positions[0] + 1} or {positions[1] + 1} of the table: "
                "rename or drop one of them"
            )
    if len({positions[0] for positions in matches.values()}) < len(matches):
        raise InputError(
            f"one column of the table matches several of the names {wanted!r:.200}: "
            "give each column its exact name"
        )
    return [matches[name][0] for name in wanted]


def table_as_array(table: Any, wanted: Sequence[str] | None = None) -> NDArray[Any]:
    """The table's numbers, with one row per sample. `wanted` picks and orders columns by name."""
    labels = table_labels(table)
    assert labels is not None
    if isinstance(table, list):
        order = wanted or column_names(table) or []
        rows = [_cells(row, order) for row in table]
        return np.stack(
            [_numbers(np.array(c, object), name) for name, c in zip(order, zip(*rows))], 1
        )
    names = [str(label) for label in labels]
    positions: Sequence[int] = range(len(labels))
    if wanted is not None and (column_names(table) or set(names) & set(wanted)):
        positions = find_columns(wanted, names)
    columns = [_numbers(_column(table, labels, i), labels[i]) for i in positions]
    if not columns:
        raise InputError("expected a table with at least one column, found none")
    return np.stack(columns, axis=-1)


def _cells(row: Any, wanted: Sequence[str]) -> list[Any]:
    cells, labels = list(row), [str(label) for label in _row_labels(row) or ()]
    return [cells[position] for position in find_columns(wanted, labels)]


def _column(table: Any, labels: list[Any], position: int) -> Any:
    match table_library(table):
        case "pandas":
            return table.iloc[:, position]
        case "pyarrow":
            return table.column(position).to_numpy(zero_copy_only=False)
    return table[labels[position]]


def _numbers(column: Any, label: object) -> NDArray[Any]:
    if isinstance(column, np.ma.MaskedArray) and column.mask.any():
        raise InputError(f"column {label!r}: expected a value in every row, found masked ones")
    values = np.asarray(column)
    if values.dtype.kind in "biufc":
        return values
    if values.dtype.kind == "O":
        wrong = (
            (row, value)
            for row, value in enumerate(values.flat)
            if not isinstance(value, Real | Decimal | np.bool_)
        )
        if (first := next(wrong, None)) is None:
            typed = np.array(values.tolist())
            return typed.astype(np.float64) if typed.dtype.kind == "O" else typed
        found = f"{first[1]!r:.40} in row {first[0]}"
    else:
        found = f"{values.dtype} values"
    raise InputError(
        f"column {label!r}: expected numbers or booleans, found {found}; "
        "fill or encode the column, or leave it out. A model that starts with L.Columns does this"
    )

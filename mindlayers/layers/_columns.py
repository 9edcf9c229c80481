"""The layer that turns a raw table into features."""

from __future__ import annotations

import dataclasses
import datetime as dt
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY
from typing import Any, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mindlayers import init, ops
from mindlayers._core.cells import Cells
from mindlayers._core.parameter import Parameter
from mindlayers._core.raw_tables import EXPECTED_TABLE, RawTable
from mindlayers._core.tensor import Constant, Tensor
from mindlayers._errors import InputError, MindLayersError, MindLayersWarning, SettingError
from mindlayers._ir.dims import differ
from mindlayers._layer.layer import Layer
from mindlayers._module import precision as precisions
from mindlayers._module.fields import OrArray, param
from mindlayers._module.raw_input import RawInput, is_numeric
from mindlayers.layers._columns_choice import fit_column
from mindlayers.layers._columns_kinds import (
    KINDS,
    Category,
    Column,
    Embedded,
    Ignored,
    column_from_json,
)

__all__ = ["Columns"]

Kind: TypeAlias = Literal["number", "boolean", "date", "category", "embedding", "text", "ignored"]


class _Layout:
    """The columns that are read, in the order of their features."""

    def __init__(self, columns: dict[str, Column]) -> None:
        read = {name: c for name, c in columns.items() if not isinstance(c, Ignored)}
        plain = {name: c for name, c in read.items() if not isinstance(c, Category)}
        one_hot = {name: c for name, c in read.items() if type(c) is Category}
        self.names = list(read)
        self.embedded = {name: c for name, c in read.items() if isinstance(c, Embedded)}
        self.columns: dict[str, Column] = {**plain, **one_hot, **self.embedded}
        # An encoded row holds the finished features of `plain`, and a code for each other column.
        self.finished = sum(len(c.feature_names(name)) for name, c in plain.items())
        self.width = self.finished + len(one_hot) + len(self.embedded)
        # For each one-hot feature, the code that it reads and the value that sets it.
        sizes = [column.last_code for column in one_hot.values()]
        self.sources = Constant(np.repeat(np.arange(len(sizes)), sizes), "int64")
        self.codes = Constant([code for n in sizes for code in range(1, n + 1)], "int64")
        self.features = self.finished + sum(sizes) + sum(c.size for c in self.embedded.values())


def _first_vectors(shape: tuple[int, ...]) -> NDArray[Any]:
    """Small vectors, and zeros for unseen categories, whose row may never be trained."""
    vectors = 0.1 * init.normal()(shape)
    vectors[0] = 0
    return vectors


class Columns(RawInput, Layer, type="Columns"):
    """Turns a raw table into features of shape `(rows, out_features)`. Make one with `Columns.fit`.

    It takes a pandas, Polars or Arrow table, a dict of columns, a list of dicts or one dict, and
    finds its columns by name. `columns` holds each one's kind and fitted values.

    >>> columns = Columns.fit({"age": [20, 40, None], "city": ["Oslo", "Rome", "Oslo"]})
    >>> columns.feature_names
    ['age', 'age is missing', 'city=Oslo', 'city=Rome']
    >>> columns.predict([{"city": "Rome", "age": "40"}, {"city": "Lima", "age": None}])
    array([[1., 0., 0., 1.],
           [0., 1., 0., 0.]], dtype=float32)
    """

    columns: dict[str, dict[str, Any]]
    _: KW_ONLY
    by_position: bool = False  # whether it also takes a 2-D array, having been fitted on one
    embeddings: OrArray[dict[str, Parameter]] = param(
        lambda s: {
            f"{name}_embedding": (column.last_code + 1, column.size)
            for name, column in s._layout.embedded.items()
        },
        _first_vectors,
    )

    _raw_kind = "table"

    @classmethod
    def fit(
        cls,
        table: Any,
        *,
        kinds: Mapping[Any, Kind] | None = None,
        exclude: str | Iterable[str | int] = (),
        embedding_dim: int | None = None,
        name: str | None = None,
    ) -> Self:
        """Learn each column's kind, scale, fill for gaps and categories from the training rows.

        `kinds` overrides the kinds of the columns that it names. `exclude` leaves columns out, such
        as the target. `embedding_dim` sets the size of every embedding. A column with nothing to
        learn from, such as an empty one or an id, is ignored with a warning.
        """
        try:
            raw = RawTable(table)
            chosen = _chosen_kinds(raw.names, kinds, exclude)
            fitted = _fit(raw, chosen)
        except MindLayersError as error:
            error._layer = "Columns.fit"
            raise
        for key, column in fitted.items():
            if isinstance(column, Embedded) and embedding_dim is not None:
                fitted[key] = dataclasses.replace(column, size=embedding_dim)
        columns = {key: column.as_json() for key, column in fitted.items()}
        layer = cls(columns, by_position=not raw.has_names, name=name)
        for key, column in fitted.items():
            if isinstance(column, Ignored) and key not in chosen:
                message = (
                    f"Columns.fit ignores the column {key!r}, because {column.reason}. "
                    "Name it in exclude= to confirm this, or in kinds= to use it"
                )
                warnings.warn(message, MindLayersWarning, stacklevel=2)
        return layer

    def validate(self) -> None:
        columns = {}
        for name, entry in self.columns.items():
            try:
                columns[name] = column_from_json(entry)
            except SettingError as error:
                raise SettingError(f"column {name!r}: {error}") from None
        self._cache["layout"] = _Layout(columns)
        if not self.out_features:
            reasons = {name: entry.get("reason") for name, entry in self.columns.items()}
            raise SettingError(
                f"expected a column that gives features, but none does: {reasons!r:.300}"
            )

    @property
    def _layout(self) -> _Layout:
        if "layout" not in self._cache:  # Freeing a layer clears its cache.
            self._check_alive()
        layout: _Layout = self._cache["layout"]
        return layout

    @property
    def kinds(self) -> dict[str, Kind]:
        """The kind of each column."""
        return {name: entry["kind"] for name, entry in self.columns.items()}

    @property
    def out_features(self) -> int:
        """The number of features that it gives for each row."""
        return self._layout.features

    @property
    def feature_names(self) -> list[str]:
        """A name for each feature, in order. One-hot features and then embeddings come last."""
        return [f for name, c in self._layout.columns.items() for f in c.feature_names(name)]

    def _raw_columns(self) -> list[str]:
        return list(self._layout.names)

    def _encoded_form(self) -> tuple[tuple[str, int, int], str]:
        # The middle axis tells encoded rows from an array of raw numbers, which must not pass.
        is_wide = (self.precision or precisions.implied(self)) == "float64"
        return ("batch", 1, self._layout.width), "float64" if is_wide else "float32"

    def _is_encoded(self, value: Any) -> bool:
        return is_numeric(value) and value.ndim == 3

    def _cells(self, table: Any) -> dict[str, Cells]:
        raw, names = RawTable(table), self._layout.names
        if not raw.has_names and not self.by_position:
            raise InputError(f"{EXPECTED_TABLE}, found columns without names; it reads {names}")
        if not raw.has_names and len(raw.names) != len(self.columns):
            raise InputError(f"expected {len(self.columns)} columns, found {len(raw.names)}")
        return dict(zip(names, raw.columns(names)))

    def _encode(self, raw: Any) -> NDArray[Any]:
        cells, layout = self._cells(raw), self._layout
        parts = (part for name, c in layout.columns.items() for part in c.encode(cells[name]))
        by_part = np.empty((layout.width, len(cells[layout.names[0]])), self._encoded_form()[1])
        for position, part in enumerate(parts):
            by_part[position] = part
        return np.ascontiguousarray(by_part.T)[:, None]

    def _as_json(self, raw: Any) -> dict[str, list[Any]]:
        columns = {}
        for name, cells in self._cells(raw).items():
            cells = cells.distinct()
            values = [v.isoformat() if isinstance(v, dt.datetime) else v for v in cells.values]
            columns[name] = [None if p < 0 else values[p] for p in cells.places.tolist()]
        return columns

    def forward(self, table: Tensor) -> Tensor:
        layout, shape = self._layout, table._shape
        if shape is not None and (
            len(shape) != 3 or differ(shape[1], 1) or differ(shape[2], layout.width)
        ):
            raise InputError(
                f"{EXPECTED_TABLE}, found a tensor of shape {shape}. In a Graph, make the input "
                "with this layer's input(). For a Trainer, a forward must pass its table on "
                "unchanged, and to this layer alone"
            )
        parts = [table[:, 0, : layout.finished]] if layout.finished else []
        if layout.finished == layout.width:
            return parts[0]
        codes = ops.astype(ops.round(table[:, 0, layout.finished :]), "int64")
        if len(layout.codes):
            is_set = ops.equal(ops.take(codes, layout.sources, axis=1), layout.codes)
            parts.append(ops.astype(is_set, table.dtype))
        for position, vectors in enumerate(self.embeddings.values(), -len(self.embeddings)):
            parts.append(ops.embedding(codes[:, position], vectors))
        return ops.concatenate(parts, axis=1)

    def __repr__(self) -> str:
        if self._freed_at is not None:
            return super().__repr__()
        return f"<{self._describe()} from {self.kinds!r:.300} to {self.out_features} features>"


def _chosen_kinds(names: list[str], kinds: Any, exclude: Any) -> dict[str, str]:
    """The kinds that the user has set, with "ignored" for each excluded column."""
    if kinds is not None and not isinstance(kinds, Mapping):
        raise SettingError(f"expected a dict from columns to kinds as kinds, found {kinds!r:.60}")
    chosen = {str(name): kind for name, kind in (kinds or {}).items()}
    for name in map(str, [exclude] if isinstance(exclude, str | int) else exclude):
        if chosen.setdefault(name, "ignored") != "ignored":
            raise SettingError(f"the column {name!r} is in both kinds and exclude")
    for name, kind in chosen.items():
        if name not in names:
            raise SettingError(f"the table has no column {name!r}; it has {names!r:.300}")
        if not isinstance(kind, str) or kind not in KINDS:
            raise SettingError(
                f"column {name!r}: expected a kind among {list(KINDS)}, found {kind!r:.40}"
            )
    return chosen


def _fit(raw: RawTable, chosen: dict[str, str]) -> dict[str, Column]:
    names = raw.names
    read = raw.columns([name for name in names if chosen.get(name) != "ignored"])
    if not read or not len(read[0]):
        raise InputError("expected a table with at least one row and one column to read")
    # Where columns are known by position, the excluded ones still have to be counted.
    fitted: dict[str, Column] = {} if raw.has_names else dict.fromkeys(names, Ignored("excluded"))
    for cells in read:
        kind = chosen.get(cells.name)
        fitted[cells.name] = fit_column(cells) if kind is None else KINDS[kind].fit(cells)
    return fitted

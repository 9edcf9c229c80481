"""Exporting a `Columns` layer whose columns hold numbers. The file takes them as one matrix."""

import math
from typing import Any

import numpy as np

from mindlayers._ir.dims import Dim
from mindlayers.interop._onnx_export.wires import Builder, Wire, concatenate
from mindlayers.layers._columns import Columns
from mindlayers.layers._columns_kinds import Boolean, Category, Column, Number
from mindlayers.layers._columns_values import NUMBER

# A column needs float64 if rounding its values to float32 could move a feature by more than this.
_LARGEST_ERROR = 1e-4


def _category_values(column: Category) -> list[float] | None:
    """The number that each category is, or None unless they are distinct numbers."""
    if not all(map(NUMBER.fullmatch, column.categories)):
        return None
    values = list(map(float, column.categories))
    return values if len(set(values)) == len(values) else None


def not_numeric(layer: Columns) -> list[str]:
    """The columns of text or dates, which keep the layer from being exported."""
    return [
        name
        for name, column in layer._layout.columns.items()
        if not isinstance(column, Number | Boolean)
        if not isinstance(column, Category) or _category_values(column) is None
    ]


def _needs_float64(column: Column) -> bool:
    if isinstance(column, Category):
        return any(float(np.float32(value)) != value for value in _category_values(column) or ())
    if not isinstance(column, Number) or not column.scale:
        return False
    return (
        abs(column.mean) * 2**-24 > column.scale * _LARGEST_ERROR or not 1e-30 < column.scale < 1e30
    )


def table_input(graph: Builder, layer: Columns, rows: Dim | int) -> Wire:
    """The file's input: the columns in the layer's order, with NaN for a gap."""
    columns = layer._layout.columns.values()
    is_wide = layer._encoded_form()[1] == "float64" or any(map(_needs_float64, columns))
    return Wire(graph, "float64" if is_wide else "float32", (rows, len(columns)))


def encoded(table: Wire, layer: Columns) -> Wire:
    """What the layer makes of the table on the host, before its `forward`."""
    layout, graph, x = layer._layout, table.graph, table.to("float64")
    features: list[tuple[Any, ...]] = []  # each is a place, a fill, a mean, a scale and a flag
    codes = []
    for name, column in layout.columns.items():
        place = layout.names.index(name)
        if isinstance(column, Category):
            codes.append(_codes(x.cut(1, place, place + 1), column))
            continue
        assert isinstance(column, Number | Boolean)
        scaling = (column.mean, column.scale or math.inf) if isinstance(column, Number) else (0, 1)
        features.append((place, column.fill, *scaling, False))
        features += [(place, 0, 0, 1, True)] * column.marks_gaps
    if features:
        places, *numbers, marks = zip(*features)
        fills, means, scales = (graph.constant(values, "float64") for values in numbers)
        values = x.op("Gather", places, axis=1)
        gaps = values.op("IsNaN", dtype="bool")
        scaled = (gaps.where(fills, values) - means) / scales
        codes.insert(0, graph.constant(marks, "bool").where(gaps.to("float64"), scaled))
    return concatenate(codes, 1).unsqueeze(1).shaped((table.shape[0], 1, layout.width))


def _codes(values: Wire, column: Category) -> Wire:
    graph, known = values.graph, _category_values(column) or [math.nan]
    found = values.equals(graph.constant(known, "float64")).to("float64")
    codes = found @ graph.constant(np.arange(1, len(known) + 1)[:, None], "float64")
    return values.op("IsNaN", dtype="bool").where(column._gap_code, codes)

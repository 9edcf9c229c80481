"""Reading rows of a table, and folding rows back into one."""

import cupy

from mindlayers._backends.cuda.launch import accumulator, each_element, launch, packed
from mindlayers._backends.cuda.overrides.registry import overrides
from mindlayers._backends.cuda.overrides.sorting import sort_rows
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import embedding, scatter

_FOLDS = ("add", "multiply", "maximum", "minimum")  # as in the file


@overrides(embedding.take_rows)
def take_rows(k: Context, table: Array, ids: Array) -> Array:
    if table.dtype.kind != "f" or table.ndim != 2 or not table.flags.c_contiguous:
        return NotImplemented
    rows = cupy.empty((*ids.shape, table.shape[1]), table.dtype)
    arguments = table, packed(ids), rows, ids.size, table.shape[1], len(table)
    launch(
        "embedding.cu:take_rows", each_element(rows.size), *arguments, T=table.dtype, Id=ids.dtype
    )
    return rows


@overrides(embedding.scatter_add_rows)
def scatter_add_rows(k: Context, rows: Array, ids: Array, count: int) -> Array:
    if rows.dtype.kind != "f":
        return NotImplemented
    return _fold(cupy.zeros((count, rows.shape[1]), accumulator(rows.dtype)), ids, rows, "add")


@overrides(scatter.combine_rows)
def combine_rows(k: Context, table: Array, ids: Array, rows: Array, function: str) -> Array:
    if table.dtype.kind != "f" or function not in _FOLDS or not table.ndim == rows.ndim == 2:
        return NotImplemented
    wide = accumulator(table.dtype)
    return _fold(table.astype(wide, order="C"), ids, packed(rows, wide), function)


def _fold(table: Array, ids: Array, rows: Array, function: str) -> Array:
    """Sorting the ids fixes the order in which repeats are folded, which atomics would not."""
    arguments = (
        packed(rows),
        *sort_rows(ids),
        table,
        *rows.shape,
        len(table),
        _FOLDS.index(function),
    )
    launch(
        "embedding.cu:fold_runs", each_element(rows.size), *arguments, T=rows.dtype, Id=ids.dtype
    )
    return table

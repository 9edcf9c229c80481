"""Reading rows of a table, and summing rows back into one."""

import cupy
import numpy as np

from mindlayers._backends.cuda.launch import accumulator, each_element, launch, packed
from mindlayers._backends.cuda.overrides.registry import overrides
from mindlayers._dtypes import Array
from mindlayers.compat import embedding
from mindlayers.compat.kernel import Context

# The first pass of the sort ranks each id among this many; later ones merge this many runs.
_FIRST_RUN = 128
_WAYS = 16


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
    table = cupy.zeros((count, rows.shape[1]), accumulator(rows.dtype))
    if not rows.size:
        return table
    types = {"T": rows.dtype, "Id": ids.dtype}
    ids, positions, run = packed(ids), None, 1
    while positions is None or run < ids.size:
        merged = min(_FIRST_RUN if positions is None else run * _WAYS, ids.size)
        results = cupy.empty_like(ids), cupy.empty(ids.size, np.int64)
        arguments = ids, positions, *results, ids.size, run, merged
        launch("embedding.cu:merge_runs", each_element(ids.size), *arguments, **types)
        (ids, positions), run = results, merged
    sums = packed(rows), ids, positions, table, *rows.shape, count
    launch("embedding.cu:sum_runs", each_element(rows.size), *sums, **types)
    return table

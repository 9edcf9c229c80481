"""Combining rows into a table by index. Repeated indices give the same answer on every run."""

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, exact_kernel, host_kernel


@exact_kernel
def last_writers(k: Context, ids: Array, count: int) -> Array:
    """For each of `count` rows, the last position in `ids` that names it, or -1."""
    last = k.xp.full(count, -1, np.int32)
    k.xp.maximum.at(last, ids, k.xp.arange(len(ids), dtype=np.int32))
    return last


@host_kernel
def combine_rows(k: Context, table: Array, ids: Array, rows: Array, function: str) -> Array:
    """A copy of `table` with `rows[i]` folded into row `ids[i]` by a NumPy function."""
    table = table.copy()
    getattr(np, function).at(table, ids, rows)
    return table

"""Reading rows of a table by index, and summing rows back into one."""

import numpy as np

from mindlayers._compact import Compact
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, exact_kernel, host_kernel


@exact_kernel
def take_rows(k: Context, table: Array, ids: Array) -> Array:
    return table[ids]


@exact_kernel
def take_compact_rows(k: Context, table: Compact, ids: Array) -> Array:
    return table.rows(ids).expanded()


@host_kernel
def scatter_add_rows(k: Context, rows: Array, ids: Array, count: int) -> Array:
    """A table of `count` rows, with `rows[i]` added to row `ids[i]` in order of `i`.

    CuPy's own `add.at` sums in no fixed order, so a GPU must bring a kernel of its own.
    """
    table = np.zeros((count, rows.shape[1]), rows.dtype)
    np.add.at(table, ids, rows)
    return table

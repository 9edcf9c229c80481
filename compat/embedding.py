"""Reading rows of a table by index, and summing rows back into one."""

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.chunks import row_runs
from mindlayers.compat.kernel import Context, exact_kernel, host_kernel


@exact_kernel
def take_rows(k: Context, table: Array, ids: Array) -> Array:
    return table[ids]


@host_kernel
def scatter_add_rows(k: Context, rows: Array, ids: Array, count: int) -> Array:
    """A table of `count` rows, with `rows[i]` added to row `ids[i]` in order of `i`.

    CuPy's own `add.at` sums in no fixed order, so a GPU must bring a kernel of its own.
    """
    width = rows.shape[1]
    table = np.zeros(count * width, rows.dtype)
    columns = np.arange(width)
    for run in row_runs(k, len(ids), width):
        # `add.at` has a fast loop for one-dimensional operands only.
        cells = ids[run, None].astype(np.intp) * width + columns
        np.add.at(table, cells.ravel(), rows[run].ravel())
    return table.reshape(count, width)

"""Reading rows of a table, and summing rows back into one, by NumPy's quicker loops."""

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import embedding
from mindlayers.compat.tuned.chunks import row_runs
from mindlayers.compat.tuned.overrides.registry import overrides

_WIDE = 32  # columns, from which whole rows are quicker than single values
_WORTH_A_TURN = 2048  # values


@overrides(embedding.take_rows)
def take_rows(k: Context, table: Array, ids: Array) -> Array:
    return table.take(ids, 0) if table.flags.c_contiguous and ids.dtype.kind == "i" else table[ids]


@overrides(embedding.scatter_add_rows)
def scatter_add_rows(k: Context, rows: Array, ids: Array, count: int) -> Array:
    width = rows.shape[1]
    table = np.zeros((count, width), rows.dtype)
    ids = ids.astype(np.intp, copy=False)
    left = _add_whole_rows(table, rows, ids) if width >= _WIDE else np.arange(len(ids))
    columns = np.arange(width)
    for run in row_runs(len(left), width):
        # `add.at` has a fast loop for one-dimensional operands only.
        cells = ids[left[run], None] * width + columns
        np.add.at(table.reshape(-1), cells.ravel(), rows[left[run]].ravel())
    return table


def _add_whole_rows(table: Array, rows: Array, ids: Array) -> Array:
    """Add every id's first row, then its second, and so on, while that is much work at a time.

    Gives the positions of the rows that are left, in order for each id.
    """
    order = np.argsort(ids, kind="stable")
    _, starts, repeats = np.unique(ids[order], return_index=True, return_counts=True)
    turn = np.arange(len(ids)) - np.repeat(starts, repeats)
    done = 0
    while len(starts) * rows.shape[1] >= _WORTH_A_TURN:
        positions = order[starts + done]
        if done:
            table[ids[positions]] += rows[positions]
        else:
            table[ids[positions]] = rows[positions]
        done += 1
        starts, repeats = starts[repeats > done], repeats[repeats > done]
    return order[turn >= done]

"""CuPy's own operations, for kernels whose reference version would need the host.

They take the place of a kernel that has failed its check.
"""

from typing import Any

import cupy
import numpy as np

from mindlayers._backends.cuda import recording
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, Overrides, widen
from mindlayers.compat.reference import embedding, random, reductions, scatter
from mindlayers.compat.reference.random import WORDS_PER_BLOCK, Draw

PORTABLE = Overrides()

_MULTIPLIERS = 0xD2E7470EE14C6C93, 0xCA5A826395121157
_KEY_STEPS = 0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B
_LOW, _HALF = np.uint64(0xFFFFFFFF), np.uint64(32)


@PORTABLE.of(random.random_words)
def random_words(k: Context, draw: Draw, count: int) -> Array:
    first, skip = divmod(draw.start, WORDS_PER_BLOCK)
    blocks = cupy.arange(-(-(skip + count) // WORDS_PER_BLOCK), dtype=np.uint64)
    zeros, step = cupy.zeros_like(blocks), recording.step_on_card(draw.step)
    a, b = blocks + np.uint64(first + 1), zeros + np.uint64(draw.number)
    c, d = zeros + (np.uint64(draw.step) if step is None else step), zeros
    for turn in range(10):
        keys = [np.uint64((key + turn * by) % 2**64) for key, by in zip(draw[:2], _KEY_STEPS)]
        (high_a, low_a), (high_c, low_c) = map(_product, (a, c), _MULTIPLIERS)
        a, b, c, d = high_c ^ b ^ keys[0], low_c, high_a ^ d ^ keys[1], low_a
    return cupy.stack([a, b, c, d], 1).view(np.uint32).reshape(-1)[skip : skip + count]


def _product(x: Array, factor: int) -> tuple[Array, Array]:
    """The high and the low 64 bits of the product."""
    upper, lower = map(np.uint64, divmod(factor, 2**32))
    x_upper, x_lower = x >> _HALF, x & _LOW
    middle = x_upper * lower + (x_lower * lower >> _HALF)
    carried = (middle & _LOW) + x_lower * upper
    return x_upper * upper + (middle >> _HALF) + (carried >> _HALF), x * np.uint64(factor)


@PORTABLE.of(reductions.sort_order)
def sort_order(k: Context, x: Array, axis: int) -> Array:
    return cupy.argsort(widen(x), axis)


@PORTABLE.of(scatter.combine_rows)
def combine_rows(k: Context, table: Array, ids: Array, rows: Array, function: str) -> Any:
    if function != "add":  # CuPy cannot multiply into place, and its maximum drops a NaN
        return NotImplemented
    table = widen(table).copy()
    cupy.add.at(table, ids, rows.astype(table.dtype, copy=False))
    return table


@PORTABLE.of(embedding.scatter_add_rows)
def scatter_add_rows(k: Context, rows: Array, ids: Array, count: int) -> Any:
    return combine_rows(k, cupy.zeros((count, rows.shape[1]), rows.dtype), ids, rows, "add")

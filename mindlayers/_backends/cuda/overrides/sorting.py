"""Sorts on the card. Unlike CuPy's own sort, it does not make the host wait."""

import cupy
import numpy as np

from mindlayers._backends.cuda.launch import each_element, launch, packed
from mindlayers._backends.cuda.overrides.registry import overrides
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.reference import reductions

# The first pass ranks each key among this many; later ones merge this many runs.
_FIRST_RUN = 128
_WAYS = 16


def sort_rows(keys: Array) -> tuple[Array, Array]:
    """The keys in stable order along the last axis, and where each of them stood."""
    keys, positions, run, width = packed(keys), None, 1, keys.shape[-1]
    while positions is None or run < width:
        merged = min(_FIRST_RUN if positions is None else run * _WAYS, width)
        results = cupy.empty_like(keys), cupy.empty(keys.shape, np.int64)
        arguments = keys, positions, *results, keys.size, width, run, merged
        launch("sorting.cu:merge_runs", each_element(keys.size), *arguments, Key=keys.dtype)
        (keys, positions), run = results, merged
    return keys, positions


@overrides(reductions.sort_order)
def sort_order(k: Context, x: Array, axis: int) -> Array:
    if x.dtype.kind == "c" or not x.ndim:
        return NotImplemented
    return sort_rows(widen(x).swapaxes(axis, -1))[1].swapaxes(axis, -1)

"""Copies many small arrays in one launch, into a graph's inputs and out of its outputs."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from mindlayers._backends.checks.values import Arguments, Values, cases_of
from mindlayers._backends.cuda.launch import THREADS, Grid, launch, rows_as_struct
from mindlayers._backends.cuda.overrides.registry import overrides
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, exact_kernel

CHUNK = 64 * THREADS  # bytes
CAPACITY = 120  # their addresses go among a launch's 4 KiB of parameters
_LARGEST = 1 << 20  # bytes; CUDA's own copy is quicker for more


@exact_kernel
def copy_each(k: Context, sources: Sequence[Array], targets: Sequence[Array]) -> None:
    """Copy each C-ordered array into another of its shape and type."""
    for source, target in zip(sources, targets):
        target[...] = source


@cases_of(copy_each)
def _cases(v: Values) -> Iterator[Arguments]:
    sources = [v.floats(9001), v.flags(3), v.ids(99, 0), v.ids(99, 7, 11)]
    yield sources, list(map(np.zeros_like, sources))


@overrides(copy_each)
def _in_one_launch(k: Context, sources: Sequence[Array], targets: Sequence[Array]) -> None:
    small = []
    for source, target in zip(sources, targets):
        if source.nbytes > _LARGEST or len(sources) == 1:
            target.data.copy_from_device_async(source.data, source.nbytes)
        elif source.nbytes:
            small.append((source.nbytes, source.data.ptr, target.data.ptr))
    for start in range(0, len(small), CAPACITY):
        copies = small[start : start + CAPACITY]
        firsts = list(itertools.accumulate((-(-copy[0] // CHUNK) for copy in copies), initial=0))
        table = rows_as_struct([[first, *copy] for first, copy in zip(firsts, copies)], CAPACITY)
        grid = Grid((firsts[-1],), (THREADS,))
        launch("copies.cu:copy_each", grid, table, len(copies), CHUNK=CHUNK, CAPACITY=CAPACITY)

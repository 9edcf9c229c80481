"""Work in pieces that stay in the processor's cache."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from mindlayers._dtypes import Array
from mindlayers._host.allocator import keep_freed_memory
from mindlayers._host.threads import among_threads, available_threads, run_parallel, split_evenly
from mindlayers.compat.reference.formulas import elementwise
from mindlayers.compat.reference.pieces import runs

T = TypeVar("T")
R = TypeVar("R")

CHUNK = 32768  # elements, for a long formula with several temporaries
SHARED_CHUNK = 4 * CHUNK  # the same among threads, which lose time at each call to NumPy
TILE = 12 * CHUNK  # for a few passes, each with a sum or a broadcast to set up
_WORTH_A_THREAD = 16 * CHUNK


def row_runs(count: int, width: int) -> list[slice]:
    """Runs of rows that each fill about one tile."""
    return runs(count, width, TILE)


def long_row_runs(count: int, width: int) -> list[slice]:
    """Longer runs, for rows that do not affect one another and work that makes many small calls."""
    share = -(-count // available_threads()) * width
    return runs(count, width, min(max(share, TILE), 2 * TILE))


def each(work: Callable[[T], R], pieces: Sequence[T]) -> list[R]:
    """`work` on every piece, over the host's cores.

    The results come in the order of the pieces, so that a sum over them is repeatable.
    """
    keep_freed_memory()
    return [work(pieces[0])] if len(pieces) == 1 else run_parallel(work, pieces)


def in_chunks(formula: Callable[..., Array], *arrays: Array, takes_out: bool = False) -> Array:
    """`formula(*arrays)`, a chunk at a time, where the others broadcast to the first.

    The formula's temporaries are small, so a long one costs little. With `takes_out` it may be
    given `out=` to fill, which spares a copy, and is short enough to take longer pieces.
    """
    first = arrays[0]
    if first.size <= CHUNK:
        return elementwise(formula, *arrays)
    length = SHARED_CHUNK if takes_out or among_threads() else CHUNK
    if first.size <= length and first.flags.c_contiguous:
        return formula(*arrays)
    result = np.empty_like(first)
    spans = split_evenly(first.size, min(available_threads(), 1 + first.size // _WORTH_A_THREAD))
    length = SHARED_CHUNK if len(spans) > 1 else length
    alike = all(a.shape == first.shape and a.flags.c_contiguous for a in arrays)
    walk = _slices if alike else _buffers

    def fill(span: slice) -> None:
        for out, *inputs in walk(result, arrays, span, length):
            if takes_out:
                formula(*inputs, out=out)
            else:
                out[...] = formula(*inputs)

    each(fill, spans)
    return result


def _slices(result: Array, arrays: Sequence[Array], span: slice, length: int) -> Iterator[Any]:
    """Matching runs of C-ordered arrays of one shape."""
    flat = [a.reshape(-1)[span] for a in (result, *arrays)]
    for start in range(0, len(flat[0]), length):
        yield [a[start : start + length] for a in flat]


def _buffers(result: Array, arrays: Sequence[Array], span: slice, length: int) -> Iterator[Any]:
    """The same for arrays of any layout, which are walked in the order of the result's memory."""
    order = sorted(range(result.ndim), key=lambda axis: -result.strides[axis])
    views = [np.broadcast_to(a, result.shape).transpose(order) for a in arrays]
    access: Any = [["writeonly"], *[["readonly"]] * len(arrays)]
    with np.nditer(
        [result.transpose(order), *views],
        flags=["external_loop", "buffered", "ranged", "delay_bufalloc"],
        op_flags=access,
        order="C",
        buffersize=length,
    ) as pieces:
        pieces.iterrange = span.start, span.stop  # type: ignore[misc]
        yield from pieces

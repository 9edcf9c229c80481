"""Work in pieces that stay in the processor's cache. A GPU takes everything in one piece."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np

from mindlayers._dtypes import Array
from mindlayers._host.allocator import keep_freed_memory
from mindlayers._host.threads import among_threads, available_threads, run_parallel, split_evenly
from mindlayers.compat.kernel import Context

T = TypeVar("T")
R = TypeVar("R")

CHUNK = 32768  # elements, for a long formula with several temporaries
SHARED_CHUNK = 4 * CHUNK  # the same among threads, which lose time at each call to NumPy
TILE = 12 * CHUNK  # for a few passes, each with a sum or a broadcast to set up
_WORTH_A_THREAD = 16 * CHUNK
_WORTH_AN_ARRAY = 1024


def runs(count: int, item_size: int, budget: int) -> list[slice]:
    """Cut `count` items into even runs of about `budget` elements, and at least one item."""
    pieces = max(1, -(-count // max(1, budget // max(1, item_size))))
    pieces += pieces % 2 if pieces > 1 else 0  # so that two threads finish together
    step = max(1, -(-count // pieces))
    return [slice(start, start + step) for start in range(0, count, step)]


def row_runs(k: Context, count: int, width: int) -> list[slice]:
    return runs(count, width, TILE) if k.on_host else [slice(None)]


def long_row_runs(k: Context, count: int, width: int) -> list[slice]:
    """For rows that do not affect one another, and work with many small calls for each run."""
    share = -(-count // available_threads()) * width
    return runs(count, width, min(max(share, TILE), 2 * TILE)) if k.on_host else [slice(None)]


def each(k: Context, work: Callable[[T], R], pieces: Sequence[T]) -> list[R]:
    """`work` on every piece, over the host's cores. Overflow gives no warning.

    The results come in the order of the pieces, so that a sum over them is repeatable.
    """
    keep_freed_memory()
    with np.errstate(all="ignore"):
        if k.on_host and len(pieces) > 1:
            return run_parallel(work, pieces)
        return [work(piece) for piece in pieces]


def elementwise(
    k: Context, formula: Callable[..., Array], *arrays: Array, takes_out: bool = False
) -> Array:
    """`formula(*arrays)`, where the others broadcast to the first. Overflow gives no warning.

    The formula's temporaries are small, so a long one costs little. With `takes_out` it may be
    given `out=` to fill, which spares a copy, and is short enough to take longer pieces.
    """
    first = arrays[0]
    length = SHARED_CHUNK if takes_out or among_threads() else CHUNK
    if not k.on_host or first.size <= (length if first.flags.c_contiguous else CHUNK):
        with np.errstate(all="ignore"):
            if first.ndim == 0:
                return formula(*(a.reshape(1) for a in arrays)).reshape(())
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

    each(k, fill, spans)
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


@lru_cache(maxsize=16)
def _filled(value: float, dtype: np.dtype[Any]) -> Array:
    return np.full(SHARED_CHUNK, value, dtype)


def bound(x: Array, value: float) -> Array:
    """`value` as an operand of `maximum` or `minimum`, which NumPy vectorises for arrays only."""
    if (
        isinstance(x, np.ndarray)
        and _WORTH_AN_ARRAY <= x.size <= SHARED_CHUNK
        and x.flags.c_contiguous
    ):
        return _filled(value, x.dtype)[: x.size].reshape(x.shape)
    return value


def kept(xp: Any, values: Array, keep: Array, out: Array | None = None) -> Array:
    """`values` where `keep` is true and zero elsewhere, even in place of infinity or NaN.

    Only the host takes `out`.
    """
    if xp is not np:
        return xp.where(keep, values, values.dtype.type(0))
    # Multiplying the bits avoids the branch in `where`, which a random mask defeats.
    bits = f"i{values.itemsize}"
    target = None if out is None else out.view(bits)
    return np.multiply(values.view(bits), keep, out=target).view(values.dtype)

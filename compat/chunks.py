"""Work in pieces that stay in the processor's cache. A GPU takes everything in one piece."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context

CHUNK = 32768  # elements


def runs(count: int, item_size: int, budget: int) -> list[slice]:
    """Cut `count` items into even runs of about `budget` elements, and at least one item."""
    pieces = max(1, -(-count // max(1, budget // max(1, item_size))))
    step = max(1, -(-count // pieces))
    return [slice(start, start + step) for start in range(0, count, step)]


def row_runs(k: Context, count: int, width: int) -> list[slice]:
    return runs(count, width, 2 * CHUNK) if k.on_host else [slice(None)]


def elementwise(k: Context, formula: Callable[..., Array], *arrays: Array) -> Array:
    """`formula(*arrays)` in the first array's type and layout. Overflow gives no warning.

    The arrays broadcast. The formula's temporaries are small, so long ones cost little.
    """
    first = arrays[0]
    with np.errstate(all="ignore"):
        if first.ndim == 0 and all(a.ndim == 0 for a in arrays):
            return formula(*(a.reshape(1) for a in arrays)).reshape(())
        if not k.on_host or first.size <= CHUNK:
            return formula(*arrays)
        access: Any = [["readonly"]] * len(arrays) + [["writeonly", "allocate"]]
        pieces = np.nditer(
            [*arrays, None],
            flags=["external_loop", "buffered", "zerosize_ok"],
            op_flags=access,
            op_dtypes=[*(a.dtype for a in arrays), first.dtype],
            buffersize=CHUNK,
        )
        with pieces:
            for *inputs, out in pieces:
                out[...] = formula(*inputs)
            return pieces.operands[-1]


@cache
def _filled(value: float, dtype: np.dtype[Any]) -> Array:
    return np.full(CHUNK, value, dtype)


def bound(x: Array, value: float) -> Array:
    """`value` as an operand of `maximum` or `minimum`, which NumPy vectorises for arrays only."""
    if value in (0, 1, -1, 6) and isinstance(x, np.ndarray) and x.size <= CHUNK:
        return _filled(value, x.dtype)[: x.size].reshape(x.shape)
    return value


def kept(xp: Any, values: Array, keep: Array) -> Array:
    """`values` where `keep` is true and zero elsewhere, even in place of infinity or NaN."""
    if xp is not np:
        return xp.where(keep, values, values.dtype.type(0))
    # Multiplying the bits avoids the branch in `where`, which a random mask defeats.
    return (values.view(f"i{values.itemsize}") * keep).view(values.dtype)

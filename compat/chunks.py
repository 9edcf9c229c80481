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


def elementwise(
    k: Context, formula: Callable[..., Array], *arrays: Array, takes_out: bool = False
) -> Array:
    """`formula(*arrays)`, where the others broadcast to the first. Overflow gives no warning.

    The formula's temporaries are small, so a long one costs little. With `takes_out` it may be
    given `out=` to fill, which spares a copy.
    """
    first = arrays[0]
    with np.errstate(all="ignore"):
        if first.ndim == 0:
            return formula(*(a.reshape(1) for a in arrays)).reshape(())
        if not k.on_host or first.size <= CHUNK:
            return formula(*arrays)
        result = np.empty_like(first)
        # The result keeps the first array's layout, and all are walked in that order.
        order = sorted(range(first.ndim), key=lambda axis: -result.strides[axis])
        views = [np.broadcast_to(a, first.shape).transpose(order) for a in arrays]
        access: Any = [["writeonly"], *[["readonly"]] * len(arrays)]
        with np.nditer(
            [result.transpose(order), *views],
            flags=["external_loop", "buffered"],
            op_flags=access,
            order="C",
            buffersize=CHUNK,
        ) as pieces:
            for out, *inputs in pieces:
                if takes_out:
                    formula(*inputs, out=out)
                else:
                    out[...] = formula(*inputs)
        return result


@cache
def _filled(value: float, dtype: np.dtype[Any]) -> Array:
    return np.full(CHUNK, value, dtype)


def bound(x: Array, value: float) -> Array:
    """`value` as an operand of `maximum` or `minimum`, which NumPy vectorises for arrays only."""
    if value in (0, 1, -1, 6) and isinstance(x, np.ndarray) and x.size <= CHUNK:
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

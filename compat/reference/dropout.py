"""Dropout, with masks that are the same on every device."""

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, kernel
from mindlayers.compat.reference.random import Draw, keep_mask
from mindlayers.compat.tuned.chunks import elementwise, kept


def survivor_scale(rate: float) -> float:
    """The factor on what dropout keeps, which leaves the expected value unchanged."""
    return 1 / (1 - rate) if rate < 1 else 0.0


@kernel
def scale_kept(k: Context, x: Array, keep: Array, scale: float) -> Array:
    """`x * scale` where `keep`, which broadcasts, is true, and zero elsewhere."""
    return elementwise(k, lambda x, keep: kept(k.xp, x * scale, keep), x, keep)


@kernel
def dropout(k: Context, x: Array, draw: Draw, rate: float) -> tuple[Array, Array]:
    """The result, and the mask of what was kept."""
    keep = keep_mask(k, draw, x.size, rate).reshape(x.shape)
    if k.on_host and not x.flags.c_contiguous:
        # Both passes then walk memory in order, and keep the layout of `x`.
        keep, in_order = k.xp.empty_like(x, dtype=bool), keep
        keep[...] = in_order
    return scale_kept(k, x, keep, survivor_scale(rate)), keep

"""Dropout, with masks that are the same on every device."""

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, kernel
from mindlayers.compat.reference.formulas import kept
from mindlayers.compat.reference.random import Draw, keep_mask


def survivor_scale(rate: float) -> float:
    """The factor on what dropout keeps, which leaves the expected value unchanged."""
    return 1 / (1 - rate) if rate < 1 else 0.0


@kernel
def scale_kept(k: Context, x: Array, keep: Array, scale: float) -> Array:
    """`x * scale` where `keep`, which broadcasts, is true, and zero elsewhere."""
    return kept(k.xp, x * scale, keep)


@kernel
def dropout(k: Context, x: Array, draw: Draw, rate: float) -> tuple[Array, Array]:
    """The result, and the mask of what was kept."""
    keep = keep_mask(k, draw, x.size, rate).reshape(x.shape)
    return scale_kept(k, x, keep, survivor_scale(rate)), keep

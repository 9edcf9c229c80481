"""Masking and dropout, which walk memory in order, a chunk at a time."""

from typing import Any

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import dropout as reference
from mindlayers.compat.reference import formulas
from mindlayers.compat.reference.random import Draw, keep_mask
from mindlayers.compat.tuned.chunks import in_chunks
from mindlayers.compat.tuned.overrides.registry import overrides
from mindlayers.compat.tuned.quick import masked


@overrides(formulas.zero_unless)
def zero_unless(k: Context, values: Array, keep: Array) -> Array:
    return masked(values, keep)


@overrides(reference.scale_kept)
def scale_kept(k: Context, x: Array, keep: Array, scale: float) -> Array:
    return in_chunks(lambda x, keep: masked(x * scale, keep), x, keep)


@overrides(reference.dropout)
def dropout(k: Context, x: Array, draw: Draw, rate: float) -> Any:
    """The mask is given the layout of `x`, so that both passes keep that layout."""
    if x.flags.c_contiguous:
        return NotImplemented
    keep = np.empty_like(x, dtype=bool)
    keep[...] = keep_mask(k, draw, x.size, rate).reshape(x.shape)
    return scale_kept(k, x, keep, reference.survivor_scale(rate)), keep

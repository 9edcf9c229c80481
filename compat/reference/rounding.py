"""Conversion between element types."""

from contextvars import ContextVar

import numpy as np

from mindlayers._dtypes import IN_MEMORY, Array
from mindlayers.compat.kernel import Context, exact_kernel, kernel

# While this holds a list, NumPy adds an item to it whenever a value is too large for float16.
overflows: ContextVar[list[bool] | None] = ContextVar("overflows", default=None)


@exact_kernel
def round_to_bfloat16(k: Context, x: Array) -> Array:
    """Round to the nearest bfloat16, ties to even, and give the result as float32."""
    single = x.astype(np.float32, copy=False)
    bits = single.view(np.uint32)
    rounded = (bits + (np.uint32(0x7FFF) + ((bits >> 16) & np.uint32(1)))) & np.uint32(0xFFFF0000)
    # Rounding could carry a NaN into infinity, so a NaN is cut, and made quiet if bits are lost.
    cut = bits & np.uint32(0xFFFF0000)
    nan = k.xp.where(cut == bits, cut, cut | np.uint32(0x00400000))
    return k.xp.where(single != single, nan, rounded).view(np.float32)


@exact_kernel
def store_bfloat16(k: Context, x: Array) -> Array:
    """Round to bfloat16, in the form in which the device holds the result of an op."""
    return round_to_bfloat16(k, x)


@kernel
def saturate(k: Context, x: Array, dtype: str) -> Array:
    """Floats as integers, cut towards zero. Those out of range become the nearest, and NaN zero.

    A plain cast leaves that to the processor, and processors differ.
    """
    wanted, limits = IN_MEMORY[dtype], np.iinfo(dtype)
    below, above = x <= float(limits.min), x >= float(limits.max + 1)  # floats hold both exactly
    whole = k.xp.where(below | above | (x != x), x.dtype.type(0), x).astype(wanted)
    whole = k.xp.where(below, wanted.type(limits.min), whole)
    return k.xp.where(above, wanted.type(limits.max), whole)


def convert(k: Context, x: Array, dtype: str) -> Array:
    """`x` with elements of `dtype`; `x` itself where nothing changes."""
    if dtype == "bfloat16":
        return round_to_bfloat16(k, x)
    wanted = IN_MEMORY[dtype]
    if x.dtype is wanted or x.dtype == wanted:
        return x
    if wanted.kind in "iu" and x.dtype.char in "Eefd":  # "E" is a GPU's bfloat16
        return saturate(k, x, dtype)
    if dtype == "float16" and (seen := overflows.get()) is not None:
        with np.errstate(over="call", call=lambda *_: seen.append(True)):
            return x.astype(wanted)
    return x.astype(wanted)

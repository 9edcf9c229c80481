"""Padding and cropping."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mindlayers._core.fused import backward_of
from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import INTEGERS, Array
from mindlayers._errors import InputError
from mindlayers._ir import batching
from mindlayers._ir.dims import Shape, known
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import padding as kernels
from mindlayers.compat.reference.padding import PadMode
from mindlayers.compat.reference.rounding import convert
from mindlayers.compat.reference.windows import Pads
from mindlayers.ops._axes import possible
from mindlayers.serialization.fields import Count

__all__ = ["pad"]


def _for_every_axis(pads: Pads, rank: int) -> Pads:
    return ((0, 0),) * (rank - len(pads)) + pads


def _pad_shape(x: Shape, pads: Pads, mode: str, value: float) -> Shape:
    if len(pads) > len(x):
        raise InputError(f"expected an input of {len(pads)} axes or more, found shape {x}")
    shape = tuple(
        n + before + after for n, (before, after) in zip(x, _for_every_axis(pads, len(x)))
    )
    if any(known(n) and n < 0 for n in shape):
        raise InputError(f"the pads {pads} would crop more than all of shape {x}")
    if mode not in ("constant", "mirror") and any(n == 0 != m for n, m in zip(x, shape)):
        raise InputError(f"{mode} padding cannot extend an empty axis, found shape {x}")
    return possible(shape)


def fill_value(k: Context, value: float) -> float:
    """`value` as the input's type holds it."""
    if k.precision in INTEGERS:
        limits = np.iinfo(k.precision)
        if not limits.min <= value <= limits.max or value != int(value):
            raise InputError(f"expected a fill value that fits {k.precision}, found {value}")
        return int(value)
    rounded: float = convert(Context(), np.array([value], np.float64), k.precision).item()
    return rounded


@op(shape=_pad_shape, domain="any", style="movement", batch=batching.unpadded_first_axis)
def _pad(
    k: Context,
    x: Array,
    *,
    pads: tuple[tuple[int, int], ...],
    mode: PadMode = "constant",
    value: bool | int | float = 0,
) -> Array:
    return kernels.pad(k, x, _for_every_axis(pads, x.ndim), mode, fill_value(k, value))


@backward_of(_pad, linear_in=(0,), linear_with={"value": 0})
def _pad_backward(k: Context, g: Array, *, pads: Pads, mode: PadMode) -> Array:
    return kernels.pad_backward(k, g, _for_every_axis(pads, g.ndim), mode)


def _hold_margin_shape(x: Shape, margins: Pads) -> Shape:
    if len(margins) != len(x) or any(known(n) and sum(pair) > n for n, pair in zip(x, margins)):
        raise InputError(f"the margins {margins} are too wide for an input of shape {x}")
    return x


@op(shape=_hold_margin_shape, domain="any", style="movement")
def _hold_margin(k: Context, x: Array, *, margins: tuple[tuple[Count, Count], ...]) -> Array:
    """`x` itself, with the cells within `margins` of each axis's ends held constant."""
    return x


@_hold_margin.gradient
def _(y: Tensor, x: Tensor, *, margins: Pads) -> Any:
    crops = [(-before, -after) for before, after in margins]
    return [lambda g: pad(pad(g, crops), margins)]


def pad(
    x: TensorLike,
    pads: Sequence[Sequence[int]] | Tensor,
    mode: PadMode = "constant",
    value: float = 0,
) -> Tensor:
    """Pad the last `len(pads)` axes, each by its `(before, after)`. A negative amount crops.

    Padding `a b c` by `(4, 0)` gives:

        constant   0 0 0 0 a b c     with `value` for 0
        reflect    a b c b a b c
        replicate  a a a a a b c
        circular   c a b c a b c
        symmetric  c c b a a b c
        mirror     0 c b a a b c     symmetric once, then `value`

    >>> pad([1, 2, 3], [(2, -1)], "reflect").numpy()
    array([3, 2, 1, 2])
    """
    return _pad(x, pads=pads, mode=mode, value=value)


def hold_margin(x: Tensor, margins: Pads) -> Tensor:
    return _hold_margin(x, margins=margins)

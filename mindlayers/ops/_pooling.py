"""Max and average pooling over the axes after batch and channels."""

from typing import Any

from mindlayers._core.fused import backward_of
from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array
from mindlayers._errors import InputError, SettingError
from mindlayers._ir import batching
from mindlayers._ir.dims import Shape, count, known
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import pooling as kernels
from mindlayers.compat.reference.windows import Window
from mindlayers.ops._gathering import take_along_axis
from mindlayers.ops._shaping import flatten, reshape
from mindlayers.ops._windows import (
    SAME,
    Padding,
    PaddingLike,
    PerAxis,
    SizesLike,
    checked_output_size,
    fit_window,
    make_window,
    spatial_rank,
)
from mindlayers.serialization.fields import Size

__all__ = ["avg_pool", "max_pool", "max_pool_indices"]

# Pooling visits every place in the window, so a small file could ask for endless work.
_FREE_TAPS = 2**20
_TAPS_PER_CELL = 64


def pool_window(
    rank: int, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool, **_: Any
) -> Window:
    window = make_window(
        rank, kernel_size, kernel_size if stride is None else stride, padding, dilation, ceil_mode
    )
    spans = tuple(map(window.span, range(rank)))
    if any(max(pads) >= span for pads, span in zip(window.pads, spans)):
        raise SettingError(
            f"padding: expected less than the kernel's extent {spans}, so that every window meets "
            f"the input, found {padding}"
        )
    return window


def _pool_shape(x: Shape, **settings: Any) -> Shape:
    window = pool_window(spatial_rank(x, settings["kernel_size"]), **settings)
    size = checked_output_size(window, settings["padding"], x)
    taps, cells = count(window.kernel), count(x[2:])
    if known(taps, cells) and taps > max(_FREE_TAPS, _TAPS_PER_CELL * cells):
        raise InputError(f"the kernel {window.kernel} is far too large for an input of shape {x}")
    return (*x[:2], *size)


def _window_on(
    x: Shape, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> Window:
    window = pool_window(len(x) - 2, kernel_size, stride, padding, dilation, ceil_mode)
    return fit_window(window, padding, x[2:])


def maxima(k: Context, x: Array, window: Window) -> tuple[Array, Any]:
    """Max pooling, and the winners' positions. The backward pass keeps those instead of `x`."""
    if not k.taped:
        return kernels.max_pool(k, x, window), ()
    y, winners = kernels.max_pool_and_winners(k, x, window)
    return y, (winners,)


def values_at(x: Tensor, positions: Tensor) -> Tensor:
    """The values at row-major positions within each channel."""
    return reshape(take_along_axis(flatten(x, 2), flatten(positions, 2)), positions.shape)


def positions_of_maxima(k: Context, x: Array, window: Window) -> Array:
    winners = kernels.max_pool_and_winners(k, x, window)[1]
    return kernels.max_pool_positions(k, winners, x.shape[2:], window)


@op(
    shape=_pool_shape,
    domain="real",
    style="movement",
    has_residual=True,
    batch=batching.first_axis_of_first_operand,
)
def _max_pool(
    k: Context,
    x: Array,
    *,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> tuple[Array, Any]:
    return maxima(k, x, _window_on(x.shape, kernel_size, stride, padding, dilation, ceil_mode))


@backward_of(_max_pool)
def _max_pool_backward(
    k: Context, g: Array, residual: Any, *, shapes: Any, **settings: Any
) -> Array:
    window = _window_on(shapes[0], **settings)
    return kernels.max_pool_backward(k, g, residual[0], shapes[0][2:], window)


@_max_pool.definition
def _(x: Tensor, **settings: Any) -> Tensor:
    return values_at(x, _max_pool_indices(x, **settings))


@op(shape=_pool_shape, domain="real", result="int64", style="kernel")
def _max_pool_indices(
    k: Context,
    x: Array,
    *,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
) -> Array:
    window = _window_on(x.shape, kernel_size, stride, padding, dilation, ceil_mode)
    return positions_of_maxima(k, x, window)


@op(shape=_pool_shape, style="kernel", batch=batching.first_axis_of_first_operand)
def _avg_pool(
    k: Context,
    x: Array,
    *,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Size | None = None,
    dilation: PerAxis = 1,
) -> Array:
    window = _window_on(x.shape, kernel_size, stride, padding, dilation, ceil_mode)
    return kernels.avg_pool(k, x, window, count_include_pad, divisor_override)


@backward_of(_avg_pool, linear_in=(0,))
def _avg_pool_backward(k: Context, g: Array, *, shapes: Any, **settings: Any) -> Array:
    divisor = settings.pop("count_include_pad"), settings.pop("divisor_override")
    window = _window_on(shapes[0], **settings)
    return kernels.avg_pool_backward(k, g, shapes[0][2:], window, *divisor)


def max_pool(
    x: TensorLike,
    kernel_size: SizesLike,
    stride: SizesLike | None = None,
    padding: PaddingLike = 0,
    dilation: SizesLike = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest value in each window of `(batch, channels, *size)`, ignoring padding.

    `stride` defaults to `kernel_size`, and `padding` is as for `conv`. If several values tie for
    the maximum, the first gets the gradient.
    """
    return _max_pool(
        x,
        kernel_size=kernel_size,
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=ceil_mode,
    )


def max_pool_indices(
    x: TensorLike,
    kernel_size: SizesLike,
    stride: SizesLike | None = None,
    padding: PaddingLike = 0,
    dilation: SizesLike = 1,
    ceil_mode: bool = False,
) -> Tensor:
    """Where `max_pool` finds each value, as a row-major position within its own channel."""
    return _max_pool_indices(
        x,
        kernel_size=kernel_size,
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=ceil_mode,
    )


def avg_pool(
    x: TensorLike,
    kernel_size: SizesLike,
    stride: SizesLike | None = None,
    padding: PaddingLike = 0,
    ceil_mode: bool = False,
    count_include_pad: bool | None = None,
    divisor_override: int | None = None,
    dilation: SizesLike = 1,
) -> Tensor:
    """The mean of each window of `(batch, channels, *size)`.

    Unless `count_include_pad` says otherwise, padding given in numbers counts as zeros in the mean,
    and `"same"` padding is left out of it.
    """
    if count_include_pad is None:
        count_include_pad = not (isinstance(padding, str) and padding in SAME)
    return _avg_pool(
        x,
        kernel_size=kernel_size,
        stride=stride,
        padding=padding,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        divisor_override=divisor_override,
        dilation=dilation,
    )

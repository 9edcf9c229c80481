"""Convolution and transposed convolution, in as many dimensions as the weight has."""

from functools import partial
from typing import Any

from mindlayers._core.fused import backward_of
from mindlayers._core.op import Op, op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._ir import batching
from mindlayers._ir.dims import Shape, differ, known, shapes_differ
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import convolution as kernels
from mindlayers.compat.reference.windows import Window
from mindlayers.ops._axes import possible
from mindlayers.ops._windows import (
    SAME,
    Padding,
    PaddingLike,
    PerAxis,
    SizesLike,
    checked_output_size,
    fit_window,
    layout,
    make_window,
    per_axis,
    split_total,
)
from mindlayers.serialization.fields import Count, Size

__all__ = ["conv", "conv_transpose"]


def _check_weight(weight: Shape, groups: int) -> None:
    if not 3 <= len(weight) <= 5 or 0 in weight:
        raise InputError(f"expected a weight with 3 to 5 non-empty axes, found shape {weight}")
    if known(weight[0]) and weight[0] % groups:
        raise InputError(
            f"expected a weight whose first axis divides into {groups} groups, found shape {weight}"
        )


def _check_channels(x: Shape, weight: Shape, bias: Shape | None, channels: Any, out: Any) -> None:
    if len(x) != len(weight) or differ(x[1], channels):
        raise InputError(
            f"expected an input of shape {layout(len(weight) - 2, channels)} "
            f"for a weight of shape {weight}, found {x}"
        )
    if bias is not None and shapes_differ(bias, (out,)):
        raise InputError(f"expected a bias of shape ({out},), found {bias}")


def _conv_shape(
    x: Shape,
    weight: Shape,
    bias: Shape | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> Shape:
    _check_weight(weight, groups)
    _check_channels(x, weight, bias, weight[1] * groups, weight[0])
    window = make_window(len(x) - 2, weight[2:], stride, padding, dilation)
    return possible((x[0], weight[0], *checked_output_size(window, padding, x)))


def conv_window(x: Shape, weight: Shape, stride: Any, padding: Any, dilation: Any) -> Window:
    """The window of a `conv` with these shapes and settings."""
    window = make_window(len(weight) - 2, weight[2:], stride, padding, dilation)
    return fit_window(window, padding, x[2:])


@op(shape=_conv_shape, style="kernel", is_product=True, batch=batching.first_axis_of_first_operand)
def _conv(
    k: Context,
    x: Array,
    weight: Array,
    bias: Array | None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: Size = 1,
) -> Array:
    window = conv_window(x.shape, weight.shape, stride, padding, dilation)
    return kernels.convolve(k, x, weight, bias, window, groups)


@backward_of(_conv, linear_in=(0, 1))
def _conv_backward(
    k: Context, g: Array, x: Array, weight: Array, *, needs: Any, shapes: Any, **settings: Any
) -> list[Array]:
    size, groups = shapes[0][2:], settings.pop("groups")
    window = conv_window(shapes[0], shapes[1], **settings)
    return [
        kernels.convolve_input_gradient(k, g, weight, size, window, groups) if needs[0] else None,
        kernels.convolve_weight_gradient(k, g, x, window, groups) if needs[1] else None,
        kernels.convolve_bias_gradient(k, g) if needs[2] else None,
    ]


def _with_bias_apart(product: Op, x: Any, weight: Any, bias: Any, **settings: Any) -> Any:
    """Add the bias separately. The rest is linear, and so has derivatives of any order."""
    if bias is None:
        return NotImplemented
    return product(x, weight, None, **settings) + bias.reshape(-1, *(1,) * (x.ndim - 2))


_conv.definition(partial(_with_bias_apart, _conv))


def transposed_window(
    weight: Shape, stride: Any, padding: Any, output_padding: Any, dilation: Any
) -> Window:
    """The window of the convolution that a `conv_transpose` is the transpose of."""
    window = make_window(len(weight) - 2, weight[2:], stride, padding, dilation)
    pads = []
    for axis, extra in enumerate(per_axis("output_padding", output_padding, len(weight) - 2)):
        before, after = window.pads[axis]
        if padding in SAME:
            before, after = split_total(window.span(axis) + extra - window.stride[axis], padding)
        pads.append((before, after - extra))
    return window._replace(pads=tuple(pads))


def transposed_size(window: Window, x: Shape) -> Shape:
    return tuple(
        (n - 1) * window.stride[axis] + window.span(axis) - sum(window.pads[axis])
        for axis, n in enumerate(x[2:])
    )


def _conv_transpose_shape(
    x: Shape, weight: Shape, bias: Shape | None, groups: int, **settings: Any
) -> Shape:
    _check_weight(weight, groups)
    _check_channels(x, weight, bias, weight[0], weight[1] * groups)
    size = transposed_size(transposed_window(weight, **settings), x)
    if any(known(n) and n < 1 for n in (*size, *x[2:])):
        raise InputError(
            f"expected an input large enough that some output is left once padding is cut off, "
            f"found shape {x}, which gives size {size} with a weight of shape {weight}"
        )
    return possible((x[0], weight[1] * groups, *size))


@op(
    shape=_conv_transpose_shape,
    style="kernel",
    is_product=True,
    batch=batching.first_axis_of_first_operand,
)
def _conv_transpose(
    k: Context,
    x: Array,
    weight: Array,
    bias: Array | None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: Count | tuple[Count, ...] = 0,
    groups: Size = 1,
    dilation: PerAxis = 1,
) -> Array:
    window = transposed_window(weight.shape, stride, padding, output_padding, dilation)
    size = transposed_size(window, x.shape)
    y = kernels.convolve_input_gradient(k, x, weight, size, window, groups)
    if bias is not None:
        y += bias.reshape(-1, *(1,) * len(size))
    return y


@backward_of(_conv_transpose, linear_in=(0, 1))
def _conv_transpose_backward(
    k: Context, g: Array, x: Array, weight: Array, *, needs: Any, shapes: Any, **settings: Any
) -> list[Array]:
    groups = settings.pop("groups")
    window = transposed_window(shapes[1], **settings)
    return [
        kernels.convolve(k, g, weight, None, window, groups) if needs[0] else None,
        kernels.convolve_weight_gradient(k, x, g, window, groups) if needs[1] else None,
        kernels.convolve_bias_gradient(k, g) if needs[2] else None,
    ]


_conv_transpose.definition(partial(_with_bias_apart, _conv_transpose))


def conv(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: SizesLike = 1,
    padding: PaddingLike = 0,
    dilation: SizesLike = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate `(batch, in, *size)` with a weight `(out, in / groups, *kernel)`.

    `padding` is a number of zeros for every side, or for each axis a number or a `(before, after)`.
    `"same"` gives `ceil(size / stride)` outputs and puts an odd pixel after; `"same_lower"` puts it
    before.
    """
    return _conv(x, weight, bias, stride=stride, padding=padding, dilation=dilation, groups=groups)


def conv_transpose(
    x: TensorLike,
    weight: TensorLike,
    bias: TensorLike | None = None,
    stride: SizesLike = 1,
    padding: PaddingLike = 0,
    output_padding: SizesLike = 0,
    groups: int = 1,
    dilation: SizesLike = 1,
) -> Tensor:
    """The transpose of `conv`, with a weight `(in, out / groups, *kernel)`.

    `padding` is cut off the output and `output_padding` is added at its end. `"same"` gives
    `size * stride` outputs.
    """
    return _conv_transpose(
        x,
        weight,
        bias,
        stride=stride,
        padding=padding,
        output_padding=output_padding,
        groups=groups,
        dilation=dilation,
    )

"""Convolution layers."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Literal

from mindlayers import init, ops
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError, SettingError
from mindlayers._ir.dims import Shape, differ, known
from mindlayers._layer.layer import Layer
from mindlayers._module.fields import OrArray, param
from mindlayers.ops._convolution import transposed_size, transposed_window
from mindlayers.ops._windows import (
    SAME,
    Padding,
    PerAxis,
    fit_window,
    layout,
    make_window,
    per_axis,
)
from mindlayers.serialization.fields import Count, Size

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]


def _weight_shape(layer: Any, first: int, second: int) -> tuple[int, ...]:
    return (first, second // layer.groups, *per_axis("kernel_size", layer.kernel_size, layer._rank))


def _bias() -> Any:
    return param(
        lambda s: (s.out_channels,) if s.use_bias else None,
        init.per_layer(lambda s: init.uniform(math.prod(s.weight.shape[1:]) ** -0.5)),
    )


def _check_groups(layer: Any) -> None:
    if layer.in_channels % layer.groups or layer.out_channels % layer.groups:
        raise SettingError(
            f"expected channels that divide into {layer.groups} groups, found "
            f"in_channels={layer.in_channels} and out_channels={layer.out_channels}"
        )


class _Conv(Layer):
    _rank: ClassVar[int]

    in_channels: Size
    out_channels: Size
    kernel_size: PerAxis
    stride: PerAxis = 1
    padding: Padding = 0
    dilation: PerAxis = 1
    groups: Size = 1
    use_bias: bool = True
    padding_mode: Literal["zeros", "reflect", "replicate", "circular"] = "zeros"
    _: KW_ONLY
    weight: OrArray[Parameter] = param(lambda s: _weight_shape(s, s.out_channels, s.in_channels))
    bias: OrArray[Parameter | None] = _bias()

    def validate(self) -> None:
        _check_groups(self)
        self._window = make_window(
            self._rank, self.kernel_size, self.stride, self.padding, self.dilation
        )

    def forward(self, x: Tensor) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            if x.ndim != self._rank + 2 or differ(x.shape[1], self.in_channels):
                wanted = layout(self._rank, self.in_channels)
                raise InputError(f"expected an input of shape {wanted}, found {x.shape}")
            pads = fit_window(self._window, padding, x.shape[2:]).pads
            x, padding = ops.pad(x, pads, self.padding_mode), 0
        return ops.conv(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Conv, type="Conv1d"):
    """Convolution over `(batch, in_channels, length)`, with the settings of `Conv2d`.

    >>> Conv1d(1, 1, 2, weight=[[[1, -1]]], use_bias=False).predict([[[1, 4, 9]]])
    array([[[-3., -5.]]], dtype=float32)
    """

    _rank = 1


class Conv2d(_Conv, type="Conv2d"):
    """Convolution, as cross-correlation, over `(batch, in_channels, height, width)`.

    `weight` has the shape `(out_channels, in_channels / groups, *kernel_size)`.

    `padding` is one number for all sides, or has a number or a `(before, after)` for each axis. It
    can also be a name. `"valid"` means no padding, and `"same"` pads enough to give
    `ceil(size / stride)` outputs. If the total is odd, `"same"` puts the extra pixel after the
    image, and `"same_lower"` puts it before.

    >>> import numpy as np
    >>> Conv2d(3, 8, 3, stride=2, padding="same").predict(np.ones((1, 3, 9, 8))).shape
    (1, 8, 5, 4)
    """

    _rank = 2


class Conv3d(_Conv, type="Conv3d"):
    """Convolution over `(batch, in_channels, depth, height, width)`, with `Conv2d`'s settings."""

    _rank = 3


class _ConvTranspose(Layer):
    _rank: ClassVar[int]

    in_channels: Size
    out_channels: Size
    kernel_size: PerAxis
    stride: PerAxis = 1
    padding: Padding = 0
    output_padding: Count | tuple[Count, ...] = 0
    groups: Size = 1
    use_bias: bool = True
    dilation: PerAxis = 1
    padding_mode: Literal["zeros"] = "zeros"
    _: KW_ONLY
    weight: OrArray[Parameter] = param(lambda s: _weight_shape(s, s.in_channels, s.out_channels))
    bias: OrArray[Parameter | None] = _bias()

    def validate(self) -> None:
        _check_groups(self)
        weight = _weight_shape(self, self.in_channels, self.out_channels)
        transposed_window(weight, self.stride, self.padding, self.output_padding, self.dilation)

    def forward(self, x: Tensor, output_size: Sequence[int] | Tensor | None = None) -> Tensor:
        extra = self.output_padding
        if output_size is not None and x.ndim == self._rank + 2:
            extra = self._padding_for(x.shape, output_size)
        settings = self.stride, self.padding, extra, self.groups, self.dilation
        return ops.conv_transpose(x, self.weight, self.bias, *settings)

    def _padding_for(self, x: Shape, output_size: Any) -> Shape:
        """The `output_padding` that gives an output of this size."""
        sizes = output_size.tolist() if isinstance(output_size, Tensor) else output_size
        if (
            not isinstance(sizes, tuple | list)
            or len(sizes) not in (self._rank, self._rank + 2)
            or any(known(size) and type(size) is not int for size in sizes)
        ):
            raise InputError(
                f"output_size: expected {self._rank} or {self._rank + 2} integers, "
                f"found {sizes!r:.60}"
            )
        sizes = tuple(sizes[-self._rank :])
        window = transposed_window(self.weight.shape, self.stride, self.padding, 0, self.dilation)
        least = transposed_size(window, x)
        room = [0 if self.padding in SAME else step - 1 for step in window.stride]
        extra = tuple(size - low for size, low in zip(sizes, least))
        if any(known(more) and not 0 <= more <= most for more, most in zip(extra, room)):
            raise InputError(
                f"output_size: expected from {least} to {tuple(map(sum, zip(least, room)))} "
                f"for an input of shape {x}, found {sizes}"
            )
        return extra


class ConvTranspose1d(_ConvTranspose, type="ConvTranspose1d"):
    """The transpose of `Conv1d`, with the settings of `ConvTranspose2d`.

    >>> ConvTranspose1d(1, 1, 2, 2, weight=[[[1, -1]]], use_bias=False).predict([[[1, 4]]])
    array([[[ 1., -1.,  4., -4.]]], dtype=float32)
    """

    _rank = 1


class ConvTranspose2d(_ConvTranspose, type="ConvTranspose2d"):
    """The transpose of `Conv2d`: each input pixel adds a scaled kernel to the output.

    `weight` is `(in_channels, out_channels / groups, *kernel_size)`. `padding` is cut off the
    output and `output_padding` is added at its end. `"same"` gives `size * stride` outputs.
    A call's `output_size`, such as the shape of a skip connection, chooses `output_padding`.
    """

    _rank = 2


class ConvTranspose3d(_ConvTranspose, type="ConvTranspose3d"):
    """The transpose of `Conv3d`, with the settings of `ConvTranspose2d`."""

    _rank = 3

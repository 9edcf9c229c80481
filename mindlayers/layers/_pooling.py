"""Pooling layers."""

from typing import ClassVar

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._layer.layer import Layer
from mindlayers._module.module import Outputs
from mindlayers.ops._adaptive_pooling import OutputSize
from mindlayers.ops._pooling import pool_window
from mindlayers.ops._windows import Padding, PerAxis, per_axis
from mindlayers.serialization.fields import Size

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "GlobalAvgPool",
    "GlobalMaxPool",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
]


class _MaxPool(Layer):
    _rank: ClassVar[int]

    kernel_size: PerAxis
    stride: PerAxis | None = None
    padding: Padding = 0
    dilation: PerAxis = 1
    return_indices: bool = False
    ceil_mode: bool = False

    def validate(self) -> None:
        settings = self.stride, self.padding, self.dilation, self.ceil_mode
        self._kernel = pool_window(self._rank, self.kernel_size, *settings).kernel

    def forward(self, x: Tensor) -> Outputs:
        settings = self._kernel, self.stride, self.padding, self.dilation, self.ceil_mode
        y = ops.max_pool(x, *settings)
        return (y, ops.max_pool_indices(x, *settings)) if self.return_indices else y


class MaxPool1d(_MaxPool, type="MaxPool1d"):
    """`MaxPool2d` over `(batch, channels, length)`.

    >>> MaxPool1d(2, ceil_mode=True).predict([[[1, 3, -2]]])
    array([[[ 3, -2]]])
    """

    _rank = 1


class MaxPool2d(_MaxPool, type="MaxPool2d"):
    """The largest value in each window of `(batch, channels, height, width)`, ignoring padding.

    `stride` defaults to `kernel_size`, and `padding` is as for `Conv2d`. `ceil_mode` keeps a last
    window that sticks out past the edge. With `return_indices`, a call also returns where each
    maximum was, as a row-major position within its channel.
    """

    _rank = 2


class MaxPool3d(_MaxPool, type="MaxPool3d"):
    """`MaxPool2d` over `(batch, channels, depth, height, width)`."""

    _rank = 3


class _AvgPool(Layer):
    _rank: ClassVar[int]

    kernel_size: PerAxis
    stride: PerAxis | None = None
    padding: Padding = 0
    ceil_mode: bool = False
    count_include_pad: bool | None = None
    divisor_override: Size | None = None
    dilation: PerAxis = 1

    def validate(self) -> None:
        settings = self.stride, self.padding, self.dilation, self.ceil_mode
        self._kernel = pool_window(self._rank, self.kernel_size, *settings).kernel

    def forward(self, x: Tensor) -> Tensor:
        window = self._kernel, self.stride, self.padding, self.ceil_mode
        return ops.avg_pool(
            x, *window, self.count_include_pad, self.divisor_override, self.dilation
        )


class AvgPool1d(_AvgPool, type="AvgPool1d"):
    """`AvgPool2d` over `(batch, channels, length)`.

    >>> AvgPool1d(3, stride=2, padding="same").predict([[[10, 20]]])
    array([[[15.]]], dtype=float32)
    """

    _rank = 1


class AvgPool2d(_AvgPool, type="AvgPool2d"):
    """The mean of each window of `(batch, channels, height, width)`, with `MaxPool2d`'s windows.

    Unless `count_include_pad` says otherwise, padding given in numbers counts as zeros in the mean,
    and `"same"` padding is left out of it. `divisor_override` replaces the count.
    """

    _rank = 2


class AvgPool3d(_AvgPool, type="AvgPool3d"):
    """`AvgPool2d` over `(batch, channels, depth, height, width)`."""

    _rank = 3


class _AdaptivePool(Layer):
    _rank: ClassVar[int]

    output_size: OutputSize

    def validate(self) -> None:
        self._size = per_axis("output_size", self.output_size, self._rank)


class _AdaptiveAvgPool(_AdaptivePool):
    def forward(self, x: Tensor) -> Tensor:
        return ops.adaptive_avg_pool(x, self._size)


class AdaptiveAvgPool1d(_AdaptiveAvgPool, type="AdaptiveAvgPool1d"):
    """Average `(batch, channels, length)` down to `output_size`."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool, type="AdaptiveAvgPool2d"):
    """Average `(batch, channels, height, width)` down to `output_size`; None keeps an axis."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool, type="AdaptiveAvgPool3d"):
    """Average `(batch, channels, depth, height, width)` down to `output_size`."""

    _rank = 3


class _AdaptiveMaxPool(_AdaptivePool):
    return_indices: bool = False

    def forward(self, x: Tensor) -> Outputs:
        y = ops.adaptive_max_pool(x, self._size)
        return (y, ops.adaptive_max_pool_indices(x, self._size)) if self.return_indices else y


class AdaptiveMaxPool1d(_AdaptiveMaxPool, type="AdaptiveMaxPool1d"):
    """Max-pool `(batch, channels, length)` down to `output_size`."""

    _rank = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool, type="AdaptiveMaxPool2d"):
    """Max-pool `(batch, channels, height, width)` down to `output_size`; None keeps an axis."""

    _rank = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool, type="AdaptiveMaxPool3d"):
    """Max-pool `(batch, channels, depth, height, width)` down to `output_size`."""

    _rank = 3


class GlobalAvgPool(Layer, type="GlobalAvgPool"):
    """The mean of each channel: `(batch, channels, ...)` to `(batch, channels)`."""

    keepdims: bool = False

    def forward(self, x: Tensor) -> Tensor:
        y = ops.adaptive_avg_pool(x, 1)
        return y if self.keepdims else ops.reshape(y, y.shape[:2])


class GlobalMaxPool(Layer, type="GlobalMaxPool"):
    """The largest value of each channel: `(batch, channels, ...)` to `(batch, channels)`."""

    keepdims: bool = False

    def forward(self, x: Tensor) -> Tensor:
        y = ops.adaptive_max_pool(x, 1)
        return y if self.keepdims else ops.reshape(y, y.shape[:2])

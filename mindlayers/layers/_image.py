"""MindsEye's image tools. They take `(batch, channels, height, width)`; x is the width."""

from typing import Any, Literal

from mindlayers import ops
from mindlayers._backends import Backend
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array
from mindlayers._errors import InputError, SettingError
from mindlayers._ir.dims import known, larger
from mindlayers._layer.layer import Layer
from mindlayers.compat.reference.padding import PadMode
from mindlayers.compat.reference.resampling import resident
from mindlayers.compat.reference.windows import Pads
from mindlayers.ops._windows import layout
from mindlayers.serialization.fields import Count, Size

__all__ = [
    "ImgBandSelect",
    "ImgCrop",
    "ImgMinSize",
    "ImgModulusCrop",
    "ImgModulusPadding",
    "ImgPadding",
]


def image_size(x: Tensor) -> tuple[Any, Any]:
    if x.ndim != 4:
        raise InputError(f"expected an input of shape {layout(2)}, found {x.shape}")
    return x.shape[2], x.shape[3]


class _Reframe(Layer):
    """Places the input in a frame of another size."""

    size_x: Size
    size_y: Size
    horizontal_align: Literal["left", "center", "right"] = "center"
    vertical_align: Literal["left", "center", "right", "top", "bottom"] = "center"
    round_up: bool = False

    def _target(self, length: Any, size: int) -> Any:
        """The output's length on an axis, from the input's and that axis's setting."""
        return size

    def _pads(self, x: Tensor) -> Pads:
        pads = []
        aligns = self.vertical_align, self.horizontal_align
        for length, size, align in zip(image_size(x), (self.size_y, self.size_x), aligns):
            extra = self._target(length, size) - length
            middle = (extra + int(self.round_up)) // 2
            before = {"center": middle, "right": extra, "bottom": extra}.get(align, 0)
            pads.append((before, extra - before))
        return tuple(pads)


class ImgPadding(_Reframe, type="ImgPadding"):
    """Mirror-pad or crop to `size_y` by `size_x`.

    The mirror image repeats the edge pixel. If one mirror image is not enough, the rest is zeros.
    When the image cannot be centred exactly, its offset is rounded down, or up with `round_up`.

    >>> ImgPadding(6, 1).predict([[[[1, 2, 3]]]])
    array([[[[1, 1, 2, 3, 3, 2]]]])
    """

    def forward(self, x: Tensor) -> Tensor:
        return ops.pad(x, self._pads(x), "mirror")


class ImgCrop(_Reframe, type="ImgCrop"):
    """Crop to `size_y` by `size_x`, aligned as in `ImgPadding`, or pad with `value` if smaller.

    >>> ImgCrop(2, 1).predict([[[[1, 2, 3, 4, 5]]]])
    array([[[[3, 4]]]])
    """

    value: float = 0.0

    def forward(self, x: Tensor) -> Tensor:
        return ops.pad(x, self._pads(x), value=self.value)


class _Grow(_Reframe):
    mode: PadMode = "constant"
    value: float = 0.0

    def forward(self, x: Tensor) -> Tensor:
        return ops.pad(x, self._pads(x), self.mode, self.value)


class ImgModulusPadding(_Grow, type="ImgModulusPadding"):
    """Pad to the next multiples of `size_y` and `size_x`, with `ops.pad`'s `mode` and `value`.

    >>> ImgModulusPadding(4, 1, "left").predict([[[[1, 2, 3, 4, 5]]]])
    array([[[[1, 2, 3, 4, 5, 0, 0, 0]]]])
    """

    def _target(self, length: Any, size: int) -> Any:
        return (length + size - 1) // size * size


class ImgMinSize(_Grow, type="ImgMinSize"):
    """Pad to at least `size_y` by `size_x`, with `ops.pad`'s `mode` and `value`."""

    def _target(self, length: Any, size: int) -> Any:
        return larger(length, size)


class ImgModulusCrop(_Reframe, type="ImgModulusCrop"):
    """Crop to the largest multiples of `size_y` and `size_x`, aligned as in `ImgPadding`."""

    def _target(self, length: Any, size: int) -> Any:
        return length // size * size

    def forward(self, x: Tensor) -> Tensor:
        least = self.size_y, self.size_x
        if any(known(length) and length < size for length, size in zip(image_size(x), least)):
            raise InputError(f"expected an image of size {least} or more, found shape {x.shape}")
        return ops.pad(x, self._pads(x))


class _Table(Tensor):
    """Settings as indices. They stay on the host to be checked, and a GPU keeps its own copy."""

    __slots__ = ()

    def _on(self, backend: Backend) -> Array:
        return resident(backend.contexts[self._dtype, False], self._data)


class ImgBandSelect(Layer, type="ImgBandSelect"):
    """The channels numbered in `bands`, in that order. One may appear several times.

    >>> ImgBandSelect((2, 0)).predict([[[[10]], [[11]], [[12]]]]).ravel()
    array([12, 10])
    """

    bands: tuple[Count, ...]

    def validate(self) -> None:
        if not self.bands:
            raise SettingError("bands: expected at least one channel, found none")

    def forward(self, x: Tensor) -> Tensor:
        least = max(self.bands) + 1
        if x.ndim < 2 or (known(x.shape[1]) and x.shape[1] < least):
            raise InputError(
                f"expected an input of {least} channels or more, found shape {x.shape}"
            )
        return ops.take(x, _Table(self.bands), axis=1)

"""Layers that flip, crop and rotate pictures at random, with torchvision's names and meanings."""

import math
from collections.abc import Callable
from typing import Any, Literal

from mindlayers import ops
from mindlayers._context.scope import is_training
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS
from mindlayers._errors import InputError, SettingError
from mindlayers._ir.dims import known
from mindlayers.compat.reference.padding import PadMode
from mindlayers.layers._augment import Augmentation, draw
from mindlayers.layers._image import image_size
from mindlayers.serialization.fields import Count, Probability, Size

__all__ = ["RandomCrop", "RandomHorizontalFlip", "RandomRotation", "RandomVerticalFlip"]


class RandomHorizontalFlip(Augmentation, type="RandomHorizontalFlip"):
    """In training, swap left and right in each picture with probability `p`."""

    p: Probability = 0.5

    def _varied(self, x: Tensor) -> Tensor:
        return ops.where(draw(x) < self.p, ops.flip(x, 3), x)


class RandomVerticalFlip(Augmentation, type="RandomVerticalFlip"):
    """In training, swap top and bottom in each picture with probability `p`."""

    p: Probability = 0.5

    def _varied(self, x: Tensor) -> Tensor:
        return ops.where(draw(x) < self.p, ops.flip(x, 2), x)


class RandomCrop(Augmentation, type="RandomCrop"):
    """Pad each picture, and crop it to `size`: at random in training, and otherwise in the centre.

    `size` is one number or `(height, width)`. `padding` is one number, `(sides, top and bottom)` or
    `(left, top, right, bottom)`. So `RandomCrop(32, padding=4)` shifts pictures of 32 by 32 by up
    to four pixels in training, and otherwise leaves them as they are.

    >>> RandomCrop((1, 2)).predict([[[[1, 2, 3, 4]]]])
    array([[[[2, 3]]]])
    """

    size: Size | tuple[Size, Size]
    padding: Count | tuple[Count, Count] | tuple[Count, Count, Count, Count] = 0
    fill: float = 0.0
    padding_mode: Literal["constant", "edge", "reflect", "symmetric"] = "constant"

    def forward(self, x: Tensor) -> Tensor:
        padding = (self.padding,) if isinstance(self.padding, int) else self.padding
        left, top, right, bottom = (padding * 4)[:4]
        height, width = image_size(x)
        height, width = height + top + bottom, width + left + right
        rows, columns = (self.size, self.size) if isinstance(self.size, int) else self.size
        if known(height, width) and (height < rows or width < columns):
            raise InputError(
                f"expected pictures of at least {rows} by {columns} with their padding, "
                f"found {height} by {width}"
            )
        if any(padding):
            mode: PadMode = "replicate" if self.padding_mode == "edge" else self.padding_mode
            x = ops.pad(x, [(top, bottom), (left, right)], mode, self.fill)
        if not is_training():
            x = ops.take(x, ops.arange(rows) + (height - rows) // 2, 2)
            return ops.take(x, ops.arange(columns) + (width - columns) // 2, 3)
        first_row = _whole(draw(x) * (height - rows + 1))
        first_column = _whole(draw(x) * (width - columns + 1))
        return _pixels(x, first_row + ops.arange(rows)[:, None], first_column + ops.arange(columns))


class RandomRotation(Augmentation, type="RandomRotation"):
    """In training, turn each picture about its centre by a random angle. Its size stays.

    The angle lies between `-degrees` and `degrees`, or within a `(lowest, highest)` pair, and
    counts anticlockwise. The corners that come into view get the value `fill`.
    """

    degrees: float | tuple[float, float]
    interpolation: Literal["nearest", "bilinear"] = "nearest"
    fill: float = 0.0

    def validate(self) -> None:
        low, high = self._range()
        if not (math.isfinite(low) and math.isfinite(high) and low <= high):
            raise SettingError(
                "degrees: expected a number of at least 0, or (lowest, highest), "
                f"found {self.degrees}"
            )
        if not isinstance(self.degrees, tuple) and 0 < high < 1:
            raise SettingError(
                f"degrees: {high} looks like a fraction of a turn, as Keras takes. Write "
                f"{360 * high:g} for that, or ({low}, {high}) for so small an angle"
            )

    def _range(self) -> tuple[float, float]:
        return self.degrees if isinstance(self.degrees, tuple) else (-self.degrees, self.degrees)

    def _varied(self, x: Tensor) -> Tensor:
        height, width = image_size(x)
        angle = draw(x, *map(math.radians, self._range()))
        cos, sin = ops.cos(angle), ops.sin(angle)
        down, across = _from_centre(height, angle)[:, None], _from_centre(width, angle)
        # Where each pixel comes from, in the picture with a border of one pixel of `fill`. Any
        # place outside the picture is moved onto that border.
        rows = (2 * (sin * across + cos * down) + (height + 1)) / 2
        columns = (2 * (cos * across - sin * down) + (width + 1)) / 2
        framed = ops.pad(x, [(1, 1), (1, 1)], value=self.fill)

        def at(row: Tensor, column: Tensor) -> Tensor:
            return _pixels(framed, _within(row, height + 1), _within(column, width + 1))

        return _interpolated(at, rows, columns, self.interpolation, x.dtype)


def _interpolated(
    at: Callable[[Tensor, Tensor], Tensor], rows: Tensor, columns: Tensor, how: str, dtype: str
) -> Tensor:
    """The values at places between pixels, where `at` gives those at whole places."""
    if how == "nearest":
        return at(_whole(rows + 0.5), _whole(columns + 0.5))
    top, left = _whole(rows), _whole(columns)
    lower, further = rows - ops.floor(rows), columns - ops.floor(columns)
    above = at(top, left) * (1 - further) + at(top, left + 1) * further
    below = at(top + 1, left) * (1 - further) + at(top + 1, left + 1) * further
    mixed = above * (1 - lower) + below * lower
    return ops.astype(mixed if dtype in FLOATS else ops.round(mixed), dtype)


def _from_centre(length: Any, like: Tensor) -> Tensor:
    """The signed distance of each pixel of an axis from the axis's middle."""
    return ops.astype(2 * ops.arange(length) - (length - 1), like.dtype) / 2


def _whole(x: Tensor) -> Tensor:
    return ops.astype(ops.floor(x), "int64")


def _within(places: Tensor, last: Any) -> Tensor:
    return ops.minimum(ops.maximum(places, 0), last)


def _pixels(x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Each picture's pixels at these places, which broadcast to (batch, 1, height, width)."""
    places = rows * x.shape[3] + columns
    picked = ops.take_along_axis(ops.flatten(x, 2), ops.flatten(places, 2), 2)
    return ops.reshape(picked, (*x.shape[:2], *places.shape[2:]))

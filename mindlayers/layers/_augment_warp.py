"""A layer that rotates, zooms and shifts pictures at random."""

import math
from dataclasses import KW_ONLY
from typing import Any, Literal

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._errors import SettingError
from mindlayers.layers._augment import Augmentation, draw
from mindlayers.layers._augment_geometry import (
    _from_centre,
    _interpolated,
    _pixels,
    _within,
)
from mindlayers.layers._image import image_size

__all__ = ["RandomWarp"]

Range = tuple[float, float]


class RandomWarp(Augmentation, type="RandomWarp"):
    """In training, zoom, rotate and shift each picture by random amounts.

    Each amount is drawn from a `(lowest, highest)` pair. `height` and `width` say how much of the
    picture comes into view, so 2 zooms out to half the size. Without `width`, both axes zoom alike.
    `degrees` count anticlockwise, and `down` and `right` are fractions of the picture's size. Areas
    outside the picture get the value `fill`, or are filled from the picture as NumPy's `pad` does
    in the mode `padding_mode`.
    """

    _: KW_ONLY
    height: Range = (1.0, 1.0)
    width: Range | None = None
    degrees: Range = (0.0, 0.0)
    down: Range = (0.0, 0.0)
    right: Range = (0.0, 0.0)
    interpolation: Literal["nearest", "bilinear"] = "bilinear"
    padding_mode: Literal["constant", "edge", "symmetric", "wrap"] = "constant"
    fill: float = 0.0

    def validate(self) -> None:
        for name in ("height", "width", "degrees", "down", "right"):
            pair = getattr(self, name)
            if pair and not -math.inf < pair[0] <= pair[1] < math.inf:
                raise SettingError(f"{name}: expected a finite (lowest, highest), found {pair}")

    def _varied(self, x: Tensor) -> Tensor:
        height, width = image_size(x)
        angle = draw(x, *map(math.radians, self.degrees))
        cos, sin = ops.cos(angle), ops.sin(angle)
        tall = draw(x, *self.height)
        wide = tall if self.width is None else draw(x, *self.width)
        down = _from_centre(height, angle)[:, None] - draw(x, *self.down) * height
        across = _from_centre(width, angle) - draw(x, *self.right) * width
        # Where each pixel comes from.
        rows = (2 * tall * (sin * across + cos * down) + (height - 1)) / 2
        columns = (2 * wide * (cos * across - sin * down) + (width - 1)) / 2
        is_framed = self.padding_mode == "constant"
        source = ops.pad(x, [(1, 1), (1, 1)], value=self.fill) if is_framed else x

        def at(row: Tensor, column: Tensor) -> Tensor:
            return _pixels(source, self._inside(row, height), self._inside(column, width))

        return _interpolated(at, rows, columns, self.interpolation, x.dtype)

    def _inside(self, places: Tensor, size: Any) -> Tensor:
        """The pixel that stands for each place along an axis, which may lie outside the picture."""
        if self.padding_mode == "constant":
            return _within(places + 1, size + 1)
        if self.padding_mode == "edge":
            return _within(places, size - 1)
        if self.padding_mode == "wrap":
            return ops.remainder(places, size)
        folded = places % (2 * size)
        return ops.minimum(folded, (2 * size - 1) - folded)

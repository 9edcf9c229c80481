"""A layer that changes the colours of pictures at random."""

import math
from dataclasses import KW_ONLY
from typing import Annotated

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS
from mindlayers._errors import InputError, SettingError
from mindlayers._ir.dims import differ, known
from mindlayers._module.pictures import Preprocessing
from mindlayers.layers._augment import Augmentation, draw
from mindlayers.serialization.fields import Above, Max, Min

__all__ = ["ColorJitter"]

Factor = Annotated[float, Min(0)]
Turn = Annotated[float, Min(-0.5), Max(0.5)]

# The value of each setting that changes nothing.
_NEUTRAL = {"brightness": 1.0, "contrast": 1.0, "saturation": 1.0, "hue": 0.0}


class ColorJitter(Augmentation, type="ColorJitter"):
    """In training, change each picture's brightness, contrast, saturation and hue, in that order.

    As in torchvision, each of the first three is multiplied by a random factor between `1 - value`
    and `1 + value`. The hue turns by up to the fraction `hue` of a full circle, either way. To set
    a range directly, give a `(lowest, highest)` pair.

    Pictures are grey or RGB, with values from 0 to 1, and stay in that range. If yours have been
    normalised, give the `mean` and `std` that were used. The layer then undoes the normalisation,
    changes the colours, and normalises again.
    """

    brightness: Factor | tuple[Factor, Factor] = 0.0
    contrast: Factor | tuple[Factor, Factor] = 0.0
    saturation: Factor | tuple[Factor, Factor] = 0.0
    hue: Turn | tuple[Turn, Turn] = 0.0
    _: KW_ONLY
    mean: tuple[float, ...] = (0.0,)
    std: tuple[Annotated[float, Above(0)], ...] = (1.0,)

    def validate(self) -> None:
        for name, (low, high) in self._ranges().items():
            if not (low <= high and math.isfinite(high)):
                found = getattr(self, name)
                raise SettingError(
                    f"{name}: expected a number of at least 0, or (lowest, highest), found {found}"
                )
        if {len(self.mean), len(self.std)} - {1, 3}:
            raise SettingError("expected a mean and a std of one value or of three")

    def _check_preparation(self, steps: Preprocessing) -> None:
        if _is_plain(self.mean, self.std) and not _is_plain(steps.mean, steps.std):
            raise SettingError(
                f"{self._describe()} takes colours from 0 to 1, but the model's preprocessing "
                f"normalises them: give it mean={steps.mean}, std={steps.std}"
            )

    def _ranges(self) -> dict[str, tuple[float, float]]:
        """The range to draw from, for each setting that changes something."""
        ranges = {}
        for name, neutral in _NEUTRAL.items():
            value = getattr(self, name)
            if not isinstance(value, tuple):
                value = -value if name == "hue" else max(1 - value, 0.0), neutral + value
            if value != (neutral, neutral):
                ranges[name] = value
        return ranges

    def _varied(self, x: Tensor) -> Tensor:
        is_grey = known(x.shape[1]) and x.shape[1] == 1
        if x.dtype not in FLOATS or (not is_grey and differ(x.shape[1], 3)):
            raise InputError(
                f"expected grey or RGB pictures of floats from 0 to 1, found {x.dtype} {x.shape}"
            )
        if is_grey and max(len(self.mean), len(self.std)) > 1:
            raise InputError(f"expected three channels, as mean and std have, found {x.shape}")
        is_normalised = not _is_plain(self.mean, self.std)
        y = x * _per_channel(self.std, x) + _per_channel(self.mean, x) if is_normalised else x
        # A picture that already lies outside 0 to 1 keeps its own range, as clipping would ruin it.
        least, most = ops.min(y, (1, 2, 3), keepdims=True), ops.max(y, (1, 2, 3), keepdims=True)
        darkest, lightest = ops.where(least < 0, least, 0.0), ops.where(most > 1, most, 1.0)
        for name, limits in self._ranges().items():
            amount = draw(x, *limits)
            if name == "brightness":
                y = y * amount
            elif name == "contrast":
                level = ops.mean(y if is_grey else _grey(y), (1, 2, 3), keepdims=True)
                y = level + (y - level) * amount
            elif not is_grey and name == "saturation":
                grey = _grey(y)
                y = grey + (y - grey) * amount
            elif not is_grey:
                y = _hue_moved(y, amount)
            y = ops.where(y < darkest, darkest, ops.where(y > lightest, lightest, y))
        if is_normalised:
            y = (y - _per_channel(self.mean, x)) / _per_channel(self.std, x)
        return ops.astype(y, x.dtype)


def _is_plain(mean: tuple[float, ...], std: tuple[float, ...]) -> bool:
    return {*mean} == {0} and {*std} == {1}


def _per_channel(values: tuple[float, ...], like: Tensor) -> Tensor:
    """The values, of shape (channels, 1, 1). They are made on the device, which saves an upload."""
    dtype = "float64" if like.dtype == "float64" else "float32"
    return ops.concatenate([ops.full((1, 1, 1), value, dtype) for value in values])


def _grey(x: Tensor) -> Tensor:
    return 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


def _hue_moved(x: Tensor, turns: Tensor) -> Tensor:
    """Move the hue of the HSV model, and keep its saturation and value."""
    red, green, blue = x[:, :1], x[:, 1:2], x[:, 2:]
    value = ops.maximum(ops.maximum(red, green), blue)
    chroma = value - ops.minimum(ops.minimum(red, green), blue)
    rise = ops.where(
        ops.equal(value, red),
        green - blue,
        ops.where(ops.equal(value, green), blue - red + 2 * chroma, red - green + 4 * chroma),
    )
    sixths = rise / ops.where(chroma > 0, chroma, 1.0) + 6 * turns
    places = ops.remainder(sixths + _per_channel((5.0, 3.0, 1.0), x), 6.0)
    return value - chroma * ops.clip(ops.minimum(places, 4 - places), 0.0, 1.0)

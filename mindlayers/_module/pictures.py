"""Turns paths and Pillow images into the arrays that a model takes.

A model says how in `metadata["preprocessing"]`. Python and the command line both come here.
"""

import os
import sys
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray

from mindlayers._errors import FormatError, InputError
from mindlayers._module.picture_files import is_picture
from mindlayers._module.picture_pixels import decoded
from mindlayers._module.raw_input import is_numeric
from mindlayers.serialization.fields import Above, Max, Min

Side = Annotated[int, Min(1), Max(16384)]

_MOST_PIXELS = 2**24


class Augmenting:
    """Marks a layer that varies pictures in training. It takes them as the next layer does."""

    def _check_preparation(self, steps: "Preprocessing") -> None:
        """Raise `SettingError` if the layer would misread pictures that are prepared so."""


class PictureSet:
    """A data set of pictures. As the input of a model, it stands for its paths."""

    inputs: list[str]


@dataclass(frozen=True)
class Preprocessing:
    """The steps from a picture to a model's input."""

    size: tuple[Side, Side] | None = None  # height and width
    channels: Literal[1, 3] = 3
    resize: Side | None = None  # the shorter side, before the centre is cut to `size`
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[Annotated[float, Above(0)], ...] = (1.0,)
    stretch: tuple[Side, Side] | None = None  # in place of `resize`: both sides, whatever the shape
    longest: Side | None = None  # the most that `resize` may make the longer side
    whole_pixels: bool = False  # whether to resize all of it, and then cut between its pixels

    def read(self, source: Any, row: int = 0) -> NDArray[np.float32]:
        """One picture as (channels, height, width), upright, with transparency as white."""
        picture = decoded(source, "L" if self.channels == 1 else "RGB", _name(source, row))
        levels = np.asarray(self._fit(picture), np.float32).clip(0, 255)
        pixels = np.broadcast_to(np.atleast_3d(levels / 255), (*levels.shape[:2], self.channels))
        return np.ascontiguousarray(((pixels - self.mean) / self.std).transpose(2, 0, 1), "f4")

    def read_batch(self, sources: Any) -> NDArray[np.float32]:
        """Pictures as (batch, channels, height, width). A lone picture is a batch of one."""
        listed = listed_pictures(sources)
        pictures = [self.read(source, row) for row, source in enumerate(listed)]
        for row, picture in enumerate(pictures):
            if picture.shape != pictures[0].shape:
                raise FormatError(
                    f"{_name(listed[row], row)}: expected the size of {_name(listed[0], 0)}, "
                    f"{pictures[0].shape[1:]}, found {picture.shape[1:]}; to resize pictures, "
                    'set model.metadata["preprocessing"] = {"size": [height, width]}'
                )
        return np.stack(pictures)

    def _fit(self, picture: Any) -> Any:
        from PIL.Image import Resampling

        if self.size is None and self.resize is None and self.stretch is None:
            return picture
        width, height = picture.size
        if self.stretch or (self.resize and (self.whole_pixels or self.longest)):
            return self._resized_then_cut(picture, Resampling[self.interpolation.upper()])
        scale = self.resize / min(width, height) if self.resize else 0.0
        if self.size is not None:
            scale = max(scale, self.size[0] / height, self.size[1] / width)
        rows, columns = self.size or (round(height * scale), round(width * scale))
        # Only the part that is kept is resampled, so a long, thin picture costs no more.
        left, top = max(width - columns / scale, 0) / 2, max(height - rows / scale, 0) / 2
        box = left, top, width - left, height - top
        return picture.resize((columns, rows), Resampling[self.interpolation.upper()], box)

    def _resized_then_cut(self, picture: Any, interpolation: Any) -> Any:
        """The picture as transformers prepares it."""
        short, long = sorted(picture.size)
        side: float = self.resize or short
        if self.longest and side * long / short > self.longest:
            side = self.longest * short / long
        sides = round(side), int(side * long / short)
        rows, columns = self.stretch or (sides if picture.height == short else sides[::-1])
        height, width = self.size or (rows, columns)
        top, left = (rows - height) // 2, (columns - width) // 2
        kept = left, top, left + width, top + height
        if rows * columns > _MOST_PIXELS and min(top, left) >= 0:  # a long, thin picture
            box = np.multiply(kept, (picture.width / columns, picture.height / rows) * 2)
            return picture.resize(
                (width, height), interpolation, tuple(np.minimum(box, picture.size * 2))
            )
        return picture.resize((columns, rows), interpolation).crop(kept)


def are_pictures(value: Any, on_disk: bool = False) -> bool:
    """Whether a value is a picture's path or a Pillow image, or a list or column of them.

    With `on_disk`, a path that is merely named like a picture does not count.
    """
    if is_numeric(value):
        return False
    if isinstance(value, PictureSet):
        return True
    if isinstance(first := _first(value), str | os.PathLike):
        return is_picture(os.fsdecode(first)) and (not on_disk or os.path.isfile(first))
    return _is_image(first)


def are_paths(value: Any) -> bool:
    """Whether a value is a text or a path, or a list or column of them."""
    return is_path(_first(value))


def _first(value: Any) -> Any:
    is_column = isinstance(value, list | tuple) or len(getattr(value, "shape", ())) == 1
    return next((item for item in value if not _is_missing(item)), None) if is_column else value


def _is_missing(item: Any) -> bool:
    return item is None or (isinstance(item, float) and item != item)


def listed_pictures(sources: Any) -> list[Any]:
    """One picture, or any list or column of them, as a list. Anything else is refused by row."""
    sources = sources.inputs if isinstance(sources, PictureSet) else sources
    listed = [sources] if is_path(sources) or _is_image(sources) else list(sources)
    for row, source in enumerate(listed):
        if not is_path(source) and not _is_image(source):
            raise InputError(
                f"row {row}: expected the path of a picture or a Pillow image, found {source!r:.60}"
            )
    return listed


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")  # without it, nobody can have made an image
    return pillow is not None and isinstance(value, pillow.Image)


def _name(source: Any, row: int) -> str:
    return str(os.fspath(source)) if is_path(source) else f"the picture in row {row}"

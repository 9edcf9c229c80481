"""Pictures as a model wants them, by the `preprocessing` in its metadata."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_type_hints

import numpy as np
from numpy.typing import NDArray

from mindlayers._errors import FormatError, MindLayersError, SettingError
from mindlayers.serialization.errors import naming_file
from mindlayers.serialization.fields import Above, Max, Min, field_type

Side = Annotated[int, Min(1), Max(16384)]

_PLACE = "the metadata's preprocessing"


@dataclass(frozen=True)
class Preprocessing:
    size: tuple[Side, Side] | None = None  # height and width
    channels: Literal[1, 3] = 3
    resize: Side | None = None  # the shorter side, before the centre is cut to `size`
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[Annotated[float, Above(0)], ...] = (1.0,)

    @staticmethod
    def from_metadata(
        metadata: dict[str, Any], defaults: dict[str, Any], overrides: dict[str, Any]
    ) -> "Preprocessing":
        given = metadata.get("preprocessing", {})
        hints = get_type_hints(Preprocessing, include_extras=True)
        if not isinstance(given, dict) or given.keys() - hints.keys():
            raise SettingError(f"{_PLACE}: expected keys among {list(hints)}, found {given!r:.200}")
        values = defaults | given | overrides
        for name, value in values.items():
            try:
                values[name] = field_type(hints[name]).coerce(value)
            except SettingError as error:
                raise SettingError(f"{_PLACE}: {name}: {error}") from None
        steps = Preprocessing(**values)
        if {len(steps.mean), len(steps.std)} - {1, steps.channels}:
            raise SettingError(f"{_PLACE}: expected a mean and a std for {steps.channels} channels")
        return steps

    def read(self, path: str) -> NDArray[np.float32]:
        """The picture as (channels, height, width), upright, with transparency as white."""
        try:
            from PIL import Image, ImageOps, UnidentifiedImageError
        except ImportError:
            raise MindLayersError(
                "reading pictures needs Pillow: install the 'images' extra"
            ) from None
        with naming_file(path, "read"):
            try:
                with Image.open(path) as opened:
                    picture = ImageOps.exif_transpose(opened)
            except (
                UnidentifiedImageError,
                Image.DecompressionBombError,
                SyntaxError,
                ValueError,
            ) as error:
                raise FormatError(f"expected a picture: {error}") from None
            if picture.mode == "F":
                raise FormatError("floating-point pixels have no fixed range; save them as .npy")
        if picture.mode.startswith("I"):  # 16-bit grey, which Pillow's conversion would clip
            picture = Image.fromarray(
                (np.asarray(picture) / 257).round().clip(0, 255).astype(np.uint8)
            )
        if picture.has_transparency_data:
            picture = Image.alpha_composite(
                Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")
            )
        picture = self._fit(picture.convert("L" if self.channels == 1 else "RGB"), Image.Resampling)
        pixels = np.atleast_3d(np.asarray(picture, np.float32) / 255)
        return ((pixels - self.mean) / self.std).astype(np.float32).transpose(2, 0, 1)

    def _fit(self, picture: Any, filters: Any) -> Any:
        if self.size is None and self.resize is None:
            return picture
        width, height = picture.size
        scale = self.resize / min(width, height) if self.resize else 0.0
        if self.size is not None:
            scale = max(scale, self.size[0] / height, self.size[1] / width)
        rows, columns = self.size or (round(height * scale), round(width * scale))
        # Only the part that is kept is resampled, so a long, thin picture costs no more.
        left, top = max(width - columns / scale, 0) / 2, max(height - rows / scale, 0) / 2
        box = left, top, width - left, height - top
        return picture.resize((columns, rows), filters[self.interpolation.upper()], box)

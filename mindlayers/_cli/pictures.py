"""Pictures as a model wants them, by the `preprocessing` in its metadata."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_type_hints

import numpy as np
from numpy.typing import NDArray

from mindlayers._errors import FormatError, MindLayersError, SettingError
from mindlayers.serialization.errors import naming_file
from mindlayers.serialization.fields import Above, Max, Min, field_type

Side = Annotated[int, Min(1), Max(16384)]

_PLACE = "the metadata's preprocessing"
# Tags of TIFF files, and the value of one.
_BITS_PER_SAMPLE, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339
_WHITE_IS_ZERO = 0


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
            from PIL import Image, UnidentifiedImageError
        except ImportError:
            raise MindLayersError(
                "reading pictures needs Pillow: install the 'images' extra"
            ) from None
        with naming_file(path, "read"):
            try:
                with Image.open(path) as opened:
                    picture = _upright(opened, "L" if self.channels == 1 else "RGB")
            except FormatError:
                raise
            except (
                UnidentifiedImageError,
                Image.DecompressionBombError,
                *(SyntaxError, ValueError, TypeError, EOFError),
            ) as error:
                raise FormatError(
                    f"expected a picture that Pillow reads, such as JPEG or PNG ({error}); "
                    "convert it, or leave it out"
                ) from None
        levels = np.asarray(self._fit(picture, Image.Resampling), np.float32).clip(0, 255)
        pixels = np.broadcast_to(np.atleast_3d(levels / 255), (*levels.shape[:2], self.channels))
        return np.asarray((pixels - self.mean) / self.std, np.float32).transpose(2, 0, 1)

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


def _upright(opened: Any, mode: str) -> Any:
    """The picture in this mode, with levels from 0 to 255. Deep grey keeps its fractions."""
    from PIL import Image, ImageOps

    # The further frames of a camera's MPO are previews, and those of a PSD are its layers.
    if opened.format not in ("MPO", "PSD") and (frames := getattr(opened, "n_frames", 1)) > 1:
        raise FormatError(f"expected one picture, found {frames} frames; save each as a file")
    tags = dict(getattr(opened, "tag_v2", {}))
    # Pillow gives 32 bits to the 16-bit pixels of these two formats.
    is_deep = opened.mode.startswith("I;16") or (
        opened.mode == "I" and opened.format in ("PNG", "PPM")
    )
    if (opened.mode in ("F", "I") and not is_deep) or 2 in tags.get(_SAMPLE_FORMAT, ()):
        raise FormatError(
            "floating-point, signed and 32-bit pixels have no fixed range; save them as .npy"
        )
    picture: Any = ImageOps.exif_transpose(opened)
    if is_deep:
        stored = np.asarray(picture)
        levels = stored * (255 / (2 ** tags.get(_BITS_PER_SAMPLE, [16])[0] - 1))
        levels = 255 - levels if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else levels
        levels[stored == opened.info.get("transparency", -1)] = 255
        return Image.fromarray(levels.astype(np.float32))
    if picture.mode == "CMYK" and (profile := opened.info.get("icc_profile")):
        picture = _inks_as_rgb(picture, profile)
    elif picture.mode == "LAB":
        picture = picture.convert("RGB")
    elif picture.has_transparency_data:
        white = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(white, picture.convert("RGBA"))
    return picture.convert(mode)


def _inks_as_rgb(picture: Any, profile: bytes) -> Any:
    """The colours that the inks have by the picture's own colour profile."""
    from PIL import ImageCms

    try:
        screen = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(picture, io.BytesIO(profile), screen, outputMode="RGB")
    except ImageCms.PyCMSError as error:
        raise FormatError(f"its CMYK profile cannot be used ({error}); save it as RGB") from None


class Pictures:
    """Files that are read a batch at a time, and stand for one array."""

    dtype = np.dtype("float32")

    def __init__(self, paths: Sequence[str], steps: Preprocessing) -> None:
        self.paths, self.steps = paths, steps
        self.shape = (len(paths), *steps.read(paths[0]).shape)

    def __getitem__(self, rows: slice) -> Any:
        pictures = [self.steps.read(path) for path in self.paths[rows]]
        for path, picture in zip(self.paths[rows], pictures):
            if picture.shape != self.shape[1:]:
                raise FormatError(
                    f"{path}: expected the size of {self.paths[0]}, {self.shape[2:]}, found "
                    f"{picture.shape[1:]}; say --shape to have pictures resized"
                )
        return np.stack(pictures)

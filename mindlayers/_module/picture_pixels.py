"""Decodes a picture of any format, orientation and colour mode into plain grey or RGB."""

import io
import os
from typing import Any

import numpy as np

from mindlayers._errors import FormatError, MindLayersError
from mindlayers.serialization.errors import naming_file

# Tags of TIFF files, and the value of one.
_BITS_PER_SAMPLE, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339
_WHITE_IS_ZERO = 0


def decoded(source: Any, mode: str, name: str) -> Any:
    """A path or a Pillow image as an upright Pillow image of this mode. Errors give its `name`."""
    try:
        from PIL import Image, UnidentifiedImageError
    except ImportError:
        raise MindLayersError("reading pictures needs Pillow: install the 'images' extra") from None
    with naming_file(name, "read"):
        try:
            if isinstance(source, Image.Image):
                return _upright(source, mode)
            with Image.open(os.fspath(source)) as opened:
                return _upright(opened, mode)
        except FormatError:
            raise
        except (
            UnidentifiedImageError,
            Image.DecompressionBombError,
            *(SyntaxError, ValueError, TypeError, EOFError, AssertionError),
        ) as error:
            if isinstance(source, Image.Image):
                raise FormatError(
                    f"expected a Pillow image that can be read ({error!r}); if its file has been "
                    "closed, pass its path"
                ) from None
            raise FormatError(
                f"expected a picture that Pillow reads, such as JPEG or PNG ({error}); "
                "convert it, or leave it out"
            ) from None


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

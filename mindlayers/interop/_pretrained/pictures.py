"""A published model's image processor, as the preparation in a model's metadata."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from mindlayers._errors import FormatError
from mindlayers._module.pictures import Preprocessing

_INTERPOLATIONS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic"}


def picture_preparation(folder: Path, config: Any) -> dict[str, Any]:
    """The preparation that gives the processor's arrays.

    The processor's settings can be read in several ways, so each is tried on random pictures.
    """
    processor = AutoImageProcessor.from_pretrained(
        folder, backend="pil", trust_remote_code=False, local_files_only=True
    )
    channels = 1 if getattr(config, "num_channels", 3) == 1 else 3
    noise = np.random.default_rng(0).integers(256, size=(331, 331, channels), dtype=np.uint8)
    pictures = [Image.fromarray(part.squeeze()) for part in (noise[:203], noise[:, :150], noise)]
    wanted = [np.asarray(processor(picture)["pixel_values"][0]) for picture in pictures]
    common = {"channels": channels, "whole_pixels": True, **_levels(processor)}
    common["interpolation"] = _INTERPOLATIONS.get(getattr(processor, "resample", 2), "bilinear")
    for geometry in _geometries(processor):
        steps: Any = {name: v for name, v in {**geometry, **common}.items() if v is not None}
        found = list(map(Preprocessing(**steps).read, pictures))
        if all(a.shape == b.shape and np.allclose(a, b, 1e-4, 1e-4) for a, b in zip(found, wanted)):
            return dict(steps)
    raise FormatError(
        f"its {type(processor).__name__} does more than resize, crop and normalise. Convert the "
        "network alone with from_torch, and give it the processor's arrays"
    )


def _levels(processor: Any) -> dict[str, Any]:
    """The mean and the deviation, for levels from 0 to 1."""
    scale = 255 * (processor.rescale_factor if getattr(processor, "do_rescale", False) else 1)
    normalises = getattr(processor, "do_normalize", False)
    given = (processor.image_mean, processor.image_std) if normalises else (0, 1)
    return {n: (np.atleast_1d(v) / scale).tolist() for n, v in zip(("mean", "std"), given)}


def _geometries(processor: Any) -> Iterator[dict[str, Any]]:
    size, crop = (dict(getattr(processor, name, None) or {}) for name in ("size", "crop_size"))
    sides, kept = ([s["height"], s["width"]] if s.get("height") else None for s in (size, crop))
    if sides:
        yield {"stretch": sides, "size": kept or sides}
        yield {"stretch": sides, "size": sides}
    if short := size.get("shortest_edge"):
        yield {"resize": short, "size": kept}
        yield {"resize": short, "longest": size.get("longest_edge")}
        yield {"resize": int(short / (getattr(processor, "crop_pct", 1) or 1)), "size": [short] * 2}
        yield {"resize": int(short * 256 / 224), "size": kept}
        yield {"stretch": [short] * 2, "size": [short] * 2}
    yield {}

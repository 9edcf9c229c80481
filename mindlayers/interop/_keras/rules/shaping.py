"""Layers that reshape, pad, crop or repeat. None of them passes a mask on."""

from functools import partial
from typing import Any

from mindlayers import layers as L
from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers.interop._keras.rules.convolution import LAYOUTS, per_axis
from mindlayers.interop._keras.site import Flow, Rule, Site


def _flatten(site: Site, x: Flow) -> Flow:
    if x.ndim == 1:
        return Flow(site.apply(L.Reshape((1,)), x.plain))
    is_first = site.get("data_format") == "channels_first"
    return Flow(site.apply(L.Flatten(), ops.moveaxis(x.plain, 1, -1) if is_first else x.plain))


def _reshape(site: Site, x: Flow) -> Flow:
    return Flow(site.apply(L.Reshape(tuple(site["target_shape"])), x.plain))


def _permute(site: Site, x: Flow) -> Flow:
    return Flow(site.apply(L.Permute((0, *site["dims"])), x.plain))


def _repeat_vector(site: Site, x: Flow) -> Flow:
    return Flow(site.formula(lambda y: ops.repeat(ops.expand_dims(y, 1), site["n"], 1), x.plain))


def _sides(amounts: Any, rank: int) -> list[tuple[int, int]]:
    """What comes before and after each axis."""
    each = [amounts] if rank == 1 else per_axis(amounts, rank)
    return [(before, after) for before, after in (per_axis(amount, 2) for amount in each)]


def _pad(rank: int, site: Site, x: Flow) -> Flow:
    last_axis_first = tuple(n for pair in reversed(_sides(site["padding"], rank)) for n in pair)
    x = site.channels_first(x)
    return x.like(site.apply(getattr(L, f"ZeroPad{rank}d")(last_axis_first), x.tensor))


def _crop(rank: int, site: Site, x: Flow) -> Flow:
    kept = [slice(before, -after or None) for before, after in _sides(site["cropping"], rank)]
    x = site.channels_first(x)
    return x.like(site.formula(lambda y: y[(..., *kept)], x.tensor))


def _upsample(rank: int, site: Site, x: Flow) -> Flow:
    factors = tuple(map(float, per_axis(site["size"], rank)))
    x = site.channels_first(x)
    if site.get("interpolation", "nearest") == "nearest":
        return x.like(site.apply(L.Upsample(scale_factor=factors), x.tensor))
    if site.build.version >= (2, 4):
        return x.like(site.apply(L.Upsample(scale_factor=factors, mode="bilinear"), x.tensor))

    def from_the_corner(y: Tensor) -> Tensor:  # as TensorFlow 1 resizes
        return ops.resize(y, scale=factors, coordinates="asymmetric")

    return x.like(site.formula(from_the_corner, x.tensor))


RULES = {
    "Flatten": Rule(_flatten, only=LAYOUTS),
    "Reshape": Rule(_reshape, "target_shape"),
    "Permute": Rule(_permute, "dims"),
    "RepeatVector": Rule(_repeat_vector, "n"),
    **{f"ZeroPadding{n}D": Rule(partial(_pad, n), "padding", LAYOUTS) for n in (1, 2, 3)},
    **{f"Cropping{n}D": Rule(partial(_crop, n), "cropping", LAYOUTS) for n in (1, 2, 3)},
    **{
        f"UpSampling{n}D": Rule(
            partial(_upsample, n), "size", {**LAYOUTS, "interpolation": ("nearest", "bilinear")}
        )
        for n in (1, 2, 3)
    },
}

"""Preprocessing of numbers and pictures, and random augmentation."""

import math
from typing import Any

import numpy as np

from mindlayers import layers as L
from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._errors import SettingError
from mindlayers._ir.dims import known, larger, smaller
from mindlayers._layer.sequential import Sequential
from mindlayers.interop._keras.rules.convolution import LAYOUTS
from mindlayers.interop._keras.rules.noise import in_training, ones_in_shape
from mindlayers.interop._keras.site import Config, Flow, Rule, Site

_LEAST_DEVIATION = 1e-7
_MOST_CATEGORIES = 2**20


def _rescaling(site: Site, x: Flow) -> Flow:
    scale, offset = site.constant(site["scale"]), site.constant(site["offset"])
    y = site.formula(
        lambda y: y * scale + offset if offset.any() else y * scale, site.floats(x.plain)
    )
    return Flow(y, mask=x.mask if site.is_keras_3 else None)


def _normalization(site: Site, x: Flow) -> Flow:
    stated = site.get("axis", [])
    axes = sorted(map(Flow(x.plain).axis, stated if isinstance(stated, list) else [stated]))
    sizes = [x.plain.shape[axis] for axis in axes]

    def statistic(name: str) -> Any:
        values = site.constant(site.array(name) if site.get("mean") is None else site[name])
        own = sizes if values.size == math.prod(sizes) else values.shape
        by_axis = dict(zip(reversed(axes), reversed(own)))
        return values.reshape([by_axis.get(axis, 1) for axis in range(x.ndim)])

    mean, deviation = (
        statistic("mean"),
        np.maximum(np.sqrt(statistic("variance")), _LEAST_DEVIATION),
    )

    def normalised(y: Tensor) -> Tensor:
        result: Tensor = y * deviation + mean if site.get("invert") else (y - mean) / deviation
        return result

    y = site.formula(normalised, site.floats(x.plain))
    return Flow(y, mask=x.mask if site.is_keras_3 else None)


def _statistics(config: Config) -> list[str]:
    return ["mean", "variance", "count"] if config.get("mean") is None else []


def _centre(x: Tensor, rows: Any, columns: Any) -> Tensor:
    top, left = (x.shape[2] - rows) // 2, (x.shape[3] - columns) // 2
    return x[:, :, top : top + rows, left : left + columns]


def _resized(x: Tensor, rows: int, columns: int, method: str, crops: bool) -> Tensor:
    if crops:
        height, width = x.shape[2:]
        kept = smaller(height, width * rows // columns), smaller(width, height * columns // rows)
        x = _centre(x, *(larger(size, 1) for size in kept))
    if method == "bilinear":
        return ops.resize(x, (rows, columns))
    return ops.resize(
        x,
        (rows, columns),
        method="nearest",
        coordinates="pytorch_nearest_exact",
        rounding="round_prefer_ceil",
    )


def _resizing(site: Site, x: Flow) -> Flow:
    x = site.channels_first(x)
    settings = site["interpolation"], bool(site.get("crop_to_aspect_ratio"))
    return x.like(site.formula(_resized, x.tensor, site["height"], site["width"], *settings))


def _center_crop(site: Site, x: Flow) -> Flow:
    x, size = site.channels_first(x), (site["height"], site["width"])
    if any(known(n) and n < wanted for n, wanted in zip(x.tensor.shape[2:], size)):
        return x.like(site.formula(_resized, x.tensor, *size, "bilinear", True))

    def cropped(y: Tensor) -> Tensor:
        # Where sizes are free, the reshape refuses a picture that is too small.
        return ops.reshape(_centre(y, *size), (*y.shape[:2], *size))

    return x.like(site.formula(cropped, x.tensor))


def _encoded(site: Site, ids: Tensor, depth: int) -> Tensor:
    mode = site["output_mode"]
    if mode == "int":
        return ids
    if not 0 < depth <= _MOST_CATEGORIES:
        raise SettingError(f"expected from 1 to {_MOST_CATEGORIES:,} categories, found {depth}")
    if mode == "one_hot" and ids.ndim > 1 and ids.shape[-1] == 1:
        ids = ids[..., 0]
    if mode != "one_hot" and ids.ndim != 2:
        raise SettingError(f"expected an input of two axes for {mode}, found {ids.ndim}")
    # Looking the ids up refuses one that is out of range.
    ids = ops.take(np.arange(depth), ids)
    hot = ops.astype(ops.equal(ops.expand_dims(ids, -1), ops.arange(depth)), site.build.precision)
    return hot if mode == "one_hot" else ops.sum(hot, 1) if mode == "count" else ops.max(hot, 1)


def _category_encoding(site: Site, x: Flow) -> Flow:
    return Flow(site.group(_encoded, ops.astype(x.plain, "int64"), site["num_tokens"]))


def _discretization(site: Site, x: Flow) -> Flow:
    edges = site.constant(site["bin_boundaries"])

    def binned(inner: Site, y: Tensor) -> Tensor:
        ids = ops.sum(ops.astype(ops.expand_dims(y, -1) >= edges, "int64"), -1)
        return _encoded(inner, ids, len(edges) + 1)

    return Flow(site.group(binned, site.floats(x.plain)))


def _range(factor: Any) -> tuple[float, float]:
    low, high = factor if isinstance(factor, list) else (-abs(factor), abs(factor))
    return float(low), float(high)


def _draw(x: Tensor, low: float, high: float, for_each_sample: bool = True) -> Tensor:
    """In training, a uniform number for each picture. Otherwise it draws nothing."""
    zeros = ones_in_shape(x, [None if for_each_sample else 1, 1, 1, 1]) * 0
    return (ops.erf(ops.gaussian_noise(zeros, 0.5**0.5)) + 1) * ((high - low) / 2) + low


def _flip(site: Site, x: Flow) -> Flow:
    x, mode = site.channels_first(x), site["mode"]
    if not site.is_random():
        return x
    flips = {"horizontal": L.RandomHorizontalFlip(), "vertical": L.RandomVerticalFlip()}
    if mode in flips:
        return x.like(site.apply(flips[mode], x.tensor))
    if not site.is_keras_3:
        return x.like(site.apply(Sequential(flips), x.tensor))

    def both_or_neither(y: Tensor) -> Tensor:
        return ops.where(_draw(y, -1, 1) > 0, ops.flip(y, (2, 3)), y)

    return x.like(site.formula(both_or_neither, x.tensor))


def _warp(site: Site, x: Flow) -> Flow:
    x = site.channels_first(x)
    if not site.is_random():
        return x
    settings: dict[str, Any]
    if site.spec.kind == "RandomRotation":
        settings = {"degrees": tuple(360 * turn for turn in _range(site["factor"]))}
    elif site.spec.kind == "RandomTranslation":
        settings = {"down": _range(site["height_factor"]), "right": _range(site["width_factor"])}
    else:
        factors = {"height": site["height_factor"], "width": site["width_factor"]}
        settings = {
            name: tuple(1 + n for n in _range(factor))
            for name, factor in factors.items()
            if factor is not None
        }
    edges = {"reflect": "symmetric", "nearest": "edge", "wrap": "wrap", "constant": "constant"}
    layer = L.RandomWarp(
        interpolation=site["interpolation"],
        padding_mode=edges[site["fill_mode"]],  # type: ignore[arg-type]
        fill=site.get("fill_value", 0.0),
        **settings,
    )
    return x.like(site.apply(layer, x.tensor))


def _colour(site: Site, x: Flow) -> Flow:
    x, factor = site.channels_first(x), site["factor"]
    least, most = site.get("value_range", (0, 255))

    def varied(y: Tensor) -> Tensor:
        if site.spec.kind == "RandomBrightness":
            changed = y + _draw(y, *_range(factor)) * (most - least)
        else:
            lower, upper = factor if isinstance(factor, list) else (factor, factor)
            mean = ops.mean(y, (2, 3), keepdims=True)
            changed = (y - mean) * _draw(y, 1 - lower, 1 + upper, site.is_keras_3) + mean
        return ops.where(in_training(y), ops.clip(changed, least, most), y)

    return x.like(site.formula(varied, x.tensor)) if site.is_random() else x


_ENCODINGS = {"output_mode": ("int", "one_hot", "multi_hot", "count"), "sparse": (False,)}
_METHODS = {**LAYOUTS, "interpolation": ("bilinear", "nearest")}
_WARPS = {**_METHODS, "fill_mode": ("reflect", "nearest", "wrap", "constant")}

RULES = {
    "Rescaling": Rule(_rescaling, "scale offset"),
    "Normalization": Rule(_normalization, "axis invert mean variance", weights=_statistics),
    "Resizing": Rule(
        _resizing,
        "height width crop_to_aspect_ratio fill_mode fill_value",  # the last two are for padding
        {**_METHODS, "pad_to_aspect_ratio": (False,), "antialias": (False,)},
    ),
    "CenterCrop": Rule(_center_crop, "height width", LAYOUTS),
    "CategoryEncoding": Rule(_category_encoding, "num_tokens", _ENCODINGS),
    "Discretization": Rule(_discretization, "bin_boundaries num_bins epsilon", _ENCODINGS),
    "RandomFlip": Rule(
        _flip, only={**LAYOUTS, "mode": ("horizontal", "vertical", "horizontal_and_vertical")}
    ),
    "RandomRotation": Rule(_warp, "factor fill_value value_range", _WARPS),
    "RandomTranslation": Rule(_warp, "height_factor width_factor fill_value", _WARPS),
    "RandomZoom": Rule(_warp, "height_factor width_factor fill_value", _WARPS),
    "RandomBrightness": Rule(_colour, "factor value_range", LAYOUTS),
    "RandomContrast": Rule(_colour, "factor value_range", LAYOUTS),
}

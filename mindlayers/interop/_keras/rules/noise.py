"""Dropout and other noise."""

import math
from typing import Any

from mindlayers import layers as L
from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers.interop._keras.rules.convolution import LAYOUTS
from mindlayers.interop._keras.site import Flow, Rule, Site

_SELU_FLOOR = -1.6732632423543772 * 1.0507009873554805


def ones_in_shape(x: Tensor, noise_shape: Any) -> Tensor:
    """Ones that broadcast against `x`. An axis of size 1 in `noise_shape` shares one draw."""
    sizes = [1] * (x.ndim - len(noise_shape)) + list(noise_shape)
    return ops.ones_like(x[tuple(slice(0, 1) if n == 1 else slice(None) for n in sizes)])


def in_training(x: Tensor) -> Tensor:
    """For each sample, whether the model is training, found by a dropout that drops everything."""
    return ops.logical_not(ops.dropout(ones_in_shape(x, [None, *[1] * (x.ndim - 1)]), 1.0))


def shared_dropout(site: Site, x: Tensor, rate: float, noise_shape: Any) -> Tensor:
    kept: Tensor = site.apply(L.Dropout(rate), ones_in_shape(x, noise_shape), part="dropout")
    return x * kept


def _always_dropout(x: Tensor, rate: float, noise_shape: Any) -> Tensor:
    sizes = [1] * (x.ndim - len(noise_shape)) + list(noise_shape)
    shape = tuple(1 if wanted == 1 else n for wanted, n in zip(sizes, x.shape))
    return ops.where(ops.random_uniform(shape) >= rate, x / (1 - rate), 0)


def _dropout(site: Site, x: Flow) -> Flow:
    rate, shape = site["rate"], site.get("noise_shape")
    if site.training:  # as in Monte Carlo dropout
        y = site.formula(_always_dropout, site.floats(x.plain), rate, shape or [None] * x.ndim)
        return Flow(y, mask=x.mask)
    if not site.is_random():
        return x
    if shape is None:
        return x.like(site.apply(L.Dropout(rate), site.floats(x.tensor)))
    return Flow(site.group(shared_dropout, site.floats(x.plain), rate, shape), mask=x.mask)


def _spatial_dropout(site: Site, x: Flow) -> Flow:
    if not site.is_random():
        return x
    images = site.channels_first(x)
    return Flow(site.apply(L.Dropout2d(site["rate"]), images.tensor), images.is_moved, x.mask)


def _gaussian_noise(site: Site, x: Flow) -> Flow:
    if not site.is_random():
        return x
    return x.like(site.apply(L.GaussianNoise(site["stddev"]), site.floats(x.tensor)))


def _gaussian_dropout(site: Site, x: Flow) -> Flow:
    if not site.is_random():
        return x
    std = math.sqrt(site["rate"] / (1 - site["rate"]))
    y = site.formula(lambda y: y * ops.gaussian_noise(ops.ones_like(y), std), site.floats(x.tensor))
    return x.like(y)


def _alpha_dropout(site: Site, x: Flow) -> Flow:
    rate = site["rate"]
    gain = ((1 - rate) * (1 + rate * _SELU_FLOOR**2)) ** -0.5

    def dropped(y: Tensor) -> Tensor:
        kept = ops.dropout(ones_in_shape(y, site.get("noise_shape", [None] * y.ndim)), rate)
        noisy = gain * (ops.where(kept, y, _SELU_FLOOR) - _SELU_FLOOR * rate)
        return ops.where(in_training(y), noisy, y)

    return Flow(site.formula(dropped, site.floats(x.plain)), mask=x.mask) if site.is_random() else x


def _activity_penalty(site: Site, x: Flow) -> Flow:
    if site["l1"] or site["l2"]:
        site.leave_out("activity_regularizer")
    return x


RULES = {
    "Dropout": Rule(_dropout, "rate noise_shape"),
    **{
        f"SpatialDropout{rank}D": Rule(_spatial_dropout, "rate noise_shape", LAYOUTS)
        for rank in (1, 2, 3)
    },
    "GaussianNoise": Rule(_gaussian_noise, "stddev"),
    "GaussianDropout": Rule(_gaussian_dropout, "rate"),
    "AlphaDropout": Rule(_alpha_dropout, "rate noise_shape"),
    "ActivityRegularization": Rule(_activity_penalty, "l1 l2"),
}

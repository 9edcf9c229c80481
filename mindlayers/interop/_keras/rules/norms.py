"""Batch, layer, group and other norms."""

from typing import Any

import numpy as np

from mindlayers import layers as L
from mindlayers import ops
from mindlayers._core.symbolic import Input
from mindlayers._core.tensor import Tensor
from mindlayers._errors import SettingError
from mindlayers._layer.graph import Graph
from mindlayers._layer.layer import Layer
from mindlayers.interop._keras.site import Config, Flow, Rule, Site

_LEAST_FUSED_EPSILON = 1.001e-5


def _axes(site: Site, x: Flow) -> tuple[int, ...]:
    """The layer's axes in Keras's layout, from zero and in order."""
    axes = site["axis"]
    return tuple(sorted(map(Flow(x.plain).axis, axes if isinstance(axes, list) else [axes])))


def _one_axis(site: Site, x: Flow) -> int:
    axes = _axes(site, x)
    if len(axes) != 1 or axes == (0,):
        raise SettingError(f"expected one axis other than the batch, found {site['axis']}")
    return axes[0]


def _affine(site: Site) -> dict[str, Any]:
    """Keras may have an offset without a gain, where our layers then need a gain of one."""
    weight, bias = site.weight("gamma"), site.weight("beta")
    if weight is None and bias is not None:
        weight = site.fixed("gamma", np.ones(bias.shape))
    return {"weight": weight, "bias": bias, "use_bias": bias is not None}


def _along(site: Site, layer: Layer, x: Flow, axis: int, **kwargs: Any) -> Flow:
    """Apply a layer that wants its channels on axis 1."""
    if axis == x.ndim - 1:
        return Flow(site.apply(layer, site.floats(x.moved), **kwargs), x.ndim > 2, x.mask)
    if axis == 1:
        return Flow(site.apply(layer, site.floats(x.plain), **kwargs), mask=x.mask)
    y = site.apply(layer, ops.moveaxis(site.floats(x.plain), axis, 1), **kwargs)
    return Flow(ops.moveaxis(y, 1, axis), mask=x.mask)


def _batch_norm(site: Site, x: Flow) -> Flow:
    axis, affine = _one_axis(site, x), _affine(site)
    # Keras 2 hands images to a kernel of TensorFlow's, which has rules of its own.
    is_fused = (
        not site.is_keras_3
        and site.build.precision != "float64"
        and x.ndim >= 4
        and axis in (1, x.ndim - 1)
    )
    mean, variance = site.required("moving_mean"), site.required("moving_variance")
    mean.trainable = variance.trainable = site.get("trainable", True)
    layer = getattr(L, f"BatchNorm{max(x.ndim - 2, 1)}d")(
        len(site.array("moving_mean")),
        eps=max(site["epsilon"], _LEAST_FUSED_EPSILON) if is_fused else site["epsilon"],
        momentum=round(1 - site["momentum"], 15),
        affine=affine["weight"] is not None,
        unbiased=is_fused or site.build.version < (2, 4),
        running_mean=mean,
        running_var=variance,
        **affine,
    )
    if not site.is_random():
        return _along(site, _in_inference(layer, x.ndim, site.build.precision), x, axis)
    if x.mask is not None and not is_fused and site.build.version >= (2, 12):
        if axis == x.ndim - 1:
            return _along(site, layer, x, axis, counted=x.mask)
        site.leave_out("mask", unless_frozen=True)
    return _along(site, layer, x, axis)


def _in_inference(norm: Any, rank: int, dtype: str) -> Layer:
    """A batch norm that was called with `training=False`. It keeps its statistics when unfrozen."""
    x = Input(("batch", norm.num_features, *(f"size_{axis}" for axis in range(2, rank))), dtype)
    y = ops.batch_norm(x, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps)
    return Graph(x, y, names=norm.named_parameters())


def _group_norm(site: Site, x: Flow) -> Flow:
    axis, affine = _one_axis(site, x), _affine(site)
    if x.mask is not None and not site.is_keras_3:
        raise SettingError("a mask reaches it, which Keras 2 applies along other axes")
    channels = x.plain.shape[axis]
    groups = channels if site["groups"] == -1 else site["groups"]
    layer = L.GroupNorm(groups, channels, site["epsilon"], affine["weight"] is not None, **affine)
    return _along(site, layer, x, axis)


def _over_axes(site: Site, x: Flow, make: Any) -> Tensor:
    """Apply a layer that works on the last axes, made by `make` from their sizes."""
    axes = _axes(site, x)
    last = tuple(range(x.ndim - len(axes), x.ndim))
    layer = make(tuple(x.plain.shape[axis] for axis in axes))
    tensor = site.floats(x.plain)
    y: Tensor = site.apply(layer, tensor if axes == last else ops.moveaxis(tensor, axes, last))
    return y if axes == last else ops.moveaxis(y, last, axes)


def _layer_norm(site: Site, x: Flow) -> Flow:
    affine = _affine(site)

    def make(shape: tuple[int, ...]) -> Layer:
        return L.LayerNorm(shape, site["epsilon"], affine["weight"] is not None, **affine)

    return Flow(_over_axes(site, x, make), mask=x.mask)


def _rms_norm(site: Site, x: Flow) -> Flow:
    weight = site.required("scale")
    return Flow(_over_axes(site, x, lambda shape: L.RMSNorm(shape, site["epsilon"], weight=weight)))


def unit_length(x: Tensor, axes: Any, least_square: float) -> Tensor:
    return x / ops.sqrt(ops.maximum(ops.sum(ops.square(x), axes, keepdims=True), least_square))


def _unit_norm(site: Site, x: Flow) -> Flow:
    least = 1e-24 if site.is_keras_3 else 1e-12
    return Flow(site.formula(unit_length, site.floats(x.plain), _axes(site, x), least), mask=x.mask)


def _gain_and_offset(config: Config) -> list[str]:
    return ["gamma"] * bool(config["scale"]) + ["beta"] * bool(config["center"])


_READS = "axis epsilon center scale"

RULES = {
    "BatchNormalization": Rule(
        _batch_norm,
        f"{_READS} momentum renorm_momentum renorm_clipping synchronized",
        {"renorm": (False,)},
        lambda config: [*_gain_and_offset(config), "moving_mean", "moving_variance"],
    ),
    "GroupNormalization": Rule(_group_norm, f"{_READS} groups", weights=_gain_and_offset),
    "LayerNormalization": Rule(_layer_norm, _READS, {"rms_scaling": (False,)}, _gain_and_offset),
    "RMSNormalization": Rule(_rms_norm, "axis epsilon", weights=lambda config: ["scale"]),
    "UnitNormalization": Rule(_unit_norm, "axis"),
}

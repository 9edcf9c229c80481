"""Activation functions, and the layers that are nothing else."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mindlayers import layers as L
from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._layer.layer import Layer
from mindlayers.interop._common.formulas import glu, log_sigmoid, ramp, softsign
from mindlayers.interop._keras.config import Spec
from mindlayers.interop._keras.site import Flow, Rule, Site

BLOCKED = -1e9  # the score that Keras gives to what a mask hides

_LAYERS: dict[str, Callable[[], Layer]] = {
    "linear": L.Identity,
    "relu": L.ReLU,
    "relu6": L.ReLU6,
    "leaky_relu": lambda: L.LeakyReLU(0.2),
    "elu": L.ELU,
    "celu": L.ELU,
    "selu": L.SELU,
    "gelu": L.GELU,
    "silu": L.SiLU,
    "swish": L.SiLU,
    "mish": L.Mish,
    "sigmoid": L.Sigmoid,
    "tanh": L.Tanh,
    "softplus": L.Softplus,
    "hard_sigmoid": L.Hardsigmoid,
    "hard_silu": L.Hardswish,
    "hard_swish": L.Hardswish,
    "hard_tanh": L.Hardtanh,
}
_FORMULAS: dict[str, Callable[[Tensor], Tensor]] = {
    "exponential": ops.exp,
    "softsign": softsign,
    "log_sigmoid": log_sigmoid,
    "tanh_shrink": lambda x: x - ops.tanh(x),
    "hard_shrink": lambda x: ops.where(ops.abs(x) > 0.5, x, 0),
    "soft_shrink": lambda x: x - ops.clip(x, -0.5, 0.5),
    "squareplus": lambda x: (x + ops.sqrt(x * x + 4)) / 2,
    "sparse_sigmoid": lambda x: ops.hardtanh((x + 1) / 2, 0.0, 1.0),
    "sparse_plus": lambda x: ops.where(x < 1, ops.square(ops.relu(x + 1)) / 4, x),
}
ELEMENTWISE = {*_LAYERS, *_FORMULAS}
FUNCTIONS = {*ELEMENTWISE, "softmax", "log_softmax", "glu"}
_TENSORFLOW_NAMES = {"softmax_v2": "softmax", "log_softmax_v2": "log_softmax"}
_AS_LAYERS = ("ReLU", "LeakyReLU", "ELU")  # the layers that people pass as an `activation`


def settings_of(spec: Spec) -> list[Any]:
    """The activations that a layer names, other than those that are layers of Keras."""
    found = (spec.config.get(key) for key in ("activation", "recurrent_activation"))
    is_recurrent = "return_sequences" in spec.config
    return [f for f in found if f is not None and (is_recurrent or not _is_layer(f))]


def _is_layer(setting: Any) -> bool:
    return (
        isinstance(setting, dict)
        and setting.get("class_name") in _AS_LAYERS
        and _is_from_keras(setting)
    )


def _is_from_keras(setting: dict[str, Any]) -> bool:
    return (setting.get("module", "keras") or "").startswith(("keras", "tf_keras", "tensorflow"))


def name_of(setting: Any) -> str:
    """The name of an activation. A custom one with a name of Keras's gets "custom" in front."""
    if not isinstance(setting, dict):
        return _TENSORFLOW_NAMES.get(str(setting), str(setting))
    is_function = setting.get("class_name") == "function"
    name = str(setting.get("config") if is_function else setting.get("class_name"))
    if name in _TENSORFLOW_NAMES:
        return _TENSORFLOW_NAMES[name]
    return f"custom {name}" if name in FUNCTIONS and not _is_from_keras(setting) else name


def activate(site: Site, x: Flow, part: str = "activation") -> Flow:
    """Apply the layer's `activation`."""
    setting = site.get("activation", "linear")
    if _is_layer(setting):
        return _by_class(site, setting["class_name"], setting["config"], x, part)
    name = name_of(setting)
    if name in site.build.replacements:
        own = site.build.replacements[name]
        call = site.apply if isinstance(own, Layer) else site.formula
        return Flow(call(own, x.plain, part=part), mask=x.mask)  # type: ignore[arg-type]
    return by_name(site, name, x, part)


def by_name(site: Site, name: str, x: Flow, part: str = "") -> Flow:
    if name == "linear" and part:
        return x
    tensor = site.floats(x.tensor)
    last = 1 if x.is_moved else -1
    if name in ("softmax", "log_softmax"):
        layer = L.Softmax(last) if name == "softmax" else L.LogSoftmax(last)
        return x.like(site.apply(layer, tensor, part=part))
    if name == "glu":
        return x.like(site.formula(glu, tensor, last, part=part))
    if name == "hard_sigmoid" and not site.is_keras_3:
        return x.like(site.formula(ramp, tensor, part=part))
    if name in _FORMULAS:
        return x.like(site.formula(lambda y: _FORMULAS[name](y), tensor, part=part))
    return x.like(site.apply(_LAYERS[name](), tensor, part=part))


def as_function(site: Site, setting: str) -> Callable[[Tensor], Tensor]:
    """An activation that treats each value on its own, for use inside a loop."""
    name = name_of(site.get(setting, "linear"))
    if name in site.build.replacements:
        return site.build.replacements[name]
    if name == "hard_sigmoid" and not site.is_keras_3:
        return ramp
    return _FORMULAS[name] if name in _FORMULAS else _LAYERS[name]()


def _by_class(site: Site, kind: str, config: dict[str, Any], x: Flow, part: str = "") -> Flow:
    tensor = site.floats(x.tensor)
    layer: Layer
    if kind == "ELU":
        layer = L.ELU(config["alpha"])
    elif kind == "LeakyReLU":
        layer = L.LeakyReLU(config["alpha" if "alpha" in config else "negative_slope"])
    else:
        top, slope = config.get("max_value"), config.get("negative_slope", 0)
        threshold = config.get("threshold", config.get("theta", 0))
        if threshold or (slope and top is not None):
            return x.like(site.formula(_general_relu, tensor, top, slope, threshold, part=part))
        if top is None:
            layer = L.LeakyReLU(slope) if slope else L.ReLU()
        else:
            layer = L.ReLU6() if top == 6 else L.Hardtanh(0.0, top)
    return x.like(site.apply(layer, tensor, part=part))


def _general_relu(x: Tensor, top: float | None, slope: float, threshold: float) -> Tensor:
    above = ops.where(x > threshold, x, 0)
    above = above if top is None else ops.hardtanh(above, 0.0, top)
    return above - slope * ops.relu(threshold - x) if slope else above


def _plain(site: Site, x: Flow) -> Flow:
    return _by_class(site, site.spec.kind, site.spec.config, x)


def _prelu(site: Site, x: Flow) -> Flow:
    slopes = site.array("alpha")
    if slopes.size == slopes.shape[-1]:
        layer = L.PReLU(slopes.size, weight=site.weight("alpha", np.ravel))
        return Flow(site.apply(layer, x.moved), x.ndim > 2, x.mask)

    def with_slopes(inner: Site, y: Tensor) -> Tensor:
        weight = inner.scope.parts["weight"] = inner.required("alpha")
        return ops.relu(y) - weight * ops.relu(-y)

    return Flow(site.group(with_slopes, x.plain), mask=x.mask)


def masked_softmax(site: Site, scores: Tensor, allowed: Tensor, axes: Any = -1) -> Tensor:
    """Keras's softmax under a mask. Releases differ in what a wholly hidden row gives."""
    if not site.is_keras_3:
        return _softmax_over(scores + ops.astype(~allowed, scores.dtype) * BLOCKED, axes)
    shares = _softmax_over(ops.where(allowed, scores, BLOCKED), axes)
    return ops.where(allowed, shares, 0) if site.build.version >= (3, 9) else shares


def _softmax_over(x: Tensor, axes: Any) -> Tensor:
    if isinstance(axes, int):
        return ops.softmax(x, axes)
    return ops.exp(x - ops.logsumexp(x, axes, keepdims=True))


def _softmax(site: Site, x: Flow) -> Flow:
    axes = site["axis"]
    axes = axes if isinstance(axes, int) else axes[0] if len(axes) == 1 else tuple(axes)
    if x.mask is not None:
        return Flow(site.group(masked_softmax, x.plain, x.mask, axes), mask=x.mask)
    if isinstance(axes, int):
        axis = x.axis(axes)
        return x.like(site.apply(L.Softmax(-1 if axis == x.ndim - 1 else axis), x.tensor))
    return Flow(site.formula(_softmax_over, x.plain, axes))


RULES = {
    "Activation": Rule(lambda site, x: activate(site, x, part=""), "activation"),
    "ReLU": Rule(_plain, "max_value negative_slope threshold"),
    "LeakyReLU": Rule(_plain, "alpha negative_slope"),
    "ELU": Rule(_plain, "alpha"),
    "ThresholdedReLU": Rule(_plain, "theta"),
    "PReLU": Rule(_prelu, "shared_axes", weights=lambda config: ["alpha"]),
    "Softmax": Rule(_softmax, "axis", {"robust_masking": (False,)}),
}

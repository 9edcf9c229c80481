"""The rules for dense, convolutional, pooling and normalising layers."""

from typing import Any

import numpy as np

from mindlayers import layers, ops
from mindlayers._core.tensor import Tensor
from mindlayers.interop._dl4j.activations import activated
from mindlayers.interop._dl4j.config import Typed
from mindlayers.interop._dl4j.site import Rule, Site


def _affine(site: Site, x: Tensor) -> Tensor:
    ins, outs = site.sizes()
    weight, bias = site.parameter(site.take(ins, outs, order="F").T), site.bias(outs)
    if not site.conf.flag("hasLayerNorm", False):
        return site.apply(layers.Linear(ins, outs, bias is not None, weight=weight, bias=bias), x)
    y = site.apply(layers.Linear(ins, outs, False, weight=weight), x)
    gain = site.parameter(site.take(outs))
    # DL4J guards against dividing by zero with next to nothing.
    norm = layers.LayerNorm(outs, eps=1e-24, use_bias=bias is not None, weight=gain, bias=bias)
    return site.apply(norm, y, "_norm")


def _at_each_step(site: Site, x: Tensor) -> Tensor:
    return activated(site, ops.swapaxes(_affine(site, ops.swapaxes(x, 1, 2)), 1, 2))


def _two_activations(site: Site, x: Tensor) -> Tensor:
    """The layer of DL4J's example of a custom layer."""
    y, half = _affine(site, x), site.sizes()[1] // 2
    second = activated(site, y[:, half:], ("secondActivationFunction",))
    return ops.concatenate([activated(site, y[:, :half]), second], 1)


def _window(conf: Typed) -> dict[str, Any]:
    same = conf.choice(
        "convolutionMode", {"Truncate": False, "Strict": False, "Same": True}, "Truncate"
    )
    return {
        "kernel_size": conf.integers("kernelSize", 2, low=1),
        "stride": conf.integers("stride", 2, [1, 1], low=1),
        "padding": "same" if same else conf.integers("padding", 2, [0, 0]),
        "dilation": conf.integers("dilation", 2, [1, 1], low=1),
    }


def _convolved(
    site: Site, x: Tensor, ins: int, weight: Any, bias: Any, suffix: str = "", **window: Any
) -> Tensor:
    outs, per_group = weight.shape[:2]
    weights = {"weight": site.parameter(weight), "bias": bias, "use_bias": bias is not None}
    return site.apply(
        layers.Conv2d(ins, outs, groups=ins // per_group, **weights, **window), x, suffix
    )


def _convolution(site: Site, x: Tensor) -> Tensor:
    (ins, outs), window = site.sizes(), _window(site.conf)
    bias, weight = site.bias(outs), site.take(outs, ins, *window["kernel_size"])
    return activated(site, _convolved(site, x, ins, weight, bias, **window))


def _deconvolution(site: Site, x: Tensor) -> Tensor:
    (ins, outs), window = site.sizes(), _window(site.conf)
    bias, weight = site.bias(outs), site.parameter(site.take(ins, outs, *window["kernel_size"]))
    layer = layers.ConvTranspose2d(
        ins, outs, use_bias=bias is not None, weight=weight, bias=bias, **window
    )
    return activated(site, site.apply(layer, x))


def _depthwise(site: Site, x: Tensor) -> Tensor:
    ins, window = site.sizes()[0], _window(site.conf)
    times, kernel = site.conf.integer("depthMultiplier", 1, low=1), window["kernel_size"]
    bias, stored = site.bias(ins * times), site.take(*kernel, ins * times, 1)
    return activated(site, _convolved(site, x, ins, stored.transpose(2, 3, 0, 1), bias, **window))


def _separable(site: Site, x: Tensor) -> Tensor:
    (ins, outs), window = site.sizes(), _window(site.conf)
    times, kernel = site.conf.integer("depthMultiplier", 1, low=1), window["kernel_size"]
    bias = site.bias(outs)
    depthwise = site.take(times, ins, *kernel).swapaxes(0, 1).reshape(ins * times, 1, *kernel)
    x = _convolved(site, x, ins, depthwise, None, "_depthwise", **window)
    pointwise = site.take(outs, ins * times, 1, 1)
    return activated(site, _convolved(site, x, ins * times, pointwise, bias, kernel_size=1))


def _batch_normalization(site: Site, x: Tensor) -> Tensor:
    """DL4J gives this layer an activation and never applies it."""
    conf, size = site.conf, site.sizes()[1]
    locked = conf.flag("lockGammaBeta", False)
    names = ("weight", "bias", "running_mean", "running_var")[2 * locked :]
    values = {name: site.take(size) for name in names}
    if conf.flag("useLogStd", False):
        with np.errstate(all="ignore"):
            values["running_var"] = 100.0 ** values["running_var"].astype(np.float64)
    if locked:
        values["weight"] = np.full(size, conf.number("gamma", 1.0))
        values["bias"] = np.full(size, conf.number("beta", 0.0))
    weights: dict[str, Any] = {name: site.parameter(value) for name, value in values.items()}
    weights["weight"]._buffer = weights["bias"]._buffer = locked
    kind = layers.BatchNorm2d if x.ndim == 4 else layers.BatchNorm1d
    return site.apply(
        kind(size, conf.number("eps", 1e-5), 1 - conf.number("decay", 0.9), **weights), x
    )


def _local_response_norm(site: Site, x: Tensor) -> Tensor:
    """DL4J's alpha multiplies the sum over the window, not the mean."""
    conf = site.conf
    size = conf.integer("n", low=1) // 2 * 2 + 1
    settings = conf.number("alpha") * size, conf.number("beta"), conf.number("k")
    return site.apply(layers.LocalResponseNorm(size, *settings), x)


def _pooling_type(conf: Typed) -> str:
    return conf.choice("poolingType", {name: name for name in ("MAX", "AVG", "SUM", "PNORM")})


def _subsampling(site: Site, x: Tensor) -> Tensor:
    kind, window = _pooling_type(site.conf), _window(site.conf)
    if kind == "MAX":
        return site.apply(layers.MaxPool2d(**window), x)
    if kind == "AVG":
        counted = site.conf.flag("avgPoolIncludePadInDivisor", True)
        return site.apply(layers.AvgPool2d(count_include_pad=counted, **window), x)
    summing = layers.AvgPool2d(divisor_override=1, **window)
    if kind == "SUM":
        return site.apply(summing, x)
    power = site.conf.integer("pnorm", low=1)
    return site.apply(summing, abs(x) ** power) ** (1 / power)


def _global_pooling(site: Site, x: Tensor) -> Tensor:
    conf, kind = site.conf, _pooling_type(site.conf)
    axes = conf.integers("poolingDimensions", default=list(range(2, x.ndim)), low=1)
    keepdims = not conf.flag("collapseDimensions", True)
    if kind == "PNORM":
        power = conf.integer("pnorm", 2, low=1)
        return ops.sum(abs(x) ** power, axes, keepdims=keepdims) ** (1 / power)
    reductions: dict[str, Any] = {"MAX": ops.max, "AVG": ops.mean, "SUM": ops.sum}
    result: Tensor = reductions[kind](x, axes, keepdims=keepdims)
    return result


def _upsampling(site: Site, x: Tensor) -> Tensor:
    conf = site.conf
    is_pair = isinstance(conf.get("size"), list)
    factors = conf.integers("size", 2, low=1) if is_pair else conf.integer("size", low=1)
    return site.apply(layers.Upsample(scale_factor=factors), x)


def _border(key: str, sign: int) -> Rule:
    def pad(site: Site, x: Tensor) -> Tensor:
        top, bottom, left, right = (sign * amount for amount in site.conf.integers(key, 4))
        return site.apply(layers.ZeroPad2d((left, right, top, bottom)), x)

    return Rule(pad, 4)


_DENSE = Rule(lambda site, x: activated(site, _affine(site, x)), 2)

RULES: dict[str, Rule] = {
    "dense": _DENSE,
    "output": _DENSE,
    "rnnoutput": Rule(_at_each_step, 3),
    "custom": Rule(_two_activations, 2),
    "convolution": Rule(_convolution, 4),
    "deconvolution2d": Rule(_deconvolution, 4),
    "depthwiseconvolution2d": Rule(_depthwise, 4),
    "separableconvolution2d": Rule(_separable, 4),
    "batchnormalization": Rule(_batch_normalization),
    "localresponsenormalization": Rule(_local_response_norm, 4),
    "subsampling": Rule(_subsampling, 4),
    "globalpooling": Rule(_global_pooling),
    "upsampling2d": Rule(_upsampling, 4),
    "zeropadding": _border("padding", 1),
    "cropping2d": _border("cropping", -1),
    "activation": Rule(activated),
    "dropout": Rule(lambda site, x: x),
    "loss": Rule(activated),
    "rnnloss": Rule(activated, 3),
    "cnnloss": Rule(activated, 4),
}

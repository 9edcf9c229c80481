"""Convolution and pooling."""

from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers import layers as L
from mindlayers import ops
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._layer.sequential import Sequential
from mindlayers.interop._keras.rules.activations import activate
from mindlayers.interop._keras.rules.dense import kernel_and_bias
from mindlayers.interop._keras.site import Config, Flow, Rule, Site

LAYOUTS = {"data_format": ("channels_last", "channels_first")}


def per_axis(value: Any, rank: int) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list) else (value,) * rank


def channels_in_front(kernel: NDArray[Any]) -> NDArray[Any]:
    return np.moveaxis(kernel, (-1, -2), (0, 1))


def _one_input_each(kernel: NDArray[Any]) -> NDArray[Any]:
    return channels_in_front(kernel.reshape(*kernel.shape[:-2], 1, -1))


def _convolution(site: Site, weight: Parameter, bias: Parameter | None, groups: int) -> Any:
    rank, size = weight.ndim - 2, weight.shape[2:]
    dilation, padding = per_axis(site.get("dilation_rate", 1), rank), site["padding"]
    if padding == "causal":
        padding = ((dilation[0] * (size[0] - 1), 0),)
    return getattr(L, f"Conv{rank}d")(
        *(weight.shape[1] * groups, weight.shape[0], per_axis(site["kernel_size"], rank)),
        *(per_axis(site["strides"], rank), padding, dilation, groups, bias is not None),
        weight=weight,
        bias=bias,
    )


def _conv(site: Site, x: Flow) -> Flow:
    weight = site.required("kernel", channels_in_front)
    layer = _convolution(site, weight, site.weight("bias"), site.get("groups", 1))
    x = site.channels_first(x)
    return activate(site, x.like(site.apply(layer, x.tensor)))


def _depthwise_layer(site: Site, role: str, bias: Parameter | None) -> Any:
    channels = site.array(role).shape[-2]
    return _convolution(site, site.required(role, _one_input_each), bias, channels)


def _depthwise(site: Site, x: Flow) -> Flow:
    x = site.channels_first(x)
    layer = _depthwise_layer(site, "kernel", site.weight("bias"))
    return activate(site, x.like(site.apply(layer, x.tensor)))


def _separable(site: Site, x: Flow) -> Flow:
    weight, bias = site.required("pointwise", channels_in_front), site.weight("bias")
    pointwise = getattr(L, f"Conv{weight.ndim - 2}d")(
        weight.shape[1], site["filters"], 1, use_bias=bias is not None, weight=weight, bias=bias
    )
    both = {"depthwise": _depthwise_layer(site, "depthwise", None), "pointwise": pointwise}
    x = site.channels_first(x)
    return activate(site, x.like(site.apply(Sequential(both), x.tensor)))


def _surplus(span: int, stride: int, padding: str, extra: int | None) -> int:
    """How much longer a full transposed convolution is than Keras's result, along one axis."""
    if padding == "same":
        return span - stride if extra is None else span // 2 * 2 - extra
    return min(span - stride, 0) if extra is None else -extra


def _transposed(site: Site, x: Flow) -> Flow:
    weight, bias = site.required("kernel", channels_in_front), site.weight("bias")
    rank, size = weight.ndim - 2, weight.shape[2:]
    strides, dilations = (
        per_axis(site["strides"], rank),
        per_axis(site.get("dilation_rate", 1), rank),
    )
    surplus = [
        _surplus((n - 1) * dilation + 1, stride, site["padding"], extra)
        for n, dilation, stride, extra in zip(
            size, dilations, strides, per_axis(site.get("output_padding"), rank), strict=True
        )
    ]
    cuts = tuple((max(n, 0) // 2, (max(n, 0) + 1) // 2) for n in surplus)
    layer = getattr(L, f"ConvTranspose{rank}d")(
        *(weight.shape[0], site["filters"], size, strides, cuts),
        output_padding=tuple(max(-n, 0) for n in surplus),
        use_bias=bias is not None,
        dilation=dilations,
        weight=weight,
        bias=bias,
    )
    x = site.channels_first(x)
    return activate(site, x.like(site.apply(layer, x.tensor)))


def _pool(name: str, rank: int, site: Site, x: Flow) -> Flow:
    size = per_axis(site["pool_size"], rank)
    strides = per_axis(site.get("strides", list(size)), rank)
    x = site.channels_first(x)
    return x.like(
        site.apply(getattr(L, f"{name}{rank}d")(size, strides, site["padding"]), x.tensor)
    )


def _global_pool(kind: Any, site: Site, x: Flow) -> Flow:
    keeps = site.get("keepdims", False)
    images = site.channels_first(x)
    if x.mask is not None and site.spec.kind == "GlobalAveragePooling1D":
        y = site.formula(_masked_mean, images.tensor, x.mask, keeps)
    else:
        y = site.apply(kind(keeps), images.tensor)
    return Flow(y, images.is_moved and keeps)


def _masked_mean(x: Tensor, mask: Tensor, keeps: bool) -> Tensor:
    mask = ops.expand_dims(mask, 1)
    steps = ops.sum(ops.astype(mask, x.dtype), 2, keepdims=keeps)
    return ops.sum(ops.where(mask, x, 0), 2, keepdims=keeps) / steps


def _separable_weights(config: Config) -> list[str]:
    return ["depthwise", "pointwise", *kernel_and_bias(config)[1:]]


def _rules(rank: int) -> dict[str, Rule]:
    reads = "filters kernel_size strides dilation_rate activation use_bias"
    padded = {**LAYOUTS, "padding": ("valid", "same")}
    causal = {**LAYOUTS, "padding": ("valid", "same", *["causal"] * (rank == 1))}
    one_group = {"groups": (1,)}
    return {
        f"Conv{rank}D": Rule(_conv, f"{reads} groups", causal, kernel_and_bias),
        f"Conv{rank}DTranspose": Rule(
            _transposed, f"{reads} output_padding", padded | one_group, kernel_and_bias
        ),
        f"DepthwiseConv{rank}D": Rule(
            _depthwise, f"{reads} depth_multiplier", padded | one_group, kernel_and_bias
        ),
        f"SeparableConv{rank}D": Rule(
            _separable, f"{reads} depth_multiplier", causal | one_group, _separable_weights
        ),
        f"MaxPooling{rank}D": Rule(partial(_pool, "MaxPool", rank), "pool_size strides", padded),
        f"AveragePooling{rank}D": Rule(
            partial(_pool, "AvgPool", rank), "pool_size strides", padded
        ),
        f"GlobalMaxPooling{rank}D": Rule(
            partial(_global_pool, L.GlobalMaxPool), "keepdims", LAYOUTS
        ),
        f"GlobalAveragePooling{rank}D": Rule(
            partial(_global_pool, L.GlobalAvgPool), "keepdims", LAYOUTS
        ),
    }


RULES = _rules(1) | _rules(2) | _rules(3)

"""Convolution and pooling."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from mindlayers import layers, ops
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import Dim, Shape, larger, smaller
from mindlayers._tree import leaves
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.model import Unsupported
from mindlayers.interop._onnx_import.operators.axes import brief, positions

_SAME = {"SAME_UPPER": "same", "SAME_LOWER": "same_lower"}
AUTO_PAD = {"auto_pad": ("", "NOTSET", "VALID", *_SAME)}


def window(call: Call, rank: int) -> dict[str, Any]:
    """The stride, padding and dilation of a node, as ops and layers take them."""
    padding = _SAME.get(call["auto_pad"]) or _padding(_pairs(call, rank))
    return {
        "stride": brief(call["strides"] or (1,)),
        "padding": padding,
        "dilation": brief(call["dilations"] or (1,)),
    }


def _pairs(call: Call, rank: int) -> list[tuple[Any, Any]]:
    pads = (call["auto_pad"] != "VALID" and call["pads"]) or (0,) * (2 * rank)
    if len(pads) != 2 * rank:
        raise Unsupported(f"expected {2 * rank} pads, found {len(pads)}")
    return list(zip(pads[:rank], pads[rank:]))


def _padding(pairs: list[tuple[Any, Any]]) -> Any:
    return brief([before if before == after else (before, after) for before, after in pairs])


def _convolved(call: Call, channels: tuple[int, int], settings: dict[str, Any]) -> Any:
    """By a layer if the weights and settings are fixed, or else by the op."""
    weight, kind = call.input(1), call.operator
    free = any(isinstance(leaf, Dim) for leaf in leaves(settings))
    if not call.weights(1, 2) or not 3 <= weight.ndim <= 5 or free or call.folding:
        function = ops.conv if kind == "Conv" else ops.conv_transpose
        return function(call.tensor(), call.tensor(1), call.optional(2), **settings)
    return call.layer(
        getattr(layers, f"{kind}{weight.ndim - 2}d"),
        in_channels=channels[0],
        out_channels=channels[1],
        kernel_size=brief(weight.shape[2:]),
        use_bias=call.has(2),
        weight=weight,
        bias=call.input(2),
        **settings,
    )(call.tensor())


@operator("Conv", allowed=AUTO_PAD)
def _conv(call: Call) -> Any:
    outputs, inputs, *kernel = call.input(1).shape
    settings = {**window(call, len(kernel)), "groups": call["group"]}
    return _convolved(call, (inputs * call["group"], outputs), settings)


@operator("ConvTranspose", allowed=AUTO_PAD)
def _conv_transpose(call: Call) -> Any:
    inputs, outputs, *kernel = call.input(1).shape
    rank = len(kernel)
    settings = {**window(call, rank), "groups": call["group"]}
    extra = list(call["output_padding"] or (0,) * rank)
    if call["output_shape"] or call["auto_pad"] in _SAME:
        surplus = _surplus(call, kernel, extra)
        cuts = [larger(total, 0) for total in surplus]
        halves = [(cut // 2, cut - cut // 2) for cut in cuts]
        upper = call["auto_pad"] == "SAME_UPPER"
        settings["padding"] = _padding([pair if upper else pair[::-1] for pair in halves])
        extra = [n - smaller(total, 0) for n, total in zip(extra, surplus)]
    settings["output_padding"] = brief(extra)
    return _convolved(call, (inputs, outputs * call["group"]), settings)


def _surplus(call: Call, kernel: list[int], extra: list[int]) -> list[Any]:
    """By how much the full output of a ConvTranspose is longer than the one that is asked for."""
    rank = len(kernel)
    strides, dilations = (call[name] or (1,) * rank for name in ("strides", "dilations"))
    beyond = [(k - 1) * d + 1 + e - s for k, d, e, s in zip(kernel, dilations, extra, strides)]
    if not call["output_shape"]:
        return beyond
    sizes = zip(call.tensor().shape[2:], strides, call["output_shape"][-rank:], strict=True)
    return [n * stride + more - wanted for (n, stride, wanted), more in zip(sizes, beyond)]


def _pooling(call: Call) -> dict[str, Any]:
    kernel = call["kernel_shape"]
    ceil_mode = bool(call["ceil_mode"]) and call["auto_pad"] != "VALID"
    return {"kernel_size": kernel, **window(call, len(kernel)), "ceil_mode": ceil_mode}


def _pooled(call: Call, kind: str, x: Tensor, **settings: Any) -> Any:
    settings = {**_pooling(call), **settings}
    rank = len(settings["kernel_size"])
    if rank > 3:
        return (ops.max_pool if kind == "Max" else ops.avg_pool)(x, **settings)
    settings["kernel_size"] = brief(settings["kernel_size"])
    return call.layer(getattr(layers, f"{kind}Pool{rank}d"), **settings)(x)


@operator("MaxPool", allowed={**AUTO_PAD, "storage_order": (0, 1)})
def _max_pool(call: Call) -> Any:
    x = call.tensor()
    y = _pooled(call, "Max", x)
    if not call.wants(1):
        return y
    places = ops.max_pool_indices(x, **_pooling(call))
    if call["storage_order"]:
        places = _column_major(places, x.shape[2:])
    planes = ops.reshape(ops.arange(x.shape[0] * x.shape[1]), (*x.shape[:2], *(1,) * (x.ndim - 2)))
    return y, places + planes * math.prod(x.shape[2:])


def _column_major(places: Tensor, size: Shape) -> Any:
    result: Any = 0
    for length in reversed(size):
        result = ops.remainder(places, length) + result * length
        places = ops.floor_divide(places, length)
    return result


@operator("MaxUnpool")
def _max_unpool(call: Call) -> Any:
    x, kernel = call.tensor(), call["kernel_shape"]
    steps = zip(
        x.shape[2:], call["strides"] or (1,) * len(kernel), kernel, _pairs(call, len(kernel))
    )
    natural = (*x.shape[:2], *((n - 1) * s + k - sum(pads) for n, s, k, pads in steps))
    shape = tuple(call.numbers(2) or natural)
    return ops.reshape(
        ops.scatter(ops.flatten(ops.zeros(shape, x.dtype)), call.tensor(1), x), shape
    )


def _disputed_average(attributes: Mapping[str, Any]) -> Iterator[str]:
    dilated = max(attributes.get("dilations") or (1,)) > 1
    if dilated and attributes.get("ceil_mode") and attributes.get("count_include_pad"):
        yield (
            "dilations with ceil_mode and count_include_pad are not supported, "
            "as ONNX and onnxruntime disagree on the result"
        )


@operator("AveragePool", allowed=AUTO_PAD, objections=_disputed_average)
def _average_pool(call: Call) -> Any:
    return _pooled(call, "Avg", call.tensor(), count_include_pad=bool(call["count_include_pad"]))


@operator("LpPool", allowed=AUTO_PAD)
def _norm_pool(call: Call) -> Any:
    powers = ops.power(ops.abs(call.tensor()), call["p"])
    return ops.power(_pooled(call, "Avg", powers, divisor_override=1), 1 / call["p"])


@operator("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: Call) -> Any:
    kind = layers.GlobalMaxPool if call.operator == "GlobalMaxPool" else layers.GlobalAvgPool
    return call.layer(kind, keepdims=True)(call.tensor())


@operator("GlobalLpPool")
def _global_norm_pool(call: Call) -> Any:
    x = call.tensor()
    return ops.norm(x, call["p"], tuple(range(2, x.ndim)), keepdims=True)


@operator("Col2Im")
def _fold_columns(call: Call) -> Any:
    x, size, block = call.tensor(), call.numbers(1) or [], call.numbers(2) or []
    rank, pads = len(size), _pairs(call, len(size))
    strides, dilations = (call[name] or (1,) * rank for name in ("strides", "dilations"))
    padded = [length + before + after for length, (before, after) in zip(size, pads)]
    # Where in the padded image each value of each block lies, as (*block, *blocks).
    places: Any = 0
    for axis, (length, k, stride, dilation) in enumerate(zip(padded, block, strides, dilations)):
        corners = positions((length - (k - 1) * dilation - 1) // stride + 1, rank + axis, 2 * rank)
        places = positions(k, axis, 2 * rank) * dilation + corners * stride + places * length
    batch, channels = x.shape[0], x.shape[1] // math.prod(block)
    values = ops.transpose(ops.reshape(x, (batch * channels, -1)))
    empty = ops.zeros((math.prod(padded), batch * channels), x.dtype)
    image = ops.transpose(ops.scatter(empty, ops.flatten(places), values, "add"))
    crops = [(-before, -after) for before, after in pads]
    return ops.pad(ops.reshape(image, (batch, channels, *padded)), crops)

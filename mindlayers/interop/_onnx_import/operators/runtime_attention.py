"""ONNX Runtime's operators for attention, each as the standard Attention with one mask."""

import math
from typing import Any

from mindlayers import ops
from mindlayers._core.cast import cast
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import larger
from mindlayers.interop._onnx_import.applying import applied
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.model import Unsupported
from mindlayers.interop._onnx_import.operators.attention import join_heads, split_heads
from mindlayers.interop._onnx_import.operators.axes import lined_up, positions
from mindlayers.interop._onnx_import.operators.quantization import SCALED_PRODUCT
from mindlayers.interop._onnx_import.runtime_signatures import RUNTIME

_PLAIN_CACHE = {"do_rotary": (0,), "past_present_share_buffer": (0,)}


def _visible(padding: Tensor, batch: Any, keys: Any) -> Tensor:
    """Which keys a padding mask shows. It is lengths, ends and then starts, or one flag a key."""
    if padding.ndim in (2, 3):
        shown = ops.greater(padding, 0)
        return shown[:, None] if padding.ndim == 3 else shown[:, None, None]
    if padding.ndim != 1 or padding.shape[0] == 3 * batch + 2:
        raise Unsupported(f"a mask of shape {padding.shape} is not supported")
    places = ops.arange(keys)
    # Where there are no starts, the zeros that are added here stand for them.
    starts = ops.pad(padding, [(0, 2 * batch - padding.shape[0])])[batch:]
    ends = ops.less(places, lined_up(padding[:batch], 0, 4))
    return ops.logical_and(ends, ops.greater_equal(places, lined_up(starts, 0, 4)))


def _attend(call: Call, heads: list[Tensor], padding: Tensor | None, bias: Tensor | None) -> Tensor:
    query, key, value = heads
    mask, queries, keys = bias, query.shape[2], key.shape[2]
    if padding is not None:
        visible = _visible(padding, query.shape[0], keys)
        hidden = ops.where(visible, 0.0, ops.full((), call["mask_filter_value"], query.dtype))
        mask = hidden if mask is None else mask + hidden
    if call["unidirectional"]:
        seen = ops.less_equal(ops.arange(keys), positions(queries, 0, 2) + (keys - queries))
        mask = seen if mask is None else ops.where(seen, mask, -math.inf)
    scale = call["scale"] or None
    return join_heads(ops.scaled_dot_product_attention(query, key, value, mask, scale=scale))


def _from_packed(call: Call, packed: Tensor, masks: list[Any], past: Tensor | None) -> Any:
    first, second, _ = call["qkv_hidden_sizes"] or (packed.shape[-1] // 3,) * 3
    parts = ops.split(packed, (first, first + second), -1)
    query, key, value = (split_heads(part, call["num_heads"]) for part in parts)
    if past is not None:
        key, value = ops.concatenate([past[0], key], 2), ops.concatenate([past[1], value], 2)
    y = _attend(call, [query, key, value], *masks)
    return (y, ops.stack([key, value])) if call.wants(1) else y


@operator(f"{RUNTIME}Attention", allowed=_PLAIN_CACHE)
def _self_attention(call: Call) -> Any:
    packed = call.as_tensor(applied(call, "Gemm", *call.inputs[:3]))
    return _from_packed(call, packed, [call.optional(3), call.optional(5)], call.optional(4))


@operator(f"{RUNTIME}QAttention", allowed=_PLAIN_CACHE)
def _quantized_self_attention(call: Call) -> Any:
    packed = applied(call, SCALED_PRODUCT, *map(call.input, (0, 1, 3, 4, 6, 7, 2)))
    return _from_packed(call, call.as_tensor(packed), [call.optional(5), None], call.optional(8))


@operator(f"{RUNTIME}MultiHeadAttention")
def _multi_head_attention(call: Call) -> Any:
    parts = list(map(call.tensor, range(3)))
    if parts[0].ndim != 3 or parts[1].ndim not in (3, 4):
        raise Unsupported("packed queries, keys and values are not supported")
    if call.has(3):
        width = parts[0].shape[2]
        biases = ops.split(call.tensor(3), (width, 2 * width))
        # Keys and values that are split into heads have had their biases already.
        parts = [x + bias if x.ndim == 3 else x for x, bias in zip(parts, biases)]
    query, key, value = (split_heads(part, call["num_heads"]) for part in parts)
    if call.has(6):
        key, value = (ops.concatenate([call.tensor(i), x], 2) for i, x in ((6, key), (7, value)))
    return _attend(call, [query, key, value], call.optional(4), call.optional(5)), key, value


@operator(f"{RUNTIME}RotaryEmbedding", allowed={"is_packed_batching": (0,), "scale": (1,)})
def _rotary_embedding(call: Call) -> Any:
    x, places, cos, sin = call.tensor(), call.tensor(1), call.input(2), call.input(3)
    if places.ndim < 2:  # the position of the first token
        places = (places + ops.arange(x.shape[-2]))[None]
    width = call["rotary_embedding_dim"] or 2 * cos.shape[1]
    heads = call["num_heads"] or x.shape[-1] // width
    settings = {"interleaved": call["interleaved"], "rotary_embedding_dim": width}
    return applied(call, "RotaryEmbedding", x, cos, sin, places, num_heads=heads, **settings)


@operator(
    f"{RUNTIME}GroupQueryAttention",
    allowed={
        "causal": (1,),
        "k_quant_type": ("NONE",),
        "v_quant_type": ("NONE",),
        "qk_output": (0,),
        "sliding_window_cache": (0,),
        "smooth_softmax": (-1, 0),
    },
)
def _grouped_attention(call: Call) -> Any:
    if call.has(11):
        raise Unsupported("the input head_sink is not supported")
    heads, shared = call["num_heads"], call["kv_num_heads"]
    if call.has(1):
        query = split_heads(call.tensor(), heads)
        key, value = (split_heads(call.tensor(position), shared) for position in (1, 2))
    else:
        packed = split_heads(call.tensor(), heads + 2 * shared)
        query, key, value = ops.split(packed, (heads, heads + shared), 1)
    count, total = query.shape[2], call.workspace.late_sizes.as_size(call.number(6))
    # Each sample's new tokens follow its own past. A first prompt has none, and may be padded.
    lengths = cast(ops.reshape(call.tensor(5), (query.shape[0], 1)), "int64") + 1
    past = ops.maximum(lengths - count, 0)
    places = past + ops.arange(count)
    if call["do_rotary"]:
        if not call.has(7) or not call.has(8):
            raise Unsupported("do_rotary needs the inputs cos_cache and sin_cache")
        cos, sin, at = call.input(7), call.input(8), call.tensor(9) if call.has(9) else places
        how = {"interleaved": call["rotary_interleaved"], "rotary_embedding_dim": 2 * cos.shape[1]}
        query, key = (
            applied(call, "RotaryEmbedding", x, cos, sin, at, **how) for x in (query, key)
        )
    if call.has(3):
        key, value = (_cached(call.tensor(i), x, past, total) for i, x in ((3, key), (4, value)))
    columns, rows = ops.arange(key.shape[2]), places[:, None, :, None]
    mask = ops.logical_and(
        ops.less_equal(columns, rows), ops.less(columns, lengths[..., None, None])
    )
    if call["local_window_size"] >= 0:
        mask = ops.logical_and(mask, ops.greater(columns, rows - call["local_window_size"]))
    if call.has(10):
        bias = call.tensor(10)
        mask = ops.where(mask, ops.pad(bias, [(0, key.shape[2] - bias.shape[-1])]), -math.inf)
    settings = {"scale": call["scale"] or None, "softcap": call["softcap"]}
    return join_heads(applied(call, "Attention", query, key, value, mask, **settings)), key, value


def _cached(old: Tensor, new: Tensor, past: Tensor, total: Any) -> Tensor:
    """Each sample's first `past` old entries, then the new ones, and then zeros."""
    room, count = old.shape[2], new.shape[2]
    slots = ops.arange(larger(room, total))
    sources = ops.where(ops.less(slots, past), slots, room + ops.minimum(slots - past, count))
    joined = ops.pad(ops.concatenate([old, new], 2), [(0, 1), (0, 0)])
    return ops.take_along_axis(joined, sources[:, None, :, None], 2)

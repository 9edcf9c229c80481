"""Attention and rotary position embedding."""

import math
from functools import reduce
from typing import Any

from mindlayers import ops
from mindlayers._core.cast import cast
from mindlayers._core.tensor import Tensor
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.model import DTYPES, Unsupported, dtype_named
from mindlayers.interop._onnx_import.operators.axes import fixed, lined_up, positions

_MASK, _PAST_KEY, _PAST_VALUE, _LENGTHS = 3, 4, 5, 6


def split_heads(x: Tensor, heads: int | None) -> Tensor:
    """`(batch, heads, length, features)`, from that or from `(batch, length, all features)`."""
    if x.ndim == 4:
        return x
    if not heads:
        raise Unsupported("expected the number of heads for an input of three axes")
    return ops.transpose(ops.unflatten(x, 2, (heads, x.shape[2] // heads)), (0, 2, 1, 3))


def join_heads(x: Tensor) -> Tensor:
    return ops.flatten(ops.transpose(x, (0, 2, 1, 3)), 2)


@operator(
    "Attention",
    allowed={
        "qk_matmul_output_mode": range(4),
        "softmax_precision": DTYPES,
        "left_window_size": range(-1, 2**63),
        "right_window_size": range(-1, 2**63),
    },
)
def _attention(call: Call) -> Any:
    query = split_heads(call.tensor(), call["q_num_heads"])
    key, value = (split_heads(call.tensor(i), call["kv_num_heads"]) for i in (1, 2))
    if call.has(_PAST_KEY):
        key = ops.concatenate([call.tensor(_PAST_KEY), key], 2)
        value = ops.concatenate([call.tensor(_PAST_VALUE), value], 2)
    present = key, value
    if (repeats := query.shape[1] // key.shape[1]) != 1:
        key, value = (ops.repeat(part, repeats, 1) for part in present)
    whole = not (call["softcap"] or call.wants(3))
    causal = bool(
        whole and call["is_causal"] and not call.has(_PAST_KEY) and not call.has(_LENGTHS)
    )
    mask = _mask(call, query, key.shape[2], causal)
    if whole:
        y = ops.scaled_dot_product_attention(query, key, value, mask, 0.0, causal, call["scale"])
        stage = None
    else:
        y, stage = _in_stages(call, query, key, value, mask)
    return join_heads(y) if call.tensor().ndim == 3 else y, *present, stage


def _mask(call: Call, query: Tensor, keys: Any, already_causal: bool) -> Tensor | None:
    """Everything that hides a key from a query, as one mask."""
    queries, offset, allowed = query.shape[2], 0, []
    columns = ops.arange(keys)
    if call.has(_PAST_KEY):
        offset = call.tensor(_PAST_KEY).shape[2]
    elif call.has(_LENGTHS):
        lengths = lined_up(call.tensor(_LENGTHS), 0, 4)
        offset = lengths - queries
        allowed.append(ops.less(columns, lengths))
    ahead = columns - (positions(queries, 0, 2) + offset)
    if call["is_causal"] and not already_causal:
        allowed.append(ops.less_equal(ahead, 0))
    if call["left_window_size"] not in (None, -1):
        allowed.append(ops.greater_equal(ahead, -call["left_window_size"]))
    if call["right_window_size"] not in (None, -1):
        allowed.append(ops.less_equal(ahead, call["right_window_size"]))
    if call.has(_MASK):
        given = call.tensor(_MASK)
        given = given if given.dtype == "bool" else cast(given, query.dtype)
        missing = keys - given.shape[-1]
        # Before opset 24 a mask for one key broadcasts; since then the keys it lacks are hidden.
        if missing != 0 and (call.opset >= 24 or given.shape[-1] != 1):
            given = ops.pad(given, [(0, missing)], value=0 if given.dtype == "bool" else -math.inf)
        if given.dtype != "bool":
            return (
                ops.where(reduce(ops.logical_and, allowed), given, -math.inf) if allowed else given
            )
        allowed.append(given)
    return reduce(ops.logical_and, allowed) if allowed else None


def _in_stages(
    call: Call, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Attention with its scores spelt out, and the stage of them that the node asks for."""
    features, cap = query.shape[3], call["softcap"]
    scale = ops.power(features, -0.5) if not fixed(features) else features**-0.5
    root = (scale if call["scale"] is None else call["scale"]) ** 0.5
    scores = ops.matmul(query * root, ops.swapaxes(key * root, 2, 3))
    capped = masked = ops.tanh(scores / cap) * cap if cap else scores
    if mask is not None:
        masked = ops.where(mask, capped, -math.inf) if mask.dtype == "bool" else capped + mask
    wide = masked
    if call["softmax_precision"] is not None:
        wide = cast(masked, dtype_named(call["softmax_precision"]))
    # A query that sees no key gives zeros.
    blind = ops.all(ops.equal(wide, -math.inf), -1, keepdims=True)
    weights = cast(ops.where(blind, 0, ops.softmax(ops.where(blind, 0, wide))), query.dtype)
    stage = (scores, capped, masked, weights)[call["qk_matmul_output_mode"]]
    return cast(ops.matmul(weights, value), query.dtype), stage


@operator("RotaryEmbedding")
def _rotary_embedding(call: Call) -> Any:
    x = split_heads(call.tensor(), call["num_heads"])
    cos, sin = (call.as_tensor(call.input(i), trainable=False) for i in (1, 2))
    if call.has(3):
        cos, sin = (ops.take(table, call.tensor(3), 0) for table in (cos, sin))
    width = call["rotary_embedding_dim"] or x.shape[3]
    half = width // 2
    cos, sin = (ops.expand_dims(table, 1) for table in (cos, sin))
    if call["interleaved"]:
        a, b = x[..., 0:width:2], x[..., 1:width:2]
        parts = [ops.flatten(ops.stack([cos * a - sin * b, sin * a + cos * b], -1), 3)]
    else:
        a, b = x[..., :half], x[..., half:width]
        parts = [cos * a - sin * b, sin * a + cos * b]
    if width != x.shape[3]:
        parts.append(x[..., width:])
    y = ops.concatenate(parts, -1)
    return join_heads(y) if call.tensor().ndim == 3 else y

"""Attention. Keras's heads may have any width, so each layer is a graph of projections."""

import math
import operator
from functools import reduce
from typing import Any

import numpy as np

from mindlayers import layers as L
from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._errors import SettingError
from mindlayers.interop._keras.rules.activations import BLOCKED, masked_softmax
from mindlayers.interop._keras.rules.merging import passes_masks_of_lists
from mindlayers.interop._keras.site import Config, Flow, Rule, Site


def _project(site: Site, name: str, x: Tensor) -> Tensor:
    """One of the layer's projections, whose result ends in the axes of Keras's kernel."""
    kernel, features = site.array(f"{name}_dense/kernel"), x.shape[-1]
    weight = site.required(f"{name}_dense/kernel", lambda k: k.reshape(features, -1).T)
    bias = site.weight(f"{name}_dense/bias", np.ravel)
    layer = L.Linear(features, weight.shape[0], bias is not None, weight=weight, bias=bias)
    y: Tensor = site.apply(layer, site.floats(x), part=name)
    sizes = kernel.shape[2 if name == "output" else 1 :]
    return ops.unflatten(y, -1, sizes) if len(sizes) > 1 else y


def _distances(query: Tensor, key: Tensor) -> Tensor:
    """How many steps each query lies after each key. Counting keeps a table out of the file."""
    rows, columns = (ops.cumsum(ops.ones_like(x[..., 0], "int64"), -1) for x in (query, key))
    return ops.expand_dims(rows, -1) - ops.expand_dims(columns, -2)


def _attention_axes(site: Site, rank: int) -> tuple[int, ...]:
    stated = site.get("attention_axes", list(range(1, rank - 1)))
    axes = tuple(axis % rank for axis in (stated if isinstance(stated, list) else [stated]))
    if not axes or not all(0 < axis < rank - 1 for axis in axes):
        raise SettingError(f"expected attention_axes between batch and features, found {stated}")
    return axes


def _attend(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    masks: list[Tensor],
    is_causal: bool,
    gives_scores: bool,
) -> Any:
    axes, rank = _attention_axes(site, query.ndim), query.ndim
    window = site.get("sliding_window")
    if rank > 3 and (masks or is_causal or window):
        raise SettingError("a mask on attention is supported only for inputs of three axes")
    # Each projection becomes (..., heads, positions, width).
    last = tuple(range(rank - len(axes), rank))
    split = [
        ops.moveaxis(_project(site, name, x), axes, last)
        for name, x in (("query", query), ("key", key), ("value", value))
    ]
    q, k, v = (ops.flatten(x, last[0], last[-1]) if len(axes) > 1 else x for x in split)
    if (repeats := q.shape[-3] // k.shape[-3]) > 1:
        k, v = ops.repeat(k, repeats, -3), ops.repeat(v, repeats, -3)
    rate = site.get("dropout", 0.0)
    drops = rate and site.is_random()
    if masks or window or drops or gives_scores:
        distances = _distances(q[:, :1], k[:, :1])
        masks = [ops.expand_dims(m, -3) if m.ndim < 4 else m for m in masks]
        masks += [distances >= 0] * is_causal + ([ops.abs(distances) < window] if window else [])
        scores = (q / math.sqrt(q.shape[-1])) @ ops.swapaxes(k, -1, -2)
        if not masks:
            shares = ops.softmax(scores)
        elif site.is_keras_3 and not (rate or gives_scores):  # Keras 3 has a faster route for these
            shares = ops.softmax(ops.where(reduce(operator.and_, masks), scores, BLOCKED))
        else:
            shares = masked_softmax(site, scores, reduce(operator.and_, masks))
        mixed = (site.apply(L.Dropout(rate), shares, part="dropout") if drops else shares) @ v
    else:
        mixed = ops.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
    query_sizes, key_sizes = (x.shape[last[0] : rank] for x in split[:2])
    if len(axes) > 1:
        mixed = ops.unflatten(mixed, -2, query_sizes)
    mixed = ops.moveaxis(mixed, last, axes)
    if site.get("use_gate"):
        mixed = mixed * ops.sigmoid(_project(site, "gate", query))
    y = _project(site, "output", ops.flatten(mixed, -2))
    if not gives_scores:
        return y
    return y, ops.reshape(shares, (*shares.shape[:-2], *query_sizes, *key_sizes))


def _multi_head(
    site: Site,
    query: Flow,
    value: Flow,
    key: Flow | None = None,
    query_mask: Flow | None = None,
    value_mask: Flow | None = None,
    key_mask: Flow | None = None,
    attention_mask: Flow | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> Any:
    masks = [] if attention_mask is None else [ops.astype(attention_mask.plain, "bool")]
    reads_masks = site.build.version >= (2, 10)
    for x, stated, axis in ((query, query_mask, -1), (value, value_mask, -2), (key, key_mask, -2)):
        mask = stated.plain if stated else x.mask if x and reads_masks else None
        if mask is not None:
            masks.append(ops.expand_dims(ops.astype(mask, "bool"), axis))
    inputs = query.plain, (key or value).plain, value.plain
    y = site.group(_attend, *inputs, masks, bool(use_causal_mask), bool(return_attention_scores))
    kept = query.mask if reads_masks else None
    if site.spec.kind == "MultiHeadAttention" and site.build.version >= (3, 8):
        # Keras removes the masks from these tensors, so later layers that read them get none.
        query.mask = value.mask = (key or value).mask = None
    return [Flow(y[0], mask=kept), Flow(y[1])] if return_attention_scores else Flow(y, mask=kept)


def _scores(site: Site, query: Tensor, key: Tensor) -> Tensor:
    def times(role: str, x: Tensor) -> Tensor:
        if (weight := site.weight(role)) is None:
            return x
        site.scope.parts[role] = weight
        return x * weight

    if site.spec.kind == "Attention" and site.get("score_mode", "dot") == "dot":
        return times("scale", query @ ops.swapaxes(key, -1, -2))
    pairs = ops.expand_dims(query, -2) + ops.expand_dims(key, -3)
    if site.spec.kind == "AdditiveAttention":
        return ops.sum(times("scale", ops.tanh(pairs)), -1)
    return times("concat_score_weight", ops.sum(ops.tanh(times("scale", pairs)), -1))


def _weigh(site: Site, inputs: list[Flow], is_causal: bool, gives_scores: bool) -> Any:
    query, value, key = (*inputs, inputs[1])[:3]
    scores = _scores(site, query.tensor, key.tensor)
    masks = [] if value.mask is None else [ops.expand_dims(value.mask, -2)]
    masks += [_distances(query.tensor, key.tensor) >= 0] * is_causal
    shares = (
        masked_softmax(site, scores, reduce(operator.and_, masks)) if masks else ops.softmax(scores)
    )
    if site.get("dropout") and site.is_random():
        shares = site.apply(L.Dropout(site["dropout"]), shares, part="dropout")
    y = shares @ value.tensor
    y = y if query.mask is None else ops.where(ops.expand_dims(query.mask, -1), y, 0)
    return (y, shares) if gives_scores else y


def _single_head(
    site: Site,
    inputs: list[Flow],
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> Any:
    flows = [Flow(site.floats(x.plain), mask=x.mask) for x in inputs]
    is_causal = bool(use_causal_mask or site.get("causal"))
    y = site.group(_weigh, flows, is_causal, bool(return_attention_scores))
    mask = inputs[0].mask if passes_masks_of_lists(site) else None
    return [Flow(y[0], mask=mask), Flow(y[1])] if return_attention_scores else Flow(y, mask=mask)


def _projections(config: Config) -> list[str]:
    names = ["query", "key", *["gate"] * bool(config.get("use_gate")), "value", "output"]
    roles = ("kernel", "bias") if config["use_bias"] else ("kernel",)
    return [f"{name}_dense/{role}" for name in names for role in roles]


def _scales(config: Config) -> list[str]:
    is_concat = config.get("score_mode") == "concat"
    return ["scale"] * bool(config["use_scale"]) + ["concat_score_weight"] * is_concat


# The numbers and widths of the heads are read from the shapes of the weights.
_HEADS = "dropout use_bias use_gate sliding_window"
_GROUPED = Rule(
    _multi_head, f"{_HEADS} head_dim num_query_heads num_key_value_heads", weights=_projections
)

RULES = {
    "MultiHeadAttention": Rule(
        _multi_head,
        f"{_HEADS} num_heads key_dim value_dim output_shape attention_axes "
        "query_shape key_shape value_shape",
        {"softmax_robust_masking": (False,)},
        _projections,
    ),
    "GroupedQueryAttention": _GROUPED,
    "GroupQueryAttention": _GROUPED,
    "Attention": Rule(
        _single_head, "use_scale dropout causal", {"score_mode": ("dot", "concat")}, _scales
    ),
    "AdditiveAttention": Rule(_single_head, "use_scale dropout causal", weights=_scales),
}

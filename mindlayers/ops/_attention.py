"""Scaled dot-product attention."""

import math
from collections.abc import Sequence
from typing import Any

from mindlayers._context import scope
from mindlayers._core.fused import backward_of
from mindlayers._core.op import op
from mindlayers._core.random import next_noise_draw
from mindlayers._core.tensor import Tensor, TensorLike, as_tensor
from mindlayers._dtypes import FLOATS, Array
from mindlayers._errors import InputError
from mindlayers._ir import batching
from mindlayers._ir.dims import Shape, broadcasts_to, shapes_differ
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import attention as kernels
from mindlayers.compat.reference import softmax
from mindlayers.ops._noise import dropout
from mindlayers.ops._products import matmul
from mindlayers.serialization.fields import Probability

__all__ = ["scaled_dot_product_attention"]


def as_mask(mask: TensorLike, name: str) -> Tensor:
    """Convert a mask to a tensor. Integers are refused, as adding 0 or 1 would hide no score."""
    mask = as_tensor(mask)
    if mask.dtype != "bool" and mask.dtype not in FLOATS:
        raise InputError(f"expected {name} to hold booleans or floats, found {mask.dtype}")
    return mask


def _scores_shape(scores: Shape, mask: Shape | None, **_: Any) -> Shape:
    if len(scores) < 2:
        raise InputError(f"expected scores of shape (..., queries, keys), found {scores}")
    if mask is not None and (
        len(mask) > len(scores) or not all(map(broadcasts_to, mask[::-1], scores[::-1]))
    ):
        raise InputError(f"expected a mask that broadcasts to shape {scores}, found {mask}")
    return scores


def _attention_shape(query: Shape, key: Shape, value: Shape, mask: Shape | None, **_: Any) -> Shape:
    if (
        min(len(query), len(key), len(value)) < 2
        or shapes_differ(query[:-2] + query[-1:], key[:-2] + key[-1:])
        or shapes_differ(key[:-1], value[:-1])
    ):
        raise InputError(
            "expected a query, key and value of shapes (..., queries, features), "
            f"(..., keys, features) and (..., keys, any), found {query}, {key} and {value}"
        )
    _scores_shape((*query[:-1], key[-2]), mask)
    return (*query[:-1], value[-1])


def _four_axes(array: Array) -> Array:
    """Reshape (..., length, features) to (batch, heads, length, features)."""
    *leading, length, features = array.shape
    heads = leading.pop() if len(leading) > 1 else 1
    return array.reshape(math.prod(leading), heads, length, features)


def _aligned_mask(k: Context, mask: Array, scores: Shape) -> Array:
    """`mask` with the scores' rank, spread over any axes that `_four_axes` will join."""
    if mask is None:
        return None
    shape = (1,) * (len(scores) - mask.ndim) + mask.shape
    mask = mask.reshape(shape)
    return mask if len(scores) <= 4 else k.xp.broadcast_to(mask, scores[:-3] + shape[-3:])


@op(
    shape=_attention_shape,
    exact=(3,),
    style="kernel",
    has_residual=True,
    batch=batching.outside_the_product,
    dropout_rate="dropout_p",
)
def _attention(
    k: Context,
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    *,
    dropout_p: Probability,
    is_causal: bool,
    scale: float | None,
) -> tuple[Array, Any]:
    scores = math.prod(query.shape[:-1]) * key.shape[-2]
    how = kernels.Attending(
        scale=_scale_for(query, scale),
        causal=is_causal,
        rate=dropout_p,
        draw=next_noise_draw(scores) if dropout_p and scope.is_training() else None,
    )
    aligned = _aligned_mask(k, mask, (*query.shape[:-1], key.shape[-2]))
    arrays = [None if a is None else _four_axes(a) for a in (query, key, value, aligned)]
    y = kernels.attention(k, arrays[0], arrays[1], arrays[2], arrays[3], how)
    mask_shape = None if aligned is None else aligned.shape
    return y.reshape(*query.shape[:-1], value.shape[-1]), (arrays, how, mask_shape)


def _scale_for(query: Any, scale: float | None) -> float:
    return max(1, query.shape[-1]) ** -0.5 if scale is None else scale


@backward_of(_attention)
def _attention_backward(
    k: Context, g: Array, residual: Any, *, needs: Any, shapes: list[Shape]
) -> Sequence[Array]:
    (query, key, value, mask), how, mask_shape = residual
    found = kernels.attention_backward(k, _four_axes(g), query, key, value, mask, how, needs[3])
    return [d if d is None else d.reshape(s) for d, s in zip(found, (*shapes[:3], mask_shape))]


@_attention.definition
def _(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Any,
    *,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    scores = matmul(query * _scale_for(query, scale), key.mT)
    weights = _masked_softmax(scores, mask, is_causal=is_causal)
    drops = scope.is_training() or scope.keeps_dropout.get()
    return matmul(dropout(weights, dropout_p) if drops else weights, value)


def scaled_dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """`softmax(query @ key.T * scale + attn_mask) @ value`, for (..., length, features) arrays.

    A boolean `attn_mask` is true where a query may attend. With `is_causal`, query `i` also sees
    only the keys up to `i`. A query that sees no key gives zeros. `scale` defaults to
    `1 / sqrt(features)`, and dropout acts only in training. Memory grows with the lengths, not
    with their product.
    """
    mask = None if attn_mask is None else as_mask(attn_mask, "attn_mask")
    return _attention(
        query, key, value, mask, dropout_p=dropout_p, is_causal=is_causal, scale=scale
    )


@op(shape=_scores_shape, exact=(1,), style="kernel", batch=batching.outside_the_product)
def _masked_softmax(k: Context, scores: Array, mask: Array | None, *, is_causal: bool) -> Array:
    """The whole matrix of attention weights, for callers that return it."""
    aligned = None if mask is None else _four_axes(_aligned_mask(k, mask, scores.shape))
    y = softmax.masked_softmax(k, _four_axes(scores), aligned, 0 if is_causal else None)
    return y.reshape(scores.shape)


@_masked_softmax.gradient
def _(y: Tensor, scores: Tensor, mask: Any, *, is_causal: bool) -> Any:
    return lambda g, needs: [y * (g - (g * y).sum(-1, keepdims=True))] * 2

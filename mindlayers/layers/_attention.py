"""Multi-head attention."""

import math
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from mindlayers import init, ops
from mindlayers._context.scope import is_training, keeps_dropout
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError, SettingError
from mindlayers._ir.dims import Shape, differ, shapes_differ
from mindlayers._layer.layer import Layer
from mindlayers._module.fields import OrArray, child, param
from mindlayers.layers._linear import Linear
from mindlayers.ops._attention import _masked_softmax, as_mask
from mindlayers.serialization.fields import Probability, Size

__all__ = ["MultiheadAttention"]


def check_heads(width: int, heads: int, name: str) -> None:
    if width % heads:
        raise SettingError(f"expected {name} to divide into {heads} heads, found {width}")


def _separate_projection(position: int) -> Any:
    return param(
        lambda s: None if s._packed() else (s.embed_dim, s._widths()[position]), init.glorot_uniform
    )


def _learned_position() -> Any:
    return param(
        lambda s: (1, 1, s.embed_dim) if s.add_bias_kv else None,
        init.per_layer(lambda s: init.normal(s.embed_dim**-0.5)),
    )


def _output_projection(layer: Any) -> Linear:
    bias: Any = np.zeros(layer.embed_dim) if layer.use_bias else None
    return Linear(layer.embed_dim, layer.embed_dim, layer.use_bias, bias=bias)


class MultiheadAttention(Layer, type="MultiheadAttention"):
    """Multi-head attention from `(batch, queries, embed_dim)` queries to keys and values.

    Keys and values have the shape `(batch, keys, features)`. `key` defaults to `query`, and `value`
    to `key`. A call returns `(output, weights)`.

    A float mask is added to the scores. A boolean mask is true where attention is *not* allowed.
    `key_padding_mask` has the shape `(batch, keys)`, and `attn_mask` is `(queries, keys)` or
    `(batch * num_heads, queries, keys)`. `is_causal` hides later positions without a mask. A query
    whose keys are all hidden attends to nothing, and gives no NaN.

    For long sequences, pass `need_weights=False`. The weights are then None, and memory grows with
    the lengths and not with their product.

    >>> output, weights = MultiheadAttention(8, 2).predict(np.ones((3, 5, 8)), is_causal=True)
    >>> output.shape, weights[0, 1]
    ((3, 5, 8), array([0.5, 0.5, 0. , 0. , 0. ], dtype=float32))
    """

    embed_dim: Size
    num_heads: Size
    dropout: Probability = 0.0
    use_bias: bool = True
    add_bias_kv: bool = False
    add_zero_attn: bool = False
    kdim: Size | None = None
    vdim: Size | None = None
    _: KW_ONLY
    in_proj_weight: OrArray[Parameter | None] = param(
        lambda s: (3 * s.embed_dim, s.embed_dim) if s._packed() else None, init.glorot_uniform
    )
    q_proj_weight: OrArray[Parameter | None] = _separate_projection(0)
    k_proj_weight: OrArray[Parameter | None] = _separate_projection(1)
    v_proj_weight: OrArray[Parameter | None] = _separate_projection(2)
    in_proj_bias: OrArray[Parameter | None] = param(
        lambda s: (3 * s.embed_dim,) if s.use_bias else None, init.zeros
    )
    bias_k: OrArray[Parameter | None] = _learned_position()
    bias_v: OrArray[Parameter | None] = _learned_position()
    out_proj: Layer = child(_output_projection)

    def validate(self) -> None:
        check_heads(self.embed_dim, self.num_heads, "embed_dim")

    def _widths(self) -> Shape:
        return self.embed_dim, self.kdim or self.embed_dim, self.vdim or self.embed_dim

    def _packed(self) -> bool:
        return len(set(self._widths())) == 1

    def _added_keys(self) -> int:
        return self.add_bias_kv + self.add_zero_attn

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        key = query if key is None else key
        value = key if value is None else value
        self._check(query.shape, key.shape, value.shape)
        if is_causal and self._added_keys():
            if attn_mask is None:
                raise InputError(
                    "is_causal needs an attn_mask too, because add_bias_kv or add_zero_attn "
                    "adds a key that has no position"
                )
            is_causal = False
        batch, length, _ = query.shape
        mask = self._mask(key_padding_mask, attn_mask, (batch, length, key.shape[1]), query.dtype)
        q, k, v = self._project(query, key, value)
        q, k, v = map(
            self._by_head, (q, self._extend(k, self.bias_k), self._extend(v, self.bias_v))
        )
        weights = None
        if need_weights:
            scores = (q * q.shape[3] ** -0.5) @ ops.transpose(k, (0, 1, 3, 2))
            weights = ops.dropout(_masked_softmax(scores, mask, is_causal=is_causal), self.dropout)
            mixed = weights @ v
            weights = ops.mean(weights, axis=1) if average_attn_weights else weights
        else:
            rate = self.dropout if is_training() or keeps_dropout.get() else 0.0
            mixed = ops.scaled_dot_product_attention(q, k, v, mask, rate, is_causal)
        joined = ops.reshape(ops.transpose(mixed, (0, 2, 1, 3)), (batch, length, self.embed_dim))
        return self.out_proj(joined), weights

    def _check(self, *shapes: Shape) -> None:
        query, key, value = shapes
        widths = self._widths()
        if (
            any(len(shape) != 3 or differ(shape[2], n) for shape, n in zip(shapes, widths))
            or differ(query[0], key[0])
            or shapes_differ(key[:2], value[:2])
        ):
            raise InputError(
                f"expected a query (batch, queries, {widths[0]}), a key (batch, keys, {widths[1]}) "
                f"and a value (batch, keys, {widths[2]}), found {query}, {key} and {value}"
            )

    def _project(self, *inputs: Tensor) -> list[Tensor]:
        packed, bias = self.in_proj_weight, self.in_proj_bias
        if packed is not None and inputs[0] is inputs[1] is inputs[2]:
            return list(ops.split(ops.linear(inputs[0], packed, bias), 3, axis=2))
        separate: Any = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        weights = separate if packed is None else ops.split(packed, 3)
        biases: Any = [None] * 3 if bias is None else ops.split(bias, 3)
        return list(map(ops.linear, inputs, weights, biases))

    def _extend(self, x: Tensor, learned: Parameter | None) -> Tensor:
        """Keys or values, with the positions of `add_bias_kv` and `add_zero_attn` at the end."""
        if learned is not None:
            x = ops.concatenate([x, ops.broadcast_to(learned, (x.shape[0], 1, x.shape[2]))], axis=1)
        return _with_zeros(x, 1, 1) if self.add_zero_attn else x

    def _by_head(self, x: Tensor) -> Tensor:
        shape = (*x.shape[:2], self.num_heads, self.embed_dim // self.num_heads)
        return ops.transpose(ops.reshape(x, shape), (0, 2, 1, 3))

    def _mask(self, padding: Any, pairs: Any, sizes: Shape, dtype: str) -> Tensor | None:
        """Both masks as one to be added to the (batch, heads, queries, keys) scores."""
        batch, queries, keys = sizes
        masks = []
        if padding is not None:
            padding = _additive(padding, "key_padding_mask", dtype, (batch, keys))
            masks.append(ops.reshape(padding, (batch, 1, 1, keys)))
        if pairs is not None:
            per_head = (batch * self.num_heads, queries, keys)
            pairs = _additive(pairs, "attn_mask", dtype, (queries, keys), per_head)
            leading = (batch, self.num_heads) if pairs.ndim == 3 else (1, 1)
            masks.append(ops.reshape(pairs, (*leading, queries, keys)))
        if not masks:
            return None
        mask = sum(masks[1:], masks[0])
        return _with_zeros(mask, 3, self._added_keys()) if self._added_keys() else mask


def _additive(mask: Tensor, name: str, dtype: str, *shapes: Shape) -> Tensor:
    mask = as_mask(mask, name)
    if all(shapes_differ(mask.shape, shape) for shape in shapes):
        wanted = " or ".join(map(str, shapes))
        raise InputError(f"expected {name} of shape {wanted}, found {mask.shape}")
    return ops.where(mask, -math.inf, 0.0).astype(dtype) if mask.dtype == "bool" else mask


def _with_zeros(x: Tensor, axis: int, count: int) -> Tensor:
    shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
    return ops.concatenate([x, ops.broadcast_to(0.0, shape).astype(x.dtype)], axis=axis)

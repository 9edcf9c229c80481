"""The two layers of a transformer, over `(batch, length, d_model)` sequences."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from typing import Any, Literal

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError
from mindlayers._ir.dims import differ
from mindlayers._layer.layer import Layer
from mindlayers._module.fields import child
from mindlayers.layers._attention import MultiheadAttention, check_heads
from mindlayers.layers._linear import Linear
from mindlayers.layers._norms import LayerNorm
from mindlayers.ops._norms import Epsilon
from mindlayers.serialization.fields import Probability, Size

__all__ = ["TransformerDecoderLayer", "TransformerEncoderLayer"]


def _attention(layer: Any) -> Layer:
    return MultiheadAttention(layer.d_model, layer.nhead, layer.dropout, layer.use_bias)


def _norm(layer: Any) -> Layer:
    return LayerNorm(layer.d_model, layer.layer_norm_eps, use_bias=layer.use_bias)


def _attending(
    attention: Layer, memory: Tensor | None, mask: Any, padding: Any, is_causal: bool
) -> Callable[[Tensor], Tensor]:
    masks = {"key_padding_mask": padding, "attn_mask": mask, "is_causal": is_causal}
    return lambda x: attention(x, memory, need_weights=False, **masks)[0]


class _TransformerLayer(Layer):
    d_model: Size
    nhead: Size
    dim_feedforward: Size = 2048
    dropout: Probability = 0.1
    activation: Literal["relu", "gelu"] | Layer = "relu"
    layer_norm_eps: Epsilon = 1e-5
    norm_first: bool = False
    use_bias: bool = True
    _: KW_ONLY
    self_attn: Layer = child(_attention)
    linear1: Layer = child(lambda s: Linear(s.d_model, s.dim_feedforward, s.use_bias))
    linear2: Layer = child(lambda s: Linear(s.dim_feedforward, s.d_model, s.use_bias))
    norm1: Layer = child(_norm)
    norm2: Layer = child(_norm)

    def validate(self) -> None:
        check_heads(self.d_model, self.nhead, "d_model")

    def _check(self, **inputs: Tensor) -> None:
        for name, x in inputs.items():
            if x.ndim != 3 or differ(x.shape[2], self.d_model):
                raise InputError(
                    f"expected {name} of shape (batch, length, {self.d_model}), found {x.shape}"
                )

    def _drop(self, x: Tensor) -> Tensor:
        return ops.dropout(x, self.dropout) if self.dropout else x

    def _residual(self, x: Tensor, norm: Layer, block: Callable[[Tensor], Tensor]) -> Any:
        if self.norm_first:
            return x + self._drop(block(norm(x)))
        return norm(x + self._drop(block(x)))

    def _feed_forward(self, x: Tensor) -> Any:
        named = self.activation
        activate = getattr(ops, named) if isinstance(named, str) else named
        return self.linear2(self._drop(activate(self.linear1(x))))


class TransformerEncoderLayer(_TransformerLayer, type="TransformerEncoderLayer"):
    """Self-attention and a feed-forward network, each with a residual and a layer norm.

    The norms come after the residuals, or before the blocks with `norm_first`. `activation` is
    "relu", "gelu" or a layer. The masks are those of `MultiheadAttention`.

    >>> import numpy as np
    >>> TransformerEncoderLayer(8, 2, 16).predict(np.ones((3, 5, 8)), is_causal=True).shape
    (3, 5, 8)
    """

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        self._check(src=src)
        attend = _attending(self.self_attn, None, src_mask, src_key_padding_mask, is_causal)
        x = self._residual(src, self.norm1, attend)
        y: Tensor = self._residual(x, self.norm2, self._feed_forward)
        return y


class TransformerDecoderLayer(_TransformerLayer, type="TransformerDecoderLayer"):
    """`TransformerEncoderLayer` with attention to `memory` between its two blocks."""

    _: KW_ONLY
    multihead_attn: Layer = child(_attention)
    norm3: Layer = child(_norm)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        self._check(tgt=tgt, memory=memory)
        attend = _attending(self.self_attn, None, tgt_mask, tgt_key_padding_mask, tgt_is_causal)
        recall = _attending(
            self.multihead_attn, memory, memory_mask, memory_key_padding_mask, memory_is_causal
        )
        x = self._residual(tgt, self.norm1, attend)
        x = self._residual(x, self.norm2, recall)
        y: Tensor = self._residual(x, self.norm3, self._feed_forward)
        return y

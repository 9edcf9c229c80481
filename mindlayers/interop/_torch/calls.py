"""Calling our layers as PyTorch's modules are called."""

import inspect
from typing import Any

from torch import nn

from mindlayers import ops
from mindlayers._layer.layer import Layer
from mindlayers._module.masks import mask_argument

# The attribute that gives an axis of a module's input its size, and that axis.
_SIZED_AXES = {
    "in_features": -1,
    "in_channels": 1,
    "num_features": 1,
    "num_channels": 1,
    "input_size": -1,
    "embed_dim": -1,
    "d_model": -1,
}
_SEQUENCES = frozenset(("input", "query", "key", "value", "src", "tgt", "memory"))


def sizes_required(layer: Layer, shape: tuple[Any, ...]) -> list[Any]:
    """The sizes in an input's shape that the layer accepts only one value for."""
    if trailing := getattr(layer, "normalized_shape", None):
        return list(shape[-len(trailing) :])
    return [shape[axis] for name, axis in _SIZED_AXES.items() if name in layer._fields]


def is_batch_first(module: Any) -> bool:
    return bool(getattr(getattr(module, "self_attn", module), "batch_first", True))


def call_layer(module: Any, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    signature = inspect.signature(type(module).forward)
    (_, _), *given = signature.bind(module, *args, **kwargs).arguments.items()
    if not is_batch_first(module):
        # One tensor stays one, so that self-attention is still seen as such.
        swapped = {id(x): ops.swapaxes(x, 0, 1) for name, x in given if name in _SEQUENCES}
        given = [(name, swapped[id(x)] if name in _SEQUENCES else x) for name, x in given]
    # Only the name of the first input differs, so an argument that we lack raises `TypeError`.
    others = {name: x for name, x in given[1:] if x is not None}
    if (mask := mask_argument(layer)) is not None:
        others.setdefault(mask, None)  # says that the original has no mask here, padding or not
    result = layer(given[0][1], **others)
    if is_batch_first(module):
        return result
    if isinstance(result, tuple):
        return ops.swapaxes(result[0], 0, 1), *result[1:]
    return ops.swapaxes(result, 0, 1)


# PyTorch's own versions of these two read the masks' values, to choose a fused route.
def _encoder(
    self: Any, src: Any, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
) -> Any:
    for layer in self.layers:
        src = layer(src, mask, src_key_padding_mask, bool(is_causal))
    return src if self.norm is None else self.norm(src)


def _decoder(self: Any, tgt: Any, *args: Any, **kwargs: Any) -> Any:
    for layer in self.layers:
        tgt = layer(tgt, *args, **kwargs)
    return tgt if self.norm is None else self.norm(tgt)


PLAIN_FORWARDS: dict[Any, Any] = {
    nn.TransformerEncoder.forward: _encoder,
    nn.TransformerDecoder.forward: _decoder,
}

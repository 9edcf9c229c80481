"""What each layer needs so that the padding of a batch of sequences does not change its answers.

A layer either treats each step on its own, or names the padding in an argument of its `forward`.
Any other layer would mix the padding in, and is refused.
"""

import inspect
from typing import Any

from mindlayers._errors import InputError
from mindlayers._module.module import Module

MASK = "attention_mask"  # (batch, steps): 1 at a real step, and 0 in the padding
LENGTHS = "lengths"  # (batch,): the number of real steps, which come first
PADDING = "src_key_padding_mask"  # (batch, steps): true in the padding

POOLING = ("LastStep", "MaskedMean", "MaskedMax")
EMBEDDINGS = ("Embedding", "LoRAEmbedding")
RECURRENT = ("RNN", "GRU", "LSTM")
_STEPWISE = {
    *("Identity", *EMBEDDINGS, "Linear", "LoRALinear", "Dropout", "GaussianNoise"),
    *("ReLU", "ReLU6", "LeakyReLU", "ELU", "SELU", "GELU", "SiLU", "Mish", "Softplus"),
    *("Sigmoid", "Tanh", "Hardtanh", "Hardsigmoid", "Hardswish"),
}


def is_stepwise(layer: Any) -> bool:
    """Whether a built-in layer treats each step of `(batch, steps, features)` on its own."""
    match None if layer._is_custom else layer._type:
        case "Softmax" | "LogSoftmax":
            return bool(layer.dim == -1 or layer.dim >= 2)
        case "LayerNorm" | "RMSNorm":
            return _is_one_axis(layer.normalized_shape)
        case "Bias" | "Scale":
            return _is_one_axis(layer.shape) and layer.axis in (None, -1, 2)
        case "PReLU":
            return bool(layer.num_parameters == 1)
        case "Residual":
            return all(map(is_stepwise, layer._children()))
        case "Sequential":
            return all(map(is_stepwise, layer._chain()))
        case name:
            return name in _STEPWISE


def _is_one_axis(shape: int | tuple[int, ...]) -> bool:
    return isinstance(shape, int) or len(shape) <= 1


def is_opaque(layer: Module) -> bool:
    """Whether it is unknown what a layer does with its inputs."""
    return layer._is_custom or bool(layer._held_programs())


def mask_argument(layer: Any) -> str | None:
    """The argument in which a layer is told about the padding of its first input."""
    if "mask argument" not in layer._cache:
        name: str | None
        if layer._chain():
            name = MASK
        elif layer._type == "Truncated":
            name = mask_argument(layer.whole)
        elif layer._type == "Residual":
            is_safe = layer.shortcut is None or is_stepwise(layer.shortcut)
            name = mask_argument(layer.body) if is_safe else None
        else:
            names = [*layer._positional_inputs(), *inspect.signature(layer.forward).parameters]
            name = next((n for n in (MASK, LENGTHS, PADDING) if n in names and n != names[0]), None)
        layer._cache["mask argument"] = name
    found: str | None = layer._cache["mask argument"]
    return found


def argument_names(layer: Module) -> list[str]:
    """The names of a layer's arguments, in order."""
    if "argument names" not in layer._cache:
        is_declared = layer._declared_inputs() is not None
        names = (
            layer._positional_inputs()
            if is_declared
            else inspect.signature(layer.forward).parameters
        )
        layer._cache["argument names"] = list(names)
    found: list[str] = layer._cache["argument names"]
    return found


def needs_mask(layer: Module) -> bool:
    """Whether the layer cannot be called without its `mask_argument`."""
    if "needs mask" not in layer._cache:
        name = None if layer._chain() else mask_argument(layer)
        parameter = inspect.signature(layer.forward).parameters.get(name) if name else None
        is_required = parameter is not None and parameter.default is parameter.empty
        layer._cache["needs mask"] = is_required or bool(name and layer._declared_inputs())
    found: bool = layer._cache["needs mask"]
    return found


def in_order(layer: Module) -> list[Module]:
    """The layers that an input passes through, with each `Sequential` opened up."""
    return [inner for part in layer._chain() for inner in in_order(part)] or [layer]


def takes_steps(layer: Module) -> bool:
    """Whether a layer, or the first one in a `Sequential`, can be given padded sequences."""
    while chain := layer._chain():
        layer = chain[0]
    return is_stepwise(layer) or mask_argument(layer) is not None


def reads_sequences(model: Module) -> bool:
    """Whether a model is made for sequences, and no layer is known to refuse their padding."""
    layers = in_order(model)
    end = next((n for n, layer in enumerate(layers) if layer._type in POOLING), len(layers))
    is_made_for_them = any(p._type in EMBEDDINGS or mask_argument(p) for p in layers[: end + 1])
    return is_made_for_them and all(map(takes_steps, layers[:end]))


def keeps_steps(model: Module) -> bool:
    """Whether a model reads sequences, and no built-in layer in it pools their steps."""
    return reads_sequences(model) and not any(p._type in POOLING for p in in_order(model))


def never_pools(model: Module) -> bool:
    """Whether it is known that no layer of a model turns a sequence into one vector."""
    layers = [layer for layer in in_order(model) if layer._type != "Tokenizer"]
    return all(takes_steps(p) and not is_opaque(p) and p._type not in POOLING for p in layers)


def would_mix_padding(layer: Module) -> InputError:
    """The error for a layer that is about to be given padding that it knows nothing of."""
    remedy = "Put LastStep, MaskedMean or MaskedMax before it or in its place"
    if layer._declared_inputs() is not None:
        remedy = f"Give the graph an input named {MASK} or {LENGTHS}, and use it"
    elif layer._is_custom:
        remedy = (
            f"Give its forward an argument {MASK}=None, which gets 1 for each real step and 0 for "
            f"padding, or {LENGTHS}=None. A layer that treats each step on its own may ignore it"
        )
    return InputError(
        f"sequences of different lengths are padded, and {layer._describe()} could mix the padding "
        f"into its answers. {remedy}; or else give it one array of sequences of one length"
    )

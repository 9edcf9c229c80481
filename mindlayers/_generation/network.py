"""The part of a model that scores tokens, and how it is called on a whole sequence."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers._errors import InputError
from mindlayers._ir.program import Value
from mindlayers._layer.graph import Graph
from mindlayers._layer.layer import Layer
from mindlayers._layer.sequential import Sequential
from mindlayers._module.raw_input import RawInput
from mindlayers._module.walk import layers_in
from mindlayers._tree import leaves
from mindlayers.layers._tokenizer import Tokenizer

IDS, MASK, DECODER_IDS = "input_ids", "attention_mask", "decoder_input_ids"


class Network:
    """A model, taken apart into its tokeniser, any other reader of raw input, and its network."""

    def __init__(self, model: Layer) -> None:
        readers = [part for part in layers_in(model) if isinstance(part, RawInput)]
        self.tokenizer = next((part for part in readers if isinstance(part, Tokenizer)), None)
        self.reader: Any = next((part for part in readers if part is not self.tokenizer), None)
        self.model, self.layer = model, _without_readers(model)
        self.inputs = self.layer._positional_inputs()
        self.has_encoder = DECODER_IDS in self.inputs
        own_mask = f"decoder_{MASK}" if self.has_encoder else MASK
        # The input that marks the real tokens. They all are, as prompts are never padded.
        self.mask = own_mask if own_mask in self.inputs else None

    def arguments(
        self, tokens: Any, mask: Any, encoder_inputs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments of a call, in the order: tokens, their mask, the encoder's inputs."""
        named = {**({self.mask: mask} if self.mask else {}), **encoder_inputs}
        return ((), {DECODER_IDS: tokens, **named}) if self.has_encoder else ((tokens,), named)

    def last_logits(self, tokens: NDArray[Any], encoder_inputs: Mapping[str, Any]) -> NDArray[Any]:
        """The scores of the token after these, computed from the whole sequence."""
        args, named = self.arguments(tokens, np.ones_like(tokens), encoder_inputs)
        logits = logits_among(self.layer.predict(*args, **named))
        shape = getattr(logits, "shape", ())
        if (
            not shape
            or shape[:-1] not in (tokens.shape, tokens.shape[:1])
            or logits.dtype.kind != "f"
        ):
            raise InputError(
                f"expected a model that gives scores of shape {(*tokens.shape, 'vocabulary')} for "
                f"ids of shape {tokens.shape}, found {shape or type(logits).__name__}"
            )
        last: NDArray[Any] = logits[:, -1] if logits.ndim == 3 else logits
        return last


def logits_among(outputs: Any) -> Any:
    """The output named "logits", or else the first."""
    if isinstance(outputs, Mapping) and outputs:
        return outputs.get("logits", next(iter(outputs.values())))
    return outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs


def _without_readers(model: Layer) -> Layer:
    parts = list(model._members.values())
    others = [part for part in parts if not isinstance(part, RawInput)]
    if len(others) == 1 and _only_feeds(model, others[0]):
        return model[next(key for key, part in model._members.items() if part is others[0])]
    if type(model) is Sequential and others and isinstance(parts[0], Tokenizer):
        return model[1:]
    return model  # a tokeniser inside it takes ids as texts that are encoded already


def _only_feeds(model: Layer, part: Any) -> bool:
    """Whether the model does no more than pass what its readers give to this part."""
    if not isinstance(part, Layer) or model.precision not in (None, part.precision):
        return False
    if type(model) is Sequential:
        return model[-1] is part
    if type(model) is not Graph or not model.program.steps:
        return False
    *first, last = model.program.steps
    names = [name for name in last.kwargs if name not in (IDS, MASK)]
    is_plain = len(last.args) <= 1 and all(type(x) is Value for x in leaves(last[1:3]))
    is_plain = is_plain and (not names or DECODER_IDS in names)
    feeds = all(isinstance(step.target, RawInput) for step in first) and last.target is part
    return feeds and is_plain and logits_among(model.program.outputs) == logits_among(last.results)

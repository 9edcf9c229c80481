"""Saving a model, or a bare tensor."""

import copy
from collections.abc import Mapping
from typing import Any

from mindlayers._core.layer import Layer
from mindlayers._core.tensor import Tensor
from mindlayers._persistence.encoder import Encoder
from mindlayers._persistence.examples import given_examples
from mindlayers._persistence.portable import trace_custom_layers
from mindlayers.serialization.quantization import QuantizationReport, as_loaded, quantize_all
from mindlayers.serialization.sources import File
from mindlayers.serialization.tensors import HostArray, Payload
from mindlayers.serialization.writer import document_text, write_document


def save(
    layer: Layer,
    path: File,
    *,
    weights: str = "base64",
    quantize: str | None = None,
    portable: bool = False,
    examples: Any = None,
    durable: bool = True,
    extras: Mapping[str, Any] | None = None,
) -> QuantizationReport | None:
    """`Layer.save`. Each of `extras` is a section for `load_with_extra`, which `load` skips."""
    given = None if examples is None else given_examples(examples)
    encoder = Encoder(trace_custom_layers(layer, given and given[:2]) if portable else None)
    content = {"model": encoder.model(layer)}
    report = None
    payloads = []
    if quantize is not None:
        payloads, report = quantize_all(encoder.tensors, quantize, encoder.tensor_names)
    prepared = len(encoder.tensors) if report else 0
    if given is not None:
        # A replay is to test the file, so the outputs are those of the model that it holds.
        reloaded = _with_weights(layer, encoder, as_loaded(payloads)) if report else layer
        outputs = reloaded.predict(*given.inputs, **given.named_inputs)
        parts = {
            "inputs": list(given.inputs),
            "named_inputs": given.named_inputs,
            "outputs": outputs,
        }
        content["examples"] = {k: encoder.section(f"examples.{k}", v) for k, v in parts.items()}
    if extras:
        content["extras"] = {name: encoder.section(name, value) for name, value in extras.items()}
    content["layers"] = encoder.layers()
    payloads += [Payload.of(record, array) for record, array in encoder.tensors[prepared:]]
    write_document(path, content, payloads, weights, durable)
    return report


def to_json(model: Layer | Tensor, *, weights: str = "base64", portable: bool = False) -> str:
    calls = trace_custom_layers(model, None) if portable and isinstance(model, Layer) else None
    encoder = Encoder(calls)
    content = {"model": encoder.model(model), "layers": encoder.layers()}
    return document_text(content, [Payload.of(*tensor) for tensor in encoder.tensors], weights)


def _with_weights(layer: Layer, encoder: Encoder, weights: dict[str, HostArray]) -> Layer:
    twin = copy.deepcopy(layer)
    for original, parameter in zip(layer.parameters(), twin.parameters()):
        if (name := encoder.name_of(original)) in weights:
            parameter._replace(weights[name], parameter.dtype)
    return twin

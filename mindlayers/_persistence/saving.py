"""Saving a model, or a bare tensor."""

import copy
from collections.abc import Mapping
from typing import Any

from mindlayers._core.layer import Layer
from mindlayers._core.tensor import Tensor
from mindlayers._persistence.encoder import Encoder
from mindlayers._persistence.examples import Examples, given_examples
from mindlayers._persistence.portable import trace_custom_layers
from mindlayers.serialization.memory import collector_paused
from mindlayers.serialization.quantization import QuantizationReport, as_loaded, quantize_all
from mindlayers.serialization.sources import File
from mindlayers.serialization.tensors import HostArray, Payload
from mindlayers.serialization.writer import document_text, write_document


@collector_paused()
def save(
    model: Layer | Tensor,
    path: File,
    *,
    weights: str = "base64",
    quantize: str | None = None,
    portable: bool = False,
    examples: Any = None,
    durable: bool = True,
    overwrite: bool = False,
    extras: Mapping[str, Any] | None = None,
) -> QuantizationReport | None:
    """`Layer.save`. Each of `extras` is a section for `load_with_extra`, which `load` skips."""
    has_examples = examples is not None and isinstance(model, Layer)
    given = given_examples(model, examples) if has_examples else None  # type: ignore[arg-type]
    encoder = _encoder(model, portable, given)
    content = {"model": encoder.model(model)}
    report = None
    payloads: list[Payload] = []
    if quantize is not None:
        payloads, report = quantize_all(encoder.tensors, quantize, encoder.tensor_names)
    prepared = len(encoder.tensors) if report else 0
    if given is not None and isinstance(model, Layer):
        # A replay is to test the file, so the outputs are those of the model that it holds.
        reloaded = _with_weights(model, encoder, as_loaded(payloads)) if report else model
        outputs = reloaded.predict(*given.inputs, **given.named_inputs)
        parts = {"inputs": [*given.inputs], "named_inputs": given.named_inputs, "outputs": outputs}
        content["examples"] = {k: encoder.section(f"examples.{k}", v) for k, v in parts.items()}
    if extras:
        content["extras"] = {name: encoder.section(name, value) for name, value in extras.items()}
    content["layers"] = encoder.layers()
    payloads += [Payload.of(record, array) for record, array in encoder.tensors[prepared:]]
    write_document(path, content, payloads, weights, durable, overwrite=overwrite)
    return report


@collector_paused()
def to_json(model: Layer | Tensor, *, weights: str = "base64", portable: bool = False) -> str:
    encoder = _encoder(model, portable, None)
    content = {"model": encoder.model(model), "layers": encoder.layers()}
    return document_text(content, [Payload.of(*tensor) for tensor in encoder.tensors], weights)


def _encoder(model: Layer | Tensor, portable: bool, examples: Examples | None) -> Encoder:
    if not portable or isinstance(model, Tensor):
        return Encoder()
    return Encoder(trace_custom_layers(model, None if examples is None else examples[:2]))


def _with_weights(layer: Layer, encoder: Encoder, weights: dict[str, HostArray]) -> Layer:
    twin = copy.deepcopy(layer)
    for original, parameter in zip(layer.parameters(), twin.parameters()):
        if (name := encoder.name_of(original)) in weights:
            parameter._replace(weights[name], parameter.dtype)
    return twin

"""Saving a model, or a bare tensor."""

import copy
from collections.abc import Mapping
from typing import Any

from mindlayers._core import calling
from mindlayers._core.layer import Layer
from mindlayers._core.structure import map_leaves
from mindlayers._core.tensor import Tensor
from mindlayers._persistence.encoder import Encoder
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
    inputs = None if examples is None else _example_inputs(examples)
    encoder = Encoder(trace_custom_layers(layer, inputs) if portable else None)
    content = {"model": encoder.model(layer)}
    report = None
    payloads = []
    if quantize is not None:
        payloads, report = quantize_all(encoder.tensors, quantize, encoder.tensor_names)
    prepared = len(encoder.tensors) if report else 0
    if inputs is not None:
        # A replay is to test the file, so the outputs are those of the model that it holds.
        reloaded = _with_weights(layer, encoder, as_loaded(payloads)) if report else layer
        outputs = reloaded.predict(*inputs[0], **inputs[1])
        parts = {"inputs": list(inputs[0]), "named_inputs": inputs[1], "outputs": outputs}
        content["examples"] = {k: encoder.section(f"examples.{k}", v) for k, v in parts.items()}
    if extras:
        content["extras"] = {name: encoder.section(name, value) for name, value in extras.items()}
    content["layers"] = encoder.layers()
    payloads += [Payload.of(record, array) for record, array in encoder.tensors[prepared:]]
    write_document(path, content, payloads, weights, durable)
    return report


def to_json(model: Layer | Tensor, *, weights: str = "base64", portable: bool = False) -> str:
    traced = portable and isinstance(model, Layer)
    encoder = Encoder(trace_custom_layers(model, None) if traced else None)  # type: ignore[arg-type]
    content = {"model": encoder.model(model), "layers": encoder.layers()}
    return document_text(content, [Payload.of(*tensor) for tensor in encoder.tensors], weights)


def _example_inputs(examples: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple goes by position and a dict by name. Anything else is the only input."""
    if isinstance(examples, Mapping):
        inputs = calling.as_inputs((), dict(examples))
    else:
        inputs = calling.as_inputs(examples if isinstance(examples, tuple) else (examples,), {})
    args, kwargs = map_leaves(lambda x: x.numpy() if isinstance(x, Tensor) else x, inputs)
    return args, kwargs


def _with_weights(layer: Layer, encoder: Encoder, weights: dict[str, HostArray]) -> Layer:
    twin = copy.deepcopy(layer)
    for original, parameter in zip(layer.parameters(), twin.parameters()):
        if (name := encoder.name_of(original)) in weights:
            parameter._replace(weights[name], parameter.dtype)
    return twin

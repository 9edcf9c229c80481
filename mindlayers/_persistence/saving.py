"""Saves a model or a single tensor."""

import copy
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mindlayers._compact import expanded
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS, Array
from mindlayers._errors import FormatError
from mindlayers._module.module import Module
from mindlayers._persistence.encoder import Encoder
from mindlayers._persistence.examples import Examples, given_examples, outputs_for
from mindlayers._persistence.portable import trace_custom_layers
from mindlayers._persistence.traced_settings import record_traced_settings
from mindlayers.serialization.checksums import Hasher
from mindlayers.serialization.collector import MANY_PARAMETERS, collector_paused
from mindlayers.serialization.errors import naming_file
from mindlayers.serialization.quantization import QuantizationReport, as_loaded, quantize_all
from mindlayers.serialization.reader import open_document
from mindlayers.serialization.replacing import occupied
from mindlayers.serialization.sources import File, path_of
from mindlayers.serialization.tensors import HostArray, Payload, host_chunks
from mindlayers.serialization.writer import document_text, write_document


def save(
    model: Module | Tensor,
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
    """Do the work of `Layer.save`. `load` skips the `extras`, and `load_with_extra` reads one."""
    with collector_paused(when=_has_many_parameters(model)):
        given = None
        if examples is not None and isinstance(model, Module):
            given = given_examples(model, examples)
        encoder = _encoder(model, portable, given)
        content = {"model": encoder.model(model)}
        report = None
        payloads: list[Payload] = []
        if quantize is not None:
            payloads, report = quantize_all(encoder.tensors, quantize, encoder.tensor_names)
        prepared = len(encoder.tensors) if report else 0
        if given is not None and isinstance(model, Module):
            # Examples test the file, so their outputs come from the weights as they are saved.
            reloaded = _with_weights(model, encoder, as_loaded(payloads)) if report else model
            outputs = outputs_for(reloaded, given)
            parts = {
                "inputs": [*given.inputs],
                "named_inputs": given.named_inputs,
                "outputs": outputs,
            }
            content["examples"] = {k: encoder.section(f"examples.{k}", v) for k, v in parts.items()}
        if extras:
            content["extras"] = {
                name: encoder.section(name, value) for name, value in extras.items()
            }
        content["layers"] = encoder.layers()
        payloads += [Payload.of(record, array) for record, array in encoder.tensors[prepared:]]
        record_traced_settings(content["layers"], payloads)
        if report and not overwrite:
            _check_exact_weights_survive(path, encoder, report)
        write_document(path, content, payloads, weights, durable, overwrite=overwrite)
        return report


def to_json(model: Module | Tensor, *, weights: str = "base64", portable: bool = False) -> str:
    with collector_paused(when=_has_many_parameters(model)):
        encoder = _encoder(model, portable, None)
        content = {"model": encoder.model(model), "layers": encoder.layers()}
        payloads = [Payload.of(*tensor) for tensor in encoder.tensors]
        record_traced_settings(content["layers"], payloads)
        return document_text(content, payloads, weights)


def _has_many_parameters(model: Module | Tensor) -> bool:
    return isinstance(model, Module) and len(model.parameters()) >= MANY_PARAMETERS


def _check_exact_weights_survive(file: File, encoder: Encoder, report: QuantizationReport) -> None:
    """Refuse to write rounded weights over a file that holds those very weights unrounded."""
    path = path_of(file)
    if path is None or not os.path.isfile(path):
        return
    rounded = {name for name, error in report.tensors.items() if error.max_error}
    exact = {(r.shape, _hash(array)) for r, array in encoder.tensors if r.name in rounded}
    shapes = {shape for shape, _ in exact}
    lost = None
    with suppress(FormatError), open_document(path, verify=False) as old:
        for name, record in old.tensors.items():
            may_be_lost = (
                record.shape in shapes
                and record.dtype in FLOATS
                and record.quantized != report.dtype
            )
            if may_be_lost and (record.shape, _hash(old.read_one(name))) in exact:
                lost = name
                break
    if lost is not None:
        with naming_file(path, "written"):
            raise occupied(
                f"it holds this model's exact weights, such as {lost!r}, and quantizing would lose "
                "them; save under another name, or pass overwrite=True to replace it"
            )


def _hash(array: Array) -> int:
    hasher = Hasher()
    for chunk in host_chunks(expanded(array)):
        hasher.update(chunk.astype("float64").data)
    return hasher.intdigest()


def _encoder(model: Module | Tensor, portable: bool, examples: Examples | None) -> Encoder:
    if not portable or isinstance(model, Tensor):
        return Encoder()
    return Encoder(trace_custom_layers(model, None if examples is None else examples[:2]))


def _with_weights(layer: Module, encoder: Encoder, weights: dict[str, HostArray]) -> Module:
    twin = copy.deepcopy(layer)
    for original, parameter in zip(layer.parameters(), twin.parameters()):
        if (name := encoder.name_of(original)) in weights:
            parameter._replace(weights[name], parameter.dtype)
    return twin

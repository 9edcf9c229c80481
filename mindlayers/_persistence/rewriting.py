"""Writing a file again, record for record, so that its layers' classes are not needed."""

from contextlib import suppress
from functools import partial
from typing import Any

from mindlayers._backends import host_only
from mindlayers._errors import FormatError
from mindlayers._persistence.decoder import MissingTypesError
from mindlayers._persistence.examples import stored_examples
from mindlayers._persistence.loading import build_model
from mindlayers._persistence.saving import save
from mindlayers.serialization.names import Names
from mindlayers.serialization.quantization import QuantizationReport, quantize_all
from mindlayers.serialization.reader import Document, open_document
from mindlayers.serialization.tensors import Payload
from mindlayers.serialization.values import tagged
from mindlayers.serialization.writer import write_document


def seal(path: str) -> bool:
    """Give a file the checksums of what it now holds, unless it would not load.

    Gives False if that could not be tried, for want of its custom layers.
    """
    with open_document(path, verify=False) as document:
        checked = _check_that_it_loads(document)
        payloads = _as_stored(document)
        write_document(
            path, document.content, payloads, document.encoding, True, document.compressed
        )
    return checked


def convert(
    source: str, target: str, weights: str, quantize: str | None
) -> QuantizationReport | None:
    with open_document(source) as document:
        if document.edited:
            return None  # leaving the block raises the error, and nothing has been written
        if not document.sealed:  # what is written will be
            _check_that_it_loads(document)
        if quantize is None:
            write_document(target, document.content, _as_stored(document), weights)
            return None
        if "examples" in document.content:  # their outputs change, so the model has to run
            extras = _build_everything(document)
            model, examples = extras.pop("model"), stored_examples(extras.pop("examples"))
            if examples.inputs and examples.named_inputs:
                raise FormatError(
                    "examples: expected inputs by position or by name, so that they can be run "
                    "again for the quantized model, found both"
                )
            return save(
                model,
                target,
                weights=weights,
                quantize=quantize,
                examples=examples.named_inputs or examples.inputs,
                extras=extras["extras"],
            )
        payloads, report = _quantized(document, quantize)
        write_document(target, document.content, payloads, weights)
        return report


def _check_that_it_loads(document: Document) -> bool:
    with host_only(), suppress(MissingTypesError):
        _build_everything(document)
        return True
    return False


def _build_everything(document: Document) -> dict[str, Any]:
    content = document.content
    return build_model(document, examples=content.get("examples"), extras=content.get("extras"))


def _as_stored(document: Document) -> list[Payload]:
    return [
        Payload.of_stored(record, partial(document.read_stored, name))
        for name, record in document.tensors.items()
    ]


def _quantized(document: Document, dtype: str) -> tuple[list[Payload], QuantizationReport]:
    scales = {record.scales for record in document.tensors.values()}
    names = [name for name in document.tensors if name not in scales]
    parameters = set(tagged(document.content, "$parameter"))
    tensors = []
    for name, values in document.read(names).items():
        record = document.tensors[name]
        record.quantized = record.scales = None
        record.is_parameter = name in parameters
        tensors.append((record, values))
    return quantize_all(tensors, dtype, Names(names))

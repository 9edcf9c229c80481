"""Rewrites a file record by record, which works without the classes of its layers."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from mindlayers._backends import host_only
from mindlayers._errors import FormatError, MissingTypesError, SettingError
from mindlayers._module.module import Module
from mindlayers._persistence.decoder import reachable
from mindlayers._persistence.examples import outputs_for, stored_examples
from mindlayers._persistence.loading import build_model
from mindlayers._persistence.traced_settings import carry_over_traced_settings
from mindlayers._tree import named_leaves
from mindlayers.serialization.names import Names
from mindlayers.serialization.quantization import QuantizationReport, as_loaded, quantize_all
from mindlayers.serialization.reader import Document, open_document
from mindlayers.serialization.tensors import HostArray, Payload
from mindlayers.serialization.values import tagged
from mindlayers.serialization.writer import write_document


def seal(path: str, accept_weights: bool = False) -> bool:
    """Give a file the checksums of what it now holds, unless it is damaged or would not load.

    Returns False if loading could not be tried, because its custom layers are not defined.
    """
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        raise SettingError(f"{path}: expected a file to rewrite in place, found a pipe or a device")
    with open_document(path, verify=False) as document:
        document.check_whole(accept_weights=accept_weights)
        checked = _check_that_it_loads(document)
        carry_over_traced_settings(document)
        payloads = _as_stored(document)
        write_document(
            path, document.content, payloads, document.encoding, True, document.compressed
        )
    return checked


def convert(
    source: str, target: str, weights: str, quantize: str | None
) -> QuantizationReport | None:
    """Write all that `source` holds to `target`, replacing any file there."""
    with open_document(source) as document:
        if document.edited:
            return None  # leaving the block raises the error, and nothing has been written
        if not document.sealed:  # The new file gets checksums, so check what they will vouch for.
            _check_that_it_loads(document)
            carry_over_traced_settings(document)
        if quantize is None:
            payloads, report = _as_stored(document), None
        else:
            payloads, report = _quantized(document, quantize)
            if "examples" in document.content:
                payloads = _with_new_outputs(document, payloads)
            document.close()  # all has been read, and its files may be about to be replaced
        write_document(target, document.content, payloads, weights, overwrite=True)
        return report


def _check_that_it_loads(document: Document) -> bool:
    content = document.content
    with host_only(), suppress(MissingTypesError):
        build_model(document, examples=content.get("examples"), extras=content.get("extras"))
        return True
    return False


def _as_stored(document: Document) -> list[Payload]:
    """The payloads. The last read closes the document, as Windows cannot replace an open file."""
    unread = set(document.tensors)
    if not unread:
        document.close()

    def read(name: str) -> HostArray:
        stored = document.read_stored(name)
        unread.discard(name)
        if not unread:
            document.close()
        return stored

    return [Payload.of_stored(r, partial(read, name)) for name, r in document.tensors.items()]


def _model_parameters(document: Document) -> list[str]:
    """The names of the model's parameters, without those that only the training state uses."""
    _, tags = reachable(document, [document.content["model"]])
    return [name for name in tags["$parameter"] if type(name) is str]


def _quantized(document: Document, dtype: str) -> tuple[list[Payload], QuantizationReport]:
    compact = {name for name, record in document.tensors.items() if record.compact}
    scales = {record.scales for record in document.tensors.values() if not record.compact}
    names = [name for name in document.tensors if name not in scales]
    parameters = set(_model_parameters(document))
    tensors = []
    for name, values in document.read(names, None, compact).items():
        record = replace(document.tensors[name])
        if not record.compact:
            record.quantized = record.scales = None
        record.is_parameter = name in parameters
        tensors.append((record, values))
    return quantize_all(tensors, dtype, Names(names))


def _with_new_outputs(document: Document, payloads: list[Payload]) -> list[Payload]:
    """The payloads, with the examples' outputs replaced by those of the quantized model."""
    section, weights = document.content["examples"], as_loaded(payloads)
    names = tagged([section.get("outputs")], "$array")
    built = build_model(
        document,
        examples=section,
        parameters=[{"$parameter": name} for name in weights],
        outputs=[{"$array": name} for name in names],
    )
    model, examples = built["model"], stored_examples(built["examples"])
    if not isinstance(model, Module):
        return payloads
    for parameter, values in zip(built["parameters"], weights.values()):
        parameter._replace(values, parameter.dtype)
    old = dict(named_leaves(examples.outputs))
    new = dict(named_leaves(outputs_for(model, examples)))
    if list(old) != list(new):
        raise FormatError(f"examples: expected the outputs {list(old)}, found {list(new)}")
    by_identity = {id(array): name for name, array in zip(names, built["outputs"])}
    renewed = {}
    for place, array in old.items():
        if (name := by_identity.get(id(array))) is not None:
            values = np.asarray(new[place])
            record = replace(document.tensors[name], dtype=values.dtype.name, shape=values.shape)
            renewed[name] = Payload.of(record, values)
    return [renewed.get(payload.record.name, payload) for payload in payloads]

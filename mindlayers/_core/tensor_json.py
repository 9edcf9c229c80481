"""The JSON document of a single tensor. It has the form of a model's file, with no layers."""

from collections.abc import Collection

from mindlayers._dtypes import Array
from mindlayers._errors import FormatError, with_article
from mindlayers.serialization import limits
from mindlayers.serialization.field_types import show
from mindlayers.serialization.reader import parse_document
from mindlayers.serialization.tensors import Payload, TensorRecord
from mindlayers.serialization.writer import document_text


def write(tag: str, record: TensorRecord, values: Array) -> str:
    """The document for these values. The tag says which class of tensor holds them."""
    limits.check_shape(record.shape)
    content = {"model": {tag: record.name}, "layers": []}
    return document_text(content, [Payload.of(record, values)], "base64")


def read(text: str | bytes, tags: Collection[str]) -> tuple[str, TensorRecord, Array]:
    """The tag, record and values of a document's tensor, whose tag must be one of these."""
    with parse_document(text) as document:
        found = document.content["model"]
        if type(found) is dict and len(found) == 1:
            [(tag, name)] = found.items()
            if tag in tags and type(name) is str and name in document.tensors:
                return tag, document.tensors[name], document.read([name])[name]
            if tag == "$layer" and type(name) is str and name in document.layers:
                kind = with_article(show(document.layers[name]["type"])[1:-1])
                raise FormatError(f"expected a tensor, found {kind} layer")
        raise FormatError(f"model: expected one of the listed tensors, found {show(found)}")

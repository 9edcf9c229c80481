"""Loads a model or a single tensor."""

from typing import Any

from mindlayers._core.tensor import Tensor
from mindlayers._errors import FormatError
from mindlayers._module.module import Module
from mindlayers._persistence.decoder import build
from mindlayers.serialization.reader import Document, parse_document, read_document
from mindlayers.serialization.sources import File


def load(path: File, verify: bool = True) -> Module:
    """Read the model in a file. The public `load` gives it the type `Layer`."""
    return read_document(path, verify, lambda document: _layer(build_model(document)["model"]))


def from_json(text: str | bytes, verify: bool = True) -> Module | Tensor:
    """Read the layer or tensor that `to_json` wrote."""
    with parse_document(text, verify) as document:
        found: Module | Tensor = build_model(document)["model"]
    return found


def load_with_extra(path: File, name: str, verify: bool = True) -> tuple[Module, Any]:
    """The model, and the section that `save(extras={name: ...})` stored with it."""

    def use(document: Document) -> tuple[Module, Any]:
        extras = document.content.get("extras", {})
        if name not in extras:
            raise FormatError(f"expected a model with its {name} state, found only a model")
        built = build_model(document, **{name: extras[name]})
        return _layer(built["model"]), built[name]

    return read_document(path, verify, use)


def build_model(document: Document, **sections: Any) -> dict[str, Any]:
    """Build the model, under the key "model", and further sections that may share its parts."""
    return build(document, {"model": document.content["model"], **sections})


def _layer(model: Module | Tensor) -> Module:
    if not isinstance(model, Module):
        raise FormatError("expected a model, found a bare tensor; read it with Tensor.from_json")
    return model

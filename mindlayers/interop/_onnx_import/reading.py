"""From a file or a ModelProto to a `Model`. Nothing of the protocol buffer is kept."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, ValueInfoProto

from mindlayers._errors import FormatError
from mindlayers.interop._onnx_import import schemas, tensors
from mindlayers.interop._onnx_import.model import (
    Body,
    GraphInput,
    Known,
    Model,
    Node,
    Unsupported,
    dtype_named,
)
from mindlayers.interop._onnx_import.wire import parse
from mindlayers.interop._onnx_metadata import from_properties

_STANDARD_DOMAINS = ("", "ai.onnx")
_TENSOR_ATTRIBUTES = {AttributeProto.TENSOR: "t", AttributeProto.SPARSE_TENSOR: "sparse_tensor"}
_NOT_NAMES = ("", "?", "None", "-1")  # what exporters write for any free axis, equal or not
_OTHER_FORMATS = {
    b"\x80": "a pickle, which is never opened; use from_torch on the module, or safetensors",
    b"PK\x03\x04": "a zip archive, such as PyTorch's pickled checkpoints, which are never opened",
    b"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
    b"\x1f\x8b": "a gzip archive; unpack it first",
    b"\x89HDF": "an HDF5 file",
    b"{": "JSON",
    b"<": "a web page or XML",
}


def read_file(path: Path) -> Model:
    with path.open("rb") as file:
        start, size = file.read(32), file.seek(0, os.SEEK_END)
        if not size:
            raise FormatError("expected an ONNX model, found an empty file")
        for magic, what in _OTHER_FORMATS.items():
            if start.startswith(magic):
                raise FormatError(f"expected an ONNX model, found {what}")
        proto, weights = parse(file, size)
    return read_proto(proto, path, weights)


def read_proto(proto: ModelProto, path: Path | None = None, weights: Sequence[Any] = ()) -> Model:
    if not proto.graph.output or not proto.opset_import:
        missing = "opset" if proto.graph.output else "graph with outputs"
        raise FormatError(f"the model has no {missing}: it is cut short, or not an ONNX model")
    newest = onnx.defs.onnx_opset_version()
    versions = [o.version for o in proto.opset_import if o.domain in _STANDARD_DOMAINS]
    opset = max(versions, default=newest)
    if not 0 < opset <= newest:
        raise FormatError(
            f"expected an opset up to {newest}, the last that onnx {onnx.__version__} knows, "
            f"found {opset}"
        )
    if proto.functions:
        proto = _inlined(proto)
    own, others = from_properties({str(x.key): str(x.value) for x in proto.metadata_props})
    facts = {
        "producer": f"{proto.producer_name} {proto.producer_version}".strip(),
        "opset": opset,
        "outputs": [str(output.name) for output in proto.graph.output],
        "description": str(proto.doc_string),
        "properties": others,
    }
    body = _Reader(opset, path).body(proto.graph, weights)
    if not body.initializers:
        _find_weights_among_constants(body)
    return Model(body, opset, {"onnx": {k: v for k, v in facts.items() if v}, **own})


def _find_weights_among_constants(body: Body) -> None:
    """Some exporters, such as Paddle's, write every weight as a Constant node."""
    for node in body.nodes:
        value = node.attributes.get("value") if node.operator == "Constant" else None
        if isinstance(value, Known) and tensors.looks_learned(value):
            value.is_weight = bool(np.ptp(value.array))


def _inlined(proto: ModelProto) -> ModelProto:
    from onnx import inliner

    try:
        return inliner.inline_local_functions(proto)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise FormatError(f"the model's functions cannot be expanded: {error}") from None


@dataclass
class _Reader:
    """Names pass through `str`, since one that is not valid UTF-8 arrives as bytes."""

    opset: int
    path: Path | None

    def body(self, graph: GraphProto, weights: Sequence[Any] = ()) -> Body:
        nodes = [self.node(node, position) for position, node in enumerate(graph.node)]
        body = Body([], {}, nodes, [str(output.name) for output in graph.output], {})
        stored: list[tuple[str, Any]] = [(str(tensor.name), tensor) for tensor in graph.initializer]
        stored += [(str(sparse.values.name), sparse) for sparse in graph.sparse_initializer]
        for (name, tensor), raw in zip_longest(stored, weights):
            try:
                body.initializers[name] = known = tensors.decode(tensor, self.path, raw)
                known.is_weight = tensors.looks_learned(known)
            except Unsupported as error:
                body.faults[name] = "initializer", str(error)
        _follow_pytorchs_record(graph, body)
        for declared in graph.input:
            # Older files list their weights among the inputs too.
            if (name := str(declared.name)) not in body.initializers and name not in body.faults:
                try:
                    body.inputs.append(_graph_input(declared))
                except Unsupported as error:
                    body.faults[name] = "input", str(error)
        return body

    def node(self, proto: NodeProto, position: int) -> Node:
        standard = proto.domain in _STANDARD_DOMAINS
        operator = str(proto.op_type) if standard else f"{proto.domain}.{proto.op_type}"
        label = repr(proto.name) if proto.name else f"number {position}"
        inputs, outputs = tuple(map(str, proto.input)), tuple(map(str, proto.output))
        node = Node(operator, inputs, outputs, {}, label, _scope(proto), [])
        schema = schemas.schema_of(operator, self.opset) if standard else None
        if schema is not None:
            node.faults.extend(schemas.departures(proto, schema))
        for attribute in proto.attribute:
            try:
                node.attributes[attribute.name] = self.attribute(attribute)
            except Unsupported as error:
                node.faults.append(str(error))
        return node

    def attribute(self, attribute: AttributeProto) -> Any:
        if attribute.ref_attr_name:
            raise Unsupported(f"{attribute.name!r} refers to an attribute of a function")
        if attribute.type == AttributeProto.GRAPH:
            return self.body(attribute.g)
        if attribute.type in _TENSOR_ATTRIBUTES:
            return tensors.decode(getattr(attribute, _TENSOR_ATTRIBUTES[attribute.type]), self.path)
        return schemas.plain_value(attribute)


def _follow_pytorchs_record(graph: GraphProto, body: Body) -> None:
    """PyTorch's newer exporter says what was a parameter, and what it folded each tensor from."""
    signature = _property(graph, "pkg.torch.export.ExportedProgram.graph_signature")
    if not signature:
        return
    kinds = {name: kind for kind, name in re.findall(r": (\w+) target='([^']*)'", signature)}
    # A tensor that the exporter rewrote has its parameter's name, perhaps with an ending.
    learned = tuple(f"{name}_" for name, kind in kinds.items() if kind == "PARAMETER")
    for info in graph.value_info:
        known = body.initializers.get(name := str(info.name))
        if known is None or not known.is_float:
            continue
        if name in kinds:
            known.is_weight = kinds[name] == "PARAMETER"
        elif folded := _property(info, "pkg.onnxscript.optimizer.folded_from"):
            known.is_weight &= any(f"{source}_".startswith(learned) for source in _quoted(folded))


def _property(message: Any, key: str) -> str:
    return next((str(entry.value) for entry in message.metadata_props if entry.key == key), "")


def _quoted(text: str) -> list[str]:
    return re.findall(r"'([^']*)'", text)


def _graph_input(declared: ValueInfoProto) -> GraphInput:
    kind = declared.type.WhichOneof("value")
    if kind != "tensor_type":
        found = kind.removesuffix("_type").replace("_", " ") if kind else "none"
        raise Unsupported(f"expected the type tensor, found {found}")
    tensor = declared.type.tensor_type
    shape = tuple(map(_size, tensor.shape.dim)) if tensor.HasField("shape") else None
    return GraphInput(str(declared.name), shape, dtype_named(tensor.elem_type))


def _size(axis: Any) -> int | str | None:
    if axis.HasField("dim_value"):
        return int(axis.dim_value) if axis.dim_value >= 0 else None
    return None if axis.dim_param in _NOT_NAMES else str(axis.dim_param)


def _scope(node: NodeProto) -> str:
    """The module that a node came from, as either of PyTorch's exporters records it."""
    if scopes := _property(node, "pkg.torch.onnx.name_scopes"):
        return ["", *_quoted(scopes)[:-1]][-1]
    parts = [part for part in str(node.name).split("/")[:-1] if part]
    # "/layer1/layer1.0/conv/Conv" is in the module "layer1.0.conv".
    following = [*parts[1:], ""]
    return ".".join(a for a, b in zip(parts, following) if not b.startswith(f"{a}."))

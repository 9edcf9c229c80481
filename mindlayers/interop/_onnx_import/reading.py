"""From a file or a ModelProto to a `Model`. Nothing of the protocol buffer is kept."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from mindlayers._errors import FormatError
from mindlayers.interop._onnx_import import classifiers, functions, origins, schemas, tensors
from mindlayers.interop._onnx_import.model import (
    Body,
    GraphInput,
    Model,
    Node,
    Unsupported,
    dtype_named,
    named_twice,
)
from mindlayers.interop._onnx_import.ordering import in_running_order
from mindlayers.interop._onnx_import.runtime_signatures import RUNTIME
from mindlayers.interop._onnx_import.wire import parse
from mindlayers.interop._onnx_metadata import STOP, from_notes, from_properties

_TENSOR_ATTRIBUTES = {AttributeProto.TENSOR: "t", AttributeProto.SPARSE_TENSOR: "sparse_tensor"}
_SAME_AS_STANDARD = (f"{RUNTIME}DequantizeLinear", f"{RUNTIME}QuantizeLinear")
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
    opset = _opset(proto)
    if proto.functions:
        proto = functions.expanded(proto, opset)
    own, others = from_properties({str(x.key): str(x.value) for x in proto.metadata_props})
    facts = {
        "producer": f"{proto.producer_name} {proto.producer_version}".strip(),
        "opset": opset,
        "outputs": [str(output.name) for output in proto.graph.output],
        "description": str(proto.doc_string),
        "properties": others,
    }
    body = Reader(opset, path).body(proto.graph, weights)
    labels = classifiers.read_labels(body, proto.graph)
    facts["outputs"] = list(body.outputs)
    metadata = {"onnx": {k: v for k, v in facts.items() if v}, **labels, **own}
    return Model(body, opset, metadata, str(proto.producer_name), _notes(proto.graph))


def _notes(message: Any) -> dict[str, str]:
    properties = {str(entry.key): str(entry.value) for entry in message.metadata_props}
    return {**properties, **from_notes(str(message.doc_string))}


def _opset(proto: ModelProto) -> int:
    """The model's standard opset. A model that only calls functions may leave it to them."""

    def versions(part: Any) -> list[int]:
        return [o.version for o in part.opset_import if o.domain in schemas.STANDARD_DOMAINS]

    newest = onnx.defs.onnx_opset_version()
    named = versions(proto) or [n for function in proto.functions for n in versions(function)]
    opset = max(named, default=newest)
    if not 0 < opset <= newest:
        raise FormatError(
            f"expected an opset up to {newest}, the last that onnx {onnx.__version__} knows, "
            f"found {opset}; upgrade onnx, or export the model with an older opset"
        )
    return opset


@dataclass
class Reader:
    """Reads graphs and nodes. Names pass through `str`, as one that is not UTF-8 comes as bytes."""

    opset: int
    path: Path | None

    def body(self, graph: GraphProto, weights: Sequence[Any] = (), nested: bool = False) -> Body:
        nodes = in_running_order([self.node(node, place) for place, node in enumerate(graph.node)])
        body = Body([], {}, nodes, [str(output.name) for output in graph.output], {})
        stored: list[tuple[str, Any]] = [(str(tensor.name), tensor) for tensor in graph.initializer]
        stored += [(str(sparse.values.name), sparse) for sparse in graph.sparse_initializer]
        described = {info.name: info for info in graph.value_info if info.metadata_props}
        for (name, tensor), raw in zip_longest(stored, weights):
            if name in body.initializers or name in body.faults:
                raise named_twice(name)
            try:
                body.initializers[name] = known = tensors.decode(tensor, self.path, raw)
                if isinstance(tensor, TensorProto):
                    known.notes = _notes(described.get(name, tensor))
            except Unsupported as error:
                body.faults[name] = "initializer", str(error)
        for declared in graph.input:
            name = str(declared.name)
            if nested:  # these take their types from the values that they are given
                body.inputs.append(GraphInput(name, None, ""))
            # Older files list their weights among the inputs too.
            elif name not in body.initializers and name not in body.faults:
                try:
                    body.inputs.append(_graph_input(declared))
                except Unsupported as error:
                    body.faults[name] = "input", str(error)
        return body

    def node(self, proto: NodeProto, position: int) -> Node:
        standard = proto.domain in schemas.STANDARD_DOMAINS
        operator = str(proto.op_type) if standard else f"{proto.domain}.{proto.op_type}"
        label = repr(proto.name) if proto.name else f"number {position}"
        inputs, outputs = tuple(map(str, proto.input)), tuple(map(str, proto.output))
        notes = _notes(proto)
        scope = origins.scope_of(str(proto.name), notes)
        node = Node(operator, inputs, outputs, {}, label, scope, [], notes, STOP in notes)
        schema = schemas.schema_of(operator, self.opset)
        if schema is not None:
            node.faults.extend(schemas.departures(proto, schema))
        if operator in _SAME_AS_STANDARD and not node.faults:
            node.operator, node.opset = str(proto.op_type), 21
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
            return self.body(attribute.g, nested=True)
        if attribute.type in _TENSOR_ATTRIBUTES:
            return tensors.decode(getattr(attribute, _TENSOR_ATTRIBUTES[attribute.type]), self.path)
        return schemas.plain_value(attribute)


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

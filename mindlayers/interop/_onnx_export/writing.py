"""Writing a graph to its file.

A protocol buffer would hold two more copies of the weights, so they go from their arrays straight
into the file, around messages that are encoded without them.
"""

import os
from collections import Counter
from collections.abc import Iterable
from typing import Any, BinaryIO

from onnx import GraphProto, ModelProto, TensorProto, helper

from mindlayers._core.symbolic import UNNAMED_AXIS
from mindlayers._dtypes import FLOATS, stored_size
from mindlayers._errors import FormatError
from mindlayers._ir.dims import Dim, count
from mindlayers._layer.labels import classes_of, meaning_of
from mindlayers._layer.layer import Layer
from mindlayers._module.columns import expected_columns
from mindlayers._version import __version__
from mindlayers.interop._onnx_export.wires import (
    MADE_UP,
    Builder,
    Node,
    Subgraph,
    Wire,
    element_type,
    needed,
)
from mindlayers.interop._onnx_metadata import ROLE, to_notes, to_properties
from mindlayers.interop._protobuf import field_start
from mindlayers.serialization.atomic import atomic_write
from mindlayers.serialization.tensors import host_chunks, pack

OPSET, IR_VERSION = 20, 9
_RUNTIME_DOMAIN = "com.microsoft"  # of ONNX Runtime's own operators
LARGEST_FILE = 2**31 - 1  # the limit of a protocol buffer
_SMALLEST_EXTERNAL = 1024  # shape inference has to read small constants
_ALIGNMENT = 4096  # so that a runtime can map the weights into memory

_Piece = bytes | Wire  # a wire stands for the bytes of its array


class _Names:
    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._counts: Counter[str] = Counter()

    def unique(self, stem: str) -> str:
        name = stem = stem.encode(errors="backslashreplace").decode()
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name


def write(builder: Builder, model: Layer, path: str) -> None:
    graph, tensors = _graph(builder, model.name or type(model).__name__)
    header = _header(model, builder)
    if _RUNTIME_DOMAIN in _domains(graph):
        header.opset_import.append(helper.make_opsetid(_RUNTIME_DOMAIN, 1))
    pieces = _pieces(header, graph, tensors)
    with atomic_write(path) as file:
        if _length(pieces) <= LARGEST_FILE:
            _emit(file, pieces)
            return
        # Both files are complete before either takes its place.
        with atomic_write(f"{path}.data") as data:
            for tensor, wire in tensors:
                if _length([wire]) >= _SMALLEST_EXTERNAL:
                    _store_outside(tensor, wire, data, f"{os.path.basename(path)}.data")
            _emit(file, _pieces(header, graph, tensors))
            file.flush()


def _graph(builder: Builder, title: str) -> tuple[GraphProto, list[tuple[TensorProto, Wire]]]:
    """The graph, and apart from it the initializers, still without their data."""
    namer = _Names()
    names = {wire: namer.unique(wire.name) for wire in builder.inputs}
    nodes, outputs = list(builder.nodes), []
    for name, wire in builder.outputs:
        if wire in names or wire.array is not None:
            source, wire = wire, Wire(builder, wire.dtype).shaped_like(wire)
            nodes.append(Node("Identity", [source], [wire], {}, ""))
        names[wire] = namer.unique(name)
        outputs.append(wire)
    nodes = needed(nodes, outputs)
    read = dict.fromkeys(wire for node in nodes for wire in node.reads)
    tensors = []
    for stored in read:
        if stored is not None and stored.array is not None:
            names[stored] = name = namer.unique(stored.name or "constant")
            kind = element_type(stored.dtype)
            tensor = TensorProto(name=name, data_type=kind, dims=stored.shape)
            if stored.dtype in FLOATS:
                tensor.doc_string = to_notes({ROLE: stored.role})
            tensors.append((tensor, stored))
    graph = GraphProto(name=_Names().unique(title), doc_string=to_notes(builder.differences))
    return _fill(graph, Subgraph(builder.inputs, nodes, outputs), names, namer, True), tensors


def _fill(
    graph: GraphProto, parts: Subgraph, names: dict[Wire, str], namer: _Names, is_main: bool = False
) -> GraphProto:
    """Write the nodes, inputs and outputs of the main graph or of a subgraph."""
    names.update((wire, namer.unique("carried")) for wire in parts.inputs if wire not in names)
    for node in parts.nodes:
        domain, _, operator = node.operator.rpartition(".")
        label = namer.unique("/".join(["", *filter(None, (node.scope, operator))]))
        for place, wire in enumerate(node.outputs):
            names[wire] = names.get(wire) or namer.unique(f"{label}_output_{place}")
        sources = [names[wire] if wire else "" for wire in node.inputs]
        results = [names[wire] for wire in node.outputs]
        attributes = {
            key: _fill(GraphProto(name=key), value, names, namer)
            if isinstance(value, Subgraph)
            else value
            for key, value in node.attributes.items()
        }
        made = helper.make_node(operator, sources, results, label, domain=domain, **attributes)
        graph.node.append(made)
    for listed, wires in (graph.input, parts.inputs), (graph.output, parts.outputs):
        for wire in wires:
            sizes = wire.sizes and list(map(_declared_size, wire.sizes))
            if sizes is None and is_main:  # ONNX wants a rank here, which runtimes do not enforce
                sizes = [None] * max(wire.ranks)
            listed.append(
                helper.make_tensor_value_info(names[wire], element_type(wire.dtype), sizes)
            )
    return graph


def _domains(graph: GraphProto) -> set[str]:
    inner = [_domains(attribute.g) for node in graph.node for attribute in node.attribute]
    return {node.domain for node in graph.node}.union(*inner)


def _declared_size(size: Any) -> int | str | None:
    if not isinstance(size, Dim):
        return int(size)
    return None if MADE_UP in str(size) or UNNAMED_AXIS in str(size) else str(size)


def _header(model: Layer, builder: Builder) -> ModelProto:
    header = ModelProto(
        ir_version=IR_VERSION,
        opset_import=[helper.make_opsetid("", OPSET)],
        producer_name="mindlayers",
        producer_version=__version__,
    )
    metadata, inherited = dict(model.metadata), {}
    if builder.columns:
        is_alone = len(builder.inputs) == 1
        metadata["columns"] = next(iter(builder.columns.values())) if is_alone else builder.columns
    if "columns" not in metadata and (columns := expected_columns(model)):
        metadata["columns"] = columns  # a layer inside names them, and the file has no layers
    if "classes" not in metadata and (classes := classes_of(model)) is not None:
        metadata["classes"] = classes
        if meaning_of(model).is_multilabel:
            metadata.setdefault("scores", "multilabel-logits")
    try:
        if isinstance(metadata.get("onnx"), dict):  # what an imported file said of itself
            imported = metadata.pop("onnx")
            header.doc_string = str(imported.get("description", ""))
            inherited = imported.get("properties", {})
        for key, text in {**inherited, **to_properties(metadata)}.items():
            header.metadata_props.add(key=key, value=text)
    except (TypeError, ValueError) as error:
        raise FormatError(f"metadata: expected JSON values under names: {error}") from None
    return header


def _store_outside(tensor: TensorProto, wire: Wire, data: BinaryIO, location: str) -> None:
    data.write(bytes(-data.tell() % _ALIGNMENT))
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in ("location", location), ("offset", data.tell()), ("length", _length([wire])):
        tensor.external_data.add(key=key, value=str(value))
    _emit(data, [wire])


def _pieces(
    header: ModelProto, graph: GraphProto, tensors: list[tuple[TensorProto, Wire]]
) -> list[_Piece]:
    body: list[_Piece] = [graph.SerializeToString()]
    for tensor, wire in tensors:
        raw = [] if tensor.external_data else _field(TensorProto.RAW_DATA_FIELD_NUMBER, [wire])
        body += _field(GraphProto.INITIALIZER_FIELD_NUMBER, [tensor.SerializeToString(), *raw])
    return [header.SerializeToString(), *_field(ModelProto.GRAPH_FIELD_NUMBER, body)]


def _field(number: int, content: list[_Piece]) -> list[_Piece]:
    return [field_start(number, _length(content)), *content]


def _length(pieces: Iterable[_Piece]) -> int:
    return sum(
        len(piece) if isinstance(piece, bytes) else count(piece.shape) * stored_size(piece.dtype)
        for piece in pieces
    )


def _emit(file: BinaryIO, pieces: Iterable[_Piece]) -> None:
    for piece in pieces:
        if isinstance(piece, bytes):
            file.write(piece)
        else:
            for chunk in host_chunks(piece.array):
                file.write(pack(chunk, piece.dtype).tobytes())

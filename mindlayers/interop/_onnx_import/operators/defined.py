"""Operators that are converted through their standard definitions in other operators."""

from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, helper

from mindlayers._core.tensor import Tensor
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.model import CODES, Body, Known, Unsupported
from mindlayers.interop._onnx_import.reading import Reader
from mindlayers.interop._onnx_import.schemas import STANDARD_DOMAINS, schema_of


@operator(
    "CausalConvWithState",
    "CenterCropPad",
    "GroupedMatMul",
    "LinearAttention",
    "LogCumSumExp",
    "Pack",
    "Unpack",
    never_folds=True,
)
def _by_definition(call: Call) -> Any:
    given = {k: v for k, v in call.attributes.items() if v is not None and v != ()}
    inputs = ["" if value is None else f"x{i}" for i, value in enumerate(call.inputs)]
    node = helper.make_node(call.operator, inputs, call.node.outputs, **given)
    function = _definition(call, node)
    graph = GraphProto(node=function.node)
    graph.input.extend(map(helper.make_empty_tensor_value_info, function.input))
    outputs = function.output[: len(node.output)]
    graph.output.extend(map(helper.make_empty_tensor_value_info, outputs))
    _fill_in(graph, {attribute.name: attribute for attribute in node.attribute})
    opset = max(o.version for o in function.opset_import if o.domain in STANDARD_DOMAINS)
    body = Reader(opset, None).body(graph, nested=True)
    _make_part_of(call, body, opset)
    values = [call.input(position) for position in range(len(body.inputs))]
    return tuple(call.workspace.convert_body(body, values))


def _definition(call: Call, node: NodeProto) -> FunctionProto:
    def type_of(value: Any) -> bytes:
        if not isinstance(value, Known | Tensor):
            return b""
        shape = value.shape if isinstance(value, Known) else value._shape
        sizes = shape and [size if type(size) is int else None for size in shape]
        return bytes(helper.make_tensor_type_proto(CODES[value.dtype], sizes).SerializeToString())

    schema = schema_of(call.operator, call.opset)
    assert schema is not None
    types = list(map(type_of, call.inputs))
    text = schema.definition.get_context_dependent_function(node.SerializeToString(), types)
    if not text:
        raise Unsupported("ONNX gives no definition for these inputs and attributes")
    function = FunctionProto()
    function.ParseFromString(text)
    return function


def _fill_in(graph: GraphProto, given: dict[str, AttributeProto]) -> None:
    """Replace each reference to an attribute of the operator by its value."""
    for node in graph.node:
        for attribute in list(node.attribute):
            name, source = attribute.name, attribute.ref_attr_name
            if source in given:
                attribute.CopyFrom(given[source])
                attribute.name = name
            elif source:
                node.attribute.remove(attribute)
            elif attribute.HasField("g"):
                _fill_in(attribute.g, given)


def _make_part_of(call: Call, body: Body, opset: int) -> None:
    """Give the definition names that no other value has, and the place of its node in errors."""

    def renamed(name: str) -> str:
        return name and f"{call.node.outputs}/{name}"

    for graph in [body, *(inner for node in body.all_nodes() for inner in node.bodies())]:
        graph.inputs = [given._replace(name=renamed(given.name)) for given in graph.inputs]
        graph.initializers = {renamed(k): known for k, known in graph.initializers.items()}
        graph.outputs = list(map(renamed, graph.outputs))
        for node in graph.nodes:
            node.inputs, node.outputs = (
                tuple(map(renamed, n)) for n in (node.inputs, node.outputs)
            )
            node.label, node.scope, node.opset = call.node.label, call.node.scope, opset

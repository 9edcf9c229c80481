"""Expanding a model's own functions into the nodes that they stand for."""

from collections.abc import Iterable, Iterator

from onnx import FunctionProto, ModelProto, NodeProto, checker, inliner

from mindlayers._errors import FormatError
from mindlayers.interop._onnx_import.schemas import STANDARD_DOMAINS, schema_of

_Key = tuple[str, str, str]


def expanded(original: ModelProto, opset: int) -> ModelProto:
    """Inline all functions, a level at a time, as onnx's inliner ignores attributes' defaults."""
    proto = ModelProto()
    proto.CopyFrom(original)
    waiting = {(f.domain, f.name, f.overload): f for f in original.functions}
    while waiting:
        called = {_callee(node) for f in waiting.values() for node in _all_nodes(f.node)}
        outermost = {key: waiting.pop(key) for key in list(waiting) if key not in called}
        if not outermost:
            raise FormatError("the model's functions cannot be expanded: one of them calls itself")
        for node in _all_nodes(proto.graph.node):
            if function := outermost.get(_callee(node)):
                given = {attribute.name for attribute in node.attribute}
                node.attribute.extend(a for a in function.attribute_proto if a.name not in given)
        del proto.functions[:]
        proto.functions.extend(outermost.values())
        for function in proto.functions:
            _move_to_opset(function, opset)
        try:
            proto = inliner.inline_local_functions(proto)
        except (RuntimeError, ValueError, checker.ValidationError) as error:
            raise FormatError(f"the model's functions cannot be expanded: {error}") from None
    return proto


def _callee(node: NodeProto) -> _Key:
    return node.domain, node.op_type, node.overload


def _all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g.node)


def _move_to_opset(function: FunctionProto, opset: int) -> None:
    """Give a function its model's opset. Refuse if one of its operators differs between the two."""
    used = {node.op_type for node in _all_nodes(function.node) if node.domain in STANDARD_DOMAINS}
    for imported in function.opset_import:
        if imported.domain not in STANDARD_DOMAINS:
            continue
        if changed := [n for n in used if _version(n, imported.version) != _version(n, opset)]:
            raise FormatError(
                f"the function {function.name!r} is of opset {imported.version} and the model of "
                f"{opset}, which define {min(changed)!r} differently"
            )
        imported.version = opset


def _version(operator: str, opset: int) -> int | None:
    schema = schema_of(operator, opset)
    return schema.version if schema else None

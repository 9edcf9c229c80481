"""What the standard says of each operator: its inputs, its attributes and their defaults."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, NodeProto, defs, helper

from mindlayers.interop._onnx_import.runtime_signatures import REQUIRED, SIGNATURES, Kind, Signature

STANDARD_DOMAINS = ("", "ai.onnx")
OLDEST_OPSET = 7
# An operator that changed after this may mean something that its converter does not know of.
NEWEST_OPSET = 29


class Schema(NamedTuple):
    definition: Any  # None for ONNX Runtime's own operators
    version: int
    attribute_types: dict[str, int]
    defaults: dict[str, Any]  # None where there is no default
    required_attributes: tuple[str, ...]
    required_inputs: dict[int, str]  # their names, by position
    most_inputs: int
    most_outputs: int


@cache
def schema_of(operator: str, opset: int) -> Schema | None:
    """An operator's definition, or None. Its name starts with its domain, unless standard."""
    if operator in SIGNATURES:
        return _from_signature(SIGNATURES[operator])
    domain, _, name = operator.rpartition(".")
    if operator == "LayerNormalization":
        opset = max(opset, 17)  # ONNX Runtime's optimisers wrote it before the standard had it
    try:
        definition = defs.get_schema(name, domain) if domain else defs.get_schema(name, opset)
    except (defs.SchemaError, TypeError):
        return None
    attributes = definition.attributes
    optional = defs.OpSchema.FormalParameterOption.Optional
    return Schema(
        definition,
        definition.since_version,
        {name: int(attribute.type) for name, attribute in attributes.items()},  # type: ignore[call-overload]
        {name: plain_value(attribute.default_value) for name, attribute in attributes.items()},
        tuple(name for name, attribute in attributes.items() if attribute.required),
        {
            position: formal.name
            for position, formal in enumerate(definition.inputs)
            # A loop may have no state, although its definition lists one input for that.
            if formal.option != optional and position < definition.min_input
        },
        definition.max_input,
        definition.max_output,
    )


def _from_signature(signature: Signature) -> Schema:
    types, defaults = {}, {}
    for name, given in signature.attributes.items():
        is_kind = isinstance(given, Kind)
        types[name] = given.type if is_kind else helper.make_attribute(name, given).type
        defaults[name] = None if is_kind else given
    names = signature.inputs.split()
    return Schema(
        None,
        1,
        types,
        defaults,
        tuple(name for name, given in signature.attributes.items() if given in REQUIRED),
        {position: name.rstrip("!*") for position, name in enumerate(names) if "?" not in name},
        2**31 - 1 if names[-1].endswith("*") else len(names),
        signature.outputs,
    )


def plain_value(attribute: AttributeProto) -> Any:
    """Numbers and text as Python has them. A float is spelt as briefly as its float32 allows."""

    def plain(value: Any) -> Any:
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return float(str(np.float32(value))) if isinstance(value, float) else value

    value = helper.get_attribute_value(attribute) if attribute.type else None
    return tuple(map(plain, value)) if isinstance(value, list) else plain(value)


def departures(node: NodeProto, schema: Schema) -> Iterator[str]:
    """The ways in which a node does not fit its operator's definition."""
    if schema.version > NEWEST_OPSET:
        yield f"its definition of opset {schema.version} is not supported"
    for position, name in schema.required_inputs.items():
        if position >= len(node.input) or not node.input[position]:
            yield f"the input {name} is missing"
    if len(node.input) > schema.most_inputs:
        yield f"expected at most {schema.most_inputs} inputs, found {len(node.input)}"
    if not 0 < len(node.output) <= schema.most_outputs:
        yield f"expected from 1 to {schema.most_outputs} outputs, found {len(node.output)}"
    given = {attribute.name: attribute.type for attribute in node.attribute}
    for name, kind in given.items():
        if name not in schema.attribute_types:
            yield f"the attribute {name!r} is unknown"
        elif kind != schema.attribute_types[name]:
            spelt = AttributeProto.AttributeType.Name
            yield (
                f"expected {name} to be of type {spelt(schema.attribute_types[name]).lower()}, "
                f"found {spelt(kind).lower()}"
            )
    for name in schema.required_attributes:
        if name not in given:
            yield f"the attribute {name} is missing"

"""What the standard says of each operator: its inputs, its attributes and their defaults."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, NodeProto, defs, helper

STANDARD_DOMAINS = ("", "ai.onnx")
OLDEST_OPSET = 7
# An operator that changed after this may mean something that its converter does not know of.
NEWEST_OPSET = 29


class Schema(NamedTuple):
    definition: Any
    version: int
    attribute_types: dict[str, int]
    defaults: dict[str, Any]  # None where there is no default
    required_attributes: tuple[str, ...]
    required_inputs: tuple[int, ...]


@cache
def schema_of(operator: str, opset: int) -> Schema | None:
    try:
        definition = defs.get_schema(operator, opset)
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
        tuple(i for i, formal in enumerate(definition.inputs) if formal.option != optional),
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
    definition = schema.definition
    if schema.version > NEWEST_OPSET:
        yield f"its definition of opset {schema.version} is not supported"
    for position in schema.required_inputs:
        if position >= len(node.input) or not node.input[position]:
            yield f"the input {definition.inputs[position].name} is missing"
    if len(node.input) > definition.max_input:
        yield f"expected at most {definition.max_input} inputs, found {len(node.input)}"
    if not 0 < len(node.output) <= definition.max_output:
        yield f"expected from 1 to {definition.max_output} outputs, found {len(node.output)}"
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

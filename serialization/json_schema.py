"""JSON Schema (2020-12) for field types and records."""

from typing import Any

from mindlayers.serialization import field_types as types
from mindlayers.serialization.compound_types import Either, Fixed, Keyed, Repeated
from mindlayers.serialization.records import RecordType, Unparsed, Whole
from mindlayers.serialization.values import FLOAT_PATTERN, INT_PATTERN, ORDER

Schema = dict[str, Any]
VALUE: Schema = {"$ref": "#/$defs/value"}
STRING: Schema = {"type": "string"}
_BOUNDS = {types.Min: "minimum", types.Max: "maximum", types.Above: "exclusiveMinimum"}


def tag(name: str, content: Schema) -> Schema:
    return closed_object({name: content}, [name])


def closed_object(properties: dict[str, Schema], required: Any) -> Schema:
    return {
        "type": "object",
        "properties": properties,
        "required": sorted(required),
        "additionalProperties": False,
    }


def array_of(item: Schema, length: int | None = None) -> Schema:
    bounds = {} if length is None else {"minItems": length, "maxItems": length}
    return {"type": "array", "items": item, **bounds}


def reference(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}


_FLOAT = tag("$float", {**STRING, "pattern": f"^({FLOAT_PATTERN})$"})
_INT = tag("$int", {**STRING, "pattern": f"^{INT_PATTERN}$"})
_COMPLEX = tag("$complex", array_of({"anyOf": [{"type": "number"}, _FLOAT]}, 2))
_SLICE = tag("$slice", array_of(VALUE, 3))
_ELLIPSIS = tag("$ellipsis", {"type": "null"})


def value_schema(further_tags: dict[str, Schema]) -> Schema:
    """Any value at all: what `VALUE` refers to."""
    tagged = [_FLOAT, _INT, _COMPLEX, _SLICE, _ELLIPSIS, tag("$tuple", array_of(VALUE))]
    tags = {name: content for one in tagged for name, content in one["properties"].items()}
    tags |= {"$dict": array_of(array_of(VALUE, 2)), **further_tags}
    return {
        "items": VALUE,
        "properties": {**tags, ORDER: array_of(STRING)},
        "additionalProperties": VALUE,
        "propertyNames": {"anyOf": [{"pattern": "^([^$]|$)"}, {"enum": [*tags, ORDER]}]},
        "dependentSchemas": {name: {"maxProperties": 1} for name in tags},
    }


class Describer:
    def __init__(self, references: dict[type, Schema]) -> None:
        """`references` describes a reference to an object of each class."""
        self._references = references

    def record(self, record: RecordType, **overrides: Schema) -> Schema:
        properties = {k: overrides.get(k) or self.field(v) for k, v in record.fields.items()}
        return closed_object(properties, record.required)

    def field(self, declared: types.FieldType) -> Schema:
        match declared:
            case types.Singleton():
                return {"type": "null"} if declared.value is None else _ELLIPSIS
            case types.Boolean():
                return {"type": "boolean"}
            case types.Text():
                return STRING
            case types.Number():
                return _number(declared)
            case types.Choice():
                return {"enum": list(declared.choices)}
            case types.ArrayType():
                return tag("$array", STRING)
            case types.Slice():
                return _SLICE
            case Either():
                return {"anyOf": list(map(self.field, declared.members))}
            case Repeated():
                return _sequence(array_of(self.field(declared.item)))
            case Fixed():
                items = {"prefixItems": list(map(self.field, declared.items))}
                return _sequence(
                    {**array_of({}, len(declared.items)), **(items if declared.items else {})}
                )
            case Keyed():
                return self._dict(declared)
            case types.Reference():
                related = [
                    schema
                    for cls, schema in self._references.items()
                    if issubclass(cls, declared.target) or issubclass(declared.target, cls)
                ]
                return related[0] if len(related) == 1 else {"anyOf": related or [False]}
            case Unparsed() if declared.kind is not object:
                return {**VALUE, "type": "object" if declared.kind is dict else "array"}
        return VALUE

    def _dict(self, declared: Keyed) -> Schema:
        item = self.field(declared.item)
        pair = {**array_of({}, 2), "prefixItems": [self.field(declared.key), item]}
        plain = {"properties": {ORDER: array_of(STRING)}, "additionalProperties": item}
        return {"anyOf": [{"type": "object", **plain}, tag("$dict", array_of(pair))]}


def _number(declared: types.Number) -> Schema:
    bounds = {_BOUNDS[type(b)]: b.limit for b in declared.bounds if abs(b.limit) < float("inf")}
    plain = {"type": "integer" if declared.kind is int else "number", **bounds}
    if isinstance(declared, Whole):
        return plain
    tagged = {int: [_INT], float: [_FLOAT], complex: [_FLOAT, _COMPLEX]}[declared.kind]
    return {"anyOf": [plain, *tagged]}


def _sequence(array: Schema) -> Schema:
    return {"anyOf": [array, tag("$tuple", array)]}

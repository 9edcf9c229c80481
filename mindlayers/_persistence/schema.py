"""The JSON Schema of a model file, built from the types that loading checks records against."""

from mindlayers._core.op import OPS
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import Dim
from mindlayers._ir.program import Program
from mindlayers._module.module import Module
from mindlayers._module.registry import all_layer_types
from mindlayers._persistence.decoder import CALL_RECORD, PORTABLE_RECORD
from mindlayers._persistence.examples import EXAMPLES_RECORD
from mindlayers._persistence.programs import INPUT_RECORD, LAYER_STEP, OP_STEP, PROGRAM_RECORD
from mindlayers._persistence.settings import settings_type
from mindlayers.serialization.document import DOCUMENT, LAYER_RECORD, VERSION
from mindlayers.serialization.json_schema import (
    STRING,
    Describer,
    Schema,
    array_of,
    reference,
    tag,
    value_schema,
)
from mindlayers.serialization.tensors import TENSOR_RECORD
from mindlayers.serialization.values import TENSOR_TAGS

_CHECKSUM = {"type": "string", "pattern": "^[0-9a-f]{16}$"}
_WHOLE = {"type": "integer", "minimum": 0}


def json_schema() -> Schema:
    """Build the schema. It covers every layer type registered so far, at its current version."""
    describe = Describer(
        {
            Module: tag("$layer", STRING),
            Parameter: tag("$parameter", STRING),
            Tensor: {"anyOf": [tag("$tensor", STRING), tag("$constant", STRING)]},
            Dim: tag("$size", reference("size")),
            Program: tag("$program", reference("program")),
        }
    )
    document = describe.record(
        DOCUMENT,
        version={"const": VERSION},
        checksum=_CHECKSUM,
        layers=array_of(reference("layer")),
        examples=describe.record(EXAMPLES_RECORD),
        tensors=array_of(describe.record(TENSOR_RECORD, shape=array_of(_WHOLE))),
        weights={"type": "object", "additionalProperties": reference("weights")},
        weight_checksums={"type": "object", "additionalProperties": _CHECKSUM},
    )
    op_step = describe.record(OP_STEP, op={"enum": sorted(OPS)})
    definitions = {
        "layer": _layer(describe),
        "program": describe.record(
            PROGRAM_RECORD,
            inputs=array_of(describe.record(INPUT_RECORD)),
            steps=array_of({"anyOf": [op_step, describe.record(LAYER_STEP)]}),
        ),
        "size": {"type": ["integer", "string", "array"], "items": reference("size")},
        "weights": {
            "type": ["string", "number", "boolean", "array"],
            "items": reference("weights"),
        },
        "value": value_schema(
            {
                **dict.fromkeys(("$layer", *TENSOR_TAGS), STRING),
                "$size": reference("size"),
                "$program": reference("program"),
                "$value": _WHOLE,
            }
        ),
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A mindlayers model",
        **document,
        "$defs": definitions,
    }


def _layer(describe: Describer) -> Schema:
    portable = describe.record(PORTABLE_RECORD, calls=array_of(describe.record(CALL_RECORD)))
    by_type = [
        {
            "if": {
                "properties": {"type": {"const": name}, "version": {"const": cls._version}},
                "required": ["type"] if cls._version == 1 else ["type", "version"],
            },
            "then": {"properties": {"settings": describe.record(settings_type(cls))}},
        }
        for name, cls in sorted(all_layer_types().items())
    ]
    return {**describe.record(LAYER_RECORD, portable=portable), "allOf": by_type}

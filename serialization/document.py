"""The members of a file's top-level object."""

from collections.abc import Container
from contextlib import suppress
from typing import Any

from mindlayers._errors import FormatError, MindLayersError
from mindlayers.serialization import limits
from mindlayers.serialization.errors import ForeignFileError, located
from mindlayers.serialization.field_types import PLAIN_TYPES, Choice, show
from mindlayers.serialization.foreign import name_json, not_a_model
from mindlayers.serialization.records import RecordType, Unparsed, Whole
from mindlayers.serialization.tensors import TensorRecord

FORMAT = "mindlayers"
VERSION = 1
ENCODINGS = ("base64", "numbers", "sidecar")

DOCUMENT = RecordType(
    {
        "format": Choice([FORMAT]),
        "version": Whole(1),
        "checksum": PLAIN_TYPES[str],
        "sidecar": PLAIN_TYPES[str],
        "model": Unparsed(dict),
        "layers": Unparsed(list),
        "examples": Unparsed(dict),
        "extras": Unparsed(dict),
        "tensors": Unparsed(list),
        "weights": Unparsed(dict),
        "weight_checksums": Unparsed(dict),
    },
    required=("format", "version", "model"),
)
LAYER_RECORD = RecordType(
    {
        "id": PLAIN_TYPES[str],
        "type": PLAIN_TYPES[str],
        "version": Whole(1),
        "settings": Unparsed(dict),
        "metadata": Unparsed(dict),
        "portable": Unparsed(dict),
    },
    required=("id", "type"),
)
# What the layers above this package put in, and get back.
CONTENT = ("model", "layers", "examples", "extras")


def check_format(document: Any) -> None:
    """Check the format and its version. This comes first, as a newer file may fail other checks."""
    if type(document) is not dict or document.get("format") != FORMAT:
        raise not_a_model(name_json(document))
    version = document.get("version")
    if type(version) in (int, float) and version > VERSION:  # type: ignore[operator]
        raise ForeignFileError(
            f"expected format version {VERSION}, found version {version}: "
            "the file comes from a newer mindlayers, so upgrade to read it"
        )


def check_model(model: dict[str, Any], layers: Container[str], tensors: Container[str]) -> None:
    match list(model.items()):
        case [("$layer", str(name))] if name in layers:
            return
        case [("$tensor" | "$parameter" | "$constant", str(name))] if name in tensors:
            return
    raise FormatError(
        f'model: expected {{"$layer": id}} with an id that "layers" lists, found {show(model)}'
    )


def _place(table: str, index: int, json: Any, key: str) -> str:
    name = f" ({show(json[key])})" if type(json) is dict and key in json else ""
    return f"{table}[{index}]{name}"


def layer_table(records: list[Any]) -> dict[str, dict[str, Any]]:
    limits.check_limit(len(records), limits.LAYERS, "layers")
    table: dict[str, dict[str, Any]] = {}
    for index, json in enumerate(records):
        try:
            record = LAYER_RECORD.load(json)
            if table.setdefault(record["id"], record) is not record:
                raise FormatError("expected a unique id, found one already used")
        except MindLayersError as error:
            raise located(_place("layers", index, json, "id"), error) from None
    return table


def tensor_table(records: list[Any]) -> dict[str, TensorRecord]:
    limits.check_limit(len(records), limits.TENSORS, "tensors")
    table: dict[str, TensorRecord] = {}
    for index, json in enumerate(records):
        try:
            record = TensorRecord.from_json(json)
            if table.setdefault(record.name, record) is not record:
                raise FormatError("expected a unique name, found one already used")
        except MindLayersError as error:
            raise located(_place("tensors", index, json, "name"), error) from None
    for record in table.values():
        if record.scales is not None:
            scales = table.get(record.scales)
            found = scales and (scales.dtype, scales.stored, scales.shape)
            if not record.shape or found != ("float32", "float32", record.shape[:1]):
                raise FormatError(
                    f"tensor {record.name!r}: expected {record.scales!r} to be a float32 tensor "
                    "with one scale for each index of the first axis"
                )
    return table


def payload_lengths(header: Any) -> dict[str, int]:
    """The length of each payload, as a hint for the scanner. Faults are reported after parsing."""
    if type(header) is dict and type(header.get("tensors")) is list:
        with suppress(FormatError):
            return {n: r.base64_length for n, r in tensor_table(header["tensors"]).items()}
    return {}

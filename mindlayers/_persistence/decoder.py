"""Builds layers and tensors from a document's records. Types are looked up, never imported."""

from collections.abc import Callable
from functools import partial
from typing import Any

from mindlayers._backends import current_backend
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import TENSOR_CLASSES
from mindlayers._errors import FormatError, MindLayersError, MissingTypesError
from mindlayers._module.module import COMMON_SETTINGS, Module
from mindlayers._module.registry import LAYER_TYPES, define_built_in
from mindlayers._module.stand_in import StandIn, TracedCall
from mindlayers._module.walk import parts_of, walk
from mindlayers._persistence.extent import Extent
from mindlayers._persistence.portable import check_call
from mindlayers._persistence.programs import parse_size, parse_value, program_from_json
from mindlayers._persistence.settings import LAYER, PROGRAM, migrate, settings_type
from mindlayers._persistence.traced_settings import SETTING_CHECKSUMS, check_trace_fits
from mindlayers.serialization.compound_types import Either, Keyed
from mindlayers.serialization.errors import ForeignFileError, located
from mindlayers.serialization.field_types import ANYTHING, show
from mindlayers.serialization.fields import field_type
from mindlayers.serialization.reader import Document
from mindlayers.serialization.records import RecordType, Unparsed
from mindlayers.serialization.values import TENSOR_TAGS, Resolvers, decode, find_tags

PORTABLE_RECORD = RecordType(
    {
        "parts": Keyed(field_type(str), Either([LAYER, field_type(Parameter)])),
        "calls": Unparsed(list),
        SETTING_CHECKSUMS: field_type(dict[str, str]),
    },
    required=("parts", "calls"),
)
CALL_RECORD = RecordType(
    {"arguments": Unparsed(dict), "inference": PROGRAM, "training": PROGRAM},
    required=("arguments", "inference"),
)


def build(document: Document, sections: dict[str, Any]) -> dict[str, Any]:
    """Build the object for each section's JSON, making only the layers and tensors in use."""
    records, tags = reachable(document, list(sections.values()))
    define_built_in({record["type"] for record in records})
    for record in records:
        if "portable" in record and record["type"] not in LAYER_TYPES:
            try:
                check_trace_fits(document, record)
            except MindLayersError as error:
                raise located(_place(record), error) from None
    _check_types(records)
    parts = _Parts(document, _read(document, tags))
    resolvers = parts.resolvers()
    extent = Extent()
    for record in records:
        try:
            layer = parts.layers[record["id"]] = _build_layer(record, resolvers)
            extent.add(layer)
        except MindLayersError as error:
            raise located(_place(record), error) from None
        except MemoryError:
            raise
        except Exception as error:  # from a layer's own checks or migrations
            raise FormatError(f"{_place(record)}: {type(error).__name__}: {error}") from error
    return {name: _decode(name, json, resolvers) for name, json in sections.items()}


class _Parts:
    """Finds the layer or tensor that each reference in a document names."""

    def __init__(self, document: Document, arrays: dict[str, Any]) -> None:
        self.layers: dict[str, Module] = {}
        self._document = document
        self._arrays = arrays
        self._tensors: dict[str, tuple[str, Any]] = {}

    def resolvers(self) -> Resolvers:
        """The function that resolves each tag.

        Storing these on `self` would make a cycle, which would keep the file's data in memory.
        """
        plain: dict[str, Callable[[Any], Any]] = {
            "$layer": self._layer,
            "$size": parse_size,
            **{tag: partial(self._tensor, tag) for tag in TENSOR_TAGS},
        }
        return plain | {"$program": partial(program_from_json, resolvers=plain)}

    def _layer(self, name: Any) -> Module:
        if type(name) is not str or name not in self.layers:
            raise FormatError(f"expected the id of an earlier layer, found {show(name)}")
        return self.layers[name]

    def _tensor(self, tag: str, name: Any) -> Any:
        if type(name) is not str or name not in self._document.tensors:
            raise FormatError(f'expected a name that "tensors" lists, found {show(name)}')
        if name not in self._tensors:
            self._tensors[name] = tag, self._wrap(tag, name)
        first_tag, tensor = self._tensors[name]
        if tag != first_tag:
            raise FormatError(f"expected {name!r} to be a {first_tag} throughout, found a {tag}")
        return tensor

    def _wrap(self, tag: str, name: str) -> Any:
        record, array = self._document.tensors[name], self._arrays.pop(name)
        if tag == "$array":
            array = array.copy()  # a field keeps a read-only array only if it owns its memory
            array.flags.writeable = False
            return array
        return TENSOR_CLASSES[tag]._from_record(record, array)


def _decode(place: str, json: Any, resolvers: Resolvers) -> Any:
    try:
        return decode(json, resolvers)
    except MindLayersError as error:
        raise located(place, error) from None


def _build_layer(record: dict[str, Any], resolvers: Resolvers) -> Module:
    settings = {k: _decode(k, json, resolvers) for k, json in record.get("settings", {}).items()}
    metadata = _metadata(record["metadata"], resolvers) if "metadata" in record else {}
    cls = LAYER_TYPES.get(record["type"])
    if cls is None:
        return StandIn._layer_class._restore(_stand_in(record, settings, resolvers), metadata)
    settings = migrate(cls, record.get("version", 1), settings)
    layer = cls._restore(settings_type(cls).load(settings), metadata)
    _check_parts(layer)
    return layer


def _metadata(json: Any, resolvers: Resolvers) -> dict[Any, Any]:
    """Decode metadata and check it as saving does, so that what loads can be saved again."""
    try:
        metadata = ANYTHING.coerce(decode(json, resolvers))
    except MindLayersError as error:
        raise located("metadata", error) from None
    if type(metadata) is not dict:
        raise FormatError(f"metadata: expected a dict, found {show(metadata)}")
    return metadata


def _stand_in(
    record: dict[str, Any], settings: dict[str, Any], resolvers: Resolvers
) -> dict[str, Any]:
    """The fields of the `PortableLayer` that runs a record of an unknown type."""
    try:
        json = decode(record["portable"], {**resolvers, "$value": parse_value})
        portable = PORTABLE_RECORD.load(json)
        calls = [CALL_RECORD.load(call) for call in portable["calls"]]
        checked = tuple(TracedCall(**{"training": call["inference"], **call}) for call in calls)
        for call in checked:
            check_call(call)
    except MindLayersError as error:
        raise located("portable", error) from None
    common = {key: settings.pop(key) for key in COMMON_SETTINGS if key in settings}
    types = settings_type(StandIn._layer_class).fields
    return {
        **RecordType({key: types[key] for key in COMMON_SETTINGS}, ()).load(common),
        "saved_type": record["type"],
        "saved_version": record.get("version", 1),
        "settings": settings,
        "parts": portable["parts"],
        "calls": checked,
    }


def _place(record: dict[str, Any]) -> str:
    return f"layer {show(record['id'])} ({show(record['type'])[1:-1]})"


def reachable(
    document: Document, roots: list[Any]
) -> tuple[list[dict[str, Any]], dict[str, list[Any]]]:
    """The layer records that `roots` use, in order, and the names of their tensors by tag."""
    tags: dict[str, list[Any]] = {tag: [] for tag in ("$layer", *TENSOR_TAGS)}
    find_tags(roots, tags)
    wanted: set[str] = set()
    while tags["$layer"]:
        name = tags["$layer"].pop()
        if type(name) is str and name in document.layers and name not in wanted:
            wanted.add(name)
            find_tags(document.layers[name], tags)
    return [record for name, record in document.layers.items() if name in wanted], tags


def _check_types(records: list[dict[str, Any]]) -> None:
    missing = sorted({r["type"] for r in records if "portable" not in r} - LAYER_TYPES.keys())
    if not missing:
        return
    remedies = []
    if any("." in name for name in missing):
        remedies.append("import the code that defines them, or save the model with portable=True")
    if not (all_custom := all("." in name for name in missing)):
        remedies.append("a type without a dot is misspelt, or needs a newer mindlayers")
    raise (MissingTypesError if all_custom else ForeignFileError)(
        f"expected known layer types, found {', '.join(map(show, missing))}; {'; '.join(remedies)}"
    )


def _read(document: Document, tags: dict[str, list[Any]]) -> dict[str, Any]:
    def named(*chosen: str) -> list[str]:
        used = {name for tag in chosen for name in tags[tag] if type(name) is str}
        return [name for name in document.tensors if name in used]

    backend, parameters = current_backend(), set(named("$parameter"))
    if backend.shares_host_memory:
        return document.read(named(*TENSOR_TAGS), None, parameters)
    weights = document.read(named("$parameter", "$tensor"), backend.adopt_weights, parameters)
    return {**weights, **document.read(named("$constant", "$array"))}


def _check_parts(layer: Module) -> None:
    """Refuse a graph whose program uses a part that it does not own, and so would not train."""
    for name in layer._program_fields:
        used = set(map(id, parts_of(getattr(layer, name))))
        strangers = used - set(map(id, layer._members.values()))
        if strangers and strangers - {id(part) for _, part in walk(layer)}:
            raise FormatError(f"{name}: expected it to use only the graph's parts, found another")

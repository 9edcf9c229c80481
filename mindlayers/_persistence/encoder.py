"""Turns layers and tensors into the records and payloads of a document."""

from collections import deque
from typing import Any

import numpy as np

from mindlayers._compact import Compact
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array, dtype_of
from mindlayers._errors import FormatError, InputError, SettingError, TraceError
from mindlayers._ir.dims import Dim
from mindlayers._ir.program import Program, Value
from mindlayers._module.module import Module
from mindlayers._module.registry import displacing_class, is_built_in
from mindlayers._module.stand_in import StandIn, TracedCall
from mindlayers._module.unsaved import unsaved_dependency
from mindlayers._module.walk import walk
from mindlayers._persistence.extent import Extent
from mindlayers._persistence.programs import program_to_json, size_to_json
from mindlayers._persistence.settings import settings_type
from mindlayers._tree import named_leaves
from mindlayers.serialization import limits
from mindlayers.serialization.checksums import canonical_json
from mindlayers.serialization.errors import located
from mindlayers.serialization.field_types import ANYTHING, FieldType
from mindlayers.serialization.names import Names
from mindlayers.serialization.tensors import TensorRecord
from mindlayers.serialization.values import encode

ROOT_ID = "(model)"
_UNSAVABLE = SettingError, InputError, TraceError, FormatError


class Encoder:
    """Collects a document's records and tensors.

    Their names depend only on the model's structure, so equal models give equal files.
    """

    def __init__(self, calls: dict[int, list[TracedCall]] | None = None) -> None:
        """`calls` holds the traces of custom layers by `id`, if the file is to be portable."""
        self.tensors: list[tuple[TensorRecord, Array]] = []
        self.tensor_names = Names()
        self._layer_names = Names()
        self._calls = calls
        self._known: dict[int, tuple[Any, dict[str, str]]] = {}  # each object, and its reference
        self._waiting: deque[Module] = deque()
        self._place = ""  # the name to give a tensor or layer that has none yet
        self._mentioned: list[Module] = []

    def name_of(self, part: Any) -> str:
        return next(iter(self._known[id(part)][1].values()))

    def model(self, model: Module | Tensor) -> Any:
        if isinstance(model, Tensor):
            return self._introduce(model, "tensor")
        for path, part in walk(model):
            self._introduce(part, path or ROOT_ID)
        return self._known[id(model)][1]

    def section(self, name: str, value: Any) -> Any:
        """Encode a value that is stored beside the model. It may refer to the model's parts."""
        self._place = name
        try:
            for path, leaf in named_leaves(value, name):
                if isinstance(leaf, Module):
                    for inner, part in walk(leaf):
                        self._introduce(part, f"{path}.{inner}" if inner else path)
                elif isinstance(leaf, Tensor | np.ndarray):
                    self._introduce(leaf, path)
            return encode(value, ANYTHING, self._refer)
        except _UNSAVABLE as error:
            raise located(f"{name} cannot be saved", error) from None

    def layers(self) -> list[dict[str, Any]]:
        """The record of every layer met so far, each after those that it refers to."""
        records: dict[int, tuple[Module, dict[str, Any], list[Module]]] = {}
        while self._waiting:
            layer = self._waiting.popleft()
            self._mentioned = []
            records[id(layer)] = layer, self._record(layer), self._mentioned
        limits.check_limit(len(records), limits.LAYERS, "layers")
        ordered = []
        extent = Extent()
        entered: dict[int, bool] = {}  # for each layer reached, whether its record is placed
        pending = [(layer, False) for layer, _, _ in reversed(records.values())]
        while pending:
            layer, leaving = pending.pop()
            _, record, mentioned = records[id(layer)]
            if leaving:
                entered[id(layer)] = True
                extent.add(layer)
                ordered.append(record)
            elif id(layer) not in entered:
                entered[id(layer)] = False
                pending.append((layer, True))
                pending.extend((part, False) for part in reversed(mentioned))
            elif not entered[id(layer)]:
                raise FormatError(f"layer {record['id']!r} cannot be saved: it refers to itself")
        return ordered

    def _introduce(self, part: Any, wanted: str) -> dict[str, str]:
        if known := self._known.get(id(part)):
            return known[1]
        if isinstance(part, Module):
            reference = {"$layer": self._layer_names.take(wanted)}
            self._waiting.append(part)
        else:
            name = self.tensor_names.take(wanted)
            if isinstance(part, Tensor):
                array, record, tag = part._held(), part._record(name), part._tag
            else:
                array, record, tag = part, TensorRecord(name, dtype_of(part), part.shape), "$array"
            limits.check_shape(array.shape)
            self.tensors.append((record, array))
            if type(array) is Compact and array.scales is not None:
                record.quantized, record.compact = "int8", True
                record.scales = self.tensor_names.take(f"{name}:scales")
                scales = TensorRecord(record.scales, "float32", array.scales.shape)
                self.tensors.append((scales, array.scales))
            reference = {tag: name}
        self._known[id(part)] = part, reference
        return reference

    def _refer(self, value: Any) -> Any:
        if isinstance(value, Module):
            self._mentioned.append(value)
        if known := self._known.get(id(value)):
            return known[1]
        if isinstance(value, Module | Tensor | np.ndarray):
            return self._introduce(value, self._place)
        if type(value) is Value:
            return {"$value": value.index}
        if type(value) is Dim:
            return {"$size": size_to_json(value, self._refer)}
        if type(value) is Program:
            return {"$program": program_to_json(value, self._refer)}
        raise ANYTHING.mismatch(value)

    def _record(self, layer: Module) -> dict[str, Any]:
        name = self.name_of(layer)
        prefix = "" if name == ROOT_ID else f"{name}."
        key = ""
        try:
            type_name, version, values, types = _declaration(layer)
            if reason := unsaved_dependency(layer):
                raise FormatError(reason)
            settings = {}
            for key, value in values.items():
                self._place = prefix + ("constant" if type(value) is Program else key)
                settings[key] = self._setting(value, types.get(key, ANYTHING))
            record = {"id": name, "type": type_name, "version": version, "settings": settings}
            if layer._metadata:
                self._place = prefix + (key := "metadata")
                record[key] = self._setting(layer._metadata, ANYTHING)
            self._place = prefix + (key := "portable")
            if isinstance(layer, StandIn):
                record[key] = self._portable(layer, list(layer.calls))
            elif self._calls is not None and not is_built_in(type(layer)):
                record[key] = self._portable(layer, self._calls.get(id(layer), []))
        except _UNSAVABLE as error:
            place = f"{layer._describe()} at {name!r}" if prefix else layer._describe()
            raise located(f"{place} cannot be saved" + (f": {key}" if key else ""), error) from None
        return record

    def _setting(self, value: Any, declared: FieldType) -> Any:
        # A field is frozen, but a list or dict in it may have been changed since it was checked.
        if isinstance(value, list | dict | tuple):
            value = declared.coerce(value)
        return encode(value, declared, self._refer)

    def _portable(self, layer: Module, calls: list[TracedCall]) -> dict[str, Any]:
        records = []
        for call in calls:
            record = {k: encode(v, ANYTHING, self._refer) for k, v in call._asdict().items()}
            if canonical_json(record["training"]) == canonical_json(record["inference"]):
                del record["training"]
            records.append(record)
        return {"parts": encode(layer._members, ANYTHING, self._refer), "calls": records}


def _declaration(layer: Module) -> tuple[str, int, dict[str, Any], dict[str, FieldType]]:
    """A layer's type and version, and its settings with their types."""
    values = layer._saved_settings()
    if isinstance(layer, StandIn):
        return layer.saved_type, layer.saved_version, values, {}
    cls = type(layer)
    if cls._type is None:
        raise FormatError(
            "expected its class to have a type name, found none; declare it as "
            f'class {cls.__name__}({cls.__bases__[0].__name__}, type="myproject.{cls.__name__}")'
        )
    if (other := displacing_class(cls)) is not None:
        raise FormatError(
            f"its type {cls._type!r} now loads as another class, {other.__qualname__} in "
            f"{other.__module__}, whose code differs. Give each class a type of its own. If you "
            "have edited the class, build a new layer from it and pass in this one's weights"
        )
    return cls._type, cls._version, values, settings_type(cls).fields

"""Describes a layer class's fields as a record type, and migrates records of older versions."""

from typing import Any
from weakref import WeakKeyDictionary

from mindlayers._errors import FormatError
from mindlayers._ir.program import Program
from mindlayers._module.module import Module
from mindlayers._module.registry import is_built_in
from mindlayers.serialization.errors import ForeignFileError
from mindlayers.serialization.field_types import Reference
from mindlayers.serialization.records import RecordType

PROGRAM = Reference(Program)
LAYER = Reference(Module)
LAYER.description = "a Layer"  # Messages use the name that users know.
_record_types: WeakKeyDictionary[type[Module], RecordType] = WeakKeyDictionary()


def settings_type(cls: type[Module]) -> RecordType:
    found = _record_types.get(cls)
    if found is None:
        fields = {name: field.type for name, field in cls._fields.items()}
        fields |= dict.fromkeys(cls._program_fields, PROGRAM)
        required = [name for name, field in cls._fields.items() if field.required]
        found = _record_types[cls] = RecordType(fields, required)
    return found


def migrate(cls: type[Module], version: int, settings: dict[str, Any]) -> dict[str, Any]:
    if version > cls._version:
        source = "mindlayers" if is_built_in(cls) else f"the code that defines {cls.__name__}"
        raise ForeignFileError(
            f"expected record version {cls._version} or older, found version {version}: "
            f"the file is newer than this program, so upgrade {source}"
        )
    for step in range(version, cls._version):
        if step not in cls._migrations:
            raise FormatError(
                f"expected record version {cls._version}, found version {version}, "
                f"and {cls.__name__} declares no migration from version {step}"
            )
        settings = cls._migrations[step](settings)
    return settings

"""Records: JSON objects with known keys and a type for each."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from mindlayers._errors import FormatError, SettingError
from mindlayers.serialization.field_types import FieldType, Number, show
from mindlayers.serialization.fields import Min
from mindlayers.serialization.values import by_content

if TYPE_CHECKING:
    from marshmallow import Schema


class Unparsed(FieldType):
    """A JSON object or array whose content a later step checks."""

    def __init__(self, kind: type) -> None:
        self.kind = kind
        self.accepts = (kind,)
        self.description = "an object" if kind is dict else "a list" if kind is list else "a value"

    def coerce(self, value: Any) -> Any:
        if not isinstance(value, self.kind):
            raise self.mismatch(value)
        return value


class Whole(Number):
    """An integer in JSON, where 3.0 and 3 are the same number."""

    def __init__(self, least: int) -> None:
        super().__init__(int, [Min(least)])

    def coerce(self, value: Any) -> Any:
        return super().coerce(by_content(value) if type(value) is float else value)


class RecordType:
    def __init__(self, fields: Mapping[str, FieldType], required: Iterable[str]) -> None:
        self.fields = dict(fields)
        self.required = frozenset(required)

    @cached_property
    def schema(self) -> "Schema":
        from mindlayers.serialization.schemas import strict_schema

        return strict_schema(self.fields, self.required)

    def load(self, record: Any) -> dict[str, Any]:
        """The record's values in normal form, or a `FormatError` that lists all its faults."""
        # Importing marshmallow takes longer than loading most models, so the schema is asked
        # only about records that its own field types do not accept outright.
        accepted = self.accept(record)
        if accepted is not None:
            return accepted
        if type(record) is not dict:
            raise FormatError(f"expected an object, found {show(record)}")
        from mindlayers.serialization.schemas import load_record

        return load_record(self.schema, record)

    def accept(self, record: Any) -> dict[str, Any] | None:
        if type(record) is not dict or not record.keys() >= self.required:
            return None
        fields = self.fields
        try:
            return {key: fields[key].coerce(value) for key, value in record.items()}
        except (KeyError, SettingError):
            return None

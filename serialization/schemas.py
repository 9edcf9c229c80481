"""Strict marshmallow schemas. Its stock fields would read "no" as False and 3.9 as 3."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from marshmallow import RAISE, Schema, ValidationError
from marshmallow.fields import Field

from mindlayers._errors import FormatError, SettingError
from mindlayers.serialization.field_types import FieldType, show

_FAULTS_SHOWN = 5


class StrictField(Field[Any]):
    def __init__(self, declared: FieldType, key: str, required: bool) -> None:
        try:
            declared.coerce(None)
            refusal_of_none = ""
        except SettingError as error:
            refusal_of_none = str(error)
        super().__init__(
            data_key=key,
            attribute=key,
            required=required,
            allow_none=not refusal_of_none,
            error_messages={
                "required": _literal(f"expected {declared.description}, found nothing"),
                "null": _literal(refusal_of_none),
            },
        )
        self.declared = declared

    def _deserialize(self, value: Any, attr: str | None, data: Any, **kwargs: Any) -> Any:
        try:
            return self.declared.coerce(value)
        except SettingError as error:
            raise ValidationError(str(error)) from None


def _literal(message: str) -> str:
    """Escape braces, because marshmallow passes its messages through `str.format`."""
    return message.replace("{", "{{").replace("}", "}}")


def strict_schema(fields: Mapping[str, FieldType], required: Collection[str]) -> Schema:
    # The names become a class's attributes, where a field called "Meta" would be overwritten.
    strict: dict[str, Any] = {
        f"field_{key}": StrictField(declared, key, key in required)
        for key, declared in fields.items()
    }
    return Schema.from_dict(strict)(unknown=RAISE)


def load_record(schema: Schema, record: dict[Any, Any]) -> dict[str, Any]:
    try:
        loaded: dict[str, Any] = schema.load(record)
    except ValidationError as error:
        messages = error.messages_dict
        known = [str(field.data_key) for field in schema.fields.values()]
        keys = sorted(messages, key=lambda key: (key in known, show(key)))
        faults = [
            f"{key}: {messages[key][0]}" if key in known else _unknown(key, known)
            for key in keys[:_FAULTS_SHOWN]
        ]
        if len(keys) > _FAULTS_SHOWN:
            faults.append(f"and {len(keys) - _FAULTS_SHOWN} more")
        raise FormatError("; ".join(faults)) from None
    return loaded


def _unknown(key: object, known: list[str]) -> str:
    if isinstance(key, str) and (close := get_close_matches(key[:100], known, n=1)):
        return f"unknown key {show(key)} (did you mean {close[0]!r}?)"
    return f"unknown key {show(key)} (expected {', '.join(known) or 'none'})"

"""The types of settings that are made of other types: containers and unions."""

from collections.abc import Mapping, Sequence
from typing import Any

from mindlayers._errors import SettingError
from mindlayers.serialization.field_types import ANYTHING, FieldType, coerce_key, show


def _coerce_item(item_type: FieldType, item: object, key: object) -> Any:
    try:
        return item_type.coerce(item)
    except SettingError as error:
        raise SettingError(f"{error} in item {show(key)}") from None


class Repeated(FieldType):
    """A list, or a tuple of any length."""

    accepts = (list, tuple)

    def __init__(self, kind: type, item: FieldType) -> None:
        self.kind = kind
        self.item = item
        self.description = f"a {kind.__name__}"
        self.may_refer = item.may_refer

    def coerce(self, value: Any) -> Any:
        if not isinstance(value, list | tuple):
            raise self.mismatch(value)
        return self.kind([_coerce_item(self.item, item, at) for at, item in enumerate(value)])


class Fixed(FieldType):
    """A tuple with a type for each position."""

    accepts = (list, tuple)

    def __init__(self, items: Sequence[FieldType]) -> None:
        self.items = tuple(items)
        self.description = f"a tuple of {len(items)} items"
        self.may_refer = any(item.may_refer for item in items)

    def coerce(self, value: Any) -> tuple[Any, ...]:
        if not isinstance(value, list | tuple) or len(value) != len(self.items):
            raise self.mismatch(value)
        return tuple(map(_coerce_item, self.items, value, range(len(value))))


class Keyed(FieldType):
    description = "a dict"
    accepts = (Mapping,)

    def __init__(self, key: FieldType, item: FieldType) -> None:
        self.key = key
        self.item = item
        self.may_refer = item.may_refer

    def coerce(self, value: Any) -> dict[Any, Any]:
        if not isinstance(value, Mapping):
            raise self.mismatch(value)
        return {
            coerce_key(self.key, key): _coerce_item(self.item, item, key)
            for key, item in value.items()
        }


class Either(FieldType):
    """A union. A value is not converted if any member accepts it as it is."""

    def __init__(self, members: Sequence[FieldType]) -> None:
        self.members = tuple(members)
        self.description = " or ".join(dict.fromkeys(member.description for member in members))
        self.accepts = tuple(cls for member in members for cls in member.accepts)
        self.may_refer = any(member.may_refer for member in members)
        self._by_class: dict[type, list[FieldType]] = {}

    def candidates(self, cls: type) -> list[FieldType]:
        """The members that may take a value of this class."""
        found = self._by_class.get(cls)
        if found is None:
            found = self._by_class[cls] = [m for m in self.members if issubclass(cls, m.accepts)]
        return found

    def coerce(self, value: Any) -> Any:
        candidates = self.candidates(type(value))
        if len(candidates) == 1 and isinstance(value, list | tuple | dict):
            return candidates[0].coerce(value)  # its error points inside the container
        results = []
        for member in candidates:
            try:
                result = member.coerce(value)
            except SettingError:
                continue
            if len(candidates) == 1 or _same_types(result, ANYTHING.coerce(value)):
                return result
            results.append(result)
        if not results:
            raise self.mismatch(value)
        return results[0]


def _same_types(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, dict):
        return _same_types(list(first.items()), list(second.items()))
    return not isinstance(first, list | tuple) or all(map(_same_types, first, second))

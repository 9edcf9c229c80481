"""The base class of trainers, optimisers and schedules, which checks and saves their settings."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, TypeAlias, dataclass_transform

from mindlayers._core.tensor import Tensor
from mindlayers._errors import FormatError, SettingError
from mindlayers._module.compare import first_difference
from mindlayers._module.fields import (
    ArgumentError,
    Field,
    bind_arguments,
    declared_fields,
    defining_names,
    signature_of,
)
from mindlayers._module.registry import is_built_in
from mindlayers._tree import leaves, map_leaves
from mindlayers.serialization.fields import Above, Max, Min, Referenced, field_type

Record: TypeAlias = dict[str, Any]
Rate: TypeAlias = Annotated[float, Min(0)]
Positive: TypeAlias = Annotated[float, Above(0)]
Fraction: TypeAlias = Annotated[float, Min(0), Max(1)]

_TYPES: dict[str, type[Configured]] = {}


@dataclass_transform(eq_default=False)
class Configured(Referenced):
    """Annotated fields are settings, checked whenever they are assigned.

    `_saved` gives the types of the state that a checkpoint also holds; `steps` is kept in `_steps`.
    """

    _fields: ClassVar[dict[str, Field]] = {}
    _saved: ClassVar[dict[str, Any]] = {}
    _type: ClassVar[str | None] = None

    def __init_subclass__(cls, type: str | None = None) -> None:
        own = declared_fields(cls)
        if not is_built_in(cls):
            local_names = defining_names()
            for field in own:
                field.resolve_early(local_names)
            if type is not None and "." not in type:
                raise SettingError(
                    f"{cls.__name__}: expected a dotted type such as 'myproject.{cls.__name__}', "
                    f"found {type!r}"
                )
        cls._fields = {**cls._fields, **{field.name: field for field in own}}
        cls._type = type
        cls.__signature__ = signature_of(cls._fields)  # type: ignore[attr-defined]
        if type is not None:
            _TYPES[type] = cls

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        earlier = set(self.__dict__)
        with self._naming_errors():
            given = bind_arguments(self._fields, args, kwargs)
            for name, field in self._fields.items():
                if field.required and name not in given:
                    raise ArgumentError(f"expected a value for {name}")
                value = given[name] if name in given else field.default_value()
                self.__dict__[name] = self._checked(name, value)
            self._validate()
        self._start()
        self._known = {*self.__dict__.keys() - earlier, "_known"}  # others are a subclass's own

    def _validate(self) -> None:
        """Check the settings against one another."""

    def _start(self) -> None:
        """Make the state of a run that has not begun."""

    def _checked(self, name: str, value: Any) -> Any:
        try:
            value = self._fields[name].type.coerce(value)
            if any(isinstance(leaf, float) and not math.isfinite(leaf) for leaf in leaves(value)):
                raise SettingError(f"expected a finite number, found {value}")
        except SettingError as error:
            raise SettingError(f"{name}: {error}") from None
        return value

    @contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except SettingError as error:
            error._layer = error._layer or type(self).__name__
            raise

    def _assign(self, name: str, value: Any) -> None:
        with self._naming_errors():
            if name not in self._fields:
                raise ArgumentError(
                    f"unknown setting {name!r}: expected one of {', '.join(self._fields)}"
                )
            earlier = self.__dict__[name]
            self.__dict__[name] = self._checked(name, value)
            try:
                self._validate()
            except SettingError:
                self.__dict__[name] = earlier
                raise

    if not TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None:
            if name.startswith("_"):
                self.__dict__[name] = value
            else:
                self._assign(name, value)

    def __repr__(self) -> str:
        shown = (
            f"{name}={getattr(self, name)!r}"
            for name, field in self._fields.items()
            if field.required or getattr(self, name) != field.default_value()
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self)._from_record, (self._record(),)

    def _state(self) -> Record:
        return {name: getattr(self, f"_{name}") for name in self._saved}

    def _set_state(self, state: Record) -> None:
        self.__dict__.update({f"_{name}": value for name, value in state.items()})

    def _record(self) -> Record:
        """The object as dicts and lists for a checkpoint. Layers and tensors stay as they are."""
        if self._type is None:
            name = type(self).__name__
            raise FormatError(
                f"{name} cannot be saved without a type: "
                f"write class {name}(..., type='myproject.{name}')"
            )
        self._refuse_unsaved_state()
        record: Record = {"type": self._type, "settings": {}, "parts": {}, "state": self._state()}
        for name in self._fields:
            value = getattr(self, name)
            if any(isinstance(leaf, Configured) for leaf in leaves(value)):
                record["parts"][name] = map_leaves(Configured._record, value)
            elif emptied(value) is not value:
                record["settings"][name] = {}  # a file's dicts cannot have tensors as keys
                record.setdefault("by_tensor", {})[name] = list(value.items())
            else:
                record["settings"][name] = value
        return record

    def _refuse_unsaved_state(self) -> None:
        """Refuse a subclass's private attribute that its constructor would not make again."""
        if own := sorted(self.__dict__.keys() - self._known):
            twin = type(self)(**{name: emptied(getattr(self, name)) for name in self._fields})
            for name in own:
                if name not in twin.__dict__ or _differ(self.__dict__[name], twin.__dict__[name]):
                    raise FormatError(
                        f"{type(self).__name__}.{name} would be lost, as only fields are saved: "
                        f"declare it as a typed field named {name.lstrip('_')}. For a value per "
                        "weight, use a dict[Tensor, Tensor]"
                    )

    def _become(self, other: Self) -> None:
        """Copy the state of `other` into this object and its parts, which the user may hold."""
        for name, value in vars(other).items():
            if name not in self._fields:
                self.__dict__[name] = value
                continue
            mine, theirs = list(leaves(self.__dict__[name])), list(leaves(value))
            alike = list(map(type, mine)) == list(map(type, theirs))
            if alike and mine and isinstance(mine[0], Configured):
                for part, source in zip(mine, theirs):
                    part._become(source)
            else:
                self.__dict__[name] = value

    @classmethod
    def _from_record(cls, record: Any, place: str = "record", given: Record | None = None) -> Self:
        """Rebuild from `_record`'s data, which may come from any file."""
        record = {"by_tensor": {}, **record} if isinstance(record, dict) else record
        found = checked_record(record, _RECORD, place)
        kind = _TYPES.get(found["type"])
        if kind is None or not issubclass(kind, cls):
            known = ", ".join(name for name, one in _TYPES.items() if issubclass(one, cls))
            raise FormatError(
                f"{place}.type: expected one of {known}, found {found['type']!r:.80}; "
                "import the code that defines a type of your own before loading"
            )
        for name, part in found["parts"].items():
            if name not in kind._fields:
                raise FormatError(f"{place}.parts: {kind.__name__} has no setting {name!r:.80}")
            found["settings"][name] = _part_from_record(part, f"{place}.parts.{name}")
        state = checked_record(found["state"], kind._saved, f"{place}.state")
        try:
            built = kind(**{**found["settings"], **(given or {})})
            for name, pairs in found["by_tensor"].items():
                if name not in kind._fields or getattr(built, name) != {}:
                    raise SettingError(f"by_tensor: expected an empty dict as {name!r:.80}")
                getattr(built, name).update(pairs)
            built._set_state(state)
        except SettingError as error:
            raise FormatError(f"{place}: {error}") from None
        return built


_RECORD = {
    "type": str,
    "settings": dict[str, Any],
    "parts": dict[str, Any],
    "by_tensor": dict[str, list[tuple[Tensor, Any]]],
    "state": Any,
}


def emptied(value: Any) -> Any:
    """A setting as a constructor takes it, which is without entries that have tensors as keys."""
    return {} if isinstance(value, dict) and any(isinstance(k, Tensor) for k in value) else value


def _differ(first: Any, second: Any) -> bool:
    return first is not second and first_difference(first, second) is not None


def _part_from_record(part: Any, place: str) -> Any:
    if isinstance(part, list | tuple):
        return [Configured._from_record(one, f"{place}.{i}") for i, one in enumerate(part)]
    return Configured._from_record(part, place)


def checked_record(record: Any, annotations: dict[str, Any], place: str) -> Record:
    """`record`, if it has just these keys and types."""
    if not isinstance(record, dict) or record.keys() != annotations.keys():
        found = f"{list(record)!r:.200}" if isinstance(record, dict) else type(record).__name__
        raise FormatError(f"{place}: expected the keys {list(annotations)}, found {found}")
    checked = {}
    for name, annotation in annotations.items():
        try:
            checked[name] = field_type(annotation).coerce(record[name])
        except SettingError as error:
            raise FormatError(f"{place}.{name}: {error}") from None
    return checked

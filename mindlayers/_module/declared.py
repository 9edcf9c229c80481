"""Turns a class body of typed fields into a constructor, a repr and a set of owned parts."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self, dataclass_transform

from mindlayers._context import scope
from mindlayers._core import habits, random
from mindlayers._core.parameter import Parameter, refuse_lookalike
from mindlayers._core.refcount import Counted
from mindlayers._core.sharing import unborrowed
from mindlayers._core.tensor import Tensor, as_tensor
from mindlayers._dtypes import precision_name
from mindlayers._errors import InputError, MindLayersError, SettingError
from mindlayers._module import ownership
from mindlayers._module import precision as precisions
from mindlayers._module.attributes import (
    BOOKKEEPING,
    CONSTRUCTED,
    SET_OUTSIDE,
    extra_attributes,
    own_state,
)
from mindlayers._module.class_checks import RESERVED, check_class, is_reserved
from mindlayers._module.fields import (
    ArgumentError,
    ChildRule,
    Field,
    ParameterRule,
    bind_arguments,
    declared_fields,
    inherited_fields,
    signature_of,
)
from mindlayers._module.frozen import FrozenError, frozen, thawed
from mindlayers._module.module import Migration, Module
from mindlayers._module.nesting import note_depth
from mindlayers._module.registry import is_built_in, register
from mindlayers._module.walk import check_distinct_names
from mindlayers._tree import leaves, map_leaves, named_leaves

_UNBUILT = "an __init__ must pass the fields to super().__init__(), and @dataclass is not needed"


class _ConstructorSignature:
    """Makes `help` and `inspect.signature` show a class's fields as its arguments."""

    def __get__(self, instance: object, owner: type[Declared]) -> inspect.Signature | None:
        own_constructor = owner.__init__ is not Declared.__init__
        return None if instance is not None or own_constructor else signature_of(owner._fields)


@dataclass_transform(eq_default=False, frozen_default=True)
class Declared(Module):
    """Builds a layer from its fields, and keeps them from changing afterwards."""

    __signature__ = _ConstructorSignature()

    def __init_subclass__(
        cls,
        type: str | None = None,
        version: int = 1,
        migrations: Mapping[int, Migration] | None = None,
        **options: Any,
    ) -> None:
        super().__init_subclass__(**options)
        own = declared_fields(cls)
        if not is_built_in(cls):
            check_class(cls, own, _layer_base(cls))
        cls._fields = inherited_fields(cls) | {field.name: field for field in own}
        if isinstance(version, bool) or not isinstance(version, int) or version < 1:
            raise SettingError(f"{cls.__name__}: expected a version from 1, found {version!r}")
        cls._type, cls._version, cls._migrations = type, version, dict(migrations or {})
        cls._is_custom = not is_built_in(cls)
        if type is not None:
            register(cls, type)

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        try:
            given = bind_arguments(self._fields, args, kwargs)
            chosen = given.get("precision", self._fields["precision"].default)
            given["precision"] = precisions.default() if chosen is None else precision_name(chosen)
            self._construct(given, fresh=True)
        except MindLayersError as error:
            error._layer = error._layer or type(self).__name__
            raise
        precisions.widen_weights(self)

    @classmethod
    def _restore(cls, values: dict[str, Any], metadata: dict[str, Any] | None = None) -> Self:
        layer = cls.__new__(cls)
        layer._construct(values, fresh=False)
        layer._metadata.update(metadata or {})
        return layer

    def _construct(self, given: dict[str, Any], fresh: bool) -> None:
        state = self.__dict__
        state.update(_members={}, _metadata={}, _cache={})
        settings = [field for field in self._fields.values() if field.rule is None]
        missing = [field.name for field in settings if field.required and field.name not in given]
        if missing:
            raise ArgumentError(f"expected a value for {' and '.join(missing)}")
        for field in settings:
            if field.name in given:
                value = given[field.name]
                state[field.name] = frozen(self._checked(field, value) if fresh else value)
            else:
                state[field.name] = frozen(self._checked(field, field.default_value()))
        self.validate()
        if self._is_custom:
            self._cache.update({CONSTRUCTED: extra_attributes(self), SET_OUTSIDE: frozenset()})
        for field in self._fields.values():
            if field.rule is not None:
                state[field.name] = frozen(self._built(field, given.get(field.name), fresh))
        state["_members"] = self._find_members()
        for member in self._members.values():
            member._check_alive()
        note_depth(self)
        check_distinct_names(self)
        self._start_counting()
        for member in self._members.values():
            member._add_owner(self)

    def _checked(self, field: Field, value: Any) -> Any:
        try:
            if isinstance(value, Tensor) or field.type.may_refer:
                map_leaves(refuse_lookalike, value)
            return field.type.coerce(value)
        except SettingError as error:
            with suppress(MindLayersError):
                return field.type.coerce(map_leaves(_as_numpy, value))
            raise SettingError(f"{field.name}: {error}") from None

    def _built(self, field: Field, given: Any, fresh: bool) -> Any:
        if isinstance(field.rule, ChildRule):
            if given is None and fresh:
                with precisions.inheriting():
                    given = field.rule.build(self)
            return self._checked(field, given)
        assert isinstance(field.rule, ParameterRule)
        storage = "float64" if self.__dict__["precision"] == "float64" else "float32"
        try:
            return field.rule.build(self, given, storage, draw=fresh)
        except (SettingError, InputError) as error:
            raise SettingError(f"{field.name}: {error}") from None

    def validate(self) -> None:
        """Override this to check the settings against one another, and raise `SettingError`.

        It runs before weights and children are made.
        """

    def _find_members(self) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for name, field in self._fields.items():
            value = self.__dict__[name]
            if isinstance(value, Counted):
                members[name] = value
            elif isinstance(value, tuple | list | dict) and field.type.may_refer:
                inline = name in self._inline or isinstance(field.rule, ParameterRule)
                for path, leaf in named_leaves(value, "" if inline else name):
                    if isinstance(leaf, Counted) and members.setdefault(path, leaf) is not leaf:
                        raise SettingError(
                            f"expected distinct names, found two parts named {path!r}"
                        )
        return members

    def _values(self) -> dict[str, Any]:
        self._check_alive()
        return {name: thawed(self.__dict__[name]) for name in self._fields}

    def _replaced(self, changes: dict[str, Any]) -> Self:
        layer = type(self).__new__(type(self))
        Declared.__init__(layer, **{**self._values(), **changes})
        settings = [name for name in changes if self._fields[name].rule is None]
        if settings := [name for name in settings if name not in ("name", "precision")]:
            for name, field in self._fields.items():
                if isinstance(rule := field.rule, ChildRule) and name not in changes:
                    with random.unspent_weights():
                        outdated = repr(rule.build(self)) != repr(rule.build(layer))
                    if outdated:
                        raise SettingError(
                            f"{self._describe()}: {name} is built from {' and '.join(settings)}: "
                            f"pass {name}= too, as a changed copy or as None for a new one"
                        )
        return layer

    def _owned(self) -> Iterable[Counted]:
        return self._members.values()

    def _array_fields(self) -> dict[str, int]:
        """The size in bytes of each field that holds arrays other than parameters."""
        sizes = {
            name: sum(_bare_bytes(leaf) for leaf in leaves(self.__dict__.get(name)))
            for name in self._fields
        }
        return {name: size for name, size in sizes.items() if size}

    def _own_bytes(self) -> int:
        return sum(self._array_fields().values())

    def _drop_arrays(self) -> None:
        self._cache.clear()
        for name in self._array_fields():
            del self.__dict__[name]

    if not TYPE_CHECKING:  # A type checker that saw these would accept any attribute.

        def __getattr__(self, name):
            if name in self._fields:
                self._check_alive()
            if "_members" not in self.__dict__:
                raise FrozenError(f"{type(self).__name__} has no {name!r} yet: {_UNBUILT}")
            if name in self._members:
                return self._members[name]
            raise habits.missing(type(self).__name__, name, habits.ON_MODELS)

        def __setattr__(self, name, value):
            if isinstance(getattr(type(self), name, None), property) or name in BOOKKEEPING:
                return super().__setattr__(name, value)
            if is_reserved(name, _layer_base(type(self))):
                raise FrozenError(f"{type(self).__name__}.{name} cannot be assigned: {RESERVED}")
            holds_parts = any(isinstance(leaf, Counted) for leaf in leaves(value))
            if name.startswith("_") and not holds_parts:
                map_leaves(unborrowed, value)
                running, notes = scope.running.get(), self.__dict__.get("_cache", {})
                names = notes.get(SET_OUTSIDE, frozenset())
                is_inside = running is not None and self in running.layers
                notes[SET_OUTSIDE] = names - {name} if is_inside else names | {name}
                return super().__setattr__(name, value)
            remedy = "declare it as a field, so that it is saved"
            if name not in self._fields:
                remedy += ", with child() or param() to build it" * holds_parts
            elif "_members" not in self.__dict__:
                remedy = _UNBUILT
            elif name == "precision":
                remedy = "use set_precision()"
            elif isinstance(self.__dict__.get(name), Parameter):
                remedy = f"use {name}.assign(), or pass {name}= to the constructor to tie it"
            else:
                remedy = f"use replace({name}=...) for a changed copy"
            raise FrozenError(f"{type(self).__name__}.{name} cannot be assigned: {remedy}")

        def __delattr__(self, name):
            if name in self._fields:
                raise FrozenError(f"{type(self).__name__}.{name} cannot be deleted")
            super().__delattr__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        values = self._values()
        if self._is_custom and ownership.unowned_weights(self):
            raise SettingError(
                f"{self._describe()} cannot be copied, as its forward uses a weight that none of "
                f"its fields holds: {ownership.REMEDY}"
            )
        notes = {k: v for k, v in self._cache.items() if k in (ownership.LAST_CALL, SET_OUTSIDE)}
        state = {"_host_only": self._host_only, **own_state(self)}
        return self._restore, (values, self._metadata), (state, notes)

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
        self.__dict__.update(state[0])
        self._cache.update(state[1])

    def __repr__(self) -> str:
        if self._freed_at is not None:
            return f"<{self._describe()}, freed>"
        shown = []
        for field in sorted(self._fields.values(), key=lambda field: field.keyword_only):
            value = self.__dict__[field.name]
            if field.rule is None and (
                field.required or repr(value) != repr(field.default_value())
            ):
                shown.append(f"{field.name}={value!r}")
        return f"{type(self).__name__}({', '.join(shown)})"


def _layer_base(cls: type) -> type:
    """Find `Layer` among the class's bases. It is the one that derives directly from `Declared`."""
    return next(base for base in reversed(cls.__mro__) if Declared in base.__bases__)


def _as_numpy(leaf: Any) -> Any:
    """Convert any library's tensor to an array. A parameter is kept, so that it stays tied."""
    if hasattr(leaf, "__dlpack__") and not isinstance(leaf, Parameter):
        refuse_lookalike(leaf)
        return as_tensor(leaf).numpy()
    return leaf


def _bare_bytes(leaf: object) -> int:
    data = None if isinstance(leaf, Counted) else getattr(leaf, "_data", leaf)
    return int(getattr(data, "nbytes", 0))

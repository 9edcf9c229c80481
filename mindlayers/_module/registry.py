"""Module classes by the type name that files record.

Loading looks here. It imports our own families of layers, and never a module that a file names.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from numbers import Number
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from mindlayers._errors import SettingError
from mindlayers._module.module import Module
from mindlayers._module.source_code import contents_of

LAYER_TYPES: dict[str, type[Module]] = {}  # those that have been defined so far
FAMILIES: list[str] = []  # the modules of the built-in layers, which `mindlayers.layers` lists


def imported_families() -> Iterator[ModuleType]:
    """Import the families one at a time, so that a search can stop early."""
    return map(import_module, FAMILIES)


def define_built_in(names: Iterable[str]) -> None:
    """Import families until each of these types that may be built in has its class."""
    families = imported_families()
    for name in (name for name in names if "." not in name):
        while name not in LAYER_TYPES and next(families, None):
            pass
        if name in LAYER_TYPES:  # This waits if another thread is still importing the family.
            import_module(LAYER_TYPES[name].__module__)


def all_layer_types() -> dict[str, type[Module]]:
    """Every built-in class, and those that the user has defined."""
    list(imported_families())
    return LAYER_TYPES


def is_built_in(cls: Callable[..., object]) -> bool:
    """Whether a layer's class, or an op's function, comes with mindlayers."""
    # An example in a docstring lives in our module, but has a user's dotted type.
    return cls.__module__.startswith("mindlayers.") and "." not in (vars(cls).get("_type") or "")


def register(cls: type[Module], name: str) -> None:
    valid = isinstance(name, str) and name.isprintable() and all(name.split("."))
    if not valid or ("." not in name and not is_built_in(cls)):
        raise SettingError(
            f"{cls.__name__}: expected a dotted type such as 'myproject.{cls.__name__}', "
            f"found {name!r}; names without a dot are kept for built-in layers"
        )
    earlier = LAYER_TYPES.get(name)
    # A notebook or a reload defines a class of the same name again, and that is no clash.
    renamed = earlier is not None and earlier.__name__ != cls.__name__
    if earlier and renamed and earlier._version >= cls._version and _code(earlier) != _code(cls):
        raise SettingError(
            f"{cls.__name__}: the type {name!r} belongs to {earlier.__qualname__} in "
            f"{earlier.__module__}, whose files would load as {cls.__name__}: choose another type"
        )
    LAYER_TYPES[name] = cls


def displacing_class(cls: type[Module]) -> type[Module] | None:
    """The class that has since taken the type name of `cls`, if its code is different."""
    current = LAYER_TYPES.get(cls._type or "", cls)
    if current is cls or current._version > cls._version or _code(current) == _code(cls):
        return None
    return current


def _code(cls: type) -> list[Any]:
    """A summary of a user's class that compares equal when the same source is run again.

    It is made from bytecode, as the source of a class typed at a prompt is not available.
    """
    return [
        (name, _outline(value, set()))
        for base in cls.__mro__
        if base.__module__.partition(".")[0] != "mindlayers"
        for name, value in sorted(vars(base).items())
        if name not in ("__doc__", "__module__", "__firstlineno__")
    ]


def _outline(value: Any, seen: set[int]) -> Any:
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, _outline(value.co_consts, seen)
    if isinstance(value, FunctionType) and id(value) not in seen:
        seen.add(id(value))
        cells = [contents_of(cell) for cell in value.__closure__ or ()]
        return _outline((value.__code__, value.__defaults__, *cells), seen)
    if isinstance(value, tuple | list):
        return [_outline(item, seen) for item in value]
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, Number | str):
        return repr(value)
    for wrapped in ("fget", "func", "__func__"):  # properties, and static and class methods
        if isinstance(inner := getattr(value, wrapped, None), FunctionType):
            return _outline(inner, seen)
    return (
        getattr(value, "__name__", None)
        if callable(value) and not isinstance(value, type)
        else None
    )

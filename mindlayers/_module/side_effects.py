"""Undoes what a user's code changes when it is called only to be examined.

Such code may count its calls, or keep a running value in a list or a global variable. Whatever it
can reach is noted before the call, and put back after it. Output that it has printed or written
cannot be taken back, and neither can the items that it has drawn from an iterator.
"""

import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from mindlayers._core.parameter import Parameter
from mindlayers._module.attributes import extra_attributes, has_custom_code, set_extra_attributes
from mindlayers._module.module import Module
from mindlayers._module.source_code import contents_of

_MOST_FOLLOWED = 1000  # items of one container; a longer one is taken to hold data
_MOST_COPIED = 1 << 24  # bytes of arrays; any beyond that are taken to hold data too
_PLAIN = (type(None), bool, int, float, str, bytes)
_UNSET = object()


@contextmanager
def side_effects_undone(*layers: Module) -> Iterator[None]:
    """At the end of the block, undo whatever the user's code in these layers has changed."""
    if not any(map(has_custom_code, layers)):
        yield
        return
    notes = _Notes(layers)
    try:
        yield
    finally:
        for undo in notes.undoing:
            undo()


def is_library(module_name: str | None) -> bool:
    """Whether a module is Python's own, ours or installed, and so not one of the user's."""
    name = module_name or ""
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    top = name.partition(".")[0]
    return top == "mindlayers" or top in sys.stdlib_module_names or "-packages" in file


class _Notes:
    """Finds every object that the code of some layers can change, and notes how to restore it."""

    def __init__(self, layers: tuple[Module, ...]) -> None:
        self.undoing: list[Callable[[], Any]] = [
            partial(random.setstate, random.getstate()),
            partial(np.random.set_state, np.random.get_state(legacy=False)),
        ]
        self._room = _MOST_COPIED
        pending: list[Any] = list(layers)
        seen: dict[int, Any] = {}
        while pending:
            if type(value := pending.pop()) not in _PLAIN and id(value) not in seen:
                seen[id(value)] = value
                pending += self._note(value)

    def _note(self, value: Any) -> list[Any]:
        """Note the state of one object, and give the objects that it leads to."""
        undo, kind = self.undoing.append, type(value)
        if issubclass(kind, Module):
            extras = extra_attributes(value)
            parts = list(value._members.values())
            if not value._is_custom:
                return parts
            undo(partial(set_extra_attributes, value, extras))
            fields = [value.__dict__.get(name) for name in value._fields]
            return [*parts, *fields, *extras.values(), value._metadata, kind]
        if issubclass(kind, Parameter):
            undo(partial(_restore_weight, value, value._data, value._dtype, value._version))
        elif issubclass(kind, dict | list | deque | set):
            undo(partial(_refill, value, items := _items(value)))
            return list(
                islice(value.values() if isinstance(value, dict) else items, _MOST_FOLLOWED)
            )
        elif issubclass(kind, tuple):
            return list(value[:_MOST_FOLLOWED])
        elif kind is np.ndarray:
            if value.flags.writeable and value.nbytes <= self._room and value.dtype.kind in "biufc":
                self._room -= value.nbytes
                undo(partial(_restore_array, value, value.copy()))
        elif kind is np.random.Generator:
            undo(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
        elif kind is np.random.RandomState:
            undo(partial(value.set_state, value.get_state(legacy=False)))
        elif kind is random.Random:
            undo(partial(value.setstate, value.getstate()))
        elif kind is CellType:
            undo(partial(_restore_cell, value, contents := contents_of(value, _UNSET)))
            return [contents]
        elif kind is FunctionType:
            return self._note_function(value)
        elif issubclass(kind, type):
            return self._note_class(value)
        elif kind is MethodType:
            return [value.__func__, value.__self__]
        elif kind is partial:
            return [value.func, value.args, *value.keywords.values()]
        elif kind is property:
            return [value.fget]
        elif kind is SimpleNamespace or not is_library(kind.__module__):
            return [getattr(value, "__dict__", None), kind]
        elif kind is not ModuleType and callable(value):
            return [getattr(value, "__wrapped__", None)]
        return []

    def _note_function(self, function: FunctionType) -> list[Any]:
        if is_library(function.__globals__.get("__name__")):
            return [getattr(function, "__wrapped__", None)]
        names = _names_in(function.__code__)
        found = self._note_variables(function.__globals__, names)
        for module in [v for v in found if type(v) is ModuleType and not is_library(v.__name__)]:
            found += self._note_variables(vars(module), names)
        defaults = function.__defaults__, function.__kwdefaults__
        return [*found, function.__closure__, *defaults, function.__dict__]

    def _note_variables(self, variables: dict[str, Any], names: frozenset[str]) -> list[Any]:
        held = {name: variables.get(name, _UNSET) for name in names}
        self.undoing.append(partial(_restore_variables, variables, held))
        return list(held.values())

    def _note_class(self, cls: type) -> list[Any]:
        if is_library(cls.__module__) and not vars(cls).get("_is_custom"):
            return []
        self.undoing.append(partial(_restore_class, cls, held := dict(vars(cls))))
        members = (v for name, v in held.items() if name not in ("_fields", "__annotations__"))
        return [*members, *cls.__bases__]


@cache
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(part) for part in code.co_consts if isinstance(part, CodeType))
    return frozenset(code.co_names).union(*inner)


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> None:
    now = _items(container)
    if len(now) == len(items) and all(map(is_, now, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, item in zip(items, items[len(items) // 2 :]):
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _restore_array(array: Any, values: Any) -> None:
    if array.shape == values.shape and array.tobytes() != values.tobytes():
        array[...] = values


def _restore_weight(weight: Parameter, values: Any, dtype: str, version: int) -> None:
    if weight._version != version:
        weight._replace(values, dtype)


def _restore_cell(cell: CellType, contents: Any) -> None:
    if contents is not _UNSET:
        cell.cell_contents = contents


def _restore_variables(variables: dict[str, Any], held: dict[str, Any]) -> None:
    for name, value in held.items():
        if value is _UNSET:
            variables.pop(name, None)
        else:
            variables[name] = value


def _restore_class(cls: type, held: dict[str, Any]) -> None:
    for name, value in held.items():
        if vars(cls).get(name, _UNSET) is not value:
            setattr(cls, name, value)

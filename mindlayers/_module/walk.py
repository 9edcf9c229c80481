"""Visits each layer and parameter of a model once."""

from collections.abc import Callable, Iterator
from typing import Any

from mindlayers._core.parameter import Parameter
from mindlayers._errors import SettingError
from mindlayers._ir.program import Program, Value
from mindlayers._module.module import Module, Place
from mindlayers._tree import join, leaves


def walk(layer: Module, enter: Callable[[Any], bool] | None = None) -> Iterator[tuple[str, Any]]:
    """The layer and all its parts, depth first, each under the first dotted name it has.

    `enter` can leave out a child layer, with all that is inside it.
    """
    layer._check_alive()
    seen = set()
    pending = [("", layer)]
    while pending:
        path, item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, Parameter):
            yield path, item
        elif item is layer or enter is None or enter(item):
            yield path, item
            pending.extend((join(path, key), part) for key, part in reversed(item._members.items()))


def layers_in(layer: Module) -> list[Any]:
    return [item for _, item in walk(layer) if not isinstance(item, Parameter)]


def parameters_in(layer: Module) -> dict[str, Parameter]:
    return {path: item for path, item in walk(layer) if isinstance(item, Parameter)}


def parts_of(program: Program) -> Iterator[Module | Parameter]:
    """The layers that a program calls and the parameters that it reads, with repeats."""
    used = leaves((program.steps, program.outputs))
    return (leaf for leaf in used if isinstance(leaf, Module | Parameter))


def layers_reading(program: Program, value: Value) -> list[tuple[Module, Place]]:
    """The layers that a program calls with this value, and where each takes it."""
    found: list[tuple[Module, Any]] = [
        (step.target, where)
        for step in program.steps
        if isinstance(step.target, Module)
        for where, argument in (*enumerate(step.args), *step.kwargs.items())
        if type(argument) is Value and argument == value
    ]
    return found


def check_distinct_names(layer: Module) -> None:
    """Refuse two parts with one dotted name, such as "a.b" and the "b" inside a part "a"."""
    members = layer._members
    if any("." in key and any(head in members for head, _ in _splits(key)) for key in members):
        seen = set()
        for path, _ in walk(layer):
            if path in seen:
                raise SettingError(f"expected distinct names, found two parts named {path!r}")
            seen.add(path)


def _splits(path: str) -> Iterator[tuple[str, str]]:
    return ((path[:cut], path[cut + 1 :]) for cut, letter in enumerate(path) if letter == ".")


def find(layer: Module, path: str) -> Module | Parameter | None:
    """The part with a dotted name, or None. A member's own name may hold dots."""
    found: Module | Parameter | None = layer._members.get(path)
    if found is not None:
        return found
    for head, rest in _splits(path):
        member = layer._members.get(head)
        if member is not None and not isinstance(member, Parameter):
            found = find(member, rest)
            if found is not None:
                return found
    return None


def parts_under(layer: Module, path: str) -> dict[str, Any]:
    """The members of one layer whose dotted names go on after `path`, by the rest of each."""
    for head, rest in _splits(path):
        member = layer._members.get(head)
        if isinstance(member, Module) and (found := parts_under(member, rest)):
            return found
    start = f"{path}."
    return {
        key[len(start) :]: part for key, part in layer._members.items() if key.startswith(start)
    }

"""Makes a variant of a model with other parts, and shares all that stays the same."""

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from difflib import get_close_matches
from typing import Any

from mindlayers._core.parameter import Parameter
from mindlayers._errors import SettingError
from mindlayers._ir.program import Program, Value
from mindlayers._module import drawn
from mindlayers._module.module import Module
from mindlayers._module.ownership import LAST_CALL
from mindlayers._module.walk import find, parts_of, walk
from mindlayers._tree import join, map_leaves


class NoSuchPart(SettingError, KeyError, IndexError):
    """A name or position that a model does not have."""

    def __str__(self) -> str:
        return str(self.args[0])


def route_to(model: Module, name: str) -> list[tuple[Any, str]]:
    """Each layer on the way to the part of this dotted name, with the key that leads on from it."""
    if not isinstance(name, str) or find(model, name) is None:
        names = [path for path, _ in walk(model) if path]
        inside = [path for path in names if path.startswith(f"{name}.")]
        near = (inside or get_close_matches(str(name), names, 8) or list(model._members))[:8]
        raise NoSuchPart(f"{model._describe()} has no part {name!r}; it has {near}")
    if name in model._members:
        return [(model, name)]
    for key, member in model._members.items():
        rest = name.removeprefix(f"{key}.")
        if rest != name and isinstance(member, Module) and find(member, rest) is not None:
            return [(model, key), *route_to(member, rest)]
    raise AssertionError("find() has gone through one of the members")


def scope_at(model: Any, name: str) -> tuple[str, str] | None:
    """The dotted name of the graph that has this scope and the scope's name in it, or None."""
    if not isinstance(name, str):
        return None
    words = name.split(".")
    for cut in range(len(words)):
        path, rest = ".".join(words[:cut]), ".".join(words[cut:])
        owner: Any = find(model, path) if path else model
        if isinstance(owner, Module) and rest in owner._scope_names():
            return path, rest
    return None


def every_name(layer: Module, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each part under every dotted name that it has, where `walk` gives only the first."""
    for key, part in layer._members.items():
        yield join(path, key), part
        if isinstance(part, Module):
            yield from every_name(part, join(path, key))


def rebuild(
    model: Module,
    weights: Mapping[Parameter, Parameter],
    parts: Mapping[tuple[int, str], Any],
    finish: Callable[[Any, Any], Any],
    *,
    every_layer: bool = False,
    also: Collection[int] = (),
) -> Any:
    """A variant of the model. A layer that is used in several places is rebuilt only once.

    `weights` are swapped wherever they are used. `parts` gives new members, by the `id` of the
    layer that holds each and its key there. `finish(layer, rebuilt)` gives what takes a layer's
    place. A layer in which nothing changes is shared, unless `every_layer` is true or its `id`
    is in `also`.
    """
    done: dict[int, Any] = {}

    def rebuilt(layer: Any) -> Any:
        if isinstance(layer, Parameter):
            return weights.get(layer, layer)
        if id(layer) not in done:
            changed = {}
            for key, member in layer._members.items():
                new = parts[id(layer), key] if (id(layer), key) in parts else rebuilt(member)
                if new is not member:
                    changed[key] = new
            done[id(layer)] = layer
            if changed or every_layer or layer is model or id(layer) in also:
                variant = carry_over(layer._with_parts(changed), layer, weights)
                done[id(layer)] = finish(layer, variant)
        return done[id(layer)]

    return rebuilt(model)


def carry_over(variant: Any, original: Module, weights: Mapping[Parameter, Parameter]) -> Any:
    """Give a rebuilt layer the metadata and the notes of the one that it was made from."""
    variant._host_only = original._host_only
    variant._metadata.update(copy.deepcopy(original._metadata))
    if LAST_CALL in original._cache:
        variant._cache[LAST_CALL] = original._cache[LAST_CALL]
    own = set(map(id, variant._members.values()))
    for key, notes in drawn.notes_of(original).items():
        moved = {weights.get(weight, weight): note for weight, note in notes.items()}
        variant._cache[key] = {weight: note for weight, note in moved.items() if id(weight) in own}
    return variant


def map_named_leaves(function: Callable[[str, Any], Any], value: Any, path: str = "") -> Any:
    """The same containers, holding `function(dotted path, leaf)` of each leaf."""
    if isinstance(value, dict):
        return {k: map_named_leaves(function, item, join(path, k)) for k, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_named_leaves(function, item, join(path, i)) for i, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    return function(path, value)


def with_parts_swapped(program: Program, owner: Module, changed: Mapping[str, Any]) -> Program:
    """The program of `owner`, calling and reading the changed members in place of the old ones.

    A step may use something inside a member, as in `x @ table.weight.T`. It then gets what has the
    same name in the new member. A weight that some part still holds stays as it is.
    """
    members = owner._members
    counterparts = {id(members[key]): new for key, new in changed.items()}
    direct = set(map(id, members.values()))
    held = {id(part) for new in {**members, **changed}.values() for _, part in _inside(new)}
    used = set(map(id, parts_of(program)))
    for key, new in changed.items():
        for path, old in _inside(members[key]):
            is_kept = id(old) in held
            if id(old) in direct or id(old) not in used or (is_kept and isinstance(old, Parameter)):
                continue
            found = find(new, path)
            if found is not None and isinstance(found, Parameter) == isinstance(old, Parameter):
                counterparts.setdefault(id(old), found)
            elif not is_kept:
                raise SettingError(
                    f"a step of {owner._describe()} uses {join(key, path)!r} directly, and the new "
                    f"{key!r} has no {path!r}"
                )

    def swapped(leaf: Any) -> Any:
        # A value's shape may have changed. It is inferred at each call, as for a loaded graph.
        return Value(leaf.index) if type(leaf) is Value else counterparts.get(id(leaf), leaf)

    return Program(program.inputs, *map_leaves(swapped, (program.steps, program.outputs)))


def _inside(part: Any) -> Iterator[tuple[str, Any]]:
    return walk(part) if isinstance(part, Module) else iter([("", part)])


def renumbered(program: Program) -> Program:
    """The program with its values numbered in order and without gaps, as a file needs them."""
    numbers = {value.index: Value(i, value.spec) for i, value in enumerate(program.values)}
    body = program.steps, program.outputs
    return Program(
        program.inputs, *map_leaves(lambda v: numbers[v.index] if type(v) is Value else v, body)
    )

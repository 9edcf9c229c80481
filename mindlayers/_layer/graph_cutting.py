"""Cuts a graph's program down to the steps that lead to some of its parts."""

from collections.abc import Mapping
from typing import Any

from mindlayers._ir.program import Program, Step, values_in
from mindlayers._layer.rebuilding import every_name, route_to, scope_at
from mindlayers._layer.watching import check_called_once
from mindlayers._module.module import Module
from mindlayers._module.walk import find, parts_of, walk
from mindlayers._tree import join, leaves


def step_that_runs(graph: Module, program: Program, name: str) -> tuple[int, str]:
    """The position of the one step that runs this part, and the part's name inside its layer."""
    if found_scope := scope_at(graph, name):
        position, inner_graph = step_that_runs(graph, program, found_scope[0])
        return position, join(inner_graph, found_scope[1])
    part = find(graph, name)
    route = route_to(graph, name)
    # The layers on the way to the part, each with the rest of the part's name.
    rests = {id(owner): ".".join(k for _, k in route[i:]) for i, (owner, _) in enumerate(route)}
    rests[id(part)] = ""

    def name_in(layer: Any) -> str | None:
        if id(layer) in rests or not isinstance(layer, Module):
            return rests.get(id(layer))
        return next((path for path, inner in every_name(layer) if inner is part), None)

    found = [(i, name_in(step.target)) for i, step in enumerate(program.steps)]
    runs = [(position, rest) for position, rest in found if rest is not None]
    # The bodies of a branch or a loop get their layers as the step's operands.
    operands = leaves([step.args for step in program.steps])
    check_called_once(name, len(runs), any(name_in(leaf) is not None for leaf in operands))
    return runs[0]


def end_of(model: Module, name: str) -> tuple[str, tuple[int, ...]]:
    """The entry of `Graph.part_ends` for a part at any depth, with the whole dotted name."""
    if find(model, name) is None:  # one of `Graph.scopes`
        return name, ()
    owner, key = route_to(model, name)[-1]
    last, axes = getattr(owner, "part_ends", {}).get(key, (key, ()))
    return name.removesuffix(key) + last, axes


def needed_for(program: Program, outputs: Any) -> list[bool]:
    """For each step, whether a program that gives these outputs keeps it."""
    needed = {value.index for value in values_in(outputs)}
    for step in reversed(program.steps):
        if not needed.isdisjoint(value.index for value in step.writes):
            needed.update(value.index for value in step.reads)
    needed.update(range(len(program.inputs)))

    def is_kept(step: Step) -> bool:
        if step.writes:
            return any(value.index in needed for value in step.writes)
        # A step without results checks sizes or updates a statistic.
        return all(value.index in needed for value in step.reads)

    return list(map(is_kept, program.steps))


def parts_in_use(parts: Mapping[str, Any], program: Program) -> dict[str, Any]:
    """The named parts that the program uses, whole or through something inside them."""
    used = set(map(id, parts_of(program)))
    kept = {key for key, part in parts.items() if id(part) in used}
    for key in kept:
        used -= _ids_in(parts[key])
    for key, part in parts.items():
        if not used.isdisjoint(inside := _ids_in(part)):
            kept.add(key)
            used -= inside
    return {key: part for key, part in parts.items() if key in kept}


def _ids_in(part: Any) -> set[int]:
    return {id(item) for _, item in walk(part)} if isinstance(part, Module) else {id(part)}

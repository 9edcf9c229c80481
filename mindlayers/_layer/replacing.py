"""Replaces parts of a model by name, and checks that the new ones fit."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mindlayers._core.parameter import Parameter, as_parameter
from mindlayers._core.tensor import Tensor
from mindlayers._errors import MindLayersError, SettingError, TraceError
from mindlayers._layer import probing
from mindlayers._layer.labels import settle_labels
from mindlayers._layer.rebuilding import carry_over, rebuild, route_to, scope_at
from mindlayers._module.module import Module
from mindlayers._module.walk import find, layers_in, parts_of


def replace_parts(model: Module, changes: Mapping[str, Any]) -> Any:
    """A variant of the model with a new layer or weight under each of these dotted names."""
    try:
        return _replaced(model, changes, opens_inner_graphs=False)
    except SettingError as error:
        # A width may change between a part and one at the start of a graph inside the model.
        with suppress(SettingError):
            return _replaced(model, changes, opens_inner_graphs=True)
        raise error


def _replaced(model: Module, changes: Mapping[str, Any], opens_inner_graphs: bool) -> Any:
    names = " and ".join(map(repr, changes))
    rebuilt: list[tuple[Module, Module]] = []  # each layer and its variant, innermost first
    model, changes = _with_scopes_replaced(model, changes, rebuilt)
    weights: dict[Parameter, Parameter] = {}
    parts: dict[tuple[int, str], Module] = {}
    routes = {name: route_to(model, name) for name in changes}
    passed = {(id(owner), key): name for name, way in routes.items() for owner, key in way[:-1]}
    for name, new in changes.items():
        owner, key = routes[name][-1]
        old, place = owner._members[key], (id(owner), key)
        if place in passed:
            raise SettingError(f"{passed[place]!r} is inside {name!r}: replace only one of them")
        if isinstance(old, Parameter):
            is_consistent = weights.setdefault(old, weight := _as_weight(name, new, old)) is weight
        elif isinstance(new, Module):
            is_consistent = all(parts.setdefault(p, new) is new for p in _places(owner, key))
        else:
            raise SettingError(f"expected a layer in place of {name!r}, found {new!r:.60}")
        if not is_consistent:
            raise SettingError(f"{name!r} is given two replacements, under two of its names")
    originals = {id(variant): layer for layer, variant in rebuilt}

    def finish(layer: Module, variant: Module) -> Module:
        if opens_inner_graphs and layer is not model:
            variant = variant._opened_to_new_parts(layer)
        rebuilt.append((originals.get(id(layer), layer), variant))
        return variant

    try:
        variant = rebuild(model, weights, parts, finish)
        _check_fit(rebuilt)
    except MindLayersError as error:
        raise SettingError(f"the replacement of {names} does not fit: {error}") from None
    for layer, changed in rebuilt:
        settle_labels(changed, layer)
    return variant


def _with_scopes_replaced(
    model: Module, changes: Mapping[str, Any], rebuilt: list[tuple[Module, Module]]
) -> tuple[Module, dict[str, Any]]:
    """Make the changes that name a scope of an imported graph, and give the other changes.

    Each layer that changes is added to `rebuilt` with its variant, which is not checked yet.
    """
    scopes: dict[int, dict[str, Any]] = {}  # the new layers by their scope, for each graph
    others = {}
    for name, new in changes.items():
        if not (found := scope_at(model, name)) or find(model, name) is not None:
            others[name] = new
            continue
        if not isinstance(new, Module):
            raise SettingError(f"expected a layer in place of {name!r}, found {new!r:.60}")
        if inside := [other for other in changes if str(other).startswith(f"{name}.")]:
            raise SettingError(f"{inside[0]!r} is inside {name!r}: replace only one of them")
        path, scope = found
        scopes.setdefault(id(find(model, path) if path else model), {})[scope] = new

    def finish(layer: Module, variant: Any) -> Any:
        for scope, new in scopes.get(id(layer), {}).items():
            variant = carry_over(variant._with_scope_replaced(scope, new), variant, {})
        rebuilt.append((layer, variant))
        return variant

    return rebuild(model, {}, {}, finish, also=scopes) if scopes else model, others


def _places(owner: Module, key: str) -> list[tuple[int, str]]:
    """Where a member has to be replaced: the `id` of each layer that holds it, and its key there.

    A `Graph` may give a name to a layer that it calls only through another of its parts.
    """
    old, programs = owner._members[key], owner._held_programs()
    if not programs or any(part is old for program in programs for part in parts_of(program)):
        return [(id(owner), key)]
    holders = layers_in(owner)
    return [(id(one), k) for one in holders for k, part in one._members.items() if part is old]


def _as_weight(name: str, new: Any, old: Parameter) -> Parameter:
    if new is None or isinstance(new, Module):
        raise SettingError(f"expected a weight in place of {name!r}, found {new!r:.60}")
    weight = as_parameter(new, old.dtype)
    if weight is not new:
        weight._buffer = old._buffer
    return weight


def _check_fit(rebuilt: list[tuple[Module, Module]]) -> None:
    """Run the outermost variant whose inputs can be found out, on what its original takes."""
    for original, variant in reversed(rebuilt):
        first_error = None
        for call, side in probing.fitting_calls(original):
            try:
                probing.check(variant, call, side)
            except TraceError:
                return  # It needs real values, so only a real call can tell.
            except MindLayersError as error:
                first_error = first_error or error
                if not _wants_another_rank(error, original, variant, call):
                    break
            else:
                return
        if first_error is not None:
            raise first_error


def _wants_another_rank(
    error: MindLayersError, original: Module, variant: Module, call: probing.Call
) -> bool:
    """Whether the part that failed takes no input of this rank. The rank was only a guess."""
    path = ".".join(error._layer_path)
    part = find(variant, path)
    if not isinstance(part, Module) or part is find(original, path):
        return False
    ranks = {_rank(taken.tensors[0]) for taken, _ in probing.fitting_calls(part)}
    return bool(ranks) and _rank(call.tensors[0]) not in ranks


def _rank(tensor: Tensor) -> int | None:
    return None if tensor._shape is None else len(tensor._shape)

"""Finds what a custom layer's answers depend on, beyond what its fields hold.

A file holds no private attributes. That is harmless if `forward` sets one and the class never reads
it. It loses a setting if outside code sets one and the class reads it. In all other cases the layer
is traced as it is and as it would be after loading, and the two programs are compared.
"""

import inspect
from typing import Any

from mindlayers._context import scope
from mindlayers._core.symbolic import Input, placeholder_for
from mindlayers._ir.program import Spec
from mindlayers._module import ownership
from mindlayers._module.attributes import SET_OUTSIDE, attributes_restored, own_state
from mindlayers._module.compare import first_difference
from mindlayers._module.module import Module
from mindlayers._module.registry import is_built_in
from mindlayers._module.side_effects import side_effects_undone
from mindlayers._module.source_code import instructions
from mindlayers._module.tracing import trace_once
from mindlayers._module.walk import layers_in, walk
from mindlayers._tree import leaves, map_leaves

_MISSING = object()


def unsaved_dependency(layer: Module) -> str | None:
    """Say what the layer's own `forward` needs that a file would lack, or give None."""
    if not layer._is_custom:
        return None
    if ownership.unowned_weights(layer):
        return f"its forward uses a weight that none of its fields holds: {ownership.REMEDY}"
    if _uses_outside_draws(layer):
        return (
            "its forward uses random numbers that were drawn earlier and are kept outside the "
            "layer, for example by functools.cache. Keep them in ml.param(shape, trainable=False)"
        )
    return unsaved_attribute(layer)


def _uses_outside_draws(layer: Module) -> bool:
    if not (drawn := list(layer._cache.get(ownership.DRAWN, {}).values())):
        return False
    held = leaves([(part._values(), own_state(part)) for part in layers_in(layer)])
    return not set(map(id, drawn)) <= set(map(id, held))


def unsaved_attribute(layer: Module) -> str | None:
    """Name the private attributes on which the layer's answers may depend, or give None."""
    if not layer._is_custom or not any(map(own_state, layers_in(layer))):
        return None
    twins: dict[int, Any] = {}
    loaded, read = _as_loaded(layer, twins), _names_read(type(layer))
    lost = {
        f"{path}.{name}" if path else name: (name in read, name in _set_outside(part))
        for path, part in walk(layer)
        if isinstance(part, Module)
        for name, value in own_state(part).items()
        if (name in read or name in _set_outside(part))
        and not _is_restored(twins[id(part)], name, value)
    }
    own = [name for name in lost if "." not in name]
    settings = [name for name in own if all(lost[name])]
    same = False if settings else _same_programs(layer, loaded) if lost else True
    # An attribute that only a child reads is reported when that child is checked.
    if same or (same is None and not any(name in own or lost[name][0] for name in lost)):
        return None
    verb = "may depend" if same is None else "depend"
    return (
        f"its answers {verb} on {' and '.join(settings or own or lost)}, which is not a field. "
        "Declare it as one, or as ml.param(shape, trainable=False) if it changes; if it is only a "
        "cache, delete it first"
    )


def _set_outside(layer: Module) -> frozenset[str]:
    names: frozenset[str] = layer._cache.get(SET_OUTSIDE, frozenset())
    return names


def _names_read(cls: type) -> set[Any]:
    """The attributes that the methods of a user's class read, also by name with `getattr`."""
    members = (v for base in cls.__mro__ if not is_built_in(base) for v in vars(base).values())
    functions = (inspect.unwrap(getattr(v, "fget", getattr(v, "func", v))) for v in members)
    return {
        step.argval
        for function in filter(inspect.isfunction, functions)
        for step in instructions(function.__code__)
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST") and type(step.argval) is str
    }


def _as_loaded(layer: Any, twins: dict[int, Any]) -> Any:
    """Rebuild the layer as loading would, but share its parameters."""
    if not isinstance(layer, Module):
        return layer
    if id(layer) not in twins:
        values = map_leaves(lambda leaf: _as_loaded(leaf, twins), layer._values())
        twins[id(layer)] = layer._restore(values, layer._metadata)
    return twins[id(layer)]


def _is_restored(twin: Module, name: str, value: Any) -> bool:
    """Whether a class default, `validate` or a cached property gives a loaded layer this value."""
    try:
        with attributes_restored(twin):
            return first_difference(value, getattr(twin, name, _MISSING)) is None
    except Exception:  # users' own objects may fail to compare
        return False


def _same_programs(layer: Module, loaded: Module) -> bool | None:
    """Whether both layers trace alike, in inference and training. None if tracing fails."""
    arguments = layer._cache.get(ownership.LAST_CALL) or _any_arguments(layer)

    def programs(one: Any) -> list[Any] | None:
        args, kwargs = map_leaves(lambda s: placeholder_for(s) if type(s) is Spec else s, arguments)
        try:
            with scope.using(scope.running, None):
                return [_program(one, args, kwargs, training) for training in (False, True)]
        except Exception:  # users' code may raise anything for placeholders
            return None

    expected = programs(layer)
    return None if expected is None else first_difference(expected, programs(loaded)) is None


def _program(layer: Module, args: Any, kwargs: Any, training: bool) -> Any:
    """Trace the layer, and undo its side effects, so that every trace starts and draws alike."""
    with side_effects_undone(layer), attributes_restored(layer):
        return trace_once(layer, args, kwargs, training=training)


def _any_arguments(layer: Module) -> Any:
    """An input of any shape for each argument that `forward` requires."""
    parameters = inspect.signature(layer.forward).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_KEYWORD]
    return tuple(Input(None) for _ in required), {}

"""The attributes that users' code puts on a layer beside its fields, such as `self._cache_size`."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mindlayers._module.module import Module
from mindlayers._module.walk import layers_in
from mindlayers._tree import leaves

# The attributes that mindlayers itself keeps on a layer.
BOOKKEEPING = frozenset(("_holds", "_creator", "_freed_at", "_host_only"))
_STRUCTURE = frozenset(("_members", "_metadata", "_cache", "_owners"))

# Keys of a layer's cache.
CONSTRUCTED = "constructed"  # the extra attributes that `validate` has set
SET_OUTSIDE = "set outside"  # the names of extra attributes last set outside the layer's calls


def extra_attributes(layer: Module) -> dict[str, Any]:
    """The layer's private attributes and cached properties. No file holds them."""
    names = layer.__dict__.keys() - layer._fields.keys() - BOOKKEEPING - _STRUCTURE
    return {name: layer.__dict__[name] for name in sorted(names)}


def own_state(layer: Module) -> dict[str, Any]:
    """The extra attributes to copy. A copy makes its own functions and locks in `validate`."""
    constructed = layer._cache.get(CONSTRUCTED, {})
    return {
        name: value
        for name, value in extra_attributes(layer).items()
        if constructed.get(name, constructed) is not value
        or not any(map(_is_function_or_lock, leaves(value)))
    }


def _is_function_or_lock(value: object) -> bool:
    return callable(value) or type(value).__module__ in ("_thread", "threading")


def has_custom_code(layer: Module) -> bool:
    """Whether this layer, or one inside it, is of a class that a user wrote."""
    if "custom code" not in layer._cache:
        layer._cache["custom code"] = any(part._is_custom for part in layers_in(layer))
    found: bool = layer._cache["custom code"]
    return found


def detached(attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes, with each list, dict and set copied so that changes to it stay local."""
    return {
        name: copy.copy(value) if isinstance(value, list | dict | set) else value
        for name, value in attributes.items()
    }


def set_extra_attributes(layer: Module, attributes: dict[str, Any]) -> None:
    """Make these the layer's only extra attributes."""
    for name in extra_attributes(layer):
        del layer.__dict__[name]
    layer.__dict__.update(attributes)


@contextmanager
def attributes_restored(model: Module) -> Iterator[None]:
    """Undo the attributes that `forward` sets in the block.

    While it is traced, it may store symbolic tensors, which must not outlive the trace.
    """
    layers = layers_in(model) if has_custom_code(model) else []
    notes = [(layer, layer._cache.get(SET_OUTSIDE, frozenset())) for layer in layers]
    before = [(layer, extra_attributes(layer)) for layer in layers if layer._is_custom]
    try:
        for layer, attributes in before:
            set_extra_attributes(layer, detached(attributes))
        yield
    finally:
        for layer, attributes in before:
            set_extra_attributes(layer, attributes)
        for layer, names in notes:
            layer._cache[SET_OUTSIDE] = names

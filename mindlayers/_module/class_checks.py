"""Checks a user's layer class when it is defined, so that mistakes show before it is saved."""

import copy
from functools import partial
from typing import Any

from mindlayers._core.parameter import Parameter
from mindlayers._core.refcount import Counted
from mindlayers._errors import SettingError
from mindlayers._module.fields import Field, defining_names
from mindlayers._module.module import Module
from mindlayers._module.walk import parameters_in
from mindlayers._tree import leaves

RESERVED = "every layer has this name already, so choose another"
# Saved layers may have fields with the names of these methods, which no other code calls.
_FREE_FOR_FIELDS = ("classify", "up_to")


def is_reserved(name: str, layer_base: type) -> bool:
    """Whether every layer already uses this private name, so that a user's class must not."""
    if not name.startswith("_") or name.endswith("_"):
        return False
    return hasattr(layer_base, name) or name in ("_cache", "_members", "_metadata", "_owners")


def check_class(cls: type, own: list[Field], layer_base: type) -> None:
    for name, value in vars(cls).items():
        if is_reserved(name, layer_base):
            raise SettingError(f"{cls.__name__}.{name}: {RESERVED}")
        if any(map(_has_weights, leaves(value))):
            raise SettingError(
                f"{cls.__name__}.{name}: every {cls.__name__} would share these weights; "
                "write child(lambda layer: ...) for a layer, or param(shape) for a weight"
            )
    if "__post_init__" in vars(cls):
        raise SettingError(
            f"{cls.__name__}.__post_init__ would never run: check settings in validate(), "
            "and build parts with param() or child()"
        )
    if "__call__" in vars(cls):
        raise SettingError(
            f"{cls.__name__}.__call__ would be skipped by predict, graphs and exports: "
            "put its code in forward"
        )
    local_names = defining_names()
    for field in own:
        if field.owner is cls:
            if hasattr(layer_base, field.name) and field.name not in _FREE_FOR_FIELDS:
                raise SettingError(f"{cls.__name__}.{field.name}: {RESERVED}")
            field.resolve_early(local_names)
        if any(isinstance(leaf, Counted) for leaf in leaves(field.default)):
            # Each layer gets a copy. Otherwise freeing one layer would free the shared default.
            field.factory = partial(copy.deepcopy, field.default)


def _has_weights(value: Any) -> bool:
    return isinstance(value, Parameter) or (
        isinstance(value, Module) and bool(parameters_in(value))
    )

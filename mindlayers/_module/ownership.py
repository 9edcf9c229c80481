"""Notices weights that a user's `forward` uses but that none of its layer's fields hold.

Such weights would be missing from a saved file, a copy and `parameters()`. Random numbers that
were drawn before the call, as under `functools.cache`, would be missing from a file too.
"""

import weakref
from typing import Any

from mindlayers._context import scope
from mindlayers._core import random
from mindlayers._core.parameter import Parameter
from mindlayers._core.sharing import unborrowed
from mindlayers._core.symbolic import spec_of
from mindlayers._core.tensor import Tensor, next_key
from mindlayers._errors import SettingError
from mindlayers._module.module import Module
from mindlayers._module.source_code import outside_values
from mindlayers._module.walk import parameters_in
from mindlayers._tree import leaves, map_leaves

# Keys of a layer's cache.
LAST_CALL = "last call"  # its latest arguments, with a `Spec` for each tensor
UNOWNED = "unowned weights"  # weak references to the outside weights that it has used, by key
DRAWN = "earlier draws"  # the random tensors from before a call that it has used, while they exist

REMEDY = "make it a field, as in `part: ml.Layer = ml.child(lambda layer: L.Linear(4, 4))`"
_MOST_COPIED = 1 << 22  # elements; a larger input is copied only when an attribute is set to it
_FLAGS = (type(None), bool, int, float, str)


class CustomCall:
    """One running call of a layer whose class a user wrote."""

    def __init__(self, layer: Module, arguments: Any) -> None:
        self.layer, self.first_key, self.drawn = layer, next_key(), random.state.weights_drawn
        given = list(leaves(arguments))
        self.is_unanswered = False  # `forward` has asked a trace for something that it lacks
        for leaf in given:  # `forward` may keep an input, and the caller may refill its array
            if isinstance(leaf, Tensor) and leaf._borrowed and leaf.size <= _MOST_COPIED:
                unborrowed(leaf)
        self.passed_in = {p._key for part in given for p in _weights_of(part)}
        self.inputs: set[int] | None = None  # None if other arguments may hold further tensors
        if all(isinstance(leaf, (Tensor, *_FLAGS)) for leaf in given):
            self.inputs = {leaf._key for leaf in given if isinstance(leaf, Tensor)}
            layer._cache[LAST_CALL] = map_leaves(
                lambda leaf: spec_of(leaf) if isinstance(leaf, Tensor) else leaf, arguments
            )

    def note_draw(self, tensor: Tensor) -> None:
        """Remember a random tensor that is older than this call and is not one of its inputs."""
        key = tensor._key
        if key < self.first_key and self.inputs is not None and key not in self.inputs:
            self.layer._cache.setdefault(DRAWN, weakref.WeakValueDictionary())[key] = tensor

    def note_use(self, weight: Parameter) -> None:
        """Remember a weight from outside the layer, and refuse one that this call has made."""
        if weight._key in _owned_keys(self.layer) or weight._key in self.passed_in:
            return
        if weight._key < self.first_key:
            self.layer._cache.setdefault(UNOWNED, {})[weight._key] = weakref.ref(weight)
        elif random.state.weights_drawn != self.drawn or (
            weight.trainable and scope.tape.get() is not None
        ):
            raise SettingError(
                f"{type(self.layer).__name__}.forward makes a new weight of shape {weight.shape} "
                f"at every call, which would never be trained or saved: {REMEDY}"
            )


def _weights_of(part: Any) -> list[Parameter]:
    if isinstance(part, Parameter):
        return [part]
    if isinstance(part, Module) and hasattr(part, "_members") and not part._freed_at:
        return list(parameters_in(part).values())
    return []


def _owned_keys(layer: Module) -> frozenset[int]:
    if "owned keys" not in layer._cache:
        layer._cache["owned keys"] = frozenset(p._key for p in _weights_of(layer))
    keys: frozenset[int] = layer._cache["owned keys"]
    return keys


def unowned_weights(layer: Module) -> list[Parameter | None]:
    """The outside weights that the layer's own `forward` uses; None for one that is gone.

    Until the layer has run, these are the weights in the variables that `forward` names.
    """
    if LAST_CALL in layer._cache or UNOWNED in layer._cache:
        return [reference() for reference in layer._cache.get(UNOWNED, {}).values()]
    named = leaves(list(outside_values(type(layer).forward)))
    return [p for part in named for p in _weights_of(part) if p._key not in _owned_keys(layer)]

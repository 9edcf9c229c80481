"""Remembers which weights were drawn without a seed, and so differ in each run of a program.

A resumed run compares all other starting weights with its checkpoint's. A layer notes the first
values of each such weight, so the note lapses when other values are loaded into it.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

from mindlayers._backends import to_host
from mindlayers._core import random
from mindlayers._core.parameter import Parameter
from mindlayers._core.structure import leaves
from mindlayers._core.tensor import own_copy
from mindlayers._core.walk import layers_in
from mindlayers._dtypes import Array

_NOTES = "unseeded weights"  # a key of a layer's cache
_NOTED_VALUES = 16


def _first_values(weight: Parameter) -> Array:
    return to_host(weight._readable().reshape(-1)[:_NOTED_VALUES]).copy()


def note_if_drawn_by_chance(layer: Any, built: Any) -> None:
    """Note the weights that an initialiser has just made for a layer, unless there is a seed."""
    if not random.is_seeded():
        drawn = {w: _first_values(w) for w in leaves(built) if isinstance(w, Parameter)}
        layer._cache.setdefault(_NOTES, {}).update(drawn)


def note(model: Any, weights: Collection[Parameter]) -> None:
    """Make these weights of a model, with the values that they have now, its unseeded ones."""
    for layer in layers_in(model):
        own = [w for w in layer._members.values() if isinstance(w, Parameter) and w in weights]
        layer._cache[_NOTES] = {weight: _first_values(weight) for weight in own}


def inherit(layer: Any, original: Any) -> None:
    """Give a layer the notes on the weights that it has taken from another."""
    own = {id(member) for member in layer._members.values()}
    taken = {w: values for w, values in original._cache.get(_NOTES, {}).items() if id(w) in own}
    layer._cache.setdefault(_NOTES, {}).update(taken)


def notes_of(layer: Any) -> dict[str, Any]:
    """The entries of a layer's cache that a copy of it needs."""
    return {_NOTES: dict(notes)} if (notes := layer._cache.get(_NOTES)) else {}


def weights_in(model: Any) -> set[Parameter]:
    """The model's weights that still hold unseeded values, in whatever precision."""
    return {
        weight
        for layer in layers_in(model)
        for weight, values in layer._cache.get(_NOTES, {}).items()
        if np.array_equal(own_copy(values, weight.dtype), _first_values(weight))
    }

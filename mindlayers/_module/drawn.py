"""Remembers which weights still hold the random values that they were made with.

A resumed run compares its starting weights with its checkpoint's. For these weights it compares
only the seed, as a restarted script may draw other values. A layer notes the first values of each
such weight, and so can tell when other values have been loaded into it.
"""

from collections.abc import Collection
from typing import Any

import numpy as np

from mindlayers._backends import to_host
from mindlayers._core import random
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import own_copy
from mindlayers._dtypes import Array
from mindlayers._module.module import Module
from mindlayers._module.walk import layers_in
from mindlayers._tree import leaves

_NOTES = "drawn weights"  # a key of a layer's cache: for each weight, its seed and first values
_NOTED_VALUES = 16


def _first_values(weight: Parameter) -> Array:
    return to_host(weight._readable().reshape(-1)[:_NOTED_VALUES]).copy()


def note_new(layer: Module, built: Any) -> None:
    """Note the weights that an initialiser has just made for a layer."""
    seed = random.chosen_seed()
    drawn = {w: (seed, _first_values(w)) for w in leaves(built) if isinstance(w, Parameter)}
    layer._cache.setdefault(_NOTES, {}).update(drawn)


def note_unseeded(model: Module, weights: Collection[Parameter]) -> None:
    """Treat these weights, and no others, as freshly drawn from an unknown seed."""
    for layer in layers_in(model):
        own = [w for w in layer._members.values() if isinstance(w, Parameter) and w in weights]
        layer._cache[_NOTES] = {weight: (None, _first_values(weight)) for weight in own}


def inherit(layer: Module, original: Module) -> None:
    """Give a layer the notes on the weights that it has taken from another."""
    own = {id(member) for member in layer._members.values()}
    taken = {w: values for w, values in original._cache.get(_NOTES, {}).items() if id(w) in own}
    layer._cache.setdefault(_NOTES, {}).update(taken)


def notes_of(layer: Module) -> dict[str, Any]:
    """The entries of a layer's cache that a copy of it needs."""
    return {_NOTES: dict(notes)} if (notes := layer._cache.get(_NOTES)) else {}


def seeds_in(model: Module) -> dict[Parameter, int | None]:
    """The seed of each weight that still holds its drawn values, in whatever precision."""
    return {
        weight: seed
        for layer in layers_in(model)
        for weight, (seed, values) in layer._cache.get(_NOTES, {}).items()
        if np.array_equal(own_copy(values, weight.dtype), _first_values(weight))
    }

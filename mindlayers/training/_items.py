"""Splits a batch, or an item of a data set, into its inputs, its targets and its weights."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mindlayers._errors import InputError
from mindlayers._module import masks
from mindlayers._module.module import Module
from mindlayers._module.raw_routes import is_one_raw_input
from mindlayers.training._columns import on_host


def ends_in_weights(item: Sequence[Any], model: Module | None, is_batch: bool) -> bool:
    """Whether an item is Keras's `(x, y, weights)`, and not `(x1, x2, y)`. The model decides."""
    if len(item) != 3 or model is None:
        return False
    first, second, last = item
    is_bundle = isinstance(first, tuple | Mapping) and not is_one_raw_input(model, first)
    if last is None or (is_bundle and not _are_texts(first)):
        return True
    entry = model
    while chain := entry._chain():
        entry = chain[0]
    names = entry._positional_inputs()
    if len(names) < 2:
        return bool(names)
    if names[1] in (masks.MASK, masks.PADDING):  # which is filled in if it is not given
        return not _may_be_mask(first, second, is_batch)
    if is_batch and isinstance(first, list) and all(hasattr(part, "shape") for part in first):
        rows = {_shape(part)[:1] for part in (*first, last)}
        if len(rows) == 1 and 1 < len(first) <= len(names) and rows != {(len(first),)}:
            return True  # a `DataLoader` has turned a tuple of inputs into a list
    if is_batch and names[1] == masks.LENGTHS and _are_unpadded(first):
        return True
    if _needs(entry, names[1]):
        return False
    if not entry._is_custom and entry._declared_inputs() is None:  # such as an LSTM's state
        return "mask" not in names[1] or not _may_be_mask(first, second, is_batch)
    raise InputError(
        f"three parts could be (x, {names[1]}, targets) or (x, targets, weights), as the model "
        f"can do without {names[1]!r}. Write ((x, {names[1]}), targets) or ((x,), targets, weights)"
    )


def _are_texts(part: Any) -> bool:
    """A `DataLoader` gives a batch of texts as a tuple."""
    return isinstance(part, tuple) and bool(part) and isinstance(part[0], str)


def _are_unpadded(part: Any) -> bool:
    """Whether a batch holds sequences of different lengths, which are then filled in."""
    return isinstance(part, list) and len({_shape(row)[:1] for row in part}) > 1


def _shape(part: Any) -> tuple[int, ...]:
    """The shape of an array, or of nested lists by their first entries."""
    if isinstance(part, list):
        return (len(part), *(_shape(part[0]) if part else ()))
    return tuple(getattr(part, "shape", ()))


def _may_be_mask(first: Any, second: Any, is_batch: bool) -> bool:
    """Whether the second part has a 0 or a 1 for each step of the first."""
    shape = _shape(second)
    if len(shape) <= is_batch or shape[-1:] != _shape(first)[is_batch : is_batch + 1]:
        return False
    return bool(np.isin(on_host(second[0] if is_batch else second), (0, 1)).all())


def _needs(layer: Module, name: str) -> bool:
    """Whether a layer cannot be called without this input."""
    layer = getattr(layer, "whole", layer) if layer._type == "Truncated" else layer
    if layer._declared_inputs() is not None:
        return name not in getattr(layer, "optional_inputs", ())
    parameter = inspect.signature(layer.forward).parameters[name]
    return parameter.default is parameter.empty

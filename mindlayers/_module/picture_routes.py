"""Finds out how the pictures for each input of a model are to be prepared.

The answer may be in the model's own metadata, or in that of a part which gets the input.
"""

import copy
import os
from collections.abc import Iterator, Sequence
from typing import Any, get_type_hints

import numpy as np
from numpy.typing import NDArray

from mindlayers._errors import SettingError
from mindlayers._ir.dims import known
from mindlayers._ir.program import Value
from mindlayers._module.module import Module, Place
from mindlayers._module.pictures import Augmenting, Preprocessing, is_path, listed_pictures
from mindlayers._module.raw_input import RawInput
from mindlayers._module.stand_in import StandIn
from mindlayers._module.walk import layers_in
from mindlayers.serialization.errors import naming_file
from mindlayers.serialization.fields import field_type

_KEY = "preprocessing"
_TAKEN_FROM = "metadata of its chain"
_PLACE = "the metadata's preprocessing"


class PictureReader(RawInput):
    """Encodes the pictures for one input of a model. It is no layer of that model."""

    _raw_kind = "picture"

    def __init__(self, model: Module, place: Place) -> None:
        self._model, self._steps = model, preparation_for(model, place)

    def _describe(self) -> str:
        return self._model._describe()

    def _encode(self, raw: Any) -> NDArray[np.float32]:
        return self._steps.read_batch(raw)

    def _encoded_form(self) -> tuple[Sequence[int | str | None], str]:
        return ("batch", self._steps.channels, *(self._steps.size or (None, None))), "float32"

    def _samples(self, raw: Any) -> list[Any]:
        """The pictures, unread. What can be checked without reading them is, before training."""
        for part in layers_in(self._model):
            if isinstance(part, Augmenting):
                part._check_preparation(self._steps)
        sources = listed_pictures(raw)
        for path in filter(is_path, sources):
            with naming_file(os.fspath(path), "read"):
                os.stat(path)
        return sources


def preparation_for(
    layer: Module, place: Place = 0, overrides: dict[str, Any] | None = None
) -> Preprocessing:
    """How to prepare pictures for this input of a model.

    `overrides` come first, then the metadata, then the shape that the model shows it takes.
    """
    given = _described(layer, place)
    hints = get_type_hints(Preprocessing, include_extras=True)
    if not isinstance(given, dict) or given.keys() - hints.keys():
        raise SettingError(f"{_PLACE}: expected keys among {list(hints)}, found {given!r:.200}")
    values = _shown(layer, place) | given | (overrides or {})
    for name, value in values.items():
        try:
            values[name] = field_type(hints[name]).coerce(value)
        except SettingError as error:
            raise SettingError(f"{_PLACE}: {name}: {error}") from None
    steps = Preprocessing(**values)
    if {len(steps.mean), len(steps.std)} - {1, steps.channels}:
        raise SettingError(f"{_PLACE}: expected a mean and a std for {steps.channels} channels")
    return steps


def _described(layer: Module, place: Place) -> Any:
    """The metadata's entry for this input, or an empty one."""
    found = list(_descriptions(layer, place))
    if any(other != found[0] for other in found):
        raise SettingError(
            "the model's parts prepare pictures in different ways; say which is right in the "
            'whole model\'s metadata["preprocessing"]'
        )
    if found:
        return found[0]
    inner = next((part for part in layers_in(layer) if _KEY in part._metadata), None)
    places = range(len(layer._positional_inputs()))
    if inner is not None and not any(list(_descriptions(layer, other)) for other in places):
        raise SettingError(
            f"{inner._describe()} inside the model says how to prepare pictures, but it does not "
            "get this input unchanged, so that may not hold. Say how to prepare them in the whole "
            "model's metadata[\"preprocessing\"], which may be a copy of that part's"
        )
    return {}


def inherit_preparation(chain: Module) -> None:
    """Give a new chain the preparation of the chain from which its first layer was taken.

    So `Sequential([*base[:-1], head])` prepares pictures as `base` does. A part that has a
    preparation of its own keeps the last word.
    """
    first = _first_reader(chain)
    origin = {} if first is None else first._cache.get(_TAKEN_FROM, {})
    if _KEY in origin and not any(_KEY in part._metadata for part in layers_in(chain)):
        chain._metadata[_KEY] = copy.deepcopy(origin[_KEY])


def note_preparation(chain: Module) -> None:
    """Let a chain's first layer remember the metadata of the chain, for `inherit_preparation`."""
    if (first := _first_reader(chain)) is not None:
        notes = first._cache
        if _KEY in chain._metadata or _KEY not in notes.get(_TAKEN_FROM, {}):
            notes[_TAKEN_FROM] = chain._metadata


def _first_reader(chain: Module) -> Module | None:
    return next((part for part in chain._children() if not only_augments(part)), None)


def _descriptions(layer: Module, place: Place) -> Iterator[Any]:
    """The layer's own entry, or else those of the layers that get this input."""
    if _KEY in layer._metadata:
        yield layer._metadata[_KEY]
        return
    readers = _readers(layer, place)
    if not readers and (layer._is_custom or isinstance(layer, StandIn)):
        readers = [(part, 0) for part in layer._children()]  # a user's code may call any of them
    for reader in readers:
        yield from _descriptions(*reader)


def _shown(layer: Module, place: Place) -> dict[str, Any]:
    """The channels and the size that a graph's input or the first convolution asks for."""
    for position, declared in enumerate(layer._declared_inputs() or ()):
        if place in (position, declared.name) and len(shape := declared._shape or ()) == 4:
            size = shape[2:] if known(*shape[2:]) else None
            return {"channels": 1 if known(shape[1]) and shape[1] == 1 else 3, "size": size}
    if readers := _readers(layer, place):
        return _shown(*readers[0])
    return {"channels": 1 if getattr(layer, "in_channels", 3) == 1 else 3}


def _readers(layer: Module, place: Place) -> Sequence[tuple[Module, Place]]:
    """The children that get this input, either unchanged or through augmentation alone."""
    fed = layer._layers_fed(place)
    if not any(only_augments(part) for part, _ in fed):
        return fed
    if not layer._held_programs():  # a chain
        return [(part, 0) for part in layer._children() if not only_augments(part)][:1]
    names = layer._positional_inputs()
    pictures = [Value(names.index(place) if isinstance(place, str) else place)]
    readers: list[tuple[Module, Place]] = []
    for step in layer._held_programs()[0].steps:
        arguments: list[tuple[Place, Any]] = [*enumerate(step.args), *step.kwargs.items()]
        for where, argument in arguments:
            if isinstance(step.target, Module) and type(argument) is Value and argument in pictures:
                if only_augments(step.target):
                    pictures.append(step.results)
                else:
                    readers.append((step.target, where))
    return readers


def only_augments(layer: Module) -> bool:
    """Whether a layer is augmentation alone, so the next one takes pictures prepared as it does."""
    if _KEY in layer._metadata or layer._is_custom or layer._held_programs():
        return False
    children = layer._children()
    return all(map(only_augments, children)) if children else isinstance(layer, Augmenting)

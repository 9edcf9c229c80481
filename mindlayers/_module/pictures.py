"""Turns paths and Pillow images into the arrays that a model takes.

A model says how in `metadata["preprocessing"]`. Python and the command line both come here.
"""

import copy
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_type_hints

import numpy as np
from numpy.typing import NDArray

from mindlayers._errors import FormatError, InputError, SettingError
from mindlayers._ir.dims import known
from mindlayers._ir.program import Value
from mindlayers._module.module import Module, Place
from mindlayers._module.picture_files import is_picture
from mindlayers._module.picture_pixels import decoded
from mindlayers._module.raw_input import RawInput, is_numeric
from mindlayers._module.stand_in import StandIn
from mindlayers._module.walk import layers_in
from mindlayers.serialization.errors import naming_file
from mindlayers.serialization.fields import Above, Max, Min, field_type

Side = Annotated[int, Min(1), Max(16384)]

_KEY = "preprocessing"
_MOST_PIXELS = 2**24
_TAKEN_FROM = "metadata of its chain"
_PLACE = "the metadata's preprocessing"


class Augmenting:
    """Marks a layer that varies pictures in training. It takes them as the next layer does."""

    def _check_preparation(self, steps: "Preprocessing") -> None:
        """Raise `SettingError` if the layer would misread pictures that are prepared so."""


class PictureSet:
    """A data set of pictures. As the input of a model, it stands for its paths."""

    inputs: list[str]


@dataclass(frozen=True)
class Preprocessing:
    """The steps from a picture to a model's input."""

    size: tuple[Side, Side] | None = None  # height and width
    channels: Literal[1, 3] = 3
    resize: Side | None = None  # the shorter side, before the centre is cut to `size`
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos"] = "bilinear"
    mean: tuple[float, ...] = (0.0,)
    std: tuple[Annotated[float, Above(0)], ...] = (1.0,)
    stretch: tuple[Side, Side] | None = None  # in place of `resize`: both sides, whatever the shape
    longest: Side | None = None  # the most that `resize` may make the longer side
    whole_pixels: bool = False  # whether to resize all of it, and then cut between its pixels

    def read(self, source: Any, row: int = 0) -> NDArray[np.float32]:
        """One picture as (channels, height, width), upright, with transparency as white."""
        picture = decoded(source, "L" if self.channels == 1 else "RGB", _name(source, row))
        levels = np.asarray(self._fit(picture), np.float32).clip(0, 255)
        pixels = np.broadcast_to(np.atleast_3d(levels / 255), (*levels.shape[:2], self.channels))
        return np.ascontiguousarray(((pixels - self.mean) / self.std).transpose(2, 0, 1), "f4")

    def read_batch(self, sources: Any) -> NDArray[np.float32]:
        """Pictures as (batch, channels, height, width). A lone picture is a batch of one."""
        listed = _listed(sources)
        pictures = [self.read(source, row) for row, source in enumerate(listed)]
        for row, picture in enumerate(pictures):
            if picture.shape != pictures[0].shape:
                raise FormatError(
                    f"{_name(listed[row], row)}: expected the size of {_name(listed[0], 0)}, "
                    f"{pictures[0].shape[1:]}, found {picture.shape[1:]}; to resize pictures, "
                    'set model.metadata["preprocessing"] = {"size": [height, width]}'
                )
        return np.stack(pictures)

    def _fit(self, picture: Any) -> Any:
        from PIL.Image import Resampling

        if self.size is None and self.resize is None and self.stretch is None:
            return picture
        width, height = picture.size
        if self.stretch or (self.resize and (self.whole_pixels or self.longest)):
            return self._resized_then_cut(picture, Resampling[self.interpolation.upper()])
        scale = self.resize / min(width, height) if self.resize else 0.0
        if self.size is not None:
            scale = max(scale, self.size[0] / height, self.size[1] / width)
        rows, columns = self.size or (round(height * scale), round(width * scale))
        # Only the part that is kept is resampled, so a long, thin picture costs no more.
        left, top = max(width - columns / scale, 0) / 2, max(height - rows / scale, 0) / 2
        box = left, top, width - left, height - top
        return picture.resize((columns, rows), Resampling[self.interpolation.upper()], box)

    def _resized_then_cut(self, picture: Any, interpolation: Any) -> Any:
        """The picture as transformers prepares it."""
        short, long = sorted(picture.size)
        side: float = self.resize or short
        if self.longest and side * long / short > self.longest:
            side = self.longest * short / long
        sides = round(side), int(side * long / short)
        rows, columns = self.stretch or (sides if picture.height == short else sides[::-1])
        height, width = self.size or (rows, columns)
        top, left = (rows - height) // 2, (columns - width) // 2
        kept = left, top, left + width, top + height
        if rows * columns > _MOST_PIXELS and min(top, left) >= 0:  # a long, thin picture
            box = np.multiply(kept, (picture.width / columns, picture.height / rows) * 2)
            return picture.resize(
                (width, height), interpolation, tuple(np.minimum(box, picture.size * 2))
            )
        return picture.resize((columns, rows), interpolation).crop(kept)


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
        sources = _listed(raw)
        for path in filter(_is_path, sources):
            with naming_file(os.fspath(path), "read"):
                os.stat(path)
        return sources


def are_pictures(value: Any, on_disk: bool = False) -> bool:
    """Whether a value is a picture's path or a Pillow image, or a list or column of them.

    With `on_disk`, a path that is merely named like a picture does not count.
    """
    if is_numeric(value):
        return False
    if isinstance(value, PictureSet):
        return True
    if isinstance(first := _first(value), str | os.PathLike):
        return is_picture(os.fsdecode(first)) and (not on_disk or os.path.isfile(first))
    return _is_image(first)


def are_paths(value: Any) -> bool:
    """Whether a value is a text or a path, or a list or column of them."""
    return _is_path(_first(value))


def _first(value: Any) -> Any:
    is_column = isinstance(value, list | tuple) or len(getattr(value, "shape", ())) == 1
    return next((item for item in value if not _is_missing(item)), None) if is_column else value


def _is_missing(item: Any) -> bool:
    return item is None or (isinstance(item, float) and item != item)


def _listed(sources: Any) -> list[Any]:
    """One picture, or any list or column of them, as a list. Anything else is refused by row."""
    sources = sources.inputs if isinstance(sources, PictureSet) else sources
    listed = [sources] if _is_path(sources) or _is_image(sources) else list(sources)
    for row, source in enumerate(listed):
        if not _is_path(source) and not _is_image(source):
            raise InputError(
                f"row {row}: expected the path of a picture or a Pillow image, found {source!r:.60}"
            )
    return listed


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _is_image(value: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")  # without it, nobody can have made an image
    return pillow is not None and isinstance(value, pillow.Image)


def _name(source: Any, row: int) -> str:
    return str(os.fspath(source)) if _is_path(source) else f"the picture in row {row}"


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

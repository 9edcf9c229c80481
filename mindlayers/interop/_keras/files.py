"""The two containers of a Keras model: a zip, or the older single HDF5 file."""

import re
from typing import Any, NamedTuple, TypeAlias

from mindlayers._errors import FormatError
from mindlayers.interop._common.archive import Archive, is_zip
from mindlayers.interop._common.cursor import Cursor
from mindlayers.interop._common.records import decode, parse
from mindlayers.interop._keras.hdf5 import SIGNATURE, Hdf5, read_hdf5

Version: TypeAlias = tuple[int, int]


class KerasFile(NamedTuple):
    place: str
    description: Any  # the model's JSON, parsed
    version: Version  # of the Keras that wrote it
    weights: Hdf5
    is_zip: bool
    backend: str | None = None


def read_keras_file(source: Cursor) -> KerasFile:
    place = source.place
    if is_zip(source):
        archive = Archive(source)
        description, metadata = _json(archive, "config.json"), _json(archive, "metadata.json")
        version = _version(isinstance(metadata, dict) and metadata.get("keras_version"), place)
        with archive.open("model.weights.h5") as entry:
            data = entry.rest()
        weights = read_hdf5(data, entry.place, source.budget)
        return KerasFile(place, description, version, weights, is_zip=True)
    if source.peek(len(SIGNATURE)) != SIGNATURE:
        raise source.wrong_kind("a Keras model, as .keras or .h5")
    weights = read_hdf5(source.rest(), place, source.budget)
    text = weights.attribute("/", "model_config")
    if not isinstance(text, str):
        raise FormatError(
            f"{place}: this HDF5 file describes no model. If it comes from Keras's "
            'save_weights(), load it in Keras and call model.save("model.keras")'
        )
    stated, backend = (
        weights.attribute("/", name) or weights.attribute("model_weights", name)
        for name in ("keras_version", "backend")
    )
    description = parse(text, f"{place}: model_config")
    return KerasFile(place, description, _version(stated, place), weights, False, backend)


def _json(archive: Archive, name: str) -> Any:
    with archive.open(name) as entry:
        return parse(decode(entry.rest(), entry.place), entry.place)


def _version(stated: Any, place: str) -> Version:
    found = re.match(r"([23])\.(\d{1,4})", stated) if isinstance(stated, str) else None
    if found is None:
        raise FormatError(f"{place}: expected a file of Keras 2 or 3, found version {stated!r:.30}")
    version = int(found[1]), int(found[2])
    # TensorFlow 2.0 to 2.3 marked their files "2.2.4-tf" or "2.3.0-tf", and compute as 2.4 does.
    return max(version, (2, 4)) if stated.endswith("-tf") else version

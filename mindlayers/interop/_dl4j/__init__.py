"""Import of the zips that DL4J's `ModelSerializer` writes."""

import numpy as np

from mindlayers._dtypes import FLOATS
from mindlayers._errors import FormatError, SettingError
from mindlayers._layer.graph import Graph
from mindlayers._module import precision
from mindlayers.interop._common.archive import Archive, is_zip
from mindlayers.interop._common.building import blaming, refuse_unknown
from mindlayers.interop._common.cursor import Source, open_source
from mindlayers.interop._common.records import read_record
from mindlayers.interop._dl4j.config import read_network
from mindlayers.interop._dl4j.networks import build_graph, unknown_classes
from mindlayers.interop._dl4j.normalizer import Normalizer, read_normalizer
from mindlayers.interop._dl4j.site import Build
from mindlayers.interop.nd4j._stream import read_stream


def from_dl4j(
    path: Source, *, normalize: bool | None = None, max_bytes: int | None = None
) -> Graph:
    """Open a DL4J model zip, sequential or graph, from a path, bytes or a binary file.

    The result takes and gives the same arrays as DL4J's `output`, so sequences are
    `(batch, features, time)`. It computes in the precision of the stored weights.

    If the zip holds a normalizer, pass `normalize=True` to build it into the model, or False to
    leave it out. `max_bytes` is the most that the zip may expand to.
    """
    if not isinstance(normalize, bool | None):
        raise SettingError(f"normalize: expected True or False, found {normalize!r:.60}")
    with open_source(path, max_bytes) as file:
        if not is_zip(file):
            raise file.wrong_kind("a DL4J model, a zip of configuration.json and coefficients.bin")
        archive = Archive(file)
        with archive.open("configuration.json") as entry:
            document = read_record(entry, "a DL4J configuration", "confs", "vertices")
        network = read_network(document)
        refuse_unknown(file.place, unknown_classes(network))
        build = _coefficients(archive)
        normalizer = _normalizer(archive, normalize, file.place)
    with precision.inheriting(), blaming(document.place):
        model = build_graph(network, build, normalizer)
    if build.used != build.coefficients.size:
        raise FormatError(
            f"{file.place}: expected {build.used:,} coefficients for these layers,"
            f" found {build.coefficients.size:,}"
        )
    for cause, frozen in sorted(build.omissions.items()):
        weights = tuple(name for name in model.named_parameters() if name.startswith(f"{frozen}."))
        if frozen is None or weights:
            model._add_training_difference(cause, "training" if frozen is None else weights)
    return model


def _normalizer(archive: Archive, normalize: bool | None, place: str) -> Normalizer | None:
    if normalize is None and "normalizer.bin" in archive:
        raise SettingError(
            f"{place}: the network was trained on normalised data, and the zip holds its "
            "normalizer. Pass normalize=True (--normalize yes) for a model that takes raw data, or "
            "normalize=False (--normalize no) for one that takes data that you have normalised"
        )
    if not normalize:
        return None
    with archive.open("normalizer.bin") as entry:
        return read_normalizer(entry)


def _coefficients(archive: Archive) -> Build:
    # DL4J marks a network that has no weights, and leaves their entry empty.
    if "noParams.marker" in archive:
        return Build(np.empty(0, np.float32), "float32")
    with archive.open("coefficients.bin") as entry:
        flat = read_stream(entry).ravel()
        entry.finish("the coefficients")
    if flat.dtype.name not in FLOATS:
        raise FormatError(f"{entry.place}: expected floats, found {flat.dtype.name}")
    return Build(flat, flat.dtype.name)

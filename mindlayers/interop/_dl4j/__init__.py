"""Import of the zips that DL4J's `ModelSerializer` writes."""

import warnings

import numpy as np

from mindlayers._core import precision
from mindlayers._core.graph import Graph
from mindlayers._dtypes import FLOATS
from mindlayers._errors import FormatError, MindLayersWarning
from mindlayers.interop._dl4j.config import read_network
from mindlayers.interop._dl4j.networks import build_graph, unknown_classes
from mindlayers.interop._dl4j.site import Build
from mindlayers.interop._java.archive import Archive, is_zip
from mindlayers.interop._java.building import blaming, refuse_unknown
from mindlayers.interop._java.cursor import Source, open_source
from mindlayers.interop._java.records import read_record
from mindlayers.interop.nd4j._stream import read_stream


def from_dl4j(path: Source, *, max_bytes: int | None = None) -> Graph:
    """Open a DL4J model zip, sequential or graph, from a path, bytes or a binary file.

    The result takes and gives what DL4J's `output` does, so sequences are
    `(batch, features, time)`, and it computes in the precision of its coefficients.
    `max_bytes` replaces the limit on what the zip may expand to.
    """
    with open_source(path, max_bytes) as file:
        if not is_zip(file):
            raise file.wrong_kind("a DL4J model, a zip of configuration.json and coefficients.bin")
        archive = Archive(file)
        with archive.open("configuration.json") as entry:
            document = read_record(entry, "a DL4J configuration", "confs", "vertices")
        network = read_network(document)
        refuse_unknown(file.place, unknown_classes(network))
        build = _coefficients(archive)
    with precision.inheriting(), blaming(document.place):
        model = build_graph(network, build)
    if build.used != build.coefficients.size:
        raise FormatError(
            f"{file.place}: expected {build.used:,} coefficients for these layers,"
            f" found {build.coefficients.size:,}"
        )
    if "normalizer.bin" in archive:
        build.omissions.add(
            "the normalizer is not part of the model, as it is not in DL4J; normalise the inputs"
        )
    for omission in sorted(build.omissions):
        warnings.warn(f"{file.place}: {omission}", MindLayersWarning, stacklevel=2)
    return model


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

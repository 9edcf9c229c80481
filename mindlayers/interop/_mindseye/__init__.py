"""Import of MindsEye's models, as JSON or zip."""

from collections.abc import Sequence
from typing import get_args

from mindlayers._errors import SettingError
from mindlayers._layer.layer import Layer
from mindlayers._module import precision
from mindlayers.interop._java.archive import Archive, is_zip
from mindlayers.interop._java.building import refuse_unknown
from mindlayers.interop._java.cursor import Source, open_source
from mindlayers.interop._java.records import read_record
from mindlayers.interop._mindseye.networks import RULES, Builder
from mindlayers.interop._mindseye.spec import Era, Reading
from mindlayers.interop._mindseye.structure import Survey
from mindlayers.interop._mindseye.tensors import TensorReader


def from_mindseye(
    path: Source,
    dense_order: Era = "auto",
    *,
    pooling: Era = "auto",
    outputs: str | Sequence[str] | None = None,
    max_bytes: int | None = None,
) -> Layer:
    """Open a MindsEye model from a path, bytes or a binary file.

    Inputs and outputs gain a leading batch axis, so images are `(batch, bands, height, width)`.
    MindsEye changed the order of dense weights in January 2018 and the edges of GPU pooling in
    March 2019. A file that needs either and does not show its age is refused until `dense_order`
    or `pooling` is `"old"` or `"new"`. `outputs` is a label, or several, to compute instead of the
    network's head; inputs that they do not need are left out. `max_bytes` replaces the limit on
    what a zip may expand to.

    >>> text = b'{"class": "com.simiacryptus.mindseye.layers.java.BiasLayer", "bias": [1, 2]}'
    >>> from_mindseye(text).predict([[10.0, 20.0]])
    array([[11., 22.]])
    """
    for name, era in ("dense_order", dense_order), ("pooling", pooling):
        if era not in get_args(Era):
            raise SettingError(f"{name}: expected 'auto', 'old' or 'new', found {era!r}")
    with open_source(path, max_bytes) as file, precision.inheriting():
        archive = Archive(file) if is_zip(file) else None
        if archive is None:
            document = read_record(file, "a MindsEye model", "class")
        else:
            with archive.open("model.json") as entry:
                document = read_record(entry, "a MindsEye model", "class")
        survey = Survey(document.place)
        root = survey.visit(document)
        unknown = (e.java_class for e in survey.entries if not e.wiring and e.kind not in RULES)
        refuse_unknown(file.place, unknown)
        tensors = TensorReader(file, archive)
        return Builder(Reading(tensors, survey, dense_order, pooling)).model(root, outputs)

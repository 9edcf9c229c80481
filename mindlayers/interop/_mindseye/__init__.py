"""Import of MindsEye's models, as JSON or zip."""

from collections.abc import Sequence
from typing import get_args

from mindlayers._errors import SettingError
from mindlayers._layer.layer import Layer
from mindlayers._module import precision
from mindlayers.interop._common.archive import Archive, is_zip
from mindlayers.interop._common.building import refuse_unknown
from mindlayers.interop._common.cursor import Source, open_source
from mindlayers.interop._common.records import read_record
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

    MindsEye changed the order of dense weights in January 2018, and how GPU pooling treats edges in
    March 2019. If that matters for a file that does not show its age, an error asks you to pass
    `"old"` or `"new"` as `dense_order` or `pooling`.

    `outputs` names one or more of the file's labels, to compute in place of the network's head.
    Inputs that they do not need are left out. `max_bytes` is the most that a zip may expand to.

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

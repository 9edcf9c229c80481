"""Settles what ambiguous data means, by trying the model on a little of it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mindlayers._context import scope
from mindlayers._core.tensor import Tensor, as_tensor
from mindlayers._layer.layer import Layer
from mindlayers._module.masks import reads_sequences
from mindlayers._module.side_effects import side_effects_undone
from mindlayers._tree import leaves, map_leaves
from mindlayers.training._columns import Form
from mindlayers.training._fixed_batch import are_close, fixed_batch, for_any_rows
from mindlayers.training._named_outputs import terms_of
from mindlayers.training._readings import tensors_among, uses_of_outputs
from mindlayers.training._samples import Samples, apply, unlabelled
from mindlayers.training._sources import Reading
from mindlayers.training._streams import parts_of


def _outputs(model: Layer, samples: Samples, columns: Any) -> Any:
    with side_effects_undone(model), scope.using(scope.tape, None):
        return apply(for_any_rows(model, fixed_batch(model)), samples.split(columns)[0])


def _tried(model: Layer, x: Any, rows: Any = None) -> Tensor | None:
    """The model's first output for these inputs, or for some rows of them. None if it fails."""
    try:
        samples = unlabelled(x, Reading(model))
        rows = np.arange(samples.size) if rows is None else rows
        found = tensors_among(_outputs(model, samples, samples.take(rows)))[0]
    except Exception:  # a user's model may raise anything for inputs that it does not take
        return None
    return found if found.shape[:1] == rows.shape else None


def _row_count(part: Any) -> int | None:
    """The length that all the arrays of a part have, if they have one."""
    if isinstance(part, Mapping) or (isinstance(part, tuple) and part):
        counts = set(map(_row_count, part.values() if isinstance(part, Mapping) else part))
        return counts.pop() if len(counts) == 1 else None
    shape = getattr(part, "shape", ())
    return len(part) if shape or isinstance(part, list) else None


def is_list_of_batches(data: Any, model: Layer | None, prefers_rows: bool = False) -> bool:
    """Whether the items of a list are batches, and not rows.

    They are if the model takes them only as batches. If it takes them both ways, they are
    batches where it answers each entry of their first axis alone, unless `prefers_rows`.
    """
    if not isinstance(data, list) or not data or model is None:
        return False
    if not isinstance(data[0], tuple | list) or len(data[0]) < 2 or data[0][1] is None:
        return False
    x, y, _ = parts_of(data[0], model)
    count = _row_count(x)
    if not count or count != _row_count(y) or (as_batch := _tried(model, x)) is None:
        return False
    form, parts = Form.of(x)
    as_row = _tried(model, form.build([[part] for part in parts]))
    if as_row is None or (count > 1 and count not in as_row.shape[1:]):
        return True
    if prefers_rows and not reads_sequences(model):  # only sequences may differ in length
        prefers_rows = _row_count(parts_of(data[-1], model)[0]) == count
    if prefers_rows or as_row.shape[1:] != as_batch.shape or np.ndim(parts[0][0]) < 1:
        return False
    repeated = _tried(model, x, np.zeros(count + 1, np.int64))
    return (
        repeated is not None
        and repeated.shape[1:] == as_batch.shape[1:]
        and are_close(repeated, as_batch[:1])
    )


def find_one_hot(samples: Samples) -> None:
    """Note the integer targets that have the shape of the logits which a cross-entropy reads.

    Class numbers have one axis fewer, so these can only be one-hot rows.
    """
    reading, first = samples.source.reading, np.arange(1)
    known = samples.arrays[samples.input_count :]
    if all(a is not None and (a.ndim < 2 or a.dtype.kind not in "iu") for a in known):
        return
    places = [
        place
        for place, part in enumerate(samples.take_targets(first)[0], samples.input_count)
        if part.dtype.kind in "iu" and part.shape[1:2] > (1,) and np.isin(part, (0, 1)).all()
    ]
    if not places or reading.model is None or reading.loss is None:
        return
    columns = list(samples.take(first))
    for place in places:
        columns[place] = Tensor(columns[place], "float32")
    try:
        outputs = _outputs(reading.model, samples, columns)
        targets = map_leaves(as_tensor, samples.split(columns)[1])
        given = [(term.layer, *term.given(outputs, targets)) for term in terms_of(reading.loss)]
    except Exception:  # the checks before the first step will report it in their own words
        return
    for layer, read, wanted in given:
        if any(use.op == "soft_cross_entropy" for use in uses_of_outputs(layer, read, wanted)):
            shapes = [getattr(output, "shape", None) for output in leaves(read)]
            are_read = (p for p in places if any(columns[p] is t for t in leaves(wanted)))
            reading.one_hot.update(p for p in are_read if columns[p].shape in shapes)

"""Gives a model's outputs for a whole data set, in batches and over ranks."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._layer.layer import Layer
from mindlayers._module.masks import keeps_steps
from mindlayers._tree import leaves, map_leaves
from mindlayers.serialization.fields import Size, checked_argument
from mindlayers.training._evaluation import parts_of_ranks
from mindlayers.training._fixed_batch import fixed_batch, for_any_rows
from mindlayers.training._mpi import ranks_for
from mindlayers.training._samples import Samples, apply, unlabelled
from mindlayers.training._sources import Reading
from mindlayers.training._streams import inputs_in, is_stream
from mindlayers.training._trials import is_list_of_batches


def predict(
    model: Layer, x: Any, *, batch_size: int = 256, distributed: bool = False
) -> NDArray[Any] | Any:
    """Run `model.predict` batch by batch. `x` may have any form that `Trainer.fit` takes.

    If `x` gives ready-made batches, each is `inputs`, `(inputs,)` or `(inputs, targets)`. With
    `distributed=True`, each MPI rank runs a part of the rows, and all get every answer, in order.

    >>> from mindlayers.layers import ReLU
    >>> predict(ReLU(), [-1.0, 2.0, 3.0], batch_size=2)
    array([0., 2., 3.])
    """
    ranks = ranks_for(distributed)
    is_padded: list[bool] = []

    def own_part(rows: Any) -> tuple[Samples, list[Any]]:
        checked_argument("model", model, Layer)
        size = checked_argument("batch_size", batch_size, Size)
        samples = unlabelled(rows, Reading(model))
        is_padded.append(samples.is_padded)
        return samples, list(_outputs(model, samples, ranks.share(samples.size), size))

    has_batches = isinstance(model, Layer) and (is_stream(x) or _has_batches(x, model))
    outputs = [
        output
        for rows in (inputs_in(x, model) if has_batches else [x])
        for part in parts_of_ranks(ranks, "predict", partial(own_part, rows))
        for output in part
    ]
    differ_in_steps = any(is_padded) or (has_batches and keeps_steps(model))
    arrays = zip(*map(leaves, outputs))
    joined = map(_joined, map(_of_one_length, arrays) if differ_in_steps else arrays)
    return map_leaves(lambda _: next(joined), outputs[0])


def _has_batches(x: Any, model: Layer) -> bool:
    """Whether a list holds batches with their targets. Parts of one shape are those of a row."""
    first = x[0] if isinstance(x, list) and x else None
    if not isinstance(first, tuple | list):
        return False
    shapes = {tuple(getattr(part, "shape", ())) for part in first}
    return len(shapes) > 1 and is_list_of_batches(x, model)


def _of_one_length(batches: Sequence[Array]) -> Sequence[Array]:
    """Outputs for padded sequences, with zeros up to the most steps that any batch has."""
    if batches[0].ndim < 2:
        return batches
    steps, rest = max(batch.shape[1] for batch in batches), [(0, 0)] * (batches[0].ndim - 2)
    return [np.pad(batch, [(0, 0), (0, steps - batch.shape[1]), *rest]) for batch in batches]


def _joined(batches: Sequence[Array]) -> Array:
    for batch in batches:
        if batch.shape[1:] != batches[0].shape[1:]:
            raise InputError(
                f"expected every batch to give rows of shape {batches[0].shape[1:]} like the "
                f"first, found {batch.shape[1:]}"
            )
    return np.concatenate(batches)


def _outputs(model: Layer, samples: Samples, own: slice, batch_size: int) -> Iterator[Any]:
    fixed = fixed_batch(model)
    for rows in samples.in_order(own.start, own.stop, fixed or batch_size):
        outputs = apply(for_any_rows(model.predict, fixed), samples.split(samples.take(rows))[0])
        for array in leaves(outputs):
            if np.shape(array)[:1] != rows.shape:
                raise InputError(
                    f"expected every output to have a row for each of {len(rows)} inputs, "
                    f"found shape {np.shape(array)}"
                )
        yield outputs

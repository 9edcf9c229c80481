"""Running a model over a whole data set, in batches and over ranks."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mindlayers._backends import current_backend, to_host
from mindlayers._core.layer import Layer
from mindlayers._core.structure import leaves, map_leaves
from mindlayers._errors import InputError
from mindlayers.serialization.fields import Size
from mindlayers.training._configured import checked_argument
from mindlayers.training._ranks import Ranks, ranks_for
from mindlayers.training._samples import Samples, apply, unlabelled
from mindlayers.training._scores import Scorer


def total_scores(
    model: Layer, scorer: Scorer, samples: Samples, batch_size: int, ranks: Ranks
) -> list[float]:
    """The totals of this rank's share of the samples, without dropout or batch statistics."""
    own, totals = ranks.share(samples.size), scorer.zeros()
    batches = map(samples.take, samples.in_order(own.start, own.stop, batch_size))
    for columns in current_backend().prefetch(batches):
        inputs, targets = samples.split(columns)
        with np.errstate(all="ignore"):
            totals += scorer.totals(apply(model, inputs), targets, len(columns[0]))
    return list(to_host(totals).tolist())


def predict(model: Layer, x: Any, *, batch_size: int = 256, distributed: bool = False) -> Any:
    """`model.predict` in batches, for inputs in any form that `Trainer.fit` takes.

    With `distributed=True` each MPI rank runs a part of the rows, and every rank gets them all, in
    order.

    >>> from mindlayers.layers import ReLU
    >>> predict(ReLU(), [-1.0, 2.0, 3.0], batch_size=2)
    array([0., 2., 3.])
    """
    ranks = ranks_for(distributed)

    def own_part() -> tuple[int, list[Any]]:
        checked_argument("model", model, Layer)
        samples, size = unlabelled(x), checked_argument("batch_size", batch_size, Size)
        own = ranks.share(samples.size)
        return samples.size, list(_outputs(model, samples, own, size))

    sizes, parts = zip(*ranks.together("predict", own_part))
    if len(set(sizes)) > 1:
        raise InputError(f"expected the same inputs on every rank, found {sizes} rows")
    outputs = [output for part in parts for output in part]
    joined = (np.concatenate(arrays) for arrays in zip(*map(leaves, outputs)))
    return map_leaves(lambda _: next(joined), outputs[0])


def _outputs(model: Layer, samples: Samples, own: slice, batch_size: int) -> Iterator[Any]:
    for rows in samples.in_order(own.start, own.stop, batch_size):
        outputs = apply(model.predict, samples.split(samples.take(rows))[0])
        for array in leaves(outputs):
            if np.shape(array)[:1] != rows.shape:
                raise InputError(
                    f"expected every output to have a row for each of {len(rows)} inputs, "
                    f"found shape {np.shape(array)}"
                )
        yield outputs

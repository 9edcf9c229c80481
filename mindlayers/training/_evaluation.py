"""Running a model over a whole data set, in batches and over ranks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from mindlayers._backends import current_backend, to_host
from mindlayers._core.layer import Layer
from mindlayers._core.structure import leaves, map_leaves
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers.compat.threads import limited_blas
from mindlayers.serialization.fields import Size
from mindlayers.training._configured import checked_argument
from mindlayers.training._ranks import Ranks, ranks_for
from mindlayers.training._samples import Samples, apply, labelled, unlabelled
from mindlayers.training._scores import Scorer

T = TypeVar("T")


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


def evaluate(
    model: Layer, scorer: Scorer, x: Any, y: Any, batch_size: int, distributed: bool
) -> dict[str, float]:
    ranks = ranks_for(distributed)

    def own_part() -> tuple[int, list[float]]:
        samples, size = labelled(x, y), checked_argument("batch_size", batch_size, Size)
        with limited_blas(), current_backend().explaining_out_of_memory():
            return samples.size, total_scores(model, scorer, samples, size, ranks)

    return scorer.means([sum(column) for column in zip(*_parts(ranks, "evaluate", own_part))])


def predict(model: Layer, x: Any, *, batch_size: int = 256, distributed: bool = False) -> Any:
    """`model.predict` in batches, for any `x` that `Trainer.fit` takes beside a `y`.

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

    outputs = [output for part in _parts(ranks, "predict", own_part) for output in part]
    joined = map(_joined, zip(*map(leaves, outputs)))
    return map_leaves(lambda _: next(joined), outputs[0])


def _parts(ranks: Ranks, purpose: str, own_part: Callable[[], tuple[int, T]]) -> list[T]:
    """Each rank's result. `own_part` also gives the size of the data, which must be one size."""
    sizes, parts = zip(*ranks.together(purpose, own_part))
    if len(set(sizes)) > 1:
        raise InputError(
            f"expected the same data on every rank, found {sizes} rows. "
            "Each rank is given all of it, and takes its own part"
        )
    return list(parts)


def _joined(batches: Sequence[Array]) -> Array:
    for batch in batches:
        if batch.shape[1:] != batches[0].shape[1:]:
            raise InputError(
                f"expected every batch to give rows of shape {batches[0].shape[1:]} like the "
                f"first, found {batch.shape[1:]}"
            )
    return np.concatenate(batches)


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

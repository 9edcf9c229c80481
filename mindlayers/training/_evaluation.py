"""Running a model over a whole data set, in batches and over ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from mindlayers._backends import current_backend, to_host
from mindlayers._core.tensor import as_tensor
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._host.threads import limited_blas
from mindlayers._layer.layer import Layer
from mindlayers._module.masks import keeps_steps
from mindlayers._module.side_effects import side_effects_undone
from mindlayers._tree import leaves, map_leaves
from mindlayers.serialization.fields import Size, checked_argument
from mindlayers.training._digests import digest
from mindlayers.training._fixed_batch import fixed_batch, for_any_rows
from mindlayers.training._given import data_of
from mindlayers.training._metrics import Metrics
from mindlayers.training._mpi import ranks_for
from mindlayers.training._ranks import Ranks
from mindlayers.training._rows import Piece
from mindlayers.training._samples import Columns, Samples, apply, unlabelled
from mindlayers.training._scores import Scorer
from mindlayers.training._sources import Reading
from mindlayers.training._streams import Stream, inputs_in, is_stream
from mindlayers.training._trials import is_list_of_batches

T = TypeVar("T")


Tally: TypeAlias = tuple[list[float], list[Piece]]  # the totals and the kept rows of some batches


def tally(model: Layer, scorer: Scorer, samples: Samples, batches: Iterable[Columns]) -> Tally:
    """Score some batches, without dropout or batch statistics."""
    totals, kept, call = scorer.zeros(), [], for_any_rows(model, fixed_batch(model))
    for columns in current_backend().prefetch(batches):
        (inputs, given), rows = samples.split(columns), samples.scored_rows(columns)
        outputs, targets = apply(call, inputs), map_leaves(as_tensor, given)
        if scorer.form is None:
            samples.check_head(outputs, given)
            scorer.study(model, inputs, outputs, given, rows, samples.weights_in(columns))
        with np.errstate(all="ignore"):
            weight, weights = scorer.weight(given, rows), samples.weights_in(columns)
            totals += scorer.score(outputs, targets, given, rows, weight, weights)
        kept += scorer.kept(outputs, targets, rows, weights)
    return list(to_host(totals).tolist()), kept


def own_tally(
    model: Layer,
    scorer: Scorer,
    samples: Samples,
    batch_size: int,
    ranks: Ranks,
    stream: Stream | None = None,
) -> Tally:
    """The tally of this rank's share of the samples, or of each batch of a stream."""
    fixed = fixed_batch(model)
    batch_size = fixed or batch_size
    if scorer.form is None and ranks.count > 1:  # so that all ranks study the same rows
        with side_effects_undone(model, *scorer.layers):
            tally(model, scorer, samples, [samples.take(np.arange(min(batch_size, samples.size)))])

    def own_batches() -> Iterator[Columns]:
        for part in [samples] if stream is None else stream.batches(0):
            own, size = ranks.share(part.size), batch_size if stream is None else part.size
            yield from map(part.take, part.in_order(own.start, own.stop, fixed or size))

    return tally(model, scorer, samples, own_batches())


def scores_of(scorer: Scorer, samples: Samples, tallies: Sequence[Tally]) -> dict[str, float]:
    totals = [sum(column) for column in zip(*(totals for totals, _ in tallies))]
    kept = [piece for _, pieces in tallies for piece in pieces]
    return scorer.finish(totals, kept, samples.names[-1])


def find_undefined(
    model: Layer, scorer: Scorer, samples: Samples, batches: Iterable[Array]
) -> str | None:
    """Name a row that gives a score no value, by halving the first batch that does."""

    def fails(rows: Array) -> bool:
        with side_effects_undone(model, *scorer.layers):
            totals = tally(model, scorer, samples, [samples.take(rows)])[0]
        return scorer.undefined(scorer.means(totals)) is not None

    rows = next(filter(fails, batches), None)
    if rows is None:
        return None
    with suppress(InputError):  # from a model that takes only whole batches
        while len(rows) > 1 and (failing := list(filter(fails, np.array_split(rows, 2)))):
            rows = failing[0]
    if (row := samples.find_not_finite(rows)) is not None:
        return f"{row} is not finite"
    first = samples.original(rows)[0]
    return f"the output or its loss is not finite for row {first} of {samples.names[0]}"


def undefined_score(
    model: Layer, scorer: Scorer, samples: Samples, batch_size: int, scores: dict[str, float]
) -> str | None:
    """Say which score has no value and why, if any has none."""
    if (name := scorer.undefined(scores)) is None:
        return None
    cause = find_undefined(model, scorer, samples, samples.in_order(0, samples.size, batch_size))
    return f"{name} is {scores[name]}" + ("" if cause is None else f": {cause}")


def evaluate(
    model: Layer,
    loss: Layer,
    metrics: Metrics,
    x: Any,
    y: Any,
    sample_weight: Any,
    batch_size: int,
    distributed: bool,
) -> dict[str, float]:
    ranks = ranks_for(distributed)
    prepared: list[tuple[Scorer, Samples]] = []

    def own_part() -> tuple[Samples, Tally]:
        samples, stream = data_of(x, y, Reading(model, loss), sample_weight=sample_weight)
        size = checked_argument("batch_size", batch_size, Size)
        prepared.append((scorer := Scorer(loss, metrics, samples.size), samples))
        with limited_blas(), current_backend().explaining_out_of_memory():
            return samples, own_tally(model, scorer, samples, size, ranks, stream)

    tallies = _parts(ranks, "evaluate", own_part)
    scorer, samples = prepared.pop()
    scores = scores_of(scorer, samples, tallies)
    if (fault := undefined_score(model, scorer, samples, batch_size, scores)) is not None:
        raise InputError(fault)
    return scores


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
        for part in _parts(ranks, "predict", partial(own_part, rows))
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


def _parts(ranks: Ranks, purpose: str, own_part: Callable[[], tuple[Samples, T]]) -> list[T]:
    """Each rank's result. `own_part` also gives the data, which must be the same on all."""

    def described() -> tuple[tuple[int, str | None], T]:
        samples, part = own_part()
        return (samples.size, digest(samples) if ranks.count > 1 else None), part

    data, parts = zip(*ranks.together(purpose, described))
    if len(set(data)) > 1:
        sizes = tuple(size for size, _ in data)
        found = f"{sizes} rows" if len(set(sizes)) > 1 else "different rows"
        raise InputError(
            f"expected the same data on every rank, found {found}. "
            "Each rank is given all of it, and takes its own part"
        )
    return list(parts)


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

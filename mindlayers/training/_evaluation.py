"""Scores a model on a whole data set, in batches and over ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

import numpy as np

from mindlayers._backends import current_backend, to_host
from mindlayers._core.tensor import as_tensor
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._host.threads import limited_blas
from mindlayers._layer.layer import Layer
from mindlayers._module.side_effects import side_effects_undone
from mindlayers._tree import map_leaves
from mindlayers.serialization.fields import Size, checked_argument
from mindlayers.training._digests import digest
from mindlayers.training._fixed_batch import fixed_batch, for_any_rows
from mindlayers.training._given import data_of
from mindlayers.training._metrics import Metrics
from mindlayers.training._mpi import ranks_for
from mindlayers.training._ranks import Ranks
from mindlayers.training._rows import Piece
from mindlayers.training._samples import Columns, Samples, apply
from mindlayers.training._scores import Scorer
from mindlayers.training._sources import Reading
from mindlayers.training._streams import Stream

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

    tallies = parts_of_ranks(ranks, "evaluate", own_part)
    scorer, samples = prepared.pop()
    scores = scores_of(scorer, samples, tallies)
    if (fault := undefined_score(model, scorer, samples, batch_size, scores)) is not None:
        raise InputError(fault)
    return scores


def parts_of_ranks(
    ranks: Ranks, purpose: str, own_part: Callable[[], tuple[Samples, T]]
) -> list[T]:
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

"""Reads the data arguments of `fit` and `evaluate`: rows or batches, weights, and validation."""

import math
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from mindlayers._dtypes import Array
from mindlayers._errors import InputError, SettingError
from mindlayers.training._order import random_order
from mindlayers.training._samples import Samples, labelled
from mindlayers.training._sources import Reading
from mindlayers.training._streams import Stream, is_stream
from mindlayers.training._trials import find_one_hot, is_list_of_batches
from mindlayers.training._weights import ClassWeights, classes_in


class Data(NamedTuple):
    """Rows, or a stream of batches. Then `samples` is its first batch."""

    samples: Samples
    stream: Stream | None = None


def data_of(
    x: Any,
    y: Any,
    reading: Reading,
    prefix: str = "",
    sample_weight: Any = None,
    may_be_endless: bool = False,
    prefers_rows: bool = False,
) -> Data:
    """Read rows or batches. `prefers_rows` decides for a list whose items could be either."""
    prefers_rows |= sample_weight is not None
    if y is not None or not (is_stream(x) or is_list_of_batches(x, reading.model, prefers_rows)):
        samples = labelled(x, y, reading, prefix, sample_weight)
        find_one_hot(samples)
        return Data(samples)
    if sample_weight is not None:
        raise SettingError(
            f"{prefix}sample_weight: expected data that is indexed by row, found batches. Give "
            "each batch its weights, as (x, y, weights)"
        )
    stream = Stream(x, reading, prefix, may_be_endless)
    find_one_hot(stream.first)
    return Data(stream.first, stream)


def with_validation(
    data: Data, validation: Any, reading: Reading, seed: int
) -> tuple[Data, Data | None]:
    """The data to train on, and that to validate on."""
    if validation is None:
        return data, None
    if isinstance(validation, Real):
        if not 0 < float(validation) < 1:
            raise SettingError(
                f"validation: expected a fraction between 0 and 1, found {validation}"
            )
        if data.stream is not None:
            raise SettingError(
                "validation: a fraction needs data that is indexed by row, found batches. Give "
                "other batches, or (x, y), to validate on"
            )
        is_held = _held_out(data.samples, float(validation), seed)
        used, held = (data.samples.subset(np.flatnonzero(rows)) for rows in (~is_held, is_held))
        return Data(used), Data(held)
    x, y, weights = (*validation, None)[:3] if _is_columns(validation) else (validation, None, None)
    # Only rows that are matrices themselves could be mistaken for batches.
    prefers_rows = isinstance(x, list) and y is None and data.stream is None
    prefers_rows = prefers_rows and data.samples.take(np.arange(1))[0].ndim > 2
    return data, data_of(x, y, reading, "validation ", weights, prefers_rows=prefers_rows)


def _is_columns(validation: Any) -> bool:
    """Whether this is `(x, y)` or `(x, y, sample_weight)`, and not a data set of so many items."""
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
        return False
    if isinstance(validation, tuple):
        return len(validation) == 2 or not all(isinstance(item, tuple) for item in validation)
    return not isinstance(validation[1], tuple | list)


def _held_out(samples: Samples, fraction: float, seed: int) -> Array:
    """Which rows to validate on: the same share of each class, and never a class's last row."""
    wanted = math.ceil(round(samples.size * fraction, 6))
    _, groups, counts = np.unique(_strata(samples), return_inverse=True, return_counts=True)
    if not 0 < wanted <= samples.size - len(counts):
        raise InputError(
            f"validation={fraction} would take {wanted:,} of {samples.size:,} rows, and leave none "
            f"{'of some class ' * (len(counts) > 1)}to train on: choose a smaller fraction"
        )
    shares = counts * wanted / samples.size
    quotas = np.minimum(shares.astype(np.int64), counts - 1)
    while (missing := wanted - quotas.sum()) > 0:  # these go to the classes that are most short
        open_classes = np.flatnonzero(quotas < counts - 1)
        quotas[
            open_classes[np.argsort((quotas - shares)[open_classes], kind="stable")[:missing]]
        ] += 1
    order = random_order(samples.size, seed, 0, purpose=1)
    order = order[np.argsort(groups[order], kind="stable")]
    place_in_class = np.arange(samples.size) - np.repeat(np.cumsum(counts) - counts, counts)
    is_held = np.zeros(samples.size, bool)
    is_held[order] = place_in_class < np.repeat(quotas, counts)
    return is_held


def _strata(samples: Samples) -> Array:
    """The class of each row, or one group for all if the targets are not one class for each."""
    one_group, loss = np.zeros(samples.size, np.int64), samples.source.reading.loss
    if samples.is_by_step or len(samples.names) != samples.input_count + 1:
        return one_group
    first = classes_in(samples.take_targets(np.arange(1))[0][0], loss)
    if first is None or first.ndim != 1:
        return one_group
    found = [classes_in(targets, loss) for targets in samples.all_targets()]
    if any(classes is None for classes in found):
        return one_group
    classes: Array = np.concatenate(found)  # type: ignore[arg-type]
    # Whole numbers that seldom repeat are amounts, or else too rare to be shared out.
    return classes if 2 * len(np.unique(classes)) <= samples.size else one_group


def weigh_classes(data: Data, class_weight: Any) -> None:
    """Make each row of the data count by the weight of its class."""
    if class_weight is None:
        return
    samples, reading = data.samples, data.samples.source.reading
    if len(samples.names) != samples.input_count + 1:
        raise SettingError("class_weight: expected one target, found several; use sample_weight")
    if isinstance(class_weight, str) and class_weight == "balanced":
        weights = ClassWeights.balanced((data.stream or samples).all_targets(), reading.loss)
    else:
        weights = ClassWeights.checked(class_weight, reading.labels, reading.loss)
    samples.class_weights = weights
    if data.stream is not None:
        data.stream.class_weights = weights

"""Short digests of data, by which a run notices that it has been given other rows."""

from typing import Any

import numpy as np

from mindlayers._dtypes import Array
from mindlayers._module.ragged import Ragged
from mindlayers.serialization.checksums import Hasher
from mindlayers.training._samples import Samples

_MOST_VALUES = 1 << 26  # of a larger array, evenly spread rows with about so many are read
_VALUES_AT_ONCE = 1 << 18
_SAMPLED_ROWS = 32  # of a data set that reads its rows on demand


def digest(samples: Samples) -> str:
    """A digest of the rows and their order. The type of the numbers does not count.

    A column that gives other values when it is read again is random, and is left out.
    """
    columns: list[Any] = list(samples.arrays)
    class_weights = samples.class_weights and samples.class_weights.by_class
    further = [*samples.source.contents(), samples.chosen, samples.sample_weight, class_weights]
    if any(column is None for column in columns):
        rows = _spread(samples.size, _SAMPLED_ROWS)
        readings = [[_unpadded(samples, row) for row in rows[:, None]] for _ in range(2)]
        for place, column in enumerate(columns):
            if column is None:
                first, again = ([_of_array(row[place]) for row in read] for read in readings)
                columns[place] = first if first == again else "random"
    parts = (_of_array(c) if isinstance(c, np.ndarray) else c for c in columns)
    notes = [_of_array(v) if isinstance(v, np.ndarray) else v for v in further if v is not None]
    described = [samples.size, *sorted(zip(samples.names, parts)), *notes]
    return Hasher(repr(described).encode()).hexdigest()


def _unpadded(samples: Samples, row: Array) -> list[Array]:
    parts = samples.source.read(samples.original(row))
    return [part.steps if isinstance(part, Ragged) else part for part in parts]


def _spread(size: int, count: int) -> Array:
    return np.linspace(0, size - 1, min(size, count)).round().astype(np.int64)


def _of_array(array: Array) -> str:
    width, hasher = max(1, array[:1].size), Hasher()
    rows = _spread(len(array), max(2, _MOST_VALUES // width))
    step, dtype = max(1, _VALUES_AT_ONCE // width), "c8" if array.dtype.kind == "c" else "f4"
    for start in range(0, len(rows), step):
        chosen = slice(start, start + step)
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(
                array[chosen if len(rows) == len(array) else rows[chosen]], dtype
            )
        hasher.update(values.reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()

"""The order of the data, which follows from the seed and the epoch alone."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mindlayers._core.random import SHUFFLING, checked_seed
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._layer.layer import Layer
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.random import Draw, random_words
from mindlayers.serialization.fields import Count, Size, checked_argument
from mindlayers.training._samples import labelled
from mindlayers.training._sources import Reading

# The size of a stream of batches, whose epoch ends when it does and not at a count.
UNCOUNTED = 1 << 48


class Layout(NamedTuple):
    """How an epoch is cut into batches."""

    size: int
    batch_size: int
    shuffle: bool
    drop_last: bool

    @classmethod
    def checked(cls, size: int, batch_size: object, shuffle: object, drop_last: object) -> "Layout":
        layout = cls(
            size,
            checked_argument("batch_size", batch_size, Size),
            checked_argument("shuffle", shuffle, bool),
            checked_argument("drop_last", drop_last, bool),
        )
        if not layout.batch_count:
            raise InputError(
                f"drop_last: expected at least one whole batch of {batch_size}, found {size} rows"
            )
        return layout

    @property
    def batch_count(self) -> int:
        whole, rest = divmod(self.size, self.batch_size)
        return whole + (rest > 0 and not self.drop_last)

    def batches(self, seed: int, epoch: int, first: int) -> list[Array]:
        """The rows of each batch of an epoch, from batch number `first` on."""
        order = random_order(self.size, seed, epoch) if self.shuffle else np.arange(self.size)
        size = self.batch_size
        return [order[n * size : (n + 1) * size] for n in range(first, self.batch_count)]


def random_order(size: int, seed: int, epoch: int, purpose: int = 0) -> Array:
    """The numbers below `size`, shuffled. Each `purpose` has orders of its own."""
    # Raw bits and a stable sort, as NumPy's own shuffles may change between releases.
    words = random_words(Context(), Draw(seed, SHUFFLING, epoch, purpose), 2 * size)
    return _sorting_order(words.view("<u8"))


def _sorting_order(keys: Array) -> Array:
    """The order of a stable sort. Where no two keys are equal, a faster sort gives the same."""
    order = np.argsort(keys)
    ranked = keys[order]
    return np.argsort(keys, kind="stable") if (ranked[1:] == ranked[:-1]).any() else order


def batches(
    x: Any,
    y: Any = None,
    *,
    batch_size: int,
    epochs: int = 1,
    seed: int = 0,
    start: int = 0,
    shuffle: bool = True,
    drop_last: bool = False,
    model: Layer | None = None,
) -> Iterator[tuple[Any, Any]]:
    """Gives batches of `(inputs, targets)` in a trainer's order, for a loop of your own.

    The first `start` batches are skipped, so `start=optimizer.steps` resumes a run. If you give
    `model`, then a table's columns, raw input and text labels are matched to it as in
    `Trainer.fit`. Sequences of different lengths stay lists.

    >>> [y.tolist() for _, y in batches([0, 1, 2], [5, 6, 7], batch_size=2, shuffle=False)]
    [[5, 6], [7]]
    """
    reading = Reading(checked_argument("model", model, Layer | None), records=True)
    samples, seed = labelled(x, y, reading), checked_seed(seed)
    layout = Layout.checked(samples.size, batch_size, shuffle, drop_last)
    first_epoch, first = divmod(checked_argument("start", start, Count), layout.batch_count)
    every_batch = itertools.chain.from_iterable(
        layout.batches(seed, epoch, first if epoch == first_epoch else 0)
        for epoch in range(first_epoch, checked_argument("epochs", epochs, Count))
    )
    return (samples.unpadded(rows) for rows in every_batch)

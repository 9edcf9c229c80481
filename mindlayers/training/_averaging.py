"""An average of a model's weights over the steps of training."""

import copy
from dataclasses import KW_ONLY
from typing import Any

import numpy as np

from mindlayers._backends import current_backend
from mindlayers._core.parameter import Parameter
from mindlayers._core.random import NoiseStream
from mindlayers._core.tape import Tape
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS, Array
from mindlayers._errors import SettingError
from mindlayers._layer.layer import Layer
from mindlayers._module import withheld
from mindlayers.compat.reference.rounding import convert
from mindlayers.ops._norms import _moving_average
from mindlayers.serialization.fields import Count, Size, checked_argument
from mindlayers.training._configured import Configured, Fraction
from mindlayers.training._fixed_batch import fixed_batch
from mindlayers.training._samples import apply, unlabelled
from mindlayers.training._slots import working_dtype
from mindlayers.training._sources import Reading


class WeightAverage(Configured, type="WeightAverage"):
    """Keeps an average of a model's weights during training, like PyTorch's `AveragedModel`.

    With a `decay` it is exponential: `decay * average + (1 - decay) * weights`. With None, all
    steps count equally. It skips the first `start` updates, and then uses one in `every`.
    Give it to a `Trainer` as `average`, or call `update` after each step of your own loop.

    >>> from mindlayers.layers import Linear
    >>> average = WeightAverage()
    >>> for value in 1.0, 2.0, 6.0:
    ...     average.update(model := Linear(1, 1, weight=[[value]]))
    >>> average.averaged(model).weight.item()
    3.0
    """

    decay: Fraction | None = None
    _: KW_ONLY
    start: Count = 0
    every: Size = 1

    _saved = {"updates": Count, "count": Count, "means": list[Tensor]}

    def _start(self) -> None:
        self._updates = self._count = 0
        self._means: list[Tensor] = []  # in at least float32, as 16 bits would lose small changes

    @property
    def count(self) -> int:
        """How many sets of weights have gone into the average."""
        return self._count

    def update(self, model: Layer) -> None:
        """Add the model's current weights and running statistics to the average."""
        weights, since = self._weights_of(model), self._updates - self.start
        if since >= 0 and since % self.every == 0:
            backend = current_backend()
            arrays = [w._on(backend).astype(working_dtype(w)) for w in weights]
            share = 1 / (self._count + 1) if self.decay is None else 1 - self.decay
            with np.errstate(all="ignore"):
                for new, mean in zip(arrays, self._means):
                    _blend(new, mean._on(backend), share)
            self._means, self._count = list(map(Tensor._wrap, arrays)), self._count + 1
        self._updates += 1

    def averaged(self, model: Layer, x: Any = None, *, batch_size: int = 256) -> Layer:
        """Make a copy of the model with the averaged weights.

        Give the training inputs as `x` to measure batch norm's statistics for these weights.
        Otherwise the statistics are averaged too, which is close if the weights changed little.
        """
        if not self._count:
            raise SettingError(
                f"the average holds no weights yet: it has had {self._updates} updates, "
                f"and skips the first {self.start}"
            )
        self._weights_of(model)
        twin, backend = copy.deepcopy(model), current_backend()
        for weight, mean in zip(self._weights_of(twin), self._means):
            k = backend.contexts[weight.dtype, False]
            weight._replace(convert(k, mean._on(backend).copy(), weight.dtype), weight.dtype)
        if x is not None:
            _measure_statistics(twin, x, checked_argument("batch_size", batch_size, Size))
        return twin

    def _weights_of(self, model: Layer) -> list[Parameter]:
        withheld.check(checked_argument("model", model, Layer))
        weights = [weight for weight in model.parameters() if weight.dtype in FLOATS]
        if self._count and [w.shape for w in weights] != [mean.shape for mean in self._means]:
            raise SettingError(
                "expected the model whose weights this average holds, found one with other "
                "shapes: give each model an average of its own"
            )
        return weights


def _blend(new: Array, mean: Array, share: float) -> None:
    """Turn `new` into `mean + share * (new - mean)`. An infinite weight that is constant stays."""
    is_same = new == mean
    new -= mean
    new[is_same] = 0
    new *= share
    new += mean


def _measure_statistics(model: Layer, x: Any, batch_size: int) -> None:
    """Set each running statistic that is not frozen to its mean over shuffled batches of `x`."""
    samples = unlabelled(x, Reading(model))
    # Sorted rows would hide some variance, and a last batch of one row would have none.
    order = np.random.default_rng(0).permutation(samples.size)
    batch_count = max(1, min(-(-samples.size // batch_size), samples.size // 2))
    if (fixed := fixed_batch(model)) is not None:
        batch_count = max(1, samples.size // fixed)
        order = order[: batch_count * fixed]
    rows_seen: dict[int, int] = {}  # by each statistic's key
    for number, rows in enumerate(np.array_split(order, batch_count)):
        with Tape(training=True) as tape:
            tape._noise = NoiseStream(0, number)
            apply(model, samples.split(samples.take(np.sort(rows)))[0])
            updates: list[Any] = tape._updates
            tape._updates = []
        for update in updates:
            operands, settings, dtype = update.args
            # A momentum of 1 is how an imported model assigns to a buffer.
            if update.func.__self__ is _moving_average and settings["momentum"] != 1:
                key = operands[0]._key
                rows_seen[key] = rows_seen.get(key, 0) + len(rows)
                update.func(operands, {**settings, "momentum": len(rows) / rows_seen[key]}, dtype)
        if not rows_seen:
            return

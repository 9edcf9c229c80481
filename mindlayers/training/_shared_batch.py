"""Makes ranks that each hold a part of a batch compute what one process would on all of it.

Two things look across rows: batch norm, and a loss or a metric of the user's own.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from mindlayers import ops
from mindlayers._backends import current_backend, to_host
from mindlayers._context import scope
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS, Array
from mindlayers._errors import InputError
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.reference import channel_norms
from mindlayers.layers._norms import _RunningNorm
from mindlayers.training._ranks import Ranks
from mindlayers.training._rows import Piece

_current: "ContextVar[SharedBatch | None]" = ContextVar("shared_batch", default=None)


class SharedBatch:
    """One pass over a batch. An idle rank runs spare rows that count for nothing, to keep step."""

    def __init__(self, ranks: Ranks, is_idle: bool) -> None:
        self._ranks, self._gain = ranks, float(not is_idle)
        self._variances: dict[int, tuple[Array, Array]] = {}  # as given out, and as they are

    @contextmanager
    def pooling_statistics(self) -> Iterator[None]:
        """A block in which batch norm sums over all ranks, forwards and backwards."""
        with scope.using(_current, self):
            yield
        self._meet(0, 0)

    def _meet(self, channels: int, values: float) -> int:
        """Check that all ranks have reached a norm of this size, and add up their `values`."""
        total, squares, values = self._ranks.add_numbers([channels, channels**2, values])
        if total**2 != squares * self._ranks.count:
            raise InputError(
                "expected every rank to run the same batch norms in the same order, but the "
                "model's forward chose differently for their rows: train it in one process"
            )
        return int(values)

    def _pool(self, x: Array) -> tuple[channel_norms.Pool, int]:
        """What adds up a norm's sums over all ranks, and how many values a channel has here."""
        own, gain = len(x) * math.prod(x.shape[2:]), self._gain
        values = self._meet(x.shape[1], own * gain)
        return channel_norms.Pool(values, lambda s: self._ranks.add_arrays(s, [gain] * len(s))), own

    def batch_norm_training(self, k: Context, *arrays: Any) -> tuple[Array, Array, Array]:
        if scope.rule_dtype.get() is not None:  # the op's definition is running, and pools nothing
            raise InputError(
                "batch norm inside a nested tape cannot share its statistics between ranks: use "
                "LayerNorm or GroupNorm there, freeze the batch norm, or train in one process"
            )
        x, weight, bias, eps = map(widen, arrays)
        pool, own = self._pool(x)
        y, mean, variance = channel_norms.pooled_batch_norm(k, x, weight, bias, eps, pool)
        given, running = variance, scope.running.get()
        if running is not None and isinstance(running.layers[-1], _RunningNorm) and own:
            # The layer will correct the variance's bias for its own count of values.
            given = given * (pool.values / (pool.values - 1) * (own - 1) / own)
        self._variances[id(given)] = given, variance
        return y, mean, given

    def batch_norm_training_backward(self, k: Context, *arrays: Any) -> tuple[Array, Array, Array]:
        grad, x, weight, mean, given, eps = map(widen, arrays)
        (pool, own), variance = self._pool(x), self._variances[id(given)][1]
        d_x, *sums = channel_norms.pooled_batch_norm_backward(
            k, grad, x, weight, mean, variance, eps, pool
        )
        d_weight, d_bias = (total * (own / max(1, pool.values)) for total in sums)
        return d_x, d_weight, d_bias  # each rank has a share, as the gradients are summed later

    def gather(self, piece: Piece) -> list[Piece]:
        """The pieces of the ranks that are not idle, in order, with this rank's still on its tape.

        Every rank then computes the whole loss and divides it by the number of pieces, so the
        gradient of a rank's own piece is multiplied by that number.
        """
        values = [(to_host(t._readable()), t.dtype) for t in piece] if self._gain else None
        gathered = [found for found in self._ranks.gather(values) if found is not None]
        pieces = [[Tensor._wrap(*value) for value in found] for found in gathered]
        if self._gain:
            pieces[self._ranks.rank] = [_with_gradient_times(t, len(pieces)) for t in piece]
        return pieces


def _with_gradient_times(x: Tensor, factor: float) -> Tensor:
    if x.dtype not in FLOATS:
        return x
    return ops.where(ops.isfinite(x), x + (factor - 1) * (x - ops.stop_gradient(x)), x)


@contextmanager
def with_pooling_kernels() -> Iterator[None]:
    """Override the device's batch norm kernels, for the passes that `SharedBatch` runs."""
    contexts = current_backend().contexts
    earlier = dict(contexts)
    names = "batch_norm_training", "batch_norm_training_backward"
    for key, k in earlier.items():
        pooling = {name: _pooling(name, k.overrides.get(name)) for name in names}
        contexts[key] = dataclasses.replace(k, overrides={**k.overrides, **pooling})
    try:
        yield
    finally:
        contexts.update(earlier)


def _pooling(name: str, usual: Callable[..., Any] | None) -> Callable[..., Any]:
    def override(k: Context, *arrays: Any) -> Any:
        if (batch := _current.get()) is not None:
            return getattr(batch, name)(k, *arrays)
        return NotImplemented if usual is None else usual(k, *arrays)

    return override

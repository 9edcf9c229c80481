"""A standard LSTM on the host, for inference, in half the NumPy calls that `cells` makes.

Threads hand over Python's lock at every call, so on two cores the count matters more than the sums.
"""

from collections.abc import Callable, Iterator

import numpy as np

from mindlayers._dtypes import Array
from mindlayers._host.threads import single_blas
from mindlayers.compat.reference.cells import Weights
from mindlayers.compat.reference.pieces import runs
from mindlayers.compat.reference.recurrent import DRIVEN_AT_ONCE
from mindlayers.compat.tuned.products import is_shared, product


def _by_gate(matrix: Array) -> Array:
    """(4 * hidden, n) as (4, n, hidden): the three sigmoid gates, negated, and then the new one."""
    admit, forget, new, emit = np.split(matrix.T, 4, axis=1)
    return np.ascontiguousarray([-admit, -forget, -emit, new])


class PreparedLstm:
    """An LSTM without peepholes or a projection. Its weights must have the inputs' dtype."""

    def __init__(self, weights: Weights) -> None:
        biases = [b for b in (weights.input_bias, weights.hidden_bias) if b is not None]
        bias = sum(biases, np.zeros(len(weights.input), weights.input.dtype))
        # As the weight of a last input that is always 1, the bias needs no pass of its own.
        self.input = _by_gate(np.column_stack([weights.input, bias]))
        self.hidden = _by_gate(weights.hidden)

    def _driven(self, inputs: Array, size: int) -> Iterator[Array]:
        """The input's share of the gates at each step, worked out for several steps at once."""
        steps, batch, features = inputs.shape
        for span in runs(steps, 4 * batch * size, DRIVEN_AT_ONCE):
            rows = np.empty((*inputs[span].shape[:2], features + 1), inputs.dtype)
            rows[..., :-1], rows[..., -1] = inputs[span], 1
            driven = product(rows.reshape(-1, features + 1), self.input)
            yield from driven.reshape(4, len(rows), batch, size).swapaxes(0, 1)

    def __call__(
        self, x: Array, hidden: Array | None, memory: Array | None, reverse: bool
    ) -> tuple[Array, Array, Array]:
        """Every step's output for (batch, steps, features) inputs, and the last two states."""
        (batch, steps, _), size = x.shape, self.hidden.shape[2]
        y = np.empty((steps, batch, size), x.dtype)
        order = slice(None, None, -1 if reverse else 1)
        inputs, outputs = x.swapaxes(0, 1)[order], y[order]
        # The memory lies after the gates, so that one division applies two of them.
        work = np.zeros((5, batch, size), x.dtype)
        gates, odds, divisors, gated = work[:4], work[:3], work[:2], work[3:]
        admit, forget, emit, new, kept = work
        if memory is not None:
            kept[...] = memory
        if hidden is None:
            hidden = np.zeros_like(kept)
        multiply: Callable[..., Array] = product if is_shared(hidden, self.hidden) else np.matmul
        with single_blas():  # once, rather than for each step
            for share, output in zip(self._driven(inputs, size), outputs):
                multiply(hidden, self.hidden, gates)
                gates += share
                np.exp(odds, out=odds)
                odds += 1  # now the reciprocals of the gates
                np.tanh(new, out=new)
                np.divide(gated, divisors, out=divisors)
                np.add(admit, forget, out=kept)
                hidden = np.divide(np.tanh(kept, out=new), emit, out=output)
        return y.swapaxes(0, 1), hidden, kept

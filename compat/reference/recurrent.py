"""A recurrent cell run over (batch, steps, features) sequences, in one direction.

Inside, time is the first axis, so that each step reads and writes contiguous memory. Results are
views in that layout, which a second layer takes without a copy.
"""

from typing import NamedTuple

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, kernel, widen
from mindlayers.compat.reference.cells import CELLS, Arrays, Recurrence, Weights, outer_sum
from mindlayers.compat.reference.formulas import zero_unless
from mindlayers.compat.reference.linear import matmul
from mindlayers.compat.reference.pieces import runs

DRIVEN_AT_ONCE = 2**20  # gate values, worked out from the inputs of several steps


class History(NamedTuple):
    """What the backward pass needs. The lists are by step, and empty outside a tape."""

    inputs: Array
    running: Array | None  # (steps, batch, 1): whether each sequence has this step
    states: list[Arrays]  # from which each step started
    memos: list[Arrays]


def _in_order(steps: range, reverse: bool) -> range:
    return steps[::-1] if reverse else steps


@kernel
def recur(
    k: Context, x: Array, state: Arrays, weights: Weights, lengths: Array | None, how: Recurrence
) -> tuple[Array, Arrays, History]:
    """Every step's output, the last state, and the history.

    Beyond a sequence's length its state stands still and its output is zero.
    """
    xp, (batch, steps, _) = k.xp, x.shape
    cell = CELLS[how.kind](k, Weights(*map(widen, weights)), how)
    state = tuple(map(widen, state))
    inputs, running = x.swapaxes(0, 1), None
    if lengths is not None:
        running = (xp.arange(steps)[:, None] < lengths)[..., None]
        inputs = zero_unless(k, inputs, running)  # padding may hold anything
    history = History(xp.ascontiguousarray(inputs), running, [], [])
    y = xp.empty((steps, batch, state[0].shape[1]), x.dtype)
    bias = cell.early_bias()
    spans = runs(steps, batch * len(weights.input), DRIVEN_AT_ONCE)
    for span in spans[::-1] if how.reverse else spans:
        driven = matmul(k, history.inputs[span], cell.weights.input.T)
        if bias is not None:
            driven += bias
        for t in _in_order(range(steps)[span], how.reverse):
            after, memo = cell.step(driven[t - span.start], state)
            if k.taped:
                history.states.append(state)
                history.memos.append(memo)
            if running is not None:
                after = tuple(xp.where(running[t], a, b) for a, b in zip(after, state))
            state = after
            y[t] = state[0]
    if how.reverse:
        history.states.reverse()
        history.memos.reverse()
    return (y if running is None else zero_unless(k, y, running)).swapaxes(0, 1), state, history


@kernel
def recur_backward(
    k: Context,
    grad: Array,
    d_state: Arrays,
    weights: Weights,
    history: History,
    how: Recurrence,
    input_learns: bool,
    weights_learn: bool,
) -> tuple[Array | None, Arrays, Weights]:
    """Gradients of the input, the first state and the weights."""
    xp, (inputs, running, states, memos) = k.xp, history
    steps, batch, _ = inputs.shape
    cell = CELLS[how.kind](k, Weights(*map(widen, weights)), how)
    d_state = tuple(map(widen, d_state))
    d_driven = xp.empty((steps, batch, len(weights.input)), inputs.dtype)
    if running is not None:
        grad = zero_unless(k, grad, running.swapaxes(0, 1))
    for t in _in_order(range(steps), not how.reverse):
        d_state = (d_state[0] + grad[:, t], *d_state[1:])
        if running is None:
            d_state = cell.step_back(d_state, states[t], memos[t], d_driven[t])
        else:
            felt = tuple(zero_unless(k, d, running[t]) for d in d_state)
            d_before = cell.step_back(felt, states[t], memos[t], d_driven[t])
            d_state = tuple(xp.where(running[t], a, b) for a, b in zip(d_before, d_state))
    d_x = matmul(k, d_driven, cell.weights.input).swapaxes(0, 1) if input_learns else None
    if not weights_learn:
        return d_x, d_state, Weights(None, None)
    before = xp.stack([state[0] for state in states])
    d_hidden, *d_rest = cell.hidden_gradients(d_driven, before, memos)
    d_input = outer_sum(k, d_driven, inputs)
    return d_x, d_state, Weights(d_input, d_hidden, d_driven.sum(axis=(0, 1)), *d_rest)

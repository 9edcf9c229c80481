"""The recurrent ops written step by step with other ops, which gives them second derivatives."""

from collections.abc import Callable
from typing import Any

from mindlayers._core.tensor import Tensor
from mindlayers.compat.reference.cells import Recurrence, Weights
from mindlayers.ops._activations import elu, hardtanh, leaky_relu, relu, sigmoid, softplus
from mindlayers.ops._creation import full, ones_like
from mindlayers.ops._joining import concatenate, split, stack
from mindlayers.ops._logic import less, where
from mindlayers.ops._noise import dropout as drop
from mindlayers.ops._products import linear
from mindlayers.ops._shaping import expand_dims
from mindlayers.ops._transforms import abs, tanh

State = tuple[Tensor, ...]
Masks = list[Tensor] | None  # of dropout, one for each gate

GATES = {"rnn": 1, "gru": 3, "lstm": 4}

_CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": tanh,
    "sigmoid": sigmoid,
    "relu": relu,
    "identity": lambda x: x,
    "softsign": lambda x: x / (1 + abs(x)),
    "softplus": lambda x: softplus(x, threshold=50),
    "elu": elu,
    "leaky_relu": leaky_relu,
    "hardtanh": hardtanh,
    "ramp": lambda x: hardtanh(0.2 * x + 0.5, 0.0, 1.0),
}


def unrolled(
    how: Recurrence,
    x: Tensor,
    lengths: Any,
    hidden: Any,
    *rest: Any,
    dropout: tuple[float, float] = (0.0, 0.0),
) -> State:
    """Every step's output, and then the last state. The inputs are those of the ops.

    `dropout` has the rates at which each gate loses parts of the input and of the hidden state.
    """
    weights, (batch, steps, _) = Weights(*rest[:6]), x.shape
    rows, width = weights.hidden.shape
    given = [(hidden, width), *((cell, rows // 4) for cell in rest[6:])]
    state = tuple(full((batch, size), 0.0) if first is None else first for first, size in given)
    gates = GATES[how.kind]
    of_input, of_hidden = (
        [drop(ones_like(like), rate) for _ in range(gates)] if rate else None
        for like, rate in zip((x[:, 0], state[0]), dropout)
    )
    outputs: dict[int, Tensor] = {}
    for t in reversed(range(steps)) if how.reverse else range(steps):
        running = True if lengths is None else expand_dims(less(t, lengths), -1)
        inputs = where(running, x[:, t], 0)  # padding may hold anything
        driven = _by_gates(inputs, weights.input, weights.input_bias, of_input)
        after = _STEPS[how.kind](how, weights, of_hidden, driven, *state)
        state = tuple(where(running, new, old) for new, old in zip(after, state))
        outputs[t] = where(running, after[0], 0)
    return stack([outputs[t] for t in range(steps)], 1), *state


def _by_gates(x: Tensor, weight: Any, bias: Any, kept: Masks) -> Tensor:
    """`linear`, in which each gate's rows of the weight see `x` through that gate's mask."""
    if kept is None:
        return linear(x, weight, bias)
    parts = [linear(x * mask, rows) for mask, rows in zip(kept, split(weight, len(kept)))]
    return concatenate(parts, 1) if bias is None else concatenate(parts, 1) + bias


def _rnn_step(
    how: Recurrence, weights: Weights, kept: Masks, driven: Tensor, hidden: Tensor
) -> State:
    fed_back = _by_gates(hidden, weights.hidden, weights.hidden_bias, kept)
    return (_CURVES[how.nonlinearity](driven + fed_back),)


def _gru_step(
    how: Recurrence, weights: Weights, kept: Masks, driven: Tensor, hidden: Tensor
) -> State:
    curve, gate = _CURVES[how.nonlinearity], _CURVES[how.gate_nonlinearity]
    biases = [None] * 3 if weights.hidden_bias is None else split(weights.hidden_bias, 3)
    by_reset, by_update, by_new = zip(split(weights.hidden, 3), biases)
    reset, update, new = split(driven, 3, 1)
    seen = [hidden] * 3 if kept is None else [hidden * mask for mask in kept]
    reset = gate(reset + linear(seen[0], *by_reset))
    update = gate(update + linear(seen[1], *by_update))
    if how.linear_before_reset:
        new = curve(new + reset * linear(seen[2], *by_new))
    else:
        new = curve(new + linear(reset * seen[2], *by_new))
    return (new + update * (hidden - new),)


def _lstm_step(
    how: Recurrence, weights: Weights, kept: Masks, driven: Tensor, hidden: Tensor, memory: Tensor
) -> State:
    curve, gate = _CURVES[how.nonlinearity], _CURVES[how.gate_nonlinearity]

    def opened(signal: Tensor, peephole: int, seen: Tensor) -> Tensor:
        peepholes = weights.peepholes
        return gate(signal if peepholes is None else signal + peepholes[peephole] * seen)

    gates = driven + _by_gates(hidden, weights.hidden, weights.hidden_bias, kept)
    admit, forget, new, emit = split(gates, 4, 1)
    memory = opened(forget, 1, memory) * memory + opened(admit, 0, memory) * curve(new)
    hidden = opened(emit, 2, memory) * curve(memory)
    return hidden if weights.projection is None else linear(hidden, weights.projection), memory


_STEPS: dict[str, Callable[..., State]] = {"rnn": _rnn_step, "gru": _gru_step, "lstm": _lstm_step}

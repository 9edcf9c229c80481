"""One time step of each kind of recurrent network, forward and backward."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import special
from mindlayers.compat.reference.activations import FORMULAS
from mindlayers.compat.reference.linear import matmul

Nonlinearity: TypeAlias = Literal[
    "tanh",
    "sigmoid",
    "relu",
    "identity",
    "softsign",
    "softplus",
    "elu",
    "leaky_relu",
    "hardtanh",
    "ramp",
]
Arrays: TypeAlias = tuple[Array, ...]


class _Curve(NamedTuple):
    value: Callable[[Any, Array], Array]
    slope: Callable[[Any, Array], Array]  # from the value, so that inputs need not be kept


_CURVES: dict[Nonlinearity, _Curve] = {
    "tanh": _Curve(lambda xp, x: xp.tanh(x), lambda xp, y: 1 - y * y),
    "sigmoid": _Curve(special.sigmoid, lambda xp, y: y * (1 - y)),
    "relu": _Curve(lambda xp, x: xp.maximum(x, 0), lambda xp, y: y > 0),
    "identity": _Curve(lambda xp, x: x, lambda xp, y: 1),
    "softsign": _Curve(lambda xp, x: x / (1 + xp.abs(x)), lambda xp, y: (1 - xp.abs(y)) ** 2),
    "softplus": _Curve(special.softplus, lambda xp, y: -xp.expm1(-y)),
    "elu": _Curve(lambda xp, x: FORMULAS["elu"][0](xp, x, 1), lambda xp, y: xp.minimum(y + 1, 1)),
    "leaky_relu": _Curve(
        lambda xp, x: xp.maximum(x, 0.01 * x), lambda xp, y: (y > 0).astype(y.dtype) * 0.99 + 0.01
    ),
    "hardtanh": _Curve(lambda xp, x: xp.clip(x, -1, 1), lambda xp, y: xp.abs(y) < 1),
    "ramp": _Curve(
        lambda xp, x: xp.clip(0.2 * x + 0.5, 0, 1),
        lambda xp, y: ((y > 0) & (y < 1)).astype(y.dtype) * 0.2,
    ),
}


class Recurrence(NamedTuple):
    """The settings of one pass over a sequence."""

    kind: Literal["rnn", "gru", "lstm"]
    reverse: bool = False
    nonlinearity: Nonlinearity = "tanh"
    gate_nonlinearity: Nonlinearity = "sigmoid"
    linear_before_reset: bool = True


class Weights(NamedTuple):
    """In PyTorch's layouts; `peepholes` is (3, hidden), for the input, forget and output gates."""

    input: Array
    hidden: Array
    input_bias: Array | None = None
    hidden_bias: Array | None = None
    peepholes: Array | None = None
    projection: Array | None = None


def outer_sum(k: Context, left: Array, right: Array) -> Array:
    """The gradient of a matrix used at every step, from (steps, batch, features) arrays."""
    return matmul(k, left.reshape(-1, left.shape[2]).T, right.reshape(-1, right.shape[2]))


class Cell(ABC):
    """A state is a tuple of (batch, features) arrays, and its first is the step's output."""

    def __init__(self, k: Context, weights: Weights, how: Recurrence) -> None:
        self.k, self.xp, self.weights, self.how = k, k.xp, weights, how
        self.curve, self.gate = _CURVES[how.nonlinearity], _CURVES[how.gate_nonlinearity]

    def early_bias(self) -> Array | None:
        """The bias that can be added to all steps at once."""
        biases = [b for b in (self.weights.input_bias, self.weights.hidden_bias) if b is not None]
        return sum(biases[1:], biases[0]) if biases else None

    @abstractmethod
    def step(self, driven: Array, state: Arrays) -> tuple[Arrays, Arrays]:
        """The next state and a memo for `step_back`; `driven` is the input's share of the gates."""

    @abstractmethod
    def step_back(self, d_state: Arrays, state: Arrays, memo: Arrays, d_driven: Array) -> Arrays:
        """Fill `d_driven` and give the gradient of `state`, from which the step started."""

    def hidden_gradients(self, d_driven: Array, before: Array, memos: list[Arrays]) -> Arrays:
        """Gradients of the weights from `hidden` on, but for the input's bias, after all steps."""
        return outer_sum(self.k, d_driven, before), d_driven.sum(axis=(0, 1)), None, None

    def by_gate(self, joined: Array, gates: int) -> Array:
        """(batch, gates * hidden) seen as (gates, batch, hidden)."""
        return joined.reshape(len(joined), gates, joined.shape[1] // gates).swapaxes(0, 1)

    def sum_by_gate(self, first: Array, second: Array) -> Array:
        """A sum in which each gate is contiguous, for the many passes that follow."""
        return self.xp.add(first, second, out=self.xp.empty(first.shape, first.dtype))

    def times(self, rows: Array, weight: Array) -> Array:
        return matmul(self.k, rows, weight.T)


class PlainCell(Cell):
    def step(self, driven: Array, state: Arrays) -> tuple[Arrays, Arrays]:
        hidden = self.curve.value(self.xp, driven + self.times(state[0], self.weights.hidden))
        return (hidden,), (hidden,)

    def step_back(self, d_state: Arrays, state: Arrays, memo: Arrays, d_driven: Array) -> Arrays:
        self.xp.multiply(d_state[0], self.curve.slope(self.xp, memo[0]), out=d_driven)
        return (matmul(self.k, d_driven, self.weights.hidden),)


class GatedCell(Cell):
    """A GRU. The gates are reset, update and new."""

    def __init__(self, k: Context, weights: Weights, how: Recurrence) -> None:
        super().__init__(k, weights, how)
        self.split = 2 * weights.hidden.shape[1]  # where the new gate starts
        self.gates_weight, self.new_weight = (
            weights.hidden[: self.split],
            weights.hidden[self.split :],
        )

    def early_bias(self) -> Array | None:
        bias = super().early_bias()
        if bias is None or not self.how.linear_before_reset:
            return bias
        bias, own = bias.copy(), self.weights.input_bias
        bias[self.split :] = 0 if own is None else own[self.split :]
        return bias

    def step(self, driven: Array, state: Arrays) -> tuple[Arrays, Arrays]:
        xp, (hidden,), driven = self.xp, state, self.by_gate(driven, 3)
        if self.how.linear_before_reset:
            fed_back = self.by_gate(self.times(hidden, self.weights.hidden), 3)
        else:
            fed_back = self.by_gate(self.times(hidden, self.gates_weight), 2)
        reset, update = self.gate.value(xp, self.sum_by_gate(driven[:2], fed_back[:2]))
        if self.how.linear_before_reset:
            bias = self.weights.hidden_bias
            gated = fed_back[2] + (0 if bias is None else bias[self.split :])
            new = reset * gated
        else:
            gated = hidden
            new = self.times(reset * hidden, self.new_weight)
        new = self.curve.value(xp, new + driven[2])
        return (new + update * (hidden - new),), (reset, update, new, gated)

    def step_back(self, d_state: Arrays, state: Arrays, memo: Arrays, d_driven: Array) -> Arrays:
        k, xp, (d_hidden,), (reset, update, new, gated) = self.k, self.xp, d_state, memo
        d_gates = self.by_gate(d_driven, 3)
        d_before = d_hidden * update
        d_gates[2] = d_new = (d_hidden - d_before) * self.curve.slope(xp, new)
        d_gates[1] = d_hidden * (state[0] - new) * self.gate.slope(xp, update)
        if self.how.linear_before_reset:
            d_before += matmul(k, d_new * reset, self.new_weight)
        else:
            d_new = matmul(k, d_new, self.new_weight)
            d_before += d_new * reset
        d_gates[0] = d_new * gated * self.gate.slope(xp, reset)
        return (d_before + matmul(k, d_driven[:, : self.split], self.gates_weight),)

    def hidden_gradients(self, d_driven: Array, before: Array, memos: list[Arrays]) -> Arrays:
        k, xp, reset = self.k, self.xp, self.xp.stack([memo[0] for memo in memos])
        d_gates, d_new, seen = d_driven[..., : self.split], d_driven[..., self.split :], before
        if self.how.linear_before_reset:
            d_new = d_new * reset
        else:
            seen = before * reset
        d_weight = xp.concatenate([outer_sum(k, d_gates, before), outer_sum(k, d_new, seen)])
        d_bias = xp.concatenate([d_gates.sum(axis=(0, 1)), d_new.sum(axis=(0, 1))])
        return d_weight, d_bias, None, None


class MemoryCell(Cell):
    """An LSTM. The gates are input, forget, new and output; the state is hidden and memory."""

    def __init__(self, k: Context, weights: Weights, how: Recurrence) -> None:
        super().__init__(k, weights, how)
        self.d_peepholes, self.d_projection = (
            None if w is None else k.xp.zeros_like(w)
            for w in (weights.peepholes, weights.projection)
        )

    def step(self, driven: Array, state: Arrays) -> tuple[Arrays, Arrays]:
        xp, (hidden, memory), peepholes = self.xp, state, self.weights.peepholes
        fed_back = self.times(hidden, self.weights.hidden)
        gates = self.sum_by_gate(self.by_gate(driven, 4), self.by_gate(fed_back, 4))
        if peepholes is not None:
            gates[:2] += peepholes[:2, None] * memory
        admit, forget = self.gate.value(xp, gates[:2])
        new = self.curve.value(xp, gates[2])
        memory = forget * memory
        memory += admit * new
        emit = self.gate.value(
            xp, gates[3] if peepholes is None else gates[3] + peepholes[2] * memory
        )
        shown = self.curve.value(xp, memory)
        hidden = emit * shown
        if self.weights.projection is not None:
            hidden = self.times(hidden, self.weights.projection)
        return (hidden, memory), (admit, forget, new, emit, shown, memory)

    def step_back(self, d_state: Arrays, state: Arrays, memo: Arrays, d_driven: Array) -> Arrays:
        k, xp, peepholes = self.k, self.xp, self.weights.peepholes
        (d_hidden, d_memory), (admit, forget, new, emit, shown, memory) = d_state, memo
        if self.d_projection is not None:
            self.d_projection += matmul(k, d_hidden.T, emit * shown)
            d_hidden = matmul(k, d_hidden, self.weights.projection)
        d_gates = self.by_gate(d_driven, 4)
        xp.multiply(d_hidden * shown, self.gate.slope(xp, emit), out=d_gates[3])
        d_memory = d_memory + d_hidden * emit * self.curve.slope(xp, shown)
        if peepholes is not None:
            d_memory += d_gates[3] * peepholes[2]
        xp.multiply(d_memory * new, self.gate.slope(xp, admit), out=d_gates[0])
        xp.multiply(d_memory * state[1], self.gate.slope(xp, forget), out=d_gates[1])
        xp.multiply(d_memory * admit, self.curve.slope(xp, new), out=d_gates[2])
        d_memory *= forget
        if peepholes is not None and self.d_peepholes is not None:
            d_memory += d_gates[0] * peepholes[0] + d_gates[1] * peepholes[1]
            self.d_peepholes[:2] += (d_gates[:2] * state[1]).sum(axis=1)
            self.d_peepholes[2] += (d_gates[3] * memory).sum(axis=0)
        return matmul(k, d_driven, self.weights.hidden), d_memory

    def hidden_gradients(self, d_driven: Array, before: Array, memos: list[Arrays]) -> Arrays:
        shared = super().hidden_gradients(d_driven, before, memos)
        return *shared[:2], self.d_peepholes, self.d_projection


CELLS: dict[str, type[Cell]] = {"rnn": PlainCell, "gru": GatedCell, "lstm": MemoryCell}

"""Recurrent layers over `(batch, steps, input_size)` sequences."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar

from mindlayers import init, ops
from mindlayers._context.scope import is_training
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError, SettingError
from mindlayers._ir.dims import Shape, differ, shapes_differ
from mindlayers._layer.layer import Layer
from mindlayers._module.fields import OrArray, param
from mindlayers.compat.reference.cells import Nonlinearity, Recurrence
from mindlayers.ops._unrolling import GATES, unrolled
from mindlayers.serialization.fields import Count, Probability, Size

__all__ = ["GRU", "LSTM", "RNN"]

_MOST_LAYERS = 10_000  # a file could otherwise ask for billions of names


class _Sized(Layer):
    input_size: Size
    hidden_size: Size
    num_layers: Size = 1


class _Recurrent(_Sized):
    _gates: ClassVar[int]

    use_bias: bool = True
    dropout: Probability = 0.0
    bidirectional: bool = False
    _: KW_ONLY
    gate_dropout: tuple[Probability, Probability] = (0.0, 0.0)
    weights: OrArray[dict[str, Parameter]] = param(
        lambda s: s._weight_shapes(), init.per_layer(lambda s: init.uniform(s.hidden_size**-0.5))
    )

    def validate(self) -> None:
        if self.num_layers > _MOST_LAYERS:
            raise SettingError(
                f"num_layers: expected at most {_MOST_LAYERS}, found {self.num_layers}"
            )

    def _saved_settings(self) -> dict[str, Any]:
        settings = self._values()
        if not any(self.gate_dropout):
            del settings["gate_dropout"]  # Readers older than this setting refuse it.
        return settings

    def _directions(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.bidirectional else ("",)

    def _state_sizes(self) -> dict[str, int]:
        """By the name that the op gives each part of the state; the first is also the output."""
        return {"hidden": self.hidden_size}

    def _shapes_of_one(self, features: int) -> dict[str, Shape]:
        rows, width = self._gates * self.hidden_size, self._state_sizes()["hidden"]
        biases = {"bias_ih": (rows,), "bias_hh": (rows,)} if self.use_bias else {}
        return {"weight_ih": (rows, features), "weight_hh": (rows, width), **biases}

    def _weight_shapes(self) -> dict[str, Shape]:
        joined = self._state_sizes()["hidden"] * len(self._directions())
        return {
            f"{name}_l{depth}{direction}": shape
            for depth in range(self.num_layers)
            for direction in self._directions()
            for name, shape in self._shapes_of_one(joined if depth else self.input_size).items()
        }

    def _pass(self, x: Tensor, **arguments: Any) -> tuple[Tensor, ...]:
        """One layer in one direction."""
        raise NotImplementedError

    def _pass_with_dropout(self, x: Tensor, **given: Any) -> tuple[Tensor, ...]:
        """`_pass` step by step, as the kernels have no masks for their gates."""
        kind: Any = next(kind for kind, gates in GATES.items() if gates == self._gates)
        settings = {k: v for k, v in self._values().items() if k in Recurrence._fields}
        names = ["lengths", "hidden", "weight_ih", "weight_hh", "bias_ih", "bias_hh"]
        names += ["peepholes", "weight_hr", "cell"] * (kind == "lstm")
        how = Recurrence(kind, given["reverse"], **settings)
        return unrolled(how, x, *map(given.get, names), dropout=self.gate_dropout)

    def _check(self, x: Tensor, first: dict[str, Tensor]) -> None:
        shape = x._shape
        if shape is not None and (len(shape) != 3 or differ(shape[2], self.input_size)):
            raise InputError(
                f"expected an input of shape (batch, steps, {self.input_size}), found {shape}"
            )
        for name, state in first.items():
            if not isinstance(state, Tensor):
                raise InputError(f"expected an array as the {name} state, found {state!r:.60}")
            if shape is None or state._shape is None:
                continue
            wanted = (
                self.num_layers * len(self._directions()),
                shape[0],
                self._state_sizes()[name],
            )
            if shapes_differ(state.shape, wanted):
                raise InputError(
                    f"expected a {name} state of shape {wanted} for an input of shape {shape}, "
                    f"found {state.shape}"
                )

    def _run(self, x: Tensor, first: dict[str, Tensor], lengths: Tensor | None) -> list[Tensor]:
        """The top layer's outputs, and then each part of the last state."""
        self._check(x, first)
        names = list(self._shapes_of_one(self.input_size))
        run = self._pass_with_dropout if any(self.gate_dropout) and is_training() else self._pass
        last: list[list[Tensor]] = []
        for depth in range(self.num_layers):
            if depth and self.dropout:
                x = ops.dropout(x, self.dropout)
            outputs = []
            for direction in self._directions():
                weights = {name: self.weights[f"{name}_l{depth}{direction}"] for name in names}
                state = {name: states[len(last)] for name, states in first.items()}
                y, *end = run(x, **weights, **state, lengths=lengths, reverse=bool(direction))
                outputs.append(y)
                last.append(end)
            x = ops.concatenate(outputs, axis=2) if self.bidirectional else outputs[0]
        return [x, *(ops.stack(parts) for parts in zip(*last))]

    def forward(
        self, x: Tensor, hx: Any = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        y, hidden = self._run(x, {} if hx is None else {"hidden": hx}, lengths)
        return y, hidden


class _NonlinearityFourth(_Sized):
    """Puts `nonlinearity` where PyTorch's RNN has it among the arguments."""

    nonlinearity: Nonlinearity = "tanh"


class RNN(_Recurrent, _NonlinearityFourth, type="RNN"):
    """A plain recurrent layer over `(batch, steps, input_size)` sequences.

    Each step computes `h = nonlinearity(weight_ih @ x + bias_ih + weight_hh @ h + bias_hh)`.

    `layer(x, hx=None, lengths=None)` returns the outputs of all steps and the last state. The
    outputs have the shape `(batch, steps, directions * hidden_size)`. A state, such as the initial
    state `hx`, is `(num_layers * directions, batch, hidden_size)`. Past its entry in `lengths`, a
    sequence's outputs are zero and its state stops changing.

    `dropout` acts between layers. `gate_dropout` is a pair of dropout rates inside each gate, one
    for the input and one for the hidden state. It drops the same values at every step of a
    sequence.

    `nonlinearity` is "tanh", "relu", "sigmoid", "identity", "softsign", "softplus", "elu",
    "leaky_relu", "hardtanh", or "ramp", which is `0.2 * x + 0.5` clipped to between 0 and 1.
    """

    _gates = 1

    def _pass(self, x: Tensor, **arguments: Any) -> tuple[Tensor, ...]:
        return ops.rnn(x, nonlinearity=self.nonlinearity, **arguments)


class _Gated(_Recurrent):
    _: KW_ONLY
    nonlinearity: Nonlinearity = "tanh"
    gate_nonlinearity: Nonlinearity = "sigmoid"


class GRU(_Gated, type="GRU"):
    """Gated recurrent units, called as `RNN` is. The weights hold the reset, update and new gates.

    By default, as in PyTorch, the reset gate acts on the product of the state and the weights. With
    `linear_before_reset=False` it acts on the state itself, as in the original paper.
    """

    _gates = 3

    _: KW_ONLY
    linear_before_reset: bool = True

    def _pass(self, x: Tensor, **arguments: Any) -> tuple[Tensor, ...]:
        return ops.gru(
            x,
            nonlinearity=self.nonlinearity,
            gate_nonlinearity=self.gate_nonlinearity,
            linear_before_reset=self.linear_before_reset,
            **arguments,
        )


class LSTM(_Gated, type="LSTM"):
    """Long short-term memory, called as `RNN` is, but with a pair `(hidden, cell)` as the state.

    The weights hold the input, forget, new and output gates. With `proj_size`, one more matrix
    reduces the hidden state to that size. With `use_peepholes`, the input and forget gates also
    read the previous cell, and the output gate reads the new one. Their weights are the three rows
    of `peepholes_l0`, `peepholes_l1` and so on.

    >>> import numpy as np
    >>> outputs, (hidden, cell) = LSTM(3, 4, bidirectional=True).predict(np.ones((5, 7, 3)))
    >>> outputs.shape, hidden.shape
    ((5, 7, 8), (2, 5, 4))
    """

    _gates = 4

    proj_size: Count = 0
    _: KW_ONLY
    use_peepholes: bool = False

    def validate(self) -> None:
        super().validate()
        if self.proj_size >= self.hidden_size:
            raise SettingError(
                f"expected proj_size below hidden_size, {self.hidden_size}, found {self.proj_size}"
            )

    def _state_sizes(self) -> dict[str, int]:
        return {"hidden": self.proj_size or self.hidden_size, "cell": self.hidden_size}

    def _shapes_of_one(self, features: int) -> dict[str, Shape]:
        shapes = super()._shapes_of_one(features)
        if self.proj_size:
            shapes["weight_hr"] = (self.proj_size, self.hidden_size)
        if self.use_peepholes:
            shapes["peepholes"] = (3, self.hidden_size)
        return shapes

    def _pass(self, x: Tensor, **arguments: Any) -> tuple[Tensor, ...]:
        return ops.lstm(
            x, nonlinearity=self.nonlinearity, gate_nonlinearity=self.gate_nonlinearity, **arguments
        )

    def forward(  # type: ignore[override]
        self, x: Tensor, hx: Any = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if hx is not None and (not isinstance(hx, tuple | list) or len(hx) != 2):
            raise InputError(f"expected a pair (hidden, cell) as hx, found a {type(hx).__name__}")
        y, hidden, cell = self._run(x, dict(zip(self._state_sizes(), hx or ())), lengths)
        return y, (hidden, cell)

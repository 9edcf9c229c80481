"""One recurrent layer in one direction, over (batch, steps, features) sequences.

Weights are laid out as PyTorch's. States are (batch, features), and start at zero by default.
Beyond its entry in `lengths`, a sequence's output is zero and its state stands still, so that
`reverse` starts from each sequence's own last step.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from mindlayers._backends import IndexRange
from mindlayers._core.fused import backward_of
from mindlayers._core.op import Op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._ir import batching
from mindlayers._ir.dims import Shape, shapes_differ
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.cells import Nonlinearity, Recurrence, Weights
from mindlayers.compat.reference.recurrent import recur, recur_backward
from mindlayers.ops._unrolling import GATES, unrolled

__all__ = ["gru", "lstm", "rnn"]

Optional = TensorLike | None

# The LSTM takes all these inputs. The RNN and the GRU take the first seven.
_INPUTS = (
    "input",
    "lengths",
    "hidden",
    "weight_ih",
    "weight_hh",
    "bias_ih",
    "bias_hh",
    "peepholes",
    "weight_hr",
    "cell",
)


def _shapes(kind: str, *shapes: Shape | None, **_: Any) -> list[Shape]:
    given = {name: shape for name, shape in zip(_INPUTS, shapes) if shape is not None}
    x, recurrent = given.get("input", ()), given.get("weight_hh", ())
    if len(x) != 3 or x[1] == 0:
        raise InputError(
            f"expected an input of shape (batch, steps, features) with steps >= 1, found {x}"
        )
    if len(recurrent) != 2 or "weight_ih" not in given:
        raise InputError(f"expected two matrices as weight_ih and weight_hh, found {recurrent}")
    (batch, steps, features), width = x, recurrent[1]
    size = recurrent[0] // GATES[kind] if "weight_hr" in given else width
    rows = GATES[kind] * size
    wanted = {
        "weight_hh": (rows, width),
        "weight_ih": (rows, features),
        "bias_ih": (rows,),
        "bias_hh": (rows,),
        "peepholes": (3, size),
        "weight_hr": (width, size),
        "lengths": (batch,),
        "hidden": (batch, width),
        "cell": (batch, size),
    }
    for name, shape in wanted.items():
        if name in given and shapes_differ(given[name], shape):
            raise InputError(
                f"expected {name} of shape {shape} for an input of shape {x}, found {given[name]}"
            )
    return [(batch, steps, width), wanted["hidden"], *[wanted["cell"]] * (kind == "lstm")]


def _length_range(x: Shape, lengths: Shape | None, *_: Any, **__: Any) -> dict[int, IndexRange]:
    return {} if lengths is None else {1: IndexRange("length", 0, x[1] + 1)}


def _recurrent(kind: Literal["rnn", "gru", "lstm"]) -> Callable[[Any], Op]:
    results = 3 if kind == "lstm" else 2

    def declare(kernel: Callable[..., Any]) -> Op:
        declared = Op(
            kernel,
            shape=partial(_shapes, kind),
            result=lambda dtype, **_: [dtype] * results,
            exact=(1,),
            indices=_length_range,
            is_product=True,
            has_residual=True,
            batch=batching.sequences,
        )
        backward_of(declared, results=results)(_backward)
        declared.definition(lambda *inputs, **how: unrolled(Recurrence(kind, **how), *inputs))
        return declared

    return declare


def _run(k: Context, how: Recurrence, inputs: Sequence[Array]) -> tuple[Any, Any]:
    x, lengths, hidden, *rest = inputs
    weights = Weights(*rest[:6])
    rows, width = weights.hidden.shape
    given = [(hidden, width), *((cell, rows // 4) for cell in rest[6:])]
    first = tuple(k.xp.zeros((x.shape[0], n), x.dtype) if s is None else s for s, n in given)
    y, last, history = recur(k, x, first, weights, lengths, how)
    return (y, *last), (weights, history, how)


def _backward(k: Context, g: Any, residual: Any, *, needs: Any) -> Sequence[Array]:
    weights, history, how = residual
    d_x, d_first, d_weights = recur_backward(
        k, g[0], tuple(g[1:]), weights, history, how, needs[0], any(needs[3:9])
    )
    return d_x, None, d_first[0], *d_weights, *d_first[1:]


@_recurrent("rnn")
def _rnn(
    k: Context,
    x: Array,
    lengths: Array | None,
    hidden: Array | None,
    weight_ih: Array,
    weight_hh: Array,
    bias_ih: Array | None,
    bias_hh: Array | None,
    *,
    reverse: bool,
    nonlinearity: Nonlinearity,
) -> tuple[Any, Any]:
    inputs = x, lengths, hidden, weight_ih, weight_hh, bias_ih, bias_hh
    return _run(k, Recurrence("rnn", reverse, nonlinearity), inputs)


def rnn(
    x: TensorLike,
    weight_ih: TensorLike,
    weight_hh: TensorLike,
    bias_ih: Optional = None,
    bias_hh: Optional = None,
    *,
    hidden: Optional = None,
    lengths: Optional = None,
    reverse: bool = False,
    nonlinearity: Nonlinearity = "tanh",
) -> tuple[Tensor, Tensor]:
    """Run one layer of `layers.RNN` in one direction. Returns `(outputs, last_hidden)`."""
    inputs = (x, lengths, hidden, weight_ih, weight_hh, bias_ih, bias_hh)
    y, last = _rnn.several(*inputs, reverse=reverse, nonlinearity=nonlinearity)
    return y, last


@_recurrent("gru")
def _gru(
    k: Context,
    x: Array,
    lengths: Array | None,
    hidden: Array | None,
    weight_ih: Array,
    weight_hh: Array,
    bias_ih: Array | None,
    bias_hh: Array | None,
    *,
    reverse: bool,
    nonlinearity: Nonlinearity,
    gate_nonlinearity: Nonlinearity,
    linear_before_reset: bool,
) -> tuple[Any, Any]:
    inputs = x, lengths, hidden, weight_ih, weight_hh, bias_ih, bias_hh
    how = Recurrence("gru", reverse, nonlinearity, gate_nonlinearity, linear_before_reset)
    return _run(k, how, inputs)


def gru(
    x: TensorLike,
    weight_ih: TensorLike,
    weight_hh: TensorLike,
    bias_ih: Optional = None,
    bias_hh: Optional = None,
    *,
    hidden: Optional = None,
    lengths: Optional = None,
    reverse: bool = False,
    nonlinearity: Nonlinearity = "tanh",
    gate_nonlinearity: Nonlinearity = "sigmoid",
    linear_before_reset: bool = True,
) -> tuple[Tensor, Tensor]:
    """Run one layer of `layers.GRU` in one direction. Returns `(outputs, last_hidden)`."""
    y, last = _gru.several(
        *(x, lengths, hidden, weight_ih, weight_hh, bias_ih, bias_hh),
        reverse=reverse,
        nonlinearity=nonlinearity,
        gate_nonlinearity=gate_nonlinearity,
        linear_before_reset=linear_before_reset,
    )
    return y, last


@_recurrent("lstm")
def _lstm(
    k: Context,
    x: Array,
    lengths: Array | None,
    hidden: Array | None,
    weight_ih: Array,
    weight_hh: Array,
    bias_ih: Array | None,
    bias_hh: Array | None,
    peepholes: Array | None,
    weight_hr: Array | None,
    cell: Array | None,
    *,
    reverse: bool,
    nonlinearity: Nonlinearity,
    gate_nonlinearity: Nonlinearity,
) -> tuple[Any, Any]:
    inputs = x, lengths, hidden, weight_ih, weight_hh, bias_ih, bias_hh, peepholes, weight_hr, cell
    return _run(k, Recurrence("lstm", reverse, nonlinearity, gate_nonlinearity), inputs)


def lstm(
    x: TensorLike,
    weight_ih: TensorLike,
    weight_hh: TensorLike,
    bias_ih: Optional = None,
    bias_hh: Optional = None,
    *,
    hidden: Optional = None,
    cell: Optional = None,
    lengths: Optional = None,
    reverse: bool = False,
    nonlinearity: Nonlinearity = "tanh",
    gate_nonlinearity: Nonlinearity = "sigmoid",
    peepholes: Optional = None,
    weight_hr: Optional = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run one layer of `layers.LSTM` in one direction. Returns `(outputs, hidden, cell)`."""
    y, last_hidden, last_cell = _lstm.several(
        *(x, lengths, hidden, weight_ih, weight_hh, bias_ih, bias_hh, peepholes, weight_hr, cell),
        reverse=reverse,
        nonlinearity=nonlinearity,
        gate_nonlinearity=gate_nonlinearity,
    )
    return y, last_hidden, last_cell

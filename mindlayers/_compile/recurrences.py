"""A NumPy pass that lays out a standard LSTM's weights once, for its short route."""

from collections.abc import Collection
from functools import partial
from typing import Any

from mindlayers._backends import current_backend
from mindlayers._compile.derived import derive
from mindlayers._compile.known_ops import LSTM
from mindlayers._compile.matching import calls, is_constant, prepared_op
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array
from mindlayers._ir.program import Program, Step
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.cells import Weights
from mindlayers.compat.tuned.host_lstm import PreparedLstm

_WEIGHTS = "weight_ih", "weight_hh", "bias_ih", "bias_hh"


@partial(prepared_op, results=3)
def prepared_lstm(
    k: Context, x: Array, hidden: Array, cell: Array, weights: Any, *, reverse: bool
) -> Any:
    return weights(x, hidden, cell, reverse)


def prepare_lstms(program: Program, dtypes: Collection[str] = ("float32", "float64")) -> Program:
    return program.with_steps(
        _prepared(s) if s.dtype in dtypes and _is_standard(s) else s for s in program.steps
    )


def _operands(step: Step, *names: str) -> list[Any]:
    return [step.args[LSTM.input_names.index(name)] for name in names]


def _is_standard(step: Step) -> bool:
    return (
        calls(step, LSTM)
        and step.kwargs["nonlinearity"] == "tanh"
        and step.kwargs["gate_nonlinearity"] == "sigmoid"
        and all(x is None for x in _operands(step, "lengths", "peepholes", "weight_hr"))
        and is_constant(*_operands(step, *_WEIGHTS))
    )


def _prepared(step: Step) -> Step:
    weights = derive(_packed_lstm, *_operands(step, *_WEIGHTS), step.dtype)
    args = *_operands(step, "x", "hidden", "cell"), weights
    return step._replace(
        target=prepared_lstm, args=args, kwargs={"reverse": step.kwargs["reverse"]}
    )


def _packed_lstm(
    weight_ih: Tensor, weight_hh: Tensor, bias_ih: Tensor | None, bias_hh: Tensor | None, dtype: str
) -> PreparedLstm:
    backend, place = current_backend(), LSTM.input_names.index("weight_ih")
    array = partial(LSTM.prepare, backend, backend.contexts[dtype, False], place)
    return PreparedLstm(Weights(*map(array, (weight_ih, weight_hh, bias_ih, bias_hh))))

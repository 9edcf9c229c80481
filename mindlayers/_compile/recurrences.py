"""The host's pass that lays out a standard LSTM's weights once, for its short route."""

from functools import partial

from mindlayers._compile.draft import Call, Draft, is_constant
from mindlayers._compile.lowering import constant_operand
from mindlayers._dtypes import Array
from mindlayers._ir.program import Value
from mindlayers.compat.reference.cells import Weights
from mindlayers.compat.tuned.host_lstm import PreparedLstm

# Positions among the op's inputs.
_X, _LENGTHS, _HIDDEN, _PEEPHOLES, _PROJECTION, _CELL = 0, 1, 2, 7, 8, 9
_WEIGHTS = slice(3, 7)


def prepare_lstms(draft: Draft) -> None:
    for call in draft.calls:
        if _is_standard(draft, call):
            _prepare(draft, call)


def _is_standard(draft: Draft, call: Call) -> bool:
    return (
        call.is_plain("lstm")
        and call.dtype in ("float32", "float64")
        and call.settings["nonlinearity"] == "tanh"
        and call.settings["gate_nonlinearity"] == "sigmoid"
        and all(call.args[i] is None for i in (_LENGTHS, _PEEPHOLES, _PROJECTION))
        and is_constant(*call.args[_WEIGHTS])
        and all(draft.spec(value).dtype == call.dtype for value in call.reads())
        and all(draft.spec(value).shape is not None for value in call.results)
    )


def _prepare(draft: Draft, call: Call) -> None:
    prepared = draft.once(partial(_lay_out, draft, call), "lstm", call.dtype, *call.args[_WEIGHTS])
    constants = [
        None if isinstance(call.args[i], Value) else constant_operand(draft, call, i)
        for i in (_X, _HIDDEN, _CELL)
    ]
    call.args = [call.args[i] for i in (_X, _HIDDEN, _CELL)]
    arrives, reverse = [isinstance(a, Value) for a in call.args], call.settings["reverse"]

    def run(*arrays: Array) -> tuple[Array, Array, Array]:
        given = iter(arrays)
        x, hidden, cell = (next(given) if new else old for new, old in zip(arrives, constants))
        return prepared(x, hidden, cell, reverse)

    call.run = run


def _lay_out(draft: Draft, call: Call) -> PreparedLstm:
    k = draft.backend.contexts[call.dtype, False]
    weights = enumerate(call.args[_WEIGHTS], _WEIGHTS.start)
    return PreparedLstm(Weights(*(call.op.prepare(draft.backend, k, *item) for item in weights)))

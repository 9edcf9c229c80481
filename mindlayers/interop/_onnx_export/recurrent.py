"""Rules for recurrent layers. ONNX puts time first, and orders the gates differently."""

from functools import partial
from typing import Any

from mindlayers.interop._onnx_export.wires import Rules, Unexportable, Wire, concatenate, rules_for

_GATES = {"RNN": (0,), "GRU": (1, 0, 2), "LSTM": (0, 3, 1, 2)}
_PEEPHOLES = (0, 2, 1)
# ONNX's name for each curve, followed by the alpha and the beta that it takes.
_CURVES: dict[str, tuple[Any, ...]] = {
    "tanh": ("Tanh",),
    "sigmoid": ("Sigmoid",),
    "relu": ("Relu",),
    "identity": ("Affine", 1.0, 0.0),
    "softsign": ("Softsign",),
    "softplus": ("Softplus",),
    "elu": ("Elu", 1.0),
    "leaky_relu": ("LeakyRelu", 0.01),
    "ramp": ("HardSigmoid", 0.2, 0.5),
}


def _activations(kind: str, nonlinearity: str, gate_nonlinearity: str) -> dict[str, Any]:
    names = [gate_nonlinearity] * (kind != "RNN") + [nonlinearity] * (1 + (kind == "LSTM"))
    if "hardtanh" in names:
        raise Unexportable(f"ONNX's {kind} has no hardtanh")
    found = {
        key: [_CURVES[name][place] for name in names if place < len(_CURVES[name])]
        for place, key in enumerate(("activations", "activation_alpha", "activation_beta"))
    }
    return {key: values for key, values in found.items() if values}


def _reordered(weight: Wire, order: tuple[int, ...]) -> Wire:
    if len(order) == 1:
        return weight
    gates = weight.several("Split", [weight.dtype] * len(order), num_outputs=len(order))
    return concatenate([gates[place] for place in order], 0)


def _recur(
    kind: str,
    x: Wire,
    lengths: Wire | None,
    hidden: Wire | None,
    weight_ih: Wire,
    weight_hh: Wire,
    bias_ih: Wire | None,
    bias_hh: Wire | None,
    peepholes: Wire | None = None,
    weight_hr: Wire | None = None,
    cell: Wire | None = None,
    *,
    reverse: bool,
    nonlinearity: str,
    gate_nonlinearity: str = "sigmoid",
    linear_before_reset: bool | None = None,
) -> list[Wire]:
    order, rows, steps = _GATES[kind], weight_hh.shape[0], x.shape[1]
    attributes = _activations(kind, nonlinearity, gate_nonlinearity)
    if linear_before_reset is not None:
        attributes["linear_before_reset"] = int(linear_before_reset)
    first_states = [hidden, cell][: 1 + (kind == "LSTM")]
    x = x.transpose(1, 0, 2)
    if weight_hr:
        # ONNX has no projection, but it can be folded into the recurrent weight and applied again
        # afterwards. The first state, which is already projected, then enters as further inputs.
        if hidden:
            last = lengths.to("int64").trailed(1) - 1 if lengths else steps - 1
            is_first = x.graph.count_to(steps).trailed(2).equals(last if reverse else 0)
            x = concatenate([x, is_first.where(hidden, 0)], 2)
            weight_ih, hidden = concatenate([weight_ih, weight_hh], 1), None
        weight_hh = weight_hh @ weight_hr
    bias = None
    if bias_ih or bias_hh:
        zeros = x.like(0).expand((rows,))
        bias = concatenate([_reordered(b, order) if b else zeros for b in (bias_ih, bias_hh)], 0)
    if peepholes:
        peepholes = peepholes.op("Gather", _PEEPHOLES).reshape([-1])
    weights = _reordered(weight_ih, order), _reordered(weight_hh, order), bias
    y, *states = x.several(
        kind,
        [x.dtype] * (1 + len(first_states)),
        *(weight and weight.unsqueeze(0) for weight in weights),
        lengths and lengths.to("int32"),
        *(given and given.unsqueeze(0) for given in (hidden, cell, peepholes)),
        hidden_size=rows // len(order),
        direction="reverse" if reverse else "forward",
        **attributes,
    )
    y, states = y.squeeze(1).transpose(1, 0, 2), [state.squeeze(0) for state in states]
    if weight_hr:
        y, states[0] = (values @ weight_hr.transpose(1, 0) for values in (y, states[0]))
    if lengths:  # an empty sequence keeps its first state, where a runtime gives zeros
        empty = lengths.equals(0).trailed(1)
        states = [empty.where(first or 0, last) for first, last in zip(first_states, states)]
    return [y, *states]


RULES: Rules = rules_for({kind.lower(): partial(_recur, kind) for kind in _GATES})

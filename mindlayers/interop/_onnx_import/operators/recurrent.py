"""RNN, GRU and LSTM. ONNX puts time first, and orders the gates in its own way."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xxhash

from mindlayers import layers, ops
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers.interop._onnx_import.applying import apply_and_remember
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.folding import fold
from mindlayers.interop._onnx_import.model import SINGLE_BIAS, Known, Value
from mindlayers.interop._onnx_import.operators.shaping import transposed

# For each of our gates, its place among ONNX's.
_GATES = {"RNN": (0,), "GRU": (1, 0, 2), "LSTM": (0, 2, 3, 1)}
_OPS: dict[str, Callable[..., Any]] = {"RNN": ops.rnn, "GRU": ops.gru, "LSTM": ops.lstm}
_PEEPHOLES = (0, 2, 1)
_USUAL = {"RNN": ("tanh",), "GRU": ("sigmoid", "tanh"), "LSTM": ("sigmoid", "tanh", "tanh")}
_CURVES = {
    **{name: name for name in ("tanh", "sigmoid", "relu", "softsign", "softplus", "elu")},
    "leakyrelu": "leaky_relu",
    "hardsigmoid": "ramp",
}
_ASSEMBLY = ("Concat", "Reshape", "Slice", "Transpose", "Unsqueeze")
_SOURCES = {"weight_ih": 1, "weight_hh": 2, "bias_ih": 3, "bias_hh": 3, "peepholes": 7}
_WEIGHTS, _LENGTHS, _STATES = (1, 2, 3, 7), 4, {"hidden": 5, "cell": 6}


def _objections(attributes: Mapping[str, Any]) -> Iterator[str]:
    names = [name.lower() for name in attributes.get("activations") or ()]
    if not _CURVES.keys() >= set(names) or (len(names) % 3 == 0 and names[1::3] != names[2::3]):
        yield f"the attribute activations={attributes['activations']!r} is not supported"


@operator(
    *_GATES,
    allowed={
        "activation_alpha": [()],
        "activation_beta": [()],
        "clip": (),
        "direction": ("forward", "reverse", "bidirectional"),
        "input_forget": (0,),
        "layout": (0, 1),
    },
    objections=_objections,
)
def _recurrent(call: Call) -> Any:
    def batch_first(tensor: Tensor) -> Tensor:
        return transposed(call, tensor, (1, 0, 2))

    x = call.tensor() if call["layout"] else batch_first(call.tensor())
    first = {
        name: batch_first(call.tensor(i)) if call["layout"] else call.tensor(i)
        for name, i in _STATES.items()
        if call.has(i) and not _is_zero(call, call.input(i))
    }
    count = 2 if call["direction"] == "bidirectional" else 1
    options = [_options(call, direction) for direction in range(count)]
    as_layer = call["direction"] != "reverse" and options[0] == options[-1] and not call.folding
    inputs = [_assembled(call, v) if i in _WEIGHTS else v for i, v in enumerate(call.inputs)]
    whole = replace(call, inputs=inputs)
    if as_layer and all(whole.rearranged(i, "own", np.asarray) for i in _WEIGHTS if call.has(i)):
        y, *last = _by_layer(whole, x, first, count, options[0])
    else:
        y, *last = _by_ops(call, x, first, options)
    if call["layout"]:
        return y, *map(batch_first, last)
    # Made known as a transpose, so that the one that exporters add next cancels it.
    return apply_and_remember(call.made_up("Transpose", y, perm=(1, 2, 0, 3))), *last


def _assembled(call: Call, value: Value) -> Value:
    """A weight that PyTorch's exporter puts together from slices of its own, worked out now."""
    made = call.source(value, *_ASSEMBLY)
    parts = [_assembled(call, part) for part in made.inputs] if made else []
    given: list[Any] = [part for part in parts if part is not None]
    if made is None or not all(isinstance(part, Known) and not part.is_free for part in given):
        return value
    floats = [part for part in given if part.is_float]
    is_read_elsewhere = any(reader[0] not in _ASSEMBLY for p in floats for reader in p.readers)
    if is_read_elsewhere or len({(part.is_weight, part.is_frozen) for part in floats}) != 1:
        return value
    (result,) = fold(replace(made, inputs=parts))
    # A module that is applied twice is put together twice, and has to come out as one layer.
    form = f"assembled {result.shape} {xxhash.xxh3_128_hexdigest(result.array.tobytes())}"
    assembled: Known = given[0].forms.setdefault(form, floats[0].like(result.array, name=""))
    return assembled


def _is_zero(call: Call, state: Value) -> bool:
    if made := call.source(state, "Slice", "Expand"):
        return _is_zero(call, made.input(0))
    if made := call.source(state, "ConstantOfShape"):
        return made["value"] is None or bool(made["value"].is_all(0))
    return isinstance(state, Known) and state.is_all(0)


def _options(call: Call, direction: int) -> dict[str, Any]:
    usual = _USUAL[call.operator]
    names = (call["activations"] or usual * 2)[direction * len(usual) :][: len(usual)]
    curves = [_CURVES[name.lower()] for name in names]
    if call.operator == "RNN":
        return {"nonlinearity": curves[0]}
    options: dict[str, Any] = {"gate_nonlinearity": curves[0], "nonlinearity": curves[1]}
    if call.operator == "GRU":
        options["linear_before_reset"] = bool(call["linear_before_reset"])
    return options


def _weights(call: Call, stored: list[Any], direction: int) -> dict[str, Any]:
    """One direction's weights in our order, from arrays or from tensors."""
    inputs, hidden, biases, peepholes = stored
    size = hidden.shape[-1]
    rows = np.add.outer(np.multiply(_GATES[call.operator], size), np.arange(size))
    rows = rows.reshape(-1)
    weights = {"weight_ih": inputs[direction][rows], "weight_hh": hidden[direction][rows]}
    if biases is not None:
        weights.update(bias_ih=biases[direction][rows], bias_hh=biases[direction][rows + len(rows)])
    if peepholes is not None:
        places = np.add.outer(np.multiply(_PEEPHOLES, size), np.arange(size))
        weights["peepholes"] = peepholes[direction][places]
    return weights


def _parameter(call: Call, name: str, suffix: str, array: Any) -> Parameter:
    """Made once for each stored tensor, so that two layers that read the same one stay tied."""
    source = call.input(_SOURCES[name])
    known = source.forms.setdefault(name + suffix, source.like(array, name=""))
    if name == "bias_hh" and SINGLE_BIAS in call.node.notes and not call["linear_before_reset"]:
        known.is_weight &= bool(array.any())
    return call.workspace.parts.parameter(known)


def _by_layer(
    call: Call, x: Tensor, first: dict[str, Tensor], count: int, options: dict[str, Any]
) -> list[Tensor]:
    stored: list[Any] = [call.input(i).array if call.has(i) else None for i in _WEIGHTS]
    (*_, features), size = stored[0].shape, stored[1].shape[-1]
    key = f"layer with {[id(call.input(i)) for i in _WEIGHTS]} and {options}"
    if key not in (made := call.input(1).forms):
        weights = {
            f"{name}_l0{suffix}": _parameter(call, name, suffix, array)
            for direction, suffix in enumerate(("", "_reverse")[:count])
            for name, array in _weights(call, stored, direction).items()
        }
        made[key] = call.layer(
            getattr(layers, call.operator),
            input_size=features,
            hidden_size=size,
            use_bias=call.has(3),
            bidirectional=count == 2,
            weights=weights,
            **options,
            **({"use_peepholes": True} if call.has(7) else {}),
        )
    state: Any = next(iter(first.values()), None)
    if call.operator == "LSTM" and first:
        state = tuple(first[name] if name in first else ops.zeros_like(state) for name in _STATES)
    y, last = made[key](x, state, call.optional(_LENGTHS))
    return [ops.unflatten(y, 2, (count, size)), *(last if isinstance(last, tuple) else [last])]


def _by_ops(
    call: Call, x: Tensor, first: dict[str, Tensor], options: list[dict[str, Any]]
) -> list[Tensor]:
    stored = [call.optional(position) for position in _WEIGHTS]
    passes = [
        _OPS[call.operator](
            x,
            **_weights(call, stored, direction),
            **{name: state[direction] for name, state in first.items()},
            **chosen,
            lengths=call.optional(_LENGTHS),
            reverse=direction == 1 or call["direction"] == "reverse",
        )
        for direction, chosen in enumerate(options)
    ]
    outputs, *states = zip(*passes)
    return [ops.stack(outputs, 2), *(ops.stack(state) for state in states)]

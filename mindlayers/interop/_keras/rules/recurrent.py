"""Recurrent layers with their masks, and the wrappers around layers."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers import layers as L
from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._errors import SettingError
from mindlayers._tree import leaves, map_leaves
from mindlayers.interop._keras.calling import call_layer
from mindlayers.interop._keras.rules.activations import name_of
from mindlayers.interop._keras.rules.convolution import LAYOUTS
from mindlayers.interop._keras.rules.dense import kernel_and_bias
from mindlayers.interop._keras.rules.noise import shared_dropout
from mindlayers.interop._keras.rules.stepwise import run_cell
from mindlayers.interop._keras.site import Config, Flow, Rule, Site

_CELLS = {"SimpleRNN": L.RNN, "LSTM": L.LSTM, "GRU": L.GRU}

_SAME_NAMES = ("tanh", "sigmoid", "relu", "softsign", "softplus", "elu")


def _nonlinearity(site: Site, setting: str) -> str | None:
    """Our name for an activation inside a cell, or None if our cells lack it."""
    activation = name_of(site.get(setting, "linear"))
    if activation in site.build.replacements:
        return None
    if activation == "hard_sigmoid" and not site.is_keras_3:
        return "ramp"
    others = {"linear": "identity", "hard_tanh": "hardtanh"}
    return activation if activation in _SAME_NAMES else others.get(activation)


def _our_layer(site: Site, gate_dropout: tuple[float, float]) -> Any:
    kind, units = site.spec.kind, site["units"]

    def arranged(array: NDArray[Any]) -> NDArray[Any]:
        """Gates on the first axis. Keras's GRU has the update gate before the reset gate."""
        if kind != "GRU":
            return array.T
        update, reset, new = np.split(array.T, 3)
        return np.concatenate([reset, update, new])

    weights = {
        "weight_ih_l0": site.required("cell/kernel", arranged),
        "weight_hh_l0": site.required("cell/recurrent_kernel", arranged),
    }
    if site["use_bias"] and site.get("reset_after"):
        weights["bias_ih_l0"] = site.required("cell/bias", lambda both: arranged(both[0]))
        weights["bias_hh_l0"] = site.required("cell/bias", lambda both: arranged(both[1]), "second")
    elif site["use_bias"]:
        weights["bias_ih_l0"] = site.required("cell/bias", arranged)
        weights["bias_hh_l0"] = site.fixed("second", np.zeros(site.array("cell/bias").shape))
    curves = {"nonlinearity": "activation"}
    if kind != "SimpleRNN":
        curves["gate_nonlinearity"] = "recurrent_activation"
    settings: dict[str, Any] = {
        ours: _nonlinearity(site, theirs) for ours, theirs in curves.items()
    }
    if kind == "GRU":
        settings["linear_before_reset"] = site.get("reset_after", False)
    features = weights["weight_ih_l0"].shape[-1]
    settings.update(use_bias=site["use_bias"], gate_dropout=gate_dropout, weights=weights)
    return _CELLS[kind](features, units, **settings)


def _passes_mask(site: Site) -> bool:
    """Whether these layers pass their mask on. From Keras 3.16 they use it but do not."""
    return site.build.version < (3, 16)


def _mask_in_use(site: Site, x: Flow, states: list[Flow]) -> Tensor | None:
    """The mask that the layer gets. Keras 3 passes one only if the input is the only tensor."""
    return None if site.is_keras_3 and states and not site.is_given_mask else x.mask


def _drops_anew_at_each_step(site: Site) -> bool:
    """Whether each step gets a new dropout mask, as in Keras 2 if the settings would suit cuDNN."""
    wanted = {"activation": "tanh", "recurrent_activation": "sigmoid", "use_bias": True}
    return (
        (2, 4) <= site.build.version < (3, 0)
        and site.spec.class_name in ("LSTM", "GRU")
        and all(site[setting] == value for setting, value in wanted.items())
        and site.get("reset_after", True)
        and not site.get("unroll")
    )


def _recurrent(site: Site, sequences: Any, initial_state: Any = None) -> Any:
    """Import a recurrent layer. Ours only take padding at the end, so real steps move forward."""
    x, *first = leaves([sequences, [] if initial_state is None else initial_state])
    steps, mask = site.floats(x.plain), _mask_in_use(site, x, first)
    if site.get("go_backwards"):
        steps, mask = ops.flip(steps, 1), None if mask is None else ops.flip(mask, 1)
    rates = site.get("dropout", 0.0), site.get("recurrent_dropout", 0.0)
    if any(rates) and not site.is_random():
        rates = 0.0, 0.0
    curves = [_nonlinearity(site, key) for key in ("activation", "recurrent_activation")]
    if site.spec.kind not in _CELLS or None in curves:
        if any(rates):
            site.leave_out("dropout")
        y, last = site.group(run_cell, steps, mask, [site.floats(state.plain) for state in first])
        return _outputs(site, y, x.mask, last)
    if rates[0] and not rates[1] and _drops_anew_at_each_step(site):
        steps = site.apply(L.Dropout(rates[0]), steps, part="dropout")
        rates = 0.0, 0.0
    elif rates[0] and not rates[1] and site.get("implementation") != 1:  # one mask for all gates
        steps = site.group(shared_dropout, steps, rates[0], [None, 1, None], part="dropout")
        rates = 0.0, 0.0
    arguments: dict[str, Any] = {}
    if first:
        states = tuple(ops.expand_dims(site.floats(state.plain), 0) for state in first)
        arguments["hx"] = states if len(states) > 1 else states[0]
    if mask is not None:
        order = ops.argsort(ops.astype(~mask, "int64"), 1)
        steps = ops.take_along_axis(steps, ops.expand_dims(order, 2), 1)
        arguments["lengths"] = ops.sum(ops.astype(mask, "int64"), 1)
    y, last = site.apply(_our_layer(site, rates), steps, **arguments)
    gives_steps, zeros = site.get("return_sequences"), site.get("zero_output_for_mask", False)
    if mask is not None:
        y = site.formula(_in_their_places, y, mask, zeros, gives_steps, part="output")
    elif not gives_steps:
        y = site.formula(lambda outputs: outputs[:, -1], y, part="output")
    return _outputs(site, y, x.mask, [state[0] for state in leaves(last)])


def _outputs(site: Site, y: Tensor, mask: Tensor | None, states: list[Tensor]) -> Any:
    output = Flow(y, mask=mask if site.get("return_sequences") and _passes_mask(site) else None)
    return [site.mark_end(output), *map(Flow, states)] if site.get("return_state") else output


def _in_their_places(y: Tensor, mask: Tensor, zeros: bool, gives_steps: bool) -> Tensor:
    """A hidden step gives zeros, or else repeats the output of the last real step before it."""
    seen = ops.cumsum(ops.astype(mask, "int64"), 1)
    shown = mask if zeros else seen > 0
    if not gives_steps:
        seen, shown = seen[:, -1:], shown[:, -1:]
    y = ops.take_along_axis(y, ops.expand_dims(ops.maximum(seen - 1, 0), 2), 1)
    y = ops.where(ops.expand_dims(shown, 2), y, 0)
    return y if gives_steps else y[:, 0]


_DIRECTION_MERGES: dict[str | None, Any] = {
    "concat": lambda a, b: ops.concatenate([a, b], -1),
    "sum": ops.add,
    "mul": ops.multiply,
    "ave": lambda a, b: (a + b) / 2,
}


def _both_directions(site: Site, x: Flow, first: list[Flow]) -> Any:
    half = len(first) // 2
    results = []
    for (key, spec), states in zip(site.spec.inner.items(), (first[:half], first[half:])):
        spec.config["zero_output_for_mask"] = spec.config.get("return_sequences")
        kwargs = {"initial_state": states or None, "mask": None if x.mask is None else Flow(x.mask)}
        results.append(list(leaves(call_layer(site, spec, key, x, **kwargs))))
    (forward, *forward_states), (backward, *backward_states) = results
    turned = ops.flip(backward.plain, 1) if backward.ndim == x.ndim else backward.plain
    mode = site["merge_mode"]
    merged = [_DIRECTION_MERGES[mode](forward.plain, turned)] if mode else [forward.plain, turned]
    outputs = [*map(Flow, merged), *forward_states, *backward_states]
    return outputs[0] if len(outputs) == 1 else outputs


def _bidirectional(site: Site, sequences: Any, initial_state: Any = None) -> Any:
    x, *first = leaves([sequences, [] if initial_state is None else initial_state])
    mask = _mask_in_use(site, x, first)
    outputs = site.group(_both_directions, Flow(x.plain, mask=mask), first)
    kept = x.mask if _passes_mask(site) else None
    return map_leaves(lambda y: replace(y, mask=kept) if y.ndim == x.ndim else y, outputs)


def _at_each_step(site: Site, x: Flow) -> Any:
    batch, steps = x.tensor.shape[:2]
    has_inner_mask = x.mask is not None and x.mask.ndim > 2
    mask = ops.flatten(x.mask, 0, 1) if x.mask is not None and has_inner_mask else None
    rows = Flow(ops.flatten(x.tensor, 0, 1), mask=mask)

    def by_step(y: Tensor) -> Tensor:
        return ops.reshape(y, (batch, steps, *y.shape[1:]))

    def restored(y: Flow) -> Flow:
        if site.is_keras_3:
            return Flow(by_step(y.plain), mask=x.mask)
        if y.mask is not None:
            return Flow(by_step(y.plain), mask=by_step(y.mask))
        kept = (
            ops.any(ops.flatten(x.mask, 2), 2) if x.mask is not None and has_inner_mask else x.mask
        )
        return Flow(by_step(y.plain), mask=kept)

    return map_leaves(restored, call_layer(site, site.spec.inner["layer"], "layer", rows))


def _time_distributed(site: Site, x: Flow) -> Any:
    if not isinstance(x, Flow):
        raise SettingError("expected one input, found several")
    inner = site.spec.inner["layer"]
    for spec in inner.walk():
        if spec.kind == "BatchNormalization" and site.training is None:
            if site.is_keras_3:
                site.leave_out("batch normalisation of each step on its own", unless_frozen=True)
            elif x.mask is not None:
                site.leave_out("mask", unless_frozen=True)
    if inner.kind == "Dense" and not site.build.rules[inner].is_replacement:
        y = call_layer(site, inner, site.name, x)
    else:
        y = site.group(_at_each_step, Flow(x.plain, mask=x.mask))
    return y if _passes_mask(site) else map_leaves(lambda z: replace(z, mask=None), y)


def _cell_weights(config: Config) -> list[str]:
    return [f"cell/{role}" for role in ("kernel", "recurrent_kernel", *kernel_and_bias(config)[1:])]


# The last four change only the speed, or a new layer's first weights.
_READS = (
    "units activation use_bias return_sequences return_state go_backwards zero_output_for_mask "
    "dropout recurrent_dropout implementation unroll use_cudnn unit_forget_bias"
)
_ONLY = {"stateful": (False,), "time_major": (False,)}

RULES = {
    "SimpleRNN": Rule(_recurrent, _READS, _ONLY, _cell_weights),
    "LSTM": Rule(_recurrent, f"{_READS} recurrent_activation", _ONLY, _cell_weights),
    "GRU": Rule(_recurrent, f"{_READS} recurrent_activation reset_after", _ONLY, _cell_weights),
    **dict.fromkeys(
        ("ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D"),
        Rule(
            _recurrent,
            f"{_READS} recurrent_activation filters kernel_size strides dilation_rate",
            {**_ONLY, **LAYOUTS, "padding": ("valid", "same")},
            _cell_weights,
        ),
    ),
    "Bidirectional": Rule(_bidirectional, only={"merge_mode": tuple(_DIRECTION_MERGES)}),
    "TimeDistributed": Rule(_time_distributed),
}

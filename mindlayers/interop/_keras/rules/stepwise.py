"""Recurrent cells that our layers lack, written as a `scan`: ConvLSTM, and unusual activations."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers.interop._keras.rules.activations import as_function
from mindlayers.interop._keras.rules.convolution import channels_in_front, per_axis
from mindlayers.interop._keras.site import Site

States = list[Tensor]


def run_cell(site: Site, x: Tensor, mask: Tensor | None, first: States) -> tuple[Tensor, States]:
    """The outputs and the last states, in Keras's layout. Gates stay in Keras's order."""
    is_convolution = site.spec.kind.startswith("Conv")
    is_moved = is_convolution and site["data_format"] == "channels_last"
    arrange = channels_in_front if is_convolution else np.transpose
    parts = site.scope.parts
    kernel = parts["weight_ih"] = site.required("cell/kernel", arrange)
    recurrent = parts["weight_hh"] = site.required("cell/recurrent_kernel", arrange)
    bias = second = None
    if site["use_bias"] and site.get("reset_after"):
        bias = parts["bias_ih"] = site.required("cell/bias", lambda both: both[0])
        second = parts["bias_hh"] = site.required("cell/bias", lambda both: both[1], "second")
    elif site["use_bias"]:
        bias = parts["bias_ih"] = site.required("cell/bias")
    if is_convolution:
        driven = _convolved(site, ops.moveaxis(x, -1, 2) if is_moved else x, kernel, bias)
    else:
        driven = ops.linear(x, kernel, bias)

    def fed_back(hidden: Tensor) -> Tensor:
        if is_convolution:
            return ops.conv(hidden, recurrent, padding="same")
        return ops.linear(hidden, recurrent, second)

    advance = _step_of(site, fed_back)
    zeros = ops.zeros_like(driven[:, 0, : recurrent.shape[1]])
    states = [ops.moveaxis(s, -1, 1) if is_moved else s for s in first]
    states = states or [zeros] * (2 if "LSTM" in site.spec.kind else 1)

    def step(carry: Any, item: Any) -> Any:
        (shown, before), (inputs, counts) = carry, item
        after = advance(inputs, *before)
        if counts is None:
            return (after[0], after), after[0]
        counts = ops.expand_dims(counts, tuple(range(1, inputs.ndim)))
        shown = ops.where(counts, after[0], 0 if site.get("zero_output_for_mask") else shown)
        return (shown, [ops.where(counts, new, old) for new, old in zip(after, before)]), shown

    by_step = ops.swapaxes(driven, 0, 1), None if mask is None else ops.swapaxes(mask, 0, 1)
    (last, states), outputs = ops.scan(step, (zeros, states), by_step)
    y = ops.swapaxes(outputs, 0, 1) if site.get("return_sequences") else last
    if not is_moved:
        return y, states
    return ops.moveaxis(y, 1 - last.ndim, -1), [ops.moveaxis(s, 1, -1) for s in states]


def _convolved(site: Site, x: Tensor, kernel: Tensor, bias: Tensor | None) -> Tensor:
    strides, dilation = (per_axis(site[key], x.ndim - 3) for key in ("strides", "dilation_rate"))
    y = ops.conv(ops.flatten(x, 0, 1), kernel, bias, strides, site["padding"], dilation)
    return ops.reshape(y, (*x.shape[:2], *y.shape[1:]))


def _step_of(site: Site, fed_back: Callable[[Tensor], Tensor]) -> Callable[..., States]:
    """The function from a step's projected input and the old states to the new states."""
    curve, gate = (as_function(site, key) for key in ("activation", "recurrent_activation"))

    def simple(driven: Tensor, hidden: Tensor) -> States:
        return [curve(driven + fed_back(hidden))]

    def lstm(driven: Tensor, hidden: Tensor, memory: Tensor) -> States:
        admit, forget, new, emit = ops.split(driven + fed_back(hidden), 4, 1)
        memory = gate(forget) * memory + gate(admit) * curve(new)
        return [gate(emit) * curve(memory), memory]

    def gru(driven: Tensor, hidden: Tensor) -> States:
        own, past = ops.split(driven, 3, 1), ops.split(fed_back(hidden), 3, 1)
        update, reset = gate(own[0] + past[0]), gate(own[1] + past[1])
        if site.get("reset_after"):
            new = curve(own[2] + reset * past[2])
        else:
            new = curve(own[2] + ops.split(fed_back(reset * hidden), 3, 1)[2])
        return [new + update * (hidden - new)]

    return {"SimpleRNN": simple, "GRU": gru}.get(site.spec.kind, lstm)

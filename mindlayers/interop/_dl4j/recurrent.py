"""The rules for recurrent layers. DL4J's sequences are `(batch, features, time)`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mindlayers import ops
from mindlayers._core.symbolic import Input
from mindlayers._core.tensor import Tensor
from mindlayers._layer.graph import Graph
from mindlayers.interop._dl4j.activations import KEYS, nonlinearity, with_noise
from mindlayers.interop._dl4j.site import Rule, Site

# Where DL4J keeps the input, forget, candidate and output blocks, which is our order.
_GATES = [3, 1, 0, 2]
_PEEPHOLES = [2, 0, 1]

_JOINS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "CONCAT": lambda a, b: ops.concatenate([a, b], 1),
    "ADD": lambda a, b: a + b,
    "MUL": lambda a, b: a * b,
    "AVERAGE": lambda a, b: (a + b) / 2,
}


def _by_gate(rows: Any) -> Any:
    return np.concatenate([np.split(rows, 4)[gate] for gate in _GATES])


def _recur(
    site: Site, x: Tensor, op: Callable[..., Any], arrays: dict[str, Any], **settings: Any
) -> Tensor:
    """`layers.LSTM` and `layers.RNN` would add a second bias, which DL4J does not have."""
    weights = {name: site.parameter(array) for name, array in arrays.items()}
    series = Input(("batch", site.sizes()[0], "time"), site.build.precision)
    function = nonlinearity(site.conf.typed(*KEYS[:2]))
    y = op(ops.swapaxes(series, 1, 2), nonlinearity=function, **weights, **settings)[0]
    return site.apply(Graph(series, ops.swapaxes(y, 1, 2), names=weights), x)


def _lstm(site: Site, x: Tensor, reverse: bool = False) -> Tensor:
    ins, size = site.sizes()
    has_peepholes = site.conf.kind != "lstm"
    inputs = site.take(ins, 4 * size, order="F").T
    recurrent = site.take(size, 4 * size + 3 * has_peepholes, order="F").T
    arrays = {
        "weight_ih": _by_gate(inputs),
        "weight_hh": _by_gate(recurrent[: 4 * size]),
        "bias_ih": _by_gate(site.take(4 * size)),
    }
    if has_peepholes:
        arrays["peepholes"] = recurrent[-3:][_PEEPHOLES]
    gates = nonlinearity(site.conf.typed("gateActivationFn", default="sigmoid"))
    return _recur(site, x, ops.lstm, arrays, reverse=reverse, gate_nonlinearity=gates)


def _simple(site: Site, x: Tensor, reverse: bool = False) -> Tensor:
    conf, (ins, size) = site.conf, site.sizes()
    if conf.flag("hasLayerNorm", False):
        raise conf.unexpected("hasLayerNorm", "false, in a recurrent layer")
    arrays = {
        "weight_ih": site.take(ins, size, order="F").T,
        "weight_hh": site.take(size, size, order="F").T,
    }
    if conf.flag("useBias", True):
        arrays["bias_ih"] = site.take(size)
    return _recur(site, x, ops.rnn, arrays, reverse=reverse)


_CELLS = {"lstm": _lstm, "graveslstm": _lstm, "simplernn": _simple}


def _bidirectional(site: Site, x: Tensor) -> Tensor:
    outputs = []
    for key, suffix in ("fwd", ""), ("bwd", "_reverse"):
        half = site.within(site.conf.typed(key), suffix)
        if half.conf.kind not in _CELLS:
            raise half.conf.error("expected an LSTM, a GravesLSTM or a SimpleRnn")
        outputs.append(_CELLS[half.conf.kind](half, with_noise(half, x), bool(suffix)))
    return site.conf.choice("mode", _JOINS, "CONCAT")(*outputs)


def _graves_bidirectional(site: Site, x: Tensor) -> Tensor:
    return _lstm(site, x) + _lstm(site.within(site.conf, "_reverse"), x, reverse=True)


RULES: dict[str, Rule] = {
    **{kind: Rule(cell, 3) for kind, cell in _CELLS.items()},
    "bidirectional": Rule(_bidirectional, 3),
    "gravesbidirectionallstm": Rule(_graves_bidirectional, 3),
}

"""Attention and recurrence."""

from typing import Any, NamedTuple

import numpy as np

from mindlayers._backends.native.kernels.elementwise import least_kept_word, zero_unless
from mindlayers._backends.native.kernels.products import matmul, sum_over
from mindlayers._backends.native.kernels.registry import replaces
from mindlayers._backends.native.machine import FLOAT32, Machine, need, need_floats
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.reference import attention, recurrent
from mindlayers.compat.reference.attention import Attending
from mindlayers.compat.reference.cells import Arrays, Recurrence, Weights
from mindlayers.compat.reference.dropout import survivor_scale

_HEADS_INSIDE = 0, 2, 1, 3  # so that joining the heads again needs no copy
_CELLS = {("rnn", "tanh"): 0, ("rnn", "relu"): 1, ("gru", "tanh"): 2, ("lstm", "tanh"): 3}


def _attend(m: Machine, name: str, arrays: Arrays, mask: Array | None, how: Attending) -> None:
    need(mask is None or mask.dtype == FLOAT32 or mask.dtype == np.bool_)
    draw = None if how.draw is None else m.words_of(how.draw)
    integers = how.causal, 0 if draw is None else least_kept_word(how.rate)
    m.run(name, (*arrays, mask, draw), integers, (how.scale, survivor_scale(how.rate)))


@replaces(attention.attention)
def attend(
    m: Machine, k: Context, query: Array, key: Array, value: Array, mask: Array, how: Attending
) -> Array:
    need_floats(query, key, value)
    y = m.empty((*query.shape[:3], value.shape[3]), FLOAT32, _HEADS_INSIDE)
    _attend(m, "attention", (y, query, key, value), mask, how)
    return y


@replaces(attention.attention_backward)
def attention_backward(m: Machine, k: Context, grad: Array, *rest: Any) -> tuple[Any, ...]:
    *inputs, mask, how, mask_learns = rest
    need_floats(grad, *inputs)
    need(not mask_learns)
    results = [m.empty(x.shape, FLOAT32, _HEADS_INSIDE) for x in inputs]
    _attend(m, "attention_backward", (*results, grad, *inputs), mask, how)
    return *results, None


class Saved(NamedTuple):
    """What the engine's own backward pass needs. recurrent.h describes the arrays."""

    x: Array
    lengths: Array | None
    gates: Array
    before: Array | None
    kept: Array | None


@replaces(recurrent.recur)
def recur(
    m: Machine,
    k: Context,
    x: Array,
    state: Arrays,
    weights: Weights,
    lengths: Array,
    how: Recurrence,
) -> tuple[Array, Arrays, Saved]:
    cell = _CELLS.get((how.kind, how.nonlinearity))
    need(cell is not None and how.gate_nonlinearity == "sigmoid" and how.linear_before_reset)
    need(weights.peepholes is None and weights.projection is None)
    weights, state = Weights(*map(widen, weights)), tuple(map(widen, state))
    need_floats(x, *state, *weights)
    if lengths is not None and k.taped:  # padding may hold anything, which gradients must not see
        running = k.xp.less(np.arange(x.shape[1], dtype=FLOAT32), lengths.astype(FLOAT32)[:, None])
        x = zero_unless(m, k, x, running[..., None])
    gates = matmul(m, k, x, weights.input.T, weights.input_bias)
    y = m.empty((*x.shape[:2], weights.hidden.shape[1]))
    before = m.empty(y.shape) if k.taped else None
    kept = m.empty(y.shape) if k.taped and how.kind != "rnn" else None
    last = tuple(m.empty(first.shape) for first in state)
    arrays = (
        y,
        *(*last, None)[:2],
        gates,
        before,
        kept,
        weights.hidden,
        lengths,
        *(*state, None)[:2],
    )
    extras = weights.hidden_bias, m.store_of(weights.hidden)
    m.run("recur", (*arrays, *extras), (cell, how.reverse))
    return y, last, Saved(x, lengths, gates, before, kept)


@replaces(recurrent.recur_backward)
def recur_backward(
    m: Machine,
    k: Context,
    grad: Array,
    d_state: Arrays,
    weights: Weights,
    saved: Any,
    how: Recurrence,
    input_learns: bool,
    weights_learn: bool,
) -> tuple[Array | None, Arrays, Weights]:
    need(type(saved) is Saved)
    weights = Weights(*map(widen, weights))
    grad, *d_last = (g.astype(FLOAT32, copy=False) for g in (grad, *d_state))
    d_gates, d_first = m.empty(saved.gates.shape), tuple(m.empty(d.shape) for d in d_last)
    d_fed = m.empty(d_gates.shape) if how.kind == "gru" else None
    results = d_gates, *(*d_first, None)[:2]
    given = *saved[2:], weights.hidden, saved.lengths, *(*d_last, None)[:2], grad
    numbers = _CELLS[how.kind, how.nonlinearity], how.reverse
    m.run("recur_backward", (*results, *given, d_fed), numbers)
    d_x = matmul(m, k, d_gates, weights.input) if input_learns else None
    if not weights_learn:
        return d_x, d_first, Weights(None, None)
    d_bias = sum_over(m, k, d_gates, (0, 1))
    d_weights = Weights(
        matmul(m, k, _as_rows(d_gates).T, _as_rows(saved.x)),
        matmul(m, k, _as_rows(d_gates if d_fed is None else d_fed).T, _as_rows(saved.before)),
        d_bias,
        d_bias.copy() if d_fed is None else sum_over(m, k, d_fed, (0, 1)),
    )
    return d_x, d_first, d_weights


def _as_rows(x: Array) -> Array:
    return x.reshape(-1, x.shape[2])

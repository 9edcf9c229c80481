from typing import get_args

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers.compat.reference import recurrent
from mindlayers.compat.reference.cells import Nonlinearity
from tests.ops.sequence.oracle import (
    assert_close,
    compare,
    compare_layers,
    flatten,
    flip,
    pick,
    scattered,
    seeds,
    sizes,
    twins,
)

KINDS = ["RNN", "GRU", "LSTM"]


@seeds(14)
@pytest.mark.parametrize("name", KINDS)
def test_matches_pytorch(name, rng, monkeypatch):
    monkeypatch.setattr(recurrent, "DRIVEN_AT_ONCE", pick(rng, 60, 10**6))
    batch, steps, features, size = sizes(rng, 4)
    depth, both = pick(rng, 1, 2, 3), flip(rng)
    extra = {
        "RNN": {"nonlinearity": pick(rng, "tanh", "relu")},
        "GRU": {},
        "LSTM": {"proj_size": pick(rng, 0, size - 1)},
    }[name]
    layer, module = twins(
        rng, name, features, size, depth, use_bias=flip(rng), bidirectional=both, **extra
    )
    widths = [extra.get("proj_size") or size, size][: 1 + (name == "LSTM")]
    first = [rng.standard_normal((depth * (1 + both), batch, n)) for n in widths] * flip(rng)
    lengths = pick(rng, None, rng.integers(1, steps + 1, batch))

    def state(parts):
        return parts[0] if len(parts) == 1 else parts or None

    def ours(x, *parts):
        return layer(x, state(parts), lengths)

    def theirs(x, *parts):
        if lengths is None:
            return module(x, state(parts))
        y, last = module(pack_padded_sequence(x, lengths, True, False), state(parts))
        return pad_packed_sequence(y, True, total_length=steps)[0], last

    x = scattered(rng, rng.standard_normal((batch, steps, features)))
    compare(ours, theirs, x, *first, layer=layer, module=module)


@pytest.mark.parametrize("name", KINDS)
def test_float32_matches_pytorch(name):
    rng = np.random.default_rng(0)
    pair = twins(rng, name, 5, 8, 2, dtype="float32")
    compare_layers(*pair, rng.standard_normal((3, 12, 5)), dtype="float32")


CURVES = {
    "identity": lambda x: x,
    "ramp": lambda x: (0.2 * x + 0.5).clamp(0, 1),
    "tanh": torch.tanh,
}


def curve(name):
    return CURVES.get(name) or getattr(torch.nn.functional, name)


@pytest.mark.parametrize("name", get_args(Nonlinearity))
def test_peepholes_and_nonlinearities_match_a_plain_loop(name):
    def ours(x, w_ih, w_hh, peepholes):
        settings = {"nonlinearity": name, "gate_nonlinearity": "ramp", "reverse": True}
        return ops.lstm(x, w_ih, w_hh, peepholes=peepholes, **settings)

    def theirs(x, w_ih, w_hh, peepholes):
        h = c = torch.zeros(3, 2).double()
        gate, outputs = curve("ramp"), []
        for step in reversed(x.unbind(1)):
            i, f, g, o = (step @ w_ih.T + h @ w_hh.T).chunk(4, 1)
            c = gate(f + peepholes[1] * c) * c + gate(i + peepholes[0] * c) * curve(name)(g)
            h = gate(o + peepholes[2] * c) * curve(name)(c)
            outputs.insert(0, h)
        return torch.stack(outputs, 1), h, c

    rng = np.random.default_rng(0)
    compare(ours, theirs, *map(rng.standard_normal, [(3, 4, 5), (8, 5), (8, 2), (3, 2)]))


def test_reset_before_the_product_matches_a_plain_loop():
    def theirs(x, w_ih, w_hh, b_ih, b_hh):
        h, outputs = torch.zeros(3, 2).double(), []
        for step in x.unbind(1):
            driven = step @ w_ih.T + b_ih + b_hh
            reset, update = torch.sigmoid(driven[:, :4] + h @ w_hh[:4].T).chunk(2, 1)
            h = (1 - update) * torch.tanh(driven[:, 4:] + (reset * h) @ w_hh[4:].T) + update * h
            outputs.append(h)
        return torch.stack(outputs, 1), h

    arrays = map(np.random.default_rng(0).standard_normal, [(3, 4, 5), (6, 5), (6, 2), 6, 6])
    compare(lambda *a: ops.gru(*a, linear_before_reset=False), theirs, *arrays)


@pytest.mark.parametrize("name", KINDS)
def test_padding_may_hold_anything_and_a_length_may_be_zero(name):
    layer = getattr(L, name)(2, 3, bidirectional=True, precision="float64")
    x = np.random.default_rng(0).standard_normal((2, 4, 2))
    x[0, 2:] = x[1] = np.nan

    def run(x, lengths):
        with ml.Tape() as tape:
            y, *last = flatten(layer(x, lengths=lengths))
            total = ops.sum(y) + sum(map(ops.sum, last))
        return y.numpy(), tape.gradients(total, layer.parameters())

    (y, gradients), (alone, expected) = run(x, [2, 0]), run(x[:1, :2], None)
    assert_close(y[:1, :2], alone)
    assert not y[0, 2:].any() and not y[1].any()
    for weight in expected:
        assert_close(gradients[weight], expected[weight])


@pytest.mark.parametrize("name", KINDS)
def test_an_empty_batch(name):
    layer = getattr(L, name)(2, 3, 2)
    with ml.Tape() as tape:
        y = layer(np.zeros((0, 4, 2)))[0]
        total = ops.sum(y)
    assert y.shape == (0, 4, 3)
    assert not any(g.numpy().any() for g in tape.gradients(total, layer.parameters()).values())


def test_dropout_acts_between_layers_in_training():
    x = np.random.default_rng(0).standard_normal((2, 3, 2))
    single, stacked = L.GRU(2, 3, dropout=1), L.GRU(2, 3, 2, use_bias=False, dropout=1)
    assert stacked(x)[0].numpy().all()
    with ml.Tape(training=True):
        assert single(x)[0].numpy().all()
        assert not stacked(x)[0].numpy().any()


def test_free_sizes():
    x, lengths = ml.Input(("batch", "steps", 2)), ml.Input(("batch",), "int64")
    y, (hidden, cell) = L.LSTM(2, 3, 2, bidirectional=True, proj_size=1)(x, lengths=lengths)
    assert (y.shape, hidden.shape, cell.shape) == (
        ("batch", "steps", 2),
        (4, "batch", 1),
        (4, "batch", 3),
    )


X = np.ones((2, 4, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: L.GRU(5, 2)(X), r"GRU.*\(batch, steps, 5\), found \(2, 4, 3\)"),
        (lambda: L.GRU(3, 2)(X[:, :0]), r"GRU.*steps >= 1.*\(2, 0, 3\)"),
        (lambda: L.RNN(3, 2)(X, np.ones((2, 2))), r"RNN.*state.*\(1, 2, 2\).*found \(2, 2\)"),
        (lambda: L.LSTM(3, 2)(X, np.ones((2, 2, 2))), r"LSTM.*pair \(hidden, cell\)"),
        (lambda: L.LSTM(3, 2)(X, lengths=[4, 5]), r"LSTM.*length.*0 to 4, found 5"),
        (lambda: L.LSTM(3, 2)(X, lengths=[4]), r"LSTM.*lengths of shape \(2,\).*\(1,\)"),
        (lambda: L.LSTM(3, 2, proj_size=2), r"LSTM.*proj_size below"),
        (lambda: L.LSTM(3, 2, 10**9), r"LSTM.*num_layers.*at most"),
        (lambda: L.LSTM(3, 2, batch_first=True), r"LSTM.*always batch first"),
        (lambda: L.RNN(3, 2, 1, "cubic"), r"RNN.*nonlinearity.*'cubic'"),
        (lambda: ops.gru(X, np.ones((6, 3)), np.ones((2, 2))), r"weight_hh of shape \(6, 2\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ml.MindLayersError, match=message):
        call()

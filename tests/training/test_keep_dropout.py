"""Dropout at prediction."""

import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers import training as T
from mindlayers._module.registry import LAYER_TYPES
from mindlayers._tree import leaves
from tests.training import runs

X = runs.data()[0]
STEPS = np.random.default_rng(0).normal(size=(3, 6, 8)).astype("float32")


class Attending(ml.Layer, type="tests.Attending"):
    def forward(self, x):
        return ops.dropout(ops.scaled_dot_product_attention(x, x, x, dropout_p=0.4), 0.2)


class Scanning(ml.Layer):
    def forward(self, x):
        return ops.scan(lambda sum_, row: (sum_ + ops.dropout(row), sum_), x[0], x)[0]


def graph():
    x = ml.Input((None, 6, 8))
    return ml.Graph(x, ops.scaled_dot_product_attention(x, x, x, dropout_p=0.4))


def first(outputs):
    return np.asarray(next(leaves(outputs)))


@pytest.mark.parametrize(
    ("make", "x"),
    [
        (runs.network, X),
        (lambda: L.Dropout2d(0.5), STEPS),
        (lambda: L.LSTM(8, 4, num_layers=2, dropout=0.5), STEPS),
        (lambda: L.MultiheadAttention(8, 2, dropout=0.5), STEPS),
        (lambda: L.TransformerEncoderLayer(8, 2, 16), STEPS),
        (Attending, STEPS),
        (Scanning, STEPS),
        (graph, STEPS),
    ],
)
def test_masks_are_new_repeatable_and_the_same_by_every_route(make, x):
    model = make()
    usual, weights = first(model.predict(x)), [p.numpy() for p in model.parameters()]
    samples = []
    for route in model.predict, model.predict, model:
        ml.seed(3)
        with T.keep_dropout():
            samples.append([first(route(x)) for _ in range(3)])
    np.testing.assert_allclose(samples[1:], samples[:1] * 2, atol=1e-5)
    assert not np.allclose(samples[0][1], samples[0][2])
    np.testing.assert_array_equal(first(model.predict(x)), usual)
    np.testing.assert_equal([p.numpy() for p in model.parameters()], weights)


@pytest.mark.parametrize("imported", [False, True])
def test_only_dropout_acts(imported):
    model = ml.Sequential([L.BatchNorm1d(5), L.GaussianNoise(), L.Dropout(0.5)])
    if imported:

        class Noisy(torch.nn.BatchNorm1d):
            def forward(self, x):
                x = torch.relu(super().forward(x) + (1 if self.training else 0)) + 1
                return torch.nn.functional.dropout(x, 0.5, self.training)

        model = ml.interop.from_torch(Noisy(5), (torch.tensor(X),))
    usual = model.predict(X)
    with T.keep_dropout():
        found = model.predict(X)
    kept = found != 0
    assert 0.3 < kept.mean() < 0.7
    np.testing.assert_allclose(found[kept], 2 * usual[kept], 1e-5)
    assert all(model._cache["plans with dropout"].plans)


def test_a_portable_file_keeps_its_dropout(tmp_path, monkeypatch):
    with T.keep_dropout():
        ml.seed(1)
        expected = (model := Attending()).predict(STEPS)
        model.save(tmp_path / "model.json", portable=True)
    monkeypatch.delitem(LAYER_TYPES, "tests.Attending")
    loaded = ml.load(tmp_path / "model.json")
    np.testing.assert_allclose(loaded.predict(STEPS), model.predict(STEPS), atol=1e-6)
    ml.seed(1)
    with T.keep_dropout():
        np.testing.assert_allclose(loaded.predict(STEPS), expected, atol=1e-5)

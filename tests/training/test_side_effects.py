"""The trainer's trials leave no trace in a user's code: it trains as in a hand-written loop."""

import random
from types import SimpleNamespace

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers import training as T
from tests.training import runs

X, Y = runs.data(48)
calls = 0


class Tally:
    total = 0

    def add(self):
        Tally.total += 1
        self.latest = Tally.total


def with_state():
    """A model and a loss that keep state in many ways, and a function that shows it."""
    global calls
    calls = Tally.total = steps = 0
    seen, state, tally = [], SimpleNamespace(centre=np.zeros(3, "float32")), Tally()
    sizes, generator = np.zeros(1), np.random.default_rng(0)
    ml.seed(0)
    random.seed(0)

    class Model(ml.Layer):
        inner: L.Linear = ml.child(lambda layer: L.Linear(5, 3))

        def forward(self, x):
            global calls
            calls += 1
            seen.append(hidden := self.inner(x))
            sizes[0] += len(x)
            return ops.relu(hidden) * (1 + calls % 2) + generator.random()

    def loss(z, y):
        nonlocal steps
        steps += 1
        tally.add()
        value = ops.cross_entropy(z - state.centre, y) + steps * random.random() * (z**2).mean() / 9
        state.centre = 0.9 * state.centre + 0.1 * ops.stop_gradient(z).mean(0)
        return value

    return Model(), loss, lambda: (calls, steps, tally.latest, sizes, [h.numpy() for h in seen])


def test_code_with_state_trains_as_in_a_hand_written_loop():
    (model, loss, shown), optimizer = with_state(), T.SGD(0.1)
    for number, (x, y) in enumerate(T.batches(X, Y, batch_size=16, epochs=2), 1):
        with ml.Tape(training=True) as tape:
            value = loss(model(x), y)
        optimizer.step(tape.gradients(value, model))
        if number % 3 == 0:
            loss(model(X[:16]), Y[:16])
    expected = runs.weights(model), shown()
    model, loss, shown = with_state()
    trainer = T.Trainer(model, loss, T.SGD(0.1), metrics=["accuracy", "f1_micro"])
    for epochs in 1, 2:
        trainer.fit(X, Y, epochs=epochs, batch_size=16, validation=(X[:16], Y[:16]))
    np.testing.assert_equal((runs.weights(model), shown()), expected)


class Counting(ml.Layer, type="tests.CountingInMetadata"):
    inner: L.Linear = ml.child(lambda layer: L.Linear(5, 3))

    def forward(self, x):
        self.metadata["calls"] = self.metadata.get("calls", 0) + ml.is_training()
        return self.inner(x) * (1 + self.metadata["calls"] / 10)


def test_a_counter_in_the_metadata_resumes_exactly(tmp_path):
    whole, cut = ((ml.seed(0), runs.trainer(model=Counting()))[1] for _ in range(2))
    whole.fit(X, Y, max_steps=6, batch_size=8)
    cut.fit(X, Y, max_steps=3, batch_size=8, checkpoint=tmp_path / "run.json")
    (cut := T.Trainer.load(tmp_path / "run.json")).fit(X, Y, max_steps=6)
    assert cut.model.metadata["calls"] == 6
    assert runs.weights(cut.model) == pytest.approx(runs.weights(whole.model), abs=0)

import copy
import io
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._module.registry import LAYER_TYPES
from tests.persistence import X, assert_same


class Swish(ml.Layer, type="portable.Swish"):
    beta: float = 2.0

    def forward(self, x, shift=None, twice=False):
        y = x * ops.sigmoid(self.beta * x)
        y = y if shift is None else y + shift
        return y * 2 if twice else y


class Block(ml.Layer, type="portable.Block"):
    gain: ml.Parameter = ml.param((4,), init=1.5)
    norm: ml.Layer = ml.child(lambda _: L.BatchNorm1d(4))
    inner: ml.Layer = ml.child(lambda _: ml.Sequential([L.Linear(4, 4), Swish(), L.Dropout(0.5)]))

    def forward(self, x):
        y = L.Tanh()(self.inner(self.norm(x))) * self.gain
        y = y + 1 if ml.is_training() else y
        return ops.reshape(y, (x.shape[0] * 2, 2))


def graph():
    x = ml.Input(("batch", 4))
    swish = Swish(0.5)
    y = Block()(swish(x, shift=x, twice=True))
    return ml.Graph(x, Block()(ops.reshape(ops.concatenate([swish(y)] * 2, 0), (-1, 4))))


def without_classes(monkeypatch, text):
    with monkeypatch.context() as patch:
        for name in [name for name in LAYER_TYPES if name.startswith("portable.")]:
            patch.delitem(LAYER_TYPES, name)
        return ml.from_json(text)


TRAIN = """
def train(model, x):
    ml.seed(1)
    results = [model.predict(x), model.predict(x[:2])]
    for _ in range(2):
        with ml.Tape(training=True) as tape:
            loss = ml.ops.sum(model(x) ** 2)
        ml.training.SGD(lr=0.01).step(tape.gradients(loss, model.parameters()))
    return results + [model.predict(x)], {k: p.numpy() for k, p in model.named_parameters().items()}
"""


def test_a_process_without_the_classes_runs_and_trains_the_model(tmp_path):
    model = graph()
    model.save(tmp_path / "model.json", portable=True)
    script = f"""import pickle, sys, mindlayers as ml\n{TRAIN}
model = ml.load("model.json")
pickle.dump(train(model, pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
model.save("model.json")
"""
    script = script.replace('"model.json"', repr(str(tmp_path / "model.json")))
    theirs = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(X))
    namespace = {"ml": ml}
    exec(TRAIN, namespace)
    ours = namespace["train"](model, X)
    assert not np.allclose(ours[0][0], ours[0][2])
    np.testing.assert_equal(pickle.loads(theirs), ours)
    assert_same(model, ml.load(tmp_path / "model.json"))


def test_a_stand_in_behaves_as_a_layer(monkeypatch):
    model = graph()
    text = model.to_json(portable=True)
    loaded = without_classes(monkeypatch, text)
    assert "portable.Swish" in repr(loaded["swish"])
    assert json.loads(loaded.to_json())["checksum"] == json.loads(text)["checksum"]
    assert_same(loaded, copy.deepcopy(loaded))
    for copy_of_model in model, loaded:
        copy_of_model.set_precision("float64")
    np.testing.assert_allclose(loaded.predict(X), model.predict(X), rtol=1e-12)
    with pytest.raises(ml.InputError, match=r"portable\.Swish.*define its class"):
        loaded["swish"].predict(X, twice=False)


def test_the_precision_around_a_layer_is_followed(monkeypatch):
    model = graph().replace(precision="bfloat16")
    loaded = without_classes(monkeypatch, model.to_json(portable=True))
    np.testing.assert_array_equal(loaded(X).numpy(), model(X).numpy())


class Halves(ml.Layer, type="portable.Halves"):
    def forward(self, x):
        return ops.reshape(x, (x.shape[0], 2, x.shape[1] // 2))


def test_outside_a_graph_the_shapes_come_from_examples(monkeypatch):
    anywhere = ml.Sequential([Swish()])
    loaded = without_classes(monkeypatch, anywhere.to_json(portable=True))
    np.testing.assert_array_equal(loaded.predict(X), anywhere.predict(X))

    model, file = ml.Sequential([L.Linear(4, 6), Halves()]), io.BytesIO()
    with pytest.raises(ml.FormatError, match=r"Halves at '1' cannot be made portable.*examples="):
        model.to_json(portable=True)
    model.save(file, portable=True, examples=(X,))
    loaded = without_classes(monkeypatch, file.getvalue())
    np.testing.assert_array_equal(loaded.predict(X[:1]), model.predict(X[:1]))


def test_a_layer_that_reads_values_is_refused():
    class Peeks(ml.Layer, type="portable.Peeks"):
        def forward(self, x):
            return x if x.numpy().sum() > 0 else -x

    x = ml.Input(("batch", 4))
    with pytest.raises(ml.FormatError, match="Peeks at 'peeks' cannot be made portable"):
        ml.Graph(x, Peeks()(x)).to_json(portable=True)


def test_without_portable_every_missing_type_is_listed(monkeypatch):
    with pytest.raises(ml.FormatError, match=r"'portable\.Block', 'portable\.Swish'"):
        without_classes(monkeypatch, graph().to_json())


class Looping(ml.Layer, type="portable.Looping"):
    in_loop: ml.Layer = ml.child(lambda _: ml.Sequential([L.Linear(4, 4), Swish(0.5)]))
    in_branch: ml.Layer = ml.child(lambda _: Swish(3.0))

    def forward(self, x):
        def step(h, _):
            return ops.cond(h.sum() > 0, self.in_branch, ops.tanh, self.in_loop(h) - h), None

        return ops.scan(step, x, length=3)[0]


def looping_graph():
    x, swish = ml.Input(("batch", 4)), Swish(0.5)
    return ml.Graph(x, ops.while_loop(lambda h: h.sum() < 50, lambda h: swish(h) + 1, x, 5))


@pytest.mark.parametrize("make", [Looping, looping_graph])
def test_a_custom_layer_that_is_called_only_in_a_branch_or_loop_is_made_portable(monkeypatch, make):
    model = make()
    loaded = without_classes(monkeypatch, model.to_json(portable=True))
    for x in X, -X, X[:1] + 3:
        np.testing.assert_allclose(loaded.predict(x), model.predict(x), rtol=1e-5)

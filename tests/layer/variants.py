"""Models of each kind with the same parts, and the checks that every variant of one must pass."""

import numpy as np

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops

X = np.random.default_rng(0).normal(size=(12, 4)).astype("float32")
NAMES = ["a", "b", "c"]


class Net(ml.Layer, type="tests.variants.Net"):
    body: ml.Layer
    head: L.Linear

    def forward(self, x):
        return self.head(self.body(ops.reshape(x, (x.shape[0], -1))))


def _parts():
    ml.seed(0)
    body = {"fc1": L.Linear(4, 8), "drop": L.Dropout(0.5), "act": L.Tanh(), "fc2": L.Linear(8, 6)}
    return {"body": ml.Sequential(body), "head": L.Linear(6, 3)}


def _graph():
    x, parts = ml.Input(("batch", 4)), _parts()
    graph = ml.Graph(x, parts["head"](parts["body"](x)), names=parts)
    return ml.from_json(graph.to_json())


def _portable(monkeypatch, tmp_path):
    from mindlayers._module.registry import LAYER_TYPES

    Net(**_parts()).save(tmp_path / "portable.json", portable=True, examples=X, durable=False)
    monkeypatch.delitem(LAYER_TYPES, Net._type)
    return ml.load(tmp_path / "portable.json")


KINDS = "sequential", "graph", "custom", "portable"


def model_of(kind, monkeypatch, tmp_path):
    model = {
        "sequential": lambda: ml.Sequential(_parts()),
        "graph": _graph,
        "custom": lambda: Net(**_parts()),
        "portable": lambda: _portable(monkeypatch, tmp_path),
    }[kind]()
    model.metadata.update(classes=NAMES, columns=list("wxyz"))
    return model


def assert_saves_trains_and_resumes(model, tmp_path, x=X):
    """The model loads equal, and a run that is stopped and resumed ends as one that is not."""
    model.save(tmp_path / "variant.json", durable=False, overwrite=True)
    np.testing.assert_equal(ml.load(tmp_path / "variant.json").predict(x), model.predict(x))
    y = np.ones_like(model.predict(x))

    def fit(epochs, **options):
        ml.seed(1)
        loaded = ml.load(tmp_path / "variant.json")
        trainer = ml.training.Trainer(loaded, L.MSELoss(), ml.training.Adam(0.01))
        trainer.fit(x, y, epochs=epochs, batch_size=4, **options)
        return trainer.model

    fit(1, checkpoint=tmp_path / "run.json")
    resumed = fit(2, checkpoint=tmp_path / "run.json", resume=True)
    assert resumed.equals(fit(2))
    assert np.mean((resumed.predict(x) - y) ** 2) < np.mean((model.predict(x) - y) ** 2)

"""Models and helpers that the tests of model files share."""

import json

import numpy as np

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._module.compare import first_difference

ENCODINGS = "base64", "numbers", "sidecar"
X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


class Holder(ml.Layer, type="tests.Holder"):
    value: object = None

    def forward(self, x):
        return x


def holding(*arrays, dtype=None):
    return Holder([ml.Parameter(array, dtype) for array in arrays])


def small_model():
    """Has nesting, a layer shared across levels, a tied weight, a constant and metadata."""
    shared = L.Linear(4, 4)
    tied = L.Linear(4, 4, weight=shared.weight)
    inner = ml.Sequential({"second": shared, "first": L.LeakyReLU(1.0), "1": tied})
    x = ml.Input(("batch", 4))
    y = inner(shared(x)) * 2.0 + np.arange(4, dtype=np.float32)
    model = ml.Graph(x, {"z": ops.reshape(y, (x.shape[0] * 2, -1)), "a": y})
    model.metadata.update(scale=255.0, classes=["a/b", "é", "😀"], tiny=1e-7, vast=1e22)
    return model


def large_model():
    """Big enough to be skipped over, shared out among threads and put in one mapping."""
    random = np.random.default_rng(0)
    return holding(*(random.random(700_001 + extra, np.float32) for extra in range(4)), np.ones(3))


def assert_same(first, second):
    assert first_difference(first, second, metadata=True) is None


def unsealed(model, **options):
    document = json.loads(model.to_json(**options))
    del document["checksum"], document["weight_checksums"]
    return document


def load_json(document):
    return ml.from_json(json.dumps(document))


def record_of(document, name):
    return next(record for record in document["layers"] if record["id"] == name)

"""Models that end at a part."""

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._module.registry import LAYER_TYPES
from tests.layer.variants import KINDS, NAMES, Net, X, assert_saves_trains_and_resumes, model_of


@pytest.fixture(params=KINDS)
def model(request, monkeypatch, tmp_path):
    return model_of(request.param, monkeypatch, tmp_path)


def test_a_model_ends_at_a_part(model, tmp_path):
    cut = model.up_to("body.act")
    assert cut["body.fc1.weight"] is model["body.fc1.weight"]
    assert cut.metadata == {"columns": list("wxyz")}
    for rows in X, X[:5], X[:5]:
        expected = np.tanh(model["body.fc1"].predict(rows))
        np.testing.assert_allclose(cut.predict(rows), expected, atol=1e-6)
    with ml.Tape(training=True):
        assert (cut(X).numpy() == 0).any()
    assert_saves_trains_and_resumes(cut, tmp_path)


def test_several_parts_give_a_dict(model):
    cut = ml.from_json(model.up_to(["head", "body.fc1"]).to_json())
    found = cut.predict(X)
    assert list(found) == ["head", "body.fc1"]
    np.testing.assert_allclose(found["head"], model.predict(X), atol=1e-6)
    np.testing.assert_allclose(found["body.fc1"], model["body.fc1"].predict(X), atol=1e-6)


def test_a_cut_model_can_be_changed_further(model):
    assert model.up_to("head").metadata["classes"] == NAMES
    cut = model.up_to("body").replace({"body.fc2": L.Linear(8, 2)})
    assert ml.Sequential([cut, L.Linear(2, 1)]).predict(X).shape == (12, 1)
    assert cut.up_to("body.fc1").predict(X).shape == (12, 8)


@pytest.mark.parametrize("kind", ["sequential", "graph"])
def test_what_comes_after_is_left_out(kind, monkeypatch, tmp_path):
    cut = model_of(kind, monkeypatch, tmp_path).up_to("body.act")
    assert list(cut.named_parameters()) == ["body.fc1.weight", "body.fc1.bias"]


def test_a_cut_of_a_users_layer_can_be_portable(monkeypatch, tmp_path):
    cut = model_of("custom", monkeypatch, tmp_path).up_to("body.fc1")
    cut.save(tmp_path / "cut.json", portable=True, examples=X, durable=False)
    monkeypatch.delitem(LAYER_TYPES, Net._type)
    np.testing.assert_allclose(ml.load(tmp_path / "cut.json").predict(X), cut.predict(X), 1e-6)


def test_a_part_with_several_outputs_inside_a_built_in_layer():
    x, block = ml.Input(("batch", "length", 8)), L.TransformerEncoderLayer(8, 2, 16)
    graph = ml.Graph(x, block(x) * 2, names={"block": block})
    given = np.random.default_rng(0).normal(size=(2, 5, 8)).astype("float32")
    found, weights = ml.from_json(graph.up_to("block.self_attn").to_json()).predict(given)
    np.testing.assert_allclose(found, block.self_attn.predict(given)[0], atol=1e-5)
    assert weights is None


class Twice(Net, type="tests.up_to.Twice"):
    def forward(self, x):
        return self.body(self.body(x))


class ReadsValues(Net, type="tests.up_to.ReadsValues"):
    def forward(self, x):
        for _ in range(int(x.numpy()[0, 0])):
            x = self.body(x)
        return self.head(x)


def test_a_part_without_one_output_is_refused():
    x, parts = ml.Input(("batch", 4)), {"body": L.Linear(4, 4), "head": L.Linear(4, 4)}
    body = parts["body"]
    for model in Twice(**parts), ml.Graph(x, body(body(x)), names=parts):
        with pytest.raises(ml.SettingError, match="'body' is called twice"):
            model.up_to("body")
        with pytest.raises(ml.SettingError, match="'head' is never called"):
            model.up_to("head")
        with pytest.raises(ml.SettingError, match="is a weight"):
            model.up_to("body.weight")
    branching = ml.Graph(x, ops.cond(ops.sum(x) > 0, body, lambda v: v, x), names=parts)
    with pytest.raises(ml.SettingError, match="inside a branch"):
        branching.up_to("body")
    cut = ReadsValues(**parts).up_to("body")
    np.testing.assert_allclose(cut.predict(np.ones((1, 4))), body.predict(np.ones((1, 4))), 1e-6)
    with pytest.raises(ml.SettingError, match="called twice"):
        cut.predict(np.full((1, 4), 2.0))

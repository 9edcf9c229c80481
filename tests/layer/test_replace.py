"""Replacing parts by name."""

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.layer.variants import KINDS, NAMES, Net, X, assert_saves_trains_and_resumes, model_of


@pytest.fixture(params=KINDS)
def model(request, monkeypatch, tmp_path):
    return model_of(request.param, monkeypatch, tmp_path)


def test_a_variant_shares_the_rest_and_leaves_the_original(model, tmp_path):
    before = model.to_json()
    fc2, head = L.Linear(8, 5), L.Linear(5, 2)
    variant = model.replace({"body.fc2": fc2}, head=head)
    assert model.to_json() == before
    assert variant["body.fc1"] is model["body.fc1"]
    assert list(variant.named_parameters()) == list(model.named_parameters())
    expected = head.predict(fc2.predict(np.tanh(model["body.fc1"].predict(X))))
    np.testing.assert_allclose(variant.predict(X), expected, atol=1e-6)
    assert_saves_trains_and_resumes(variant, tmp_path)


def test_a_misfit_is_refused_by_the_name_of_what_it_breaks(model):
    with pytest.raises(ml.SettingError, match=r"'body.fc2' does not fit: Linear at 'head'"):
        model.replace({"body.fc2": L.Linear(8, 5)})
    with pytest.raises(ml.SettingError, match="Linear at 'head'"):
        model.replace(head=L.Linear(7, 3))
    with pytest.raises(ml.SettingError, match=r"no part 'body.fc3'.*body.fc2"):
        model.replace({"body.fc3": L.Linear(8, 6)})
    with pytest.raises(ml.SettingError, match="inside 'body'"):
        model.replace({"body": L.Linear(4, 6), "body.fc1": L.Linear(4, 8)})
    with pytest.raises(ml.SettingError, match="expected a layer"):
        model.replace({"body.fc1": 3})


def test_labels_go_with_the_head(model):
    assert model.replace(head=L.Linear(6, 3)).metadata == {"columns": list("wxyz")}
    assert model.replace({"body.fc2": L.Linear(8, 6)}).metadata["classes"] == NAMES
    wrapped = ml.Sequential({"inner": model, "softmax": L.Softmax()})
    assert set(wrapped.replace({"inner.body.act": L.ReLU()}).classify(X)) <= set(NAMES)
    with pytest.raises(ml.SettingError, match="no class names"):
        wrapped.replace({"inner.head": L.Linear(6, 3)}).classify(X)


def test_labels_outlast_a_change_that_keeps_the_head():
    model = ml.Sequential([L.Linear(4, 4), L.Linear(4, 3), L.Softmax()])
    model.metadata.update(classes=NAMES, scores="probabilities")
    for variant in model.replace({"2": L.LogSoftmax()}), model[:2], model.up_to("1"):
        assert variant.metadata == {"classes": NAMES}
    for variant in (
        model[:1],
        model.replace({"2": L.Linear(3, 3)}),
        model.replace(layers=[model[0]]),
    ):
        assert not variant.metadata


def test_a_picture_model_is_checked_at_the_size_that_it_needs():
    model = ml.models.load("digits")
    with pytest.raises(ml.SettingError, match="Linear at '9'"):
        model.replace({"9": L.Linear(128, 3)})
    with pytest.raises(ml.SettingError, match="Linear at '9'"):
        model.replace({"5": L.MaxPool2d(4)})
    colour = model.replace({"0": L.Identity(), "1": L.Conv2d(3, 16, 3, padding=1)})
    assert colour.predict(np.ones((2, 3, 8, 8))).shape == (2, 10)


def test_a_guessed_rank_does_not_stand_in_the_way():
    model = ml.Sequential([L.Linear(4, 8), L.BatchNorm1d(8), L.Linear(8, 2, name="head")])
    variant = model.replace({"1": L.TransformerEncoderLayer(8, 2, 8)}, head=L.Linear(8, 1))
    assert variant.predict(np.ones((2, 5, 4))).shape == (2, 5, 1)
    assert "head.weight" in variant
    with pytest.raises(ml.SettingError, match="at '1'"):
        model.replace({"1": L.BatchNorm1d(16)})


class Pair(Net, type="tests.replace.Pair"):
    def forward(self, ids, extra):
        assert ids.shape[1] <= 100
        return self.head(ops.concatenate([self.body(ids).mean(axis=1), extra], axis=1))


def test_a_model_of_mixed_inputs_is_checked_before_its_first_call():
    model = Pair(L.Embedding(9, 4), L.Linear(7, 3))
    model.metadata["classes"] = NAMES
    assert model.replace(body=L.Embedding(20, 4)).metadata["classes"] == NAMES
    with pytest.raises(ml.SettingError, match="at 'head'"):
        model.replace(body=L.Embedding(9, 5))


def test_a_part_of_a_built_in_layer():
    block = L.TransformerEncoderLayer(8, 2, 16)
    wider = block.replace(linear1=L.Linear(8, 32), linear2=L.Linear(32, 8))
    assert wider.self_attn is block.self_attn
    with pytest.raises(ml.SettingError, match="linear2"):
        block.replace(linear1=L.Linear(8, 32))
    with pytest.raises(ml.SettingError, match="does not fit"):
        block.replace({"self_attn.out_proj": L.Linear(8, 7)})


def test_a_field_keeps_its_declared_type(monkeypatch, tmp_path):
    with pytest.raises(ml.SettingError, match="head: expected"):
        model_of("custom", monkeypatch, tmp_path).replace(head=L.Identity())


def test_every_call_of_a_layer_changes_in_branches_and_loops_too(tmp_path):
    x, cell, new = ml.Input(("batch", 4)), L.Linear(4, 4), L.Linear(4, 4)

    def run(layer, x):
        y = ops.cond(ops.sum(x) < 1000, layer, lambda v: v, layer(x))
        return ops.scan(lambda carry, _: (layer(carry), None), y, np.zeros(2))[0]

    graph = ml.from_json(ml.Graph(x, run(cell, x), names={"cell": cell}).to_json())
    variant = graph.replace(cell=new)
    np.testing.assert_allclose(variant.predict(X), run(new, ml.Tensor(X)).numpy(), atol=1e-6)
    assert variant.parameters() == new.parameters()
    with pytest.raises(ml.SettingError, match="does not fit"):
        graph.replace(cell=L.Linear(4, 5))
    assert_saves_trains_and_resumes(variant, tmp_path)


def test_tied_weights():
    table = L.Embedding(5, 4)
    model = ml.Sequential({"table": table, "head": L.Linear(4, 5, False, weight=table.weight)})
    assert model.replace(head=L.Linear(4, 2))["table.weight"] is table.weight
    variant = model.replace({"table.weight": np.ones((5, 4))})
    assert variant["head.weight"] is variant["table.weight"] is not table.weight
    with pytest.raises(ml.SettingError, match="expected shape"):
        model.replace({"table.weight": np.ones((5, 3))})


def test_a_step_that_reads_a_weight_follows_it():
    ids, table, new = ml.Input(("batch",), "int64"), L.Embedding(5, 4), L.Embedding(7, 4)
    graph = ml.Graph(ids, table(ids) @ table.weight.T, names={"table": table})
    values = new.weight.numpy()
    np.testing.assert_allclose(graph.replace(table=new).predict([6]), values[6:] @ values.T, 1e-5)
    with pytest.raises(ml.SettingError, match=r"uses 'table.weight' directly"):
        graph.replace(table=ml.Sequential([new]))


def test_a_trace_that_may_hold_an_old_size_is_not_reused(monkeypatch, tmp_path):
    from mindlayers._module.registry import LAYER_TYPES

    class Scaled(Net, type="tests.replace.Scaled"):
        def forward(self, x):
            y = self.head(x)
            return y / y.shape[1]

    path = tmp_path / "model.json"
    Scaled(L.Identity(), L.Linear(4, 3)).save(path, portable=True, examples=X, durable=False)
    monkeypatch.delitem(LAYER_TYPES, Scaled._type)
    assert ml.load(path).replace(head=L.Linear(4, 3)).predict(X).shape == (12, 3)
    with pytest.raises(ml.SettingError, match="may depend on a size"):
        ml.load(path).replace(head=L.Linear(4, 2))


def test_raw_input_is_still_taken(tmp_path):
    rows = [{"age": age, "city": city} for age, city in zip((1.0, 2.5, 4.0), "aba")]
    columns = L.Columns.fit(rows)
    model = ml.Sequential({"columns": columns, "fc": L.Linear(columns.out_features, 5)})
    with pytest.raises(ml.SettingError, match="at 'fc'"):
        model.replace(fc=L.Linear(columns.out_features + 1, 5))
    assert_saves_trains_and_resumes(
        model.replace(fc=L.Linear(columns.out_features, 2)), tmp_path, rows
    )
    assert model.up_to(["columns", "fc"]).predict(rows)["fc"].shape == (3, 5)

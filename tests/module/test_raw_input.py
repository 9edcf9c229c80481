"""Raw input reaches its layer however that is wrapped, and the model keeps its fast routes."""

import logging

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import mindlayers as ml
from mindlayers import layers as L
from mindlayers._module.raw_routes import raw_readers
from mindlayers._module.registry import LAYER_TYPES
from mindlayers._persistence.examples import replay, stored_examples
from mindlayers._persistence.loading import build_model
from mindlayers.serialization.reader import open_document

pd = pytest.importorskip("pandas")

# A column has the name of the layer's input, and all are numbers, so they could pass for an array.
TABLE = {"table": [1.0, 2.0, 4.0, None] * 4, "shop": [7, 8, 9, 7] * 4}
FRAME = pd.DataFrame(TABLE)
LABELS = np.array([0, 1, 0, 1] * 4)


class PassesOn(ml.Layer, type="test_raw_input.PassesOn"):
    steps: list[ml.Layer]

    def forward(self, x, gain=1.0):
        for step in self.steps:
            x = step(x)
        return x * gain


class LooksInside(ml.Layer, type="test_raw_input.LooksInside"):
    columns: ml.Layer

    def forward(self, rows):
        return self.columns(rows[::-1] if isinstance(rows, pd.DataFrame) else rows)


def graph_of(*chain):
    x = next(iter(raw_readers(chain[0]).values())).input()
    return ml.Graph(x, ml.Sequential(chain)(x))


WRAPPERS = {
    "sequential": lambda *chain: ml.Sequential(chain),
    "nested": lambda columns, head: ml.Sequential([ml.Sequential([columns]), head]),
    "graph": graph_of,
    "graph in sequential": lambda columns, head: ml.Sequential([graph_of(columns), head]),
    "custom": lambda *chain: PassesOn(list(chain)),
    "custom in graph": lambda columns, head: graph_of(PassesOn([columns]), head),
}


def parts():
    ml.seed(0)
    columns = L.Columns.fit(TABLE, kinds={"shop": "embedding"})
    return columns, L.Linear(columns.out_features, 2)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_layer_gets_the_raw_input(wrapper, tmp_path, monkeypatch):
    columns, head = parts()
    model, expected = WRAPPERS[wrapper](columns, head), head.predict(columns.predict(TABLE))
    assert list(raw_readers(model).values()) == [columns]
    for given in TABLE, FRAME[["shop", "table"]], FRAME.to_dict("records"):
        assert_allclose(model.predict(given), expected, atol=1e-6)
        assert_allclose(model(given).numpy(), expected, atol=1e-6)
    assert any(model._cache["plans"].plans)
    assert "(16, 2)" in model.summary(FRAME) and "Columns" in model.summary()
    with pytest.raises(ml.InputError, match=r"lacks the columns .'shop'"):
        model.predict({"table": 1.0, "other": 2})
    ml.interop.to_onnx(model, tmp_path / "model.onnx")
    assert_allclose(
        ml.interop.from_onnx(tmp_path / "model.onnx").predict(FRAME), expected, atol=1e-6
    )

    model.save(tmp_path / "model.json", examples=TABLE, portable=True)
    model.save(tmp_path / "bare.json", portable=True)
    monkeypatch.delitem(LAYER_TYPES, PassesOn._type)
    with open_document(tmp_path / "model.json") as document:
        built = build_model(document, examples=document.content["examples"])
    examples = stored_examples(built["examples"])
    assert examples.inputs == (TABLE,) and replay(built["model"], examples).mismatch is None
    assert_allclose(ml.load(tmp_path / "bare.json").predict(FRAME), expected, atol=1e-6)


@pytest.mark.parametrize("wrapper", ["sequential", "graph", "custom"])
def test_embeddings_train_in_a_captured_step(wrapper, caplog):
    columns, head = parts()
    model, before = WRAPPERS[wrapper](columns, head), columns["shop_embedding"].numpy().copy()
    trainer = ml.training.Trainer(model, L.CrossEntropyLoss(), ml.training.Adam(0.1))
    with caplog.at_level(logging.DEBUG, "mindlayers.training"):
        trainer.fit(FRAME, LABELS, epochs=20, batch_size=8)
    assert "step is captured" in caplog.text
    assert (columns["shop_embedding"].numpy() != before).any(axis=1).tolist() == [0, 1, 1, 1]
    assert_array_equal(model.predict(TABLE).argmax(1), LABELS)


def test_the_checks_for_layers_take_raw_input():
    ml.testing.check_layer(PassesOn(list(parts())), FRAME[:4])


def test_a_graph_takes_a_table_beside_an_array():
    columns, head = parts()
    rows, shift = columns.input("rows"), ml.Input(("batch", 2), name="shift")
    model, ones = ml.Graph((shift, rows), head(columns(rows)) + shift), np.ones((16, 2), "float32")
    expected = head.predict(columns.predict(TABLE)) + 1
    for found in (
        model.predict(ones, TABLE),
        model.predict(rows=FRAME, shift=ones),
        model.predict({"rows": TABLE, "shift": ones}),
        model.predict((ones, FRAME)),
    ):
        assert_allclose(found, expected, atol=1e-6)


def test_two_layers_cannot_share_one_input_of_a_graph():
    first, second = parts()[0], parts()[0]
    x = first.input()
    with pytest.raises(ml.InputError, match="an input of its own"):
        ml.Graph(x, first(x) + second(x)).predict(TABLE)


def test_a_forward_that_looks_inside_gets_the_input_as_it_is(tmp_path):
    columns = parts()[0]
    model = ml.Sequential([LooksInside(columns)])
    assert not raw_readers(model)
    assert_array_equal(model.predict(FRAME), columns.predict(FRAME)[::-1])
    with pytest.raises(ml.FormatError, match="pass its raw input on"):
        model.save(tmp_path / "model.json", portable=True)
    with pytest.raises(ml.MindLayersError, match="examples"):
        model.save(tmp_path / "model.json", examples=FRAME)


def test_a_dict_of_outputs_feeds_the_inputs_of_those_names():
    class Difference(ml.Layer):
        def forward(self, b, a):
            return a - b

    class Whole(ml.Layer):
        def forward(self, a):
            return a["a"] - a["b"]

    x, a, b = (ml.Input(("batch",), name=name) for name in "xab")
    first = ml.Graph(x, {"a": 3 * x, "b": x, "unused": -x})
    for second in Difference(), Whole(), ml.Graph((b, a), a - b):
        assert ml.Sequential([first, ml.Sequential([second])]).predict([1.0]).tolist() == [2]

"""Models that start from a table of numbers or from text, and models with adapters."""

import numpy as np
import pandas as pd
import pytest

import mindlayers as ml
from mindlayers import layers as L
from tests.cases import floats
from tests.interop.onnx_export.running import Exported, assert_same

TRAINING = pd.DataFrame(
    {
        "rooms": [1, 2, 3, 2, None, 5],
        "area": [30.5, 41, None, 52, 80, 120],
        "zone": [7, 9, 7, 11, 9, 7],
        "lift": [True, False, True, True, False, False],
        "same": [4.0] * 6,
    }
)
NEW = pd.concat([TRAINING, TRAINING[:2].assign(rooms=[8, 1], zone=[None, 8], same=[None, 5])])


def fitted(table=TRAINING):
    columns = L.Columns.fit(table, kinds={"rooms": "category", "zone": "embedding"})
    return columns, L.Linear(columns.out_features, 3)


def test_a_table_of_numbers_becomes_one_matrix(tmp_path):
    model = ml.Sequential(fitted())
    for examples in None, TRAINING:
        exported = Exported(model, tmp_path, examples)
        assert list(exported.inputs.values()) == [("batch", 5)]
        exported.agrees(NEW.to_numpy("float32"), wanted=model.predict(NEW))
    back = ml.interop.from_onnx(exported.path)
    assert back.metadata["columns"] == list(TRAINING)
    assert_same(back.predict(NEW[NEW.columns[::-1]].astype(float)), model.predict(NEW))


def test_numbers_that_float32_would_blur_are_taken_as_float64(tmp_path):
    table = TRAINING.assign(area=1.7e9 + np.arange(6))
    model = ml.Sequential(fitted(table))
    Exported(model, tmp_path).agrees(table.to_numpy("float64"), wanted=model.predict(table))


class WithShift(ml.Layer, type="test_tables.WithShift"):
    columns: L.Columns
    head: L.Linear

    def forward(self, rows, shift):
        return self.head(self.columns(rows)) + shift


@pytest.mark.parametrize("kind", ["graph", "custom"])
def test_a_table_beside_another_input(kind, tmp_path):
    (columns, head), shift = fitted(), floats(8, 3)
    model = WithShift(columns, head)
    if kind == "graph":
        inputs = columns.input("rows"), ml.Input(("batch", 3), name="shift")
        model = ml.Graph(inputs, head(columns(inputs[0])) + inputs[1])
    exported = Exported(model, tmp_path, (NEW, shift))
    exported.agrees(NEW.to_numpy("float32"), shift, wanted=model.predict(NEW, shift))
    assert ml.interop.from_onnx(exported.path).metadata["columns"] == {"rows": list(TRAINING)}


def test_the_advice_for_text_works(tmp_path):
    texts, table = ["a cat sat", "the dog"], TRAINING.assign(zone=list("abcabc"))
    tokenizer = L.Tokenizer.fit(texts, vocab_size=300)
    ids, mask = (ml.Input(("batch", "length"), "int64", n) for n in ("input_ids", "attention_mask"))
    network = ml.Graph((ids, mask), (L.Embedding(300, 4)(ids) * mask[..., None]).sum(1))
    for model, rows in (
        (ml.Sequential([tokenizer, network]), texts),
        (ml.Sequential(fitted(table)), table),
    ):
        with pytest.raises(ml.FormatError, match=r"text.*to_onnx\(model\[1:\], path, model\[0\]"):
            Exported(model, tmp_path)
        given = model[0].predict(rows)
        arrays = given.values() if isinstance(given, dict) else [given]
        Exported(model[1:], tmp_path, given).agrees(*arrays, wanted=model.predict(rows))


def test_adapters(tmp_path):
    base = ml.Sequential({"mix": L.Conv1d(4, 4, 1), "block": L.TransformerEncoderLayer(4, 2, 8)})
    model, x = ml.training.add_lora(base, ["mix", "*.query", "*.linear1"], rank=2), floats(2, 4, 4)
    for weight in model.parameters():
        if weight.trainable:
            weight.assign(floats(*weight.shape))
    assert not np.allclose(model.predict(x), base.predict(x), atol=1e-2)
    Exported(model, tmp_path, x).agrees(x)

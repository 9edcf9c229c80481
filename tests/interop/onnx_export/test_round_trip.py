"""A model that goes through `to_onnx` and `from_onnx` trains as before, or refuses to."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers.interop import from_onnx, to_onnx
from tests.cases import floats
from tests.interop.onnx_export.running import Exported

IDS = np.array([[0, 1, 2, 5], [3, 0, 9, 9], [4, 4, 0, 7]])


def returned(model, folder, examples=None):
    return from_onnx(Exported(model, folder, examples).path)


def mixture():
    ids, words = ml.Input(("batch", 4), "int64"), L.Embedding(10, 4, padding_idx=0)
    twice, frozen = L.Linear(4, 4), L.Linear(4, 4).freeze()
    scale = ml.Parameter(1.0, "float32")
    sobel = ml.Parameter(np.tile(np.float32([1, 0, -1]), (4, 4, 1)))
    x = L.LayerNorm(4)(twice(L.LayerNorm(4)(twice(words(ids)))))
    x = frozen(x) * scale + ops.stop_gradient(x) @ floats(4, 4) + floats(4, 4)
    x = L.BatchNorm1d(4, momentum=0.4)(ops.conv(x, sobel, padding=1))
    x = L.BatchNorm1d(4).freeze()(ops.tanh(x))
    x = L.RNN(4, 4).freeze()(L.LSTM(4, 4)(x)[0])[0]
    return ml.Graph(ids, L.Linear(4, 10, use_bias=False, weight=words.weight)(x))


def test_what_is_frozen_tied_and_constant_stays_so(tmp_path):
    model = mixture()
    back, targets = returned(model, tmp_path), floats(3, 4, 10)
    before = model.predict(IDS)
    for each in model, back:
        ml.training.Trainer(each, L.MSELoss(), ml.training.SGD(0.1)).fit(IDS, targets, epochs=3)
    assert abs(model.predict(IDS) - before).max() > 0.01
    assert_allclose(back.predict(IDS), model.predict(IDS), atol=1e-5)
    counts = [sum(w.size for w in m.unfreeze().parameters() if w.trainable) for m in (model, back)]
    assert counts[0] == counts[1]


@pytest.mark.parametrize(
    ("layer", "is_kept"),
    [
        (L.Dropout(0.5), False),
        (L.GaussianNoise(0.1), False),
        (L.BatchNorm1d(4, momentum=None), False),
        (L.TransformerEncoderLayer(4, 2, 8, dropout=0.1), False),
        (L.TransformerEncoderLayer(4, 2, 8, dropout=0.0), True),
        (L.BatchNorm1d(4, track_running_stats=False), True),
    ],
)
def test_code_for_training_that_the_file_lacks_is_named(layer, is_kept, tmp_path):
    x = floats(3, 4, 4)
    once = returned(ml.Sequential({"first": L.Linear(4, 4), "second": layer}), tmp_path, x)
    for back in once, returned(once, tmp_path):
        with ml.Tape(training=True):
            if is_kept:
                assert back(x).shape == x.shape
                continue
            with pytest.raises(ml.SettingError, match="code for training of 'second"):
                back(x)


def test_a_size_that_an_inner_graph_fixes_is_not_left_free(tmp_path):
    x = ml.Input((2, 4))
    halves = ml.Graph(x, ops.sum(x, 0) / 2)
    model = ml.Sequential([L.Linear(3, 4), halves])
    assert Exported(model, tmp_path).agrees(floats(2, 3)).inputs == {"input": (2, 3)}
    with pytest.raises(ml.SettingError, match="built for rows = 2"):
        to_onnx(model, tmp_path / "free.onnx", ml.Input(("rows", 3)))

import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import layers as L
from tests.persistence import ENCODINGS, assert_same, holding

RANDOM = np.random.default_rng(0)
CHANNELS = (RANDOM.normal(size=(5, 3, 7)) * np.logspace(-3, 3, 5)[:, None, None]).astype("f4")


@pytest.mark.parametrize("weights", ENCODINGS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_round_as_pytorch_does(tmp_path, dtype, weights):
    values = np.append(CHANNELS, np.float32([1e-9, np.inf, np.nan, -0.0]))
    model = holding(values)
    report = model.save(tmp_path / "model.json", weights, dtype)
    (loaded,) = ml.load(tmp_path / "model.json").parameters()
    expected = torch.from_numpy(values).to(getattr(torch, dtype)).float().numpy()
    assert loaded.dtype == "float32"
    np.testing.assert_array_equal(loaded.numpy(), expected)
    assert report.max_error == np.abs(expected[:-3] - values[:-3]).max()
    assert report.vanished == (dtype == "float16")
    assert_same(model, holding(values))


@pytest.mark.parametrize("shape", [(5, 3, 7), (3, 200_000), (700, 400)])
def test_int8_is_scaled_for_each_channel(tmp_path, shape):
    values = (RANDOM.normal(size=shape).T * np.logspace(-3, 3, shape[0])).T.astype("f4")
    values[1] = 0
    report = holding(values, values[0].ravel()[:9]).save(tmp_path / "model.json", quantize="int8")
    matrix, vector = (p.numpy() for p in ml.load(tmp_path / "model.json").parameters())
    errors = np.abs(matrix - values).reshape(len(values), -1)
    half_steps = np.abs(values).reshape(len(values), -1).max(axis=1) / 254
    assert (errors.max(axis=1) <= half_steps * 1.0001).all()
    np.testing.assert_array_equal(vector, values[0].ravel()[:9])
    assert list(report.tensors) == ["value.0"]
    assert report.max_error == pytest.approx(errors.max())
    relative = np.linalg.norm(errors.astype("f8")) / np.linalg.norm(values.astype("f8"))
    assert report.tensors["value.0"].relative_error == pytest.approx(relative)
    assert "largest error" in str(report)


@pytest.mark.parametrize(("dtype", "share"), [("float16", 0.52), ("int8", 0.28)])
def test_the_file_shrinks(tmp_path, dtype, share):
    model = L.Linear(300, 300)
    model.save(tmp_path / "model.json", quantize=dtype)
    assert (tmp_path / "model.json").stat().st_size < share * len(model.to_json())


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("float16", 1e5), ("bfloat16", 1e39), ("int8", np.inf), ("int8", np.nan), ("int8", 1e300)],
)
def test_an_overflow_is_refused(tmp_path, dtype, value):
    with pytest.raises(ml.FormatError, match=rf"'value\.0' would overflow.*{dtype}"):
        holding(np.array([[1.0, value]])).save(tmp_path / "model.json", quantize=dtype)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("storage", ["float64", "float16", "bfloat16"])
def test_weights_come_back_in_their_own_type(tmp_path, storage):
    holding(CHANNELS, dtype=storage).save(tmp_path / "model.json", quantize="int8")
    (loaded,) = ml.load(tmp_path / "model.json").parameters()
    assert_same(loaded, ml.Parameter(loaded.numpy(), storage))
    np.testing.assert_allclose(loaded.numpy()[-1], CHANNELS[-1], atol=20)


def test_integers_are_left_alone(tmp_path):
    model = holding(np.arange(6).reshape(2, 3) + 2**40)
    assert not model.save(tmp_path / "model.json", quantize="int8").tensors
    assert_same(model, ml.load(tmp_path / "model.json"))


@pytest.mark.parametrize("wrong", [np.dtype("float16"), np.float16, True, "int4"])
def test_the_type_is_given_by_name(tmp_path, wrong):
    with pytest.raises(ml.SettingError, match="expected quantize to be one of"):
        ml.layers.Linear(2, 2).save(tmp_path / "model.json", quantize=wrong)

"""A narrower precision narrows weights and activations, and leaves a finite model finite."""

import io

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.cases import floats

HALVES = ["float16", "bfloat16"]


class Standardise(ml.Layer, type="narrowing.Standardise"):
    mean: ml.Parameter = ml.param((1, 2), init=[[1e6, 0.0]], trainable=False)
    std: ml.Parameter = ml.param((1, 2), init=[[1e6, 1e-9]], trainable=False)
    epsilon: ml.Parameter = ml.param((1,), init=1e-10)

    def forward(self, x):
        return (x - self.mean) / self.std


def after_dense(function):
    x = ml.Input(("batch", 4))
    h = L.Linear(4, 4, weight=np.eye(4), bias=np.zeros(4))(x)
    return ml.Graph(x, L.Linear(4, 4)(function(h)))


def masked_softmax(h):
    hidden = ops.astype(h[:, :1] < 1, "float32") * np.finfo("float32").min
    return L.Softmax()(h + hidden)


FRAGILE = {
    "epsilon": lambda h: ops.log(L.ReLU()(h + 1e-10)),
    "array of epsilons": lambda h: h / (abs(h) + np.full(4, 1e-12)),
    "filled mask": lambda h: L.Softmax()(ops.where(h > 1, h, -1e9)),
    "added mask": masked_softmax,
    "large divisor": lambda h: h * 400 / 1e5,
    "limit near one": lambda h: ops.log(1 - ops.clip(h, 0, 1 - 1e-4)),
    "positions": lambda h: h * 0 + ops.sin(ops.arange(2001.0, 2005.0)),
    "square": lambda h: h / ops.sqrt((h * h).mean(-1, keepdims=True) + 1),
    "power": lambda h: h / ops.sqrt((h**2).sum(-1, keepdims=True) + 1),
}


@pytest.mark.parametrize("precision", HALVES)
@pytest.mark.parametrize("function", FRAGILE.values(), ids=FRAGILE)
def test_constants_masks_and_squares_keep_their_range(function, precision):
    model, x = after_dense(function), np.float32([[0, 0, 0, 0], [2, 3, 0, 1], [150, 150, 150, 150]])
    x[2] *= 1 if function is FRAGILE["large divisor"] else 2
    expected = model.predict(x)
    model.set_precision(precision, storage=precision)
    with ml.Tape():  # under a tape no call is repeated in float32
        trained = model(x)
    assert trained.dtype == model(x).dtype == precision
    for found in trained.numpy(), model.predict(x):
        np.testing.assert_allclose(found, expected, atol=0.03 * abs(expected).max())


def test_an_activation_that_overflows_is_computed_again_in_float32():
    grow, shrink = (L.Linear(2, 2, False, weight=np.eye(2) * gain) for gain in (1000, 0.001))
    model = ml.Sequential([grow, shrink], precision="float16")
    for run in model.predict, lambda x: model(x).numpy():
        found = run([[100.0, 1.0]])
        assert found.dtype == np.float16 and found.tolist() == [[100, 1]]
        np.testing.assert_allclose(run([[1e6, 0.0]]), [[1e6, 0]], rtol=1e-6)
        assert np.isnan(run([[np.nan, 0.0]])).all()


def test_an_overflow_that_a_later_layer_hides_is_noticed():
    model = ml.Sequential([L.Linear(1, 1, weight=[[1e-3]], bias=[-70.0]), L.Sigmoid()])
    model.set_precision("float16")
    with ml.use_device("cpu"):
        np.testing.assert_allclose([model.predict([7e4]), model([7e4])], 0.5, atol=1e-3)


@pytest.mark.parametrize("precision", HALVES)
def test_raw_inputs_are_normalised_before_they_are_narrowed(precision):
    norm = L.BatchNorm1d(2, running_mean=[2010, 1e5], running_var=[1, 1e8])
    model = ml.Sequential([norm, L.Linear(2, 2, False, weight=np.eye(2))], precision=precision)
    with ml.Tape():
        np.testing.assert_allclose(model([[2005, 1.2e5]]).numpy(), [[-5, 2]], rtol=0.01)


@pytest.mark.parametrize(
    ("dtype", "values"), [("bfloat16", [0.5, 0.999]), ("int8", [[1, 1e-3], [1, 2]])]
)
def test_a_decay_or_a_divisor_stays_exact(dtype, values):
    layer = L.Constant(np.shape(values), value=values)
    assert not layer.save(io.BytesIO(), quantize=dtype).tensors


@pytest.mark.parametrize("dtype", [*HALVES, "int8"])
def test_only_weights_are_narrowed(dtype):
    model = ml.Sequential([Standardise(), L.Linear(2, 2), L.BatchNorm1d(2, running_var=[1e7, 0.1])])
    exact = {n: p.numpy() for n, p in model.named_parameters().items() if not p.trainable}
    file = io.BytesIO()
    assert "1.weight" in model.save(file, quantize=dtype).tensors
    narrowed = [ml.load(io.BytesIO(file.getvalue()))]
    if dtype != "int8":
        model.set_precision("float32", storage=dtype)
        assert model["1.weight"].dtype == dtype
        narrowed.append(model)
    for twin in narrowed:
        assert all(np.array_equal(twin[name].numpy(), values) for name, values in exact.items())
        assert twin["0.epsilon"].item() > 0


def test_a_weight_that_does_not_fit_keeps_its_type():
    model = ml.Sequential(
        [
            L.Linear(2, 2, False, weight=[[1e5, 1], [1, 1]]),
            L.Linear(2, 2, False, weight=floats(2, 2) * 1e-7),
            L.Linear(2, 2, False, weight=[[-1, 1e-9], [1e-10, np.inf]]),
        ]
    )
    report = model.set_precision("float32", storage="float16")
    assert [p.dtype for p in model.parameters()] == ["float32", "float32", "float16"]
    assert report.kept == ["0.weight", "1.weight"]
    assert (report.overflowed, report.vanished) == ({"0.weight": 1}, {"2.weight": 2})


def test_a_precision_that_cannot_hold_a_weight_is_refused():
    layer = L.Linear(1, 1, weight=[[1e5]])
    with pytest.raises(ml.SettingError, match=r"'weight' would overflow.*use bfloat16"):
        layer.set_precision("float16", storage="float16")
    assert (layer.precision, layer.bias.dtype) == (None, "float32")
    with pytest.raises(ml.SettingError, match="would overflow"):
        ml.Sequential([layer], precision="float16")
    weight = ml.Parameter([0, np.inf], "float16")
    with pytest.raises(ml.InputError, match="float16 can hold, found 100000"):
        weight.assign([1e5, 0])
    assert weight.tolist() == [0, np.inf]


@pytest.mark.parametrize(("narrow", "wide"), [("bfloat16", "float32"), ("float32", "float64")])
def test_widening_widens_a_graphs_own_casts(narrow, wide):
    model = after_dense(
        lambda h: (ops.tanh(h.astype("float32"))).astype(narrow) + ops.ones(4, narrow)
    )
    model.set_precision(None, storage=narrow)
    model.set_precision(wide)
    x, (weight, bias) = floats(3, 4).astype(wide), model["linear_1"].parameters()
    expected = (np.tanh(x) + 1) @ weight.numpy().T + bias.numpy()
    for twin in model, ml.from_json(model.to_json()):
        np.testing.assert_allclose(twin.predict(x), expected, atol=10 * np.finfo(wide).eps)

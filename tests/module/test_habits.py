"""Models and tensors among Python's and other libraries' protocols."""

import copy
import multiprocessing
import pickle
import re
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import layers as L
from mindlayers._core import habits
from tests.cases import floats
from tests.persistence import X, assert_same, small_model

CLONES = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


@pytest.mark.parametrize("clone", CLONES, ids=["deepcopy", "pickle"])
@pytest.mark.parametrize("weights", ["base64", "sidecar"])
def test_the_copy_of_a_loaded_and_used_graph_outlives_it(clone, weights, tmp_path):
    small_model().save(tmp_path / "model.json", weights, durable=False)
    with ml.load(tmp_path / "model.json") as model:
        expected = model.add_ref().predict(X)
        twin = clone(model)
        assert_same(model, twin)
        model.free_ref()
    assert twin.ref_count == 1
    np.testing.assert_equal(twin.predict(X), expected)
    twin["linear.bias"].assign(np.ones(4))
    assert not np.array_equal(twin.predict(X)["a"], expected["a"])


@pytest.mark.parametrize("clone", CLONES, ids=["deepcopy", "pickle"])
def test_a_copied_tensor_keeps_its_type(clone):
    twin = clone(ml.Tensor([1.5, -2], "bfloat16"))
    assert (twin.dtype, twin.tolist()) == ("bfloat16", [1.5, -2])


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_model_and_its_errors_cross_between_processes(method):
    model = small_model()
    expected = model.predict(X)
    with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
        np.testing.assert_equal(pool.submit(model.predict, X).result(60), expected)
        assert_same(model, pool.submit(copy.deepcopy, model).result(60))
        assert isinstance(pool.submit(model.predict, X.T).exception(60), ml.InputError)


@pytest.mark.parametrize("read", [np.asarray, np.array, np.from_dlpack, torch.from_dlpack])
@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "int64", "bool"])
def test_other_libraries_read_a_tensor(read, dtype):
    values = np.arange(6).reshape(2, 3).astype(dtype)
    np.testing.assert_array_equal(np.asarray(read(ml.Tensor(values).T)), values.T, strict=True)


@pytest.mark.parametrize("read", [np.array, np.from_dlpack, torch.from_dlpack])
def test_writing_to_what_was_read_cannot_change_a_weight(read):
    layer = L.Linear(2, 1, weight=[[1.0, 2.0]])
    found = read(layer.weight)
    if isinstance(found, torch.Tensor) or found.flags.writeable:
        found[...] = 0
    assert layer.weight.tolist() == [[1, 2]]


@pytest.mark.parametrize("read", [np.from_dlpack, torch.from_dlpack])
def test_a_reversed_view_crosses_by_dlpack(read):
    assert read(ml.Tensor([1.0, 2.0, 3.0])[::-1]).tolist() == [3, 2, 1]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x,
        lambda x: x.requires_grad_() * 1,
        lambda x: x.T.contiguous().T,
        lambda x: x.bfloat16(),
        lambda x: x.double(),
        torch.nn.Parameter,
        lambda x: x.bfloat16().as_subclass(type("Image", (torch.Tensor,), {"__module__": "a"})),
    ],
)
def test_pytorch_tensors_are_inputs_and_weights(change):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    given = change(torch.tensor(values))
    layer = L.Linear(3, 2, weight=given, use_bias=False)
    np.testing.assert_array_equal(layer.predict(given), values @ values.T, strict=True)
    np.testing.assert_array_equal(layer(given).numpy(), values @ values.T, strict=True)
    layer.weight.assign(given * 2)
    np.testing.assert_array_equal(layer.weight.numpy(), values * 2)


def test_anything_that_speaks_dlpack_is_an_input():
    x = floats(2, 3).copy()

    class Foreign:
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    np.testing.assert_array_equal(L.ReLU().predict(Foreign()), np.maximum(x, 0))


@pytest.mark.parametrize("form", [np.ma.copy, list])
def test_what_a_masked_array_hides_is_never_used(form):
    model, x = L.Linear(2, 2), floats(6, 2)
    trainer = ml.training.Trainer(model, L.MSELoss(), ml.training.SGD())
    given = np.ma.array(x, mask=np.zeros(x.shape))
    assert np.array_equal(ml.Tensor(form(given)).numpy(), x)
    given[5, 1] = np.ma.masked
    for use in (
        model,
        model.predict,
        ml.Tensor,
        ml.ops.sum,
        lambda hidden: trainer.fit(hidden, x, batch_size=1, shuffle=False),
        lambda hidden: trainer.fit(x, hidden, batch_size=1, shuffle=False),
        lambda hidden: ml.training.predict(model, hidden),
    ):
        with pytest.raises(ml.InputError, match="masked array"):
            use(form(given))
    assert trainer.optimizer.steps == 0


@pytest.mark.parametrize("number", [10**400, -(10**5000)], ids=["large", "unprintable"])
@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_an_integer_beyond_any_float_is_refused(number, dtype):
    x = ml.Tensor([1, 2], dtype)
    for use in x.__add__, x.__lt__, ml.ops.exp, lambda n: ml.ops.full_like(x, n):
        with pytest.raises(ml.InputError, match="expected a number that fits"):
            use(number)


@pytest.mark.parametrize("clone", CLONES, ids=["deepcopy", "pickle"])
def test_an_array_in_a_field_stays_read_only_in_a_copy(clone):
    loss = clone(L.CrossEntropyLoss(weight=np.ones(2)))
    with pytest.raises(ValueError, match="read-only"):
        loss.weight[0] = 2


def test_an_integer_that_a_result_cannot_hold_is_refused():
    for make in (
        lambda: ml.ops.full((2,), 2**70, "int64"),
        lambda: ml.ops.arange(0, 2, 2**70),
        lambda: ml.ops.pad(np.ones(2), [(1, 1)], value=10**400),
    ):
        with pytest.raises(ml.InputError, match="fit"):
            make()


@pytest.mark.parametrize(
    ("owner", "name", "advice"),
    [
        (L, "Dense", "L.Linear"),
        (ml, "Model", "ml.Graph"),
        (ml, "no_grad", "Tape"),
        (ml.training, "EarlyStopping", "patience="),
        (L.ReLU(), "predict_proba", "softmax"),
        (L, "Conv2D", "L.Conv2d"),
        (L, "MaxPooling1D", "L.MaxPool1d"),
        (L.ReLU(), "fit", "Trainer"),
        (L.ReLU(), "compile", "Trainer"),
        (L.ReLU(), "eval", "Tape"),
        (L.ReLU(), "state_dict", "named_parameters"),
        (ml.Tensor(1.0), "backward", "tape.gradients"),
        (ml.Tensor(1.0), "detach", "stop_gradient"),
        (ml.Parameter([1.0]), "grad", "tape.gradients"),
        (ml.training.SGD(), "zero_grad", "tape.gradients"),
    ],
)
def test_a_habit_from_elsewhere_is_shown_our_spelling(owner, name, advice):
    assert not hasattr(owner, name) and name not in dir(owner)
    with pytest.raises(AttributeError, match=advice):
        getattr(owner, name)


def test_every_layer_that_is_advised_exists():
    advised = re.findall(r"\bL\.(\w+)", " ".join(habits.IN_LAYERS.values()))
    assert advised and set(advised) <= set(L.__all__)


@pytest.mark.parametrize(
    ("make", "advice"),
    [
        (lambda: L.Linear(2, 2, activation="relu"), "L.ReLU"),
        (lambda: L.LSTM(2, 2, return_sequences=False), "L.LastStep"),
        (lambda: ml.training.Adam(learning_rate=0.1), "write lr="),
        (lambda: ml.Sequential(L.ReLU(), L.ReLU()), "in one list"),
    ],
)
def test_so_is_a_setting_from_elsewhere(make, advice):
    with pytest.raises(ml.MindLayersError, match=advice):
        make()

import copy
import threading
import tracemalloc

import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._module.tracing import trace
from mindlayers.compat.tuned import host_lstm
from mindlayers.testing._probe import difference, read
from tests.cases import all_cases, floats, integers
from tests.compile.plans import function_layer, latest, plans_of
from tests.ops.sequence.oracle import assert_close, flatten, twins


def residual_block():
    x = ml.Input(("batch", 4, "height", "width"))
    h = L.ReLU()(L.BatchNorm2d(4)(L.Conv2d(4, 4, 3, padding=1, use_bias=False)(x)))
    h = L.BatchNorm2d(4)(L.Conv2d(4, 4, 3, padding=1)(h))
    model = ml.Graph(x, L.ReLU6()(h + L.Conv2d(4, 4, 1)(x)))
    for seed, (name, p) in enumerate(model.named_parameters().items()):
        if "batchnorm" in name:
            p.assign(floats(4, seed=seed, low=0.5))
    return model


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: case.name)
def test_every_layer_gets_a_plan_and_agrees_with_it_in_parts(case, small_parts):
    model = case.build()
    ml.seed(1)
    found = read(model.predict(*case.inputs))
    ml.seed(1)
    expected = read(model(*case.inputs))
    assert difference(expected, found, 1e-4) is None
    try:
        trace(model, case.inputs)
    except ml.TraceError:
        return
    assert latest(model) is not None


def test_batch_norm_residual_and_activation_are_folded_into_convolutions():
    model, x = residual_block(), floats(2, 4, 9, 7)
    found = model.predict(x)
    if ml.current_device().engine == "numpy":
        assert (
            str(latest(model).program).count("fused_conv(") == len(latest(model).program.steps) == 3
        )

    p = {name: torch.tensor(p.numpy()) for name, p in model.named_parameters().items()}

    def conv(h, name, padding):
        return torch.conv2d(h, p[f"{name}.weight"], p.get(f"{name}.bias"), padding=padding)

    def norm(h, name):
        keys = "running_mean", "running_var", "weight", "bias"
        return torch.nn.functional.batch_norm(h, *(p[f"{name}.{key}"] for key in keys))

    h = norm(conv(torch.tensor(x), "conv2d", 1), "batchnorm2d").relu()
    h = norm(conv(h, "conv2d_1", 1), "batchnorm2d_1") + conv(torch.tensor(x), "conv2d_2", 0)
    np.testing.assert_allclose(found, h.clamp(0, 6), atol=1e-4)


@pytest.mark.parametrize(
    "after",
    [
        lambda h: (h * floats(3) + 2) * -3,
        lambda h: h * floats(3, 1),
        lambda h: h + floats(2, 3, 3),
        lambda h: h + h,
        lambda h: (ops.relu(h), h),
        lambda h: ops.relu(h + ops.tanh(h)),
        lambda h: h * np.float32([1, np.inf, 0]),
    ],
)
def test_fusion_keeps_the_meaning(after):
    x = ml.Input((3, 3))
    model = ml.Graph(x, after(L.Linear(3, 3)(x)))
    np.testing.assert_allclose(
        model.predict(floats(3, 3)), model(floats(3, 3)), rtol=1e-5, atol=1e-6
    )
    assert latest(model) is not None


def train_one_step(model, x):
    with ml.Tape(training=True) as tape:
        loss = ops.sum(model(x) ** 2)
    ml.training.Adam(lr=0.1).step(tape.gradients(loss, model.parameters()))


def update_statistics(model, x):
    with ml.Tape(training=True):
        model(x)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, x: model["conv2d.weight"].assign(floats(4, 4, 3, 3)),
        lambda model, x: ops.multiply(model["conv2d.weight"], 2, out=model["conv2d.weight"]),
        lambda model, x: model["relu6"].set_precision("bfloat16"),
        train_one_step,
        update_statistics,
    ],
)
def test_a_plan_follows_a_change(change):
    model, x = residual_block(), floats(2, 4, 5, 5)
    before = model.predict(x)
    change(model, x)
    assert not np.array_equal(model.predict(x), before)
    np.testing.assert_array_equal(model.predict(x), copy.deepcopy(model).predict(x))


def test_a_plan_outlives_changes_to_weights_and_to_other_models():
    model = residual_block()
    model.predict(floats(1, 4, 5, 5))
    first = latest(model)
    L.Linear(2, 2).weight.assign(np.ones((2, 2)))
    model.predict(floats(1, 4, 5, 5))
    assert latest(model) is first
    model["conv2d.weight"].assign(floats(4, 4, 3, 3))
    np.testing.assert_allclose(model.predict(x := floats(2, 4, 6, 6)), model(x), atol=1e-4)
    assert plans_of(model) == [first]


def test_results_are_fresh_arrays():
    x, weight = ml.Input((2, 2)), ml.Parameter(floats(2, 2))
    h = L.Linear(2, 2)(x)
    model, given = ml.Graph(x, (x, x.T, weight.T, h, h, h.reshape(4))), floats(2, 2)
    expected = model.predict(given)
    for position in range(len(expected)):
        results = list(model.predict(given))
        assert results[position].flags.c_contiguous
        results[position][...] = 99
        for other in set(range(len(expected))) - {position}:
            np.testing.assert_array_equal(results[other], expected[other])
    np.testing.assert_array_equal(given, floats(2, 2))


def test_many_threads_may_predict_at_once():
    model = residual_block()
    inputs = [floats(1 + i % 3, 4, 12, 12, seed=i) for i in range(8)]
    expected = [copy.deepcopy(model).predict(x) for x in inputs]
    agreed = []

    def work(i):
        agreed.extend(np.array_equal(model.predict(inputs[i]), expected[i]) for _ in range(5))

    threads = [threading.Thread(target=work, args=(i,)) for i in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * 40


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (residual_block, [floats(7, 4, 5, 5)]),
        (lambda: L.LSTM(3, 4, 2, bidirectional=True), [floats(7, 5, 3)]),
        (lambda: ml.Sequential([L.LSTM(3, 4, 2), L.LastStep()]), [floats(7, 5, 3)]),
        (lambda: L.TransformerEncoderLayer(4, 2, 8), [floats(7, 5, 4)]),
        (
            lambda: ml.Sequential([L.Embedding(9, 4), L.Flatten(), L.Softmax(1)]),
            [integers(9, 7, 5)],
        ),
        (lambda: function_layer(lambda x: (x.reshape(-1, 2) * 2, x[:, 1:].T)), [floats(7, 8)]),
    ],
)
def test_independent_samples_run_in_parts(small_parts, make, inputs):
    model = make()
    found, expected = (read(run(*inputs)) for run in (model.predict, model))
    assert small_parts
    assert difference(expected, found, 1e-5) is None


@pytest.mark.parametrize(
    "function",
    [
        lambda x, v: ops.softmax(x, axis=0),
        lambda x, v: x - ops.mean(x, axis=0),
        lambda x, v: x / ops.sum(x),
        lambda x, v: x[::-1] * 2,
        lambda x, v: x.T[0, ::-1] * 2,
        lambda x, v: ops.cumsum(x, axis=0),
        lambda x, v: ops.concatenate([x, 2 * x], axis=0),
        lambda x, v: x.T.reshape(x.shape) * 2,
        lambda x, v: x @ x.T @ x,
        lambda x, v: x @ x,
        lambda x, v: x + v,
        lambda x, v: x * x.shape[0],
        lambda x, v: x * 2 if x.shape[0] == 20 else x * 3,
        lambda x, v: x * 2 if x.shape[0] == 1 else x * 3,
        lambda x, v: x + ops.arange(x.shape[0])[:, None],
        lambda x, v: ops.pad(x, [(1, -1), (0, 0)]),
        lambda x, v: ops.tril(x),
        lambda x, v: ops.layer_norm(x, (20, 20)),
    ],
)
def test_samples_that_affect_one_another_stay_together(small_parts, function):
    model, inputs = function_layer(function), (floats(20, 20), floats(20))
    np.testing.assert_allclose(model.predict(*inputs), model(*inputs), rtol=1e-4, atol=1e-4)


def test_a_nan_in_one_sample_reaches_no_other():
    x = floats(9, 4, 16, 16)
    x[4, 0, 15, 15] = np.nan
    spoiled = np.isnan(residual_block().predict(x)).any(axis=(1, 2, 3))
    assert np.flatnonzero(spoiled).tolist() == [4]


def test_memory_does_not_grow_with_the_batch():
    model = ml.Sequential([L.Linear(2, 1024), L.Tanh(), L.Linear(1024, 1)])
    x = np.ones((40_000, 2), np.float32)  # whole, one activation would take 156 MiB
    tracemalloc.start()
    model.predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ml.get_threads() * 8 * 2**20


def test_a_bad_index_names_its_layer_on_a_plan_that_has_run():
    model = ml.Sequential({"words": L.Embedding(4, 2)})
    model.predict([1, 3])
    with pytest.raises(ml.InputError, match=r"Embedding at 'words': .*0 to 3, found 4"):
        model.predict([1, 4])


def test_a_plan_is_rebuilt_after_a_private_attribute_or_a_borrowed_layer_changes():
    borrowed = L.Linear(2, 2, weight=np.eye(2), bias=[0, 0])

    class Scaled(ml.Layer):
        _factor = 1

        def forward(self, x):
            return borrowed(x) * self._factor

    model, x = Scaled(), np.ones(2, np.float32)
    assert model.predict(x).tolist() == [1, 1]
    model._factor = 2
    assert model.predict(x).tolist() == [2, 2]
    borrowed.set_precision("float16")
    assert model.predict(x).dtype == np.float16


@pytest.mark.parametrize("states", ["none", "inputs", "constants"])
@pytest.mark.parametrize(
    ("dtype", "use_bias", "shape"),
    [("float32", True, (3, 7, 5)), ("float64", False, (1, 1, 5)), ("float64", True, (4, 30, 5))],
)
def test_a_prepared_lstm_matches_pytorch(monkeypatch, states, dtype, use_bias, shape):
    monkeypatch.setattr(host_lstm, "DRIVEN_AT_ONCE", 400)
    rng = np.random.default_rng(0)
    layer, module = twins(rng, "LSTM", 5, 6, 2, bidirectional=True, use_bias=use_bias, dtype=dtype)
    x = (rng.standard_normal(shape) * 30 ** rng.integers(3, size=shape)).astype(dtype)
    first = tuple(rng.standard_normal((2, 4, len(x), 6)).astype(dtype))
    if states == "constants":
        model, inputs = function_layer(lambda x: layer(x, first)), (x,)
    else:
        model, inputs = layer, (x, first) if states == "inputs" else (x,)
    found = flatten(model.predict(*inputs))
    given = None if states == "none" else tuple(torch.tensor(state).double() for state in first)
    for ours, theirs in zip(found, flatten(module(torch.tensor(x).double(), given)), strict=True):
        assert_close(ours, theirs, 1e-4 if dtype == "float32" else 1e-11)
    if ml.current_device().engine == "numpy":
        assert str(latest(model).program).count("prepared_lstm(") == 4

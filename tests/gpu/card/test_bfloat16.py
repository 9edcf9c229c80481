"""On the card, bfloat16 weights and results take two bytes a value."""

import cupy
import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers import training as T
from mindlayers._backends.cuda import bfloat16
from mindlayers._backends.cuda.backend import CudaBackend
from tests.training import runs

pytestmark = pytest.mark.filterwarnings("error::mindlayers.MindLayersWarning")
X = np.random.default_rng(0).standard_normal((6, 4), np.float32)


def test_results_are_narrow_and_read_as_on_the_cpu():
    def results():
        x = ops.astype(X, "bfloat16")
        return x, x * 3, x.T, x[1:], ops.concatenate([x, x]), ops.softmax(x, -1), x @ x.T

    with ml.use_device("cpu"):
        expected = [y.numpy() for y in results()]
    for found, wanted in zip(results(), expected):
        assert (found.dtype, found._data.nbytes) == ("bfloat16", 2 * found.size)
        np.testing.assert_array_equal(found.numpy(), wanted, strict=True)
    with ml.use_device("cpu"):
        np.testing.assert_array_equal((found + 0).numpy(), wanted, strict=True)


def test_writing_into_a_view_changes_what_it_views():
    x = ops.astype(X, "bfloat16")
    ops.add(x[:2], x[:2], out=x[2:4])
    np.testing.assert_array_equal(x[2:4].numpy(), 2 * x[:2].numpy())


def test_a_tape_holds_half_as_much_and_cublas_reads_bfloat16(traffic):
    def held(precision):
        model = ml.Sequential([layer for _ in range(4) for layer in (L.Linear(4, 4), L.ReLU())])
        model.set_precision(precision, storage="float32")
        x, pool = ml.Tensor(np.tile(X, (500, 1))) + 0, cupy.get_default_memory_pool()
        level = pool.used_bytes()
        with ml.Tape(training=True) as tape:
            loss = model(x).sum()
        used = pool.used_bytes() - level
        tape.gradients(loss, model.parameters())
        return used

    wide = held("float32")
    with traffic() as seen:
        assert held("bfloat16") < 0.7 * wide  # it also holds its own narrow copy of the input
    assert seen["bfloat16", "32F"] == seen["products"] > 0


@pytest.mark.parametrize("rows", [6, 4200])
def test_a_bias_gradient_is_summed_from_two_bytes_in_float32(rows):
    weight, bias = (ml.Parameter(np.ones(shape), "bfloat16") for shape in ((4, 1), (4,)))
    g = ops.astype(np.tile(X + 1, (rows // 6, 1)), "bfloat16")
    with ml.Tape() as tape:
        loss = (ops.linear(g[:, :1], weight, bias) * g).sum()
    expected = ops.astype(g.numpy().sum(0, np.float64), "bfloat16").numpy()
    np.testing.assert_array_equal(tape.gradients(loss, [bias])[bias].numpy(), expected)


@pytest.mark.parametrize("storage", ["float32", "bfloat16"])
def test_training_follows_the_cpu(storage, traffic):
    def losses():
        trainer = runs.trainer(ml.training.SGD(0.1))
        trainer.model.set_precision("bfloat16", storage=storage)
        return [entry["loss"] for entry in trainer.fit(*runs.data(), batch_size=8, epochs=2)]

    with ml.use_device("cpu"):
        expected = losses()
    with traffic() as seen:
        assert losses() == pytest.approx(expected, 2e-2)
    assert seen["graphs"] >= 8


OPTIMIZERS = {
    "adam": lambda: None,
    "accumulating": lambda: T.SGD(0.1, accumulate=2),
    "lbfgs": lambda: T.LBFGS(0.5, max_iter=2, line_search_fn=None),
}


def assert_two_bytes_on_the_card(model):
    for weight in filter(lambda parameter: parameter.trainable, model.parameters()):
        values = weight._data.values
        assert isinstance(values, cupy.ndarray) and values.nbytes == 2 * weight.size


@pytest.mark.parametrize(
    "name, compute", [*((name, "bfloat16") for name in OPTIMIZERS), ("adam", "float32")]
)
def test_weights_stay_two_bytes_while_they_train(name, compute, monkeypatch, tmp_path):
    class Watch(T.Callback):
        def on_step(self, trainer):
            assert_two_bytes_on_the_card(trainer.model)

    def start():
        trainer = runs.trainer(OPTIMIZERS[name]())
        trainer.model.set_precision(compute, storage="bfloat16")
        return trainer

    def fit(trainer, steps, watches=True):
        trainer.fit(*runs.data(), batch_size=8, max_steps=steps, callbacks=[Watch()] * watches)
        return trainer

    whole = fit(start(), 5)
    fit(start(), 2).save(tmp_path / "run.json")
    assert fit(T.Trainer.load(tmp_path / "run.json"), 5).model.equals(whole.model)
    with ml.use_device("cpu"):
        expected = runs.weights(fit(start(), 5, watches=False).model)
    assert np.abs(expected - runs.weights(start().model)).max() > 0.05
    np.testing.assert_allclose(runs.weights(whole.model), expected, atol=0.01)
    monkeypatch.setattr(CudaBackend, "replays", lambda *_, **__: None)
    assert fit(start(), 5).model.equals(whole.model)


@pytest.mark.parametrize("has_the_type", [True, False])
def test_predict_and_views_are_right_between_steps(has_the_type, monkeypatch):
    if not has_the_type:  # as with a NumPy older than 2.1.2
        monkeypatch.setattr(bfloat16, "BFLOAT16", None)
    layer, optimizer = L.Linear(4, 3), T.SGD(0.1)
    layer.set_precision("float32", storage="bfloat16")
    for _ in range(2):
        view, before = layer.weight.T, layer.weight.numpy()
        for _ in range(2):
            optimizer.minimize(lambda: layer(X).sum(), layer)
            expected = X @ layer.weight.numpy().T + layer.bias.numpy()
            for _ in range(4):
                np.testing.assert_allclose(layer.predict(X), expected, atol=1e-5)
        np.testing.assert_array_equal(view.numpy(), before.T)
    assert_two_bytes_on_the_card(layer)


@pytest.mark.parametrize("compute, storage", [("float32", "int8"), ("bfloat16", "bfloat16")])
def test_a_narrow_weight_is_not_widened_for_one_row(compute, storage):
    layer, x = L.Linear(256, 256), np.ones((1, 256), np.float32)
    layer.set_precision(compute, storage=storage)
    layer(x)
    pool, sizes = cupy.get_default_memory_pool(), []
    with cupy.cuda.using_allocator(lambda size: sizes.append(size) or pool.malloc(size)):
        found = layer(x).numpy()
    assert max(sizes) <= 4 * 256
    np.testing.assert_allclose(found, layer.compatibility_layer()(x).numpy(), atol=2e-2)

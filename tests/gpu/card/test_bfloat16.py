"""On the card, the bfloat16 result of an op takes two bytes a value."""

import cupy
import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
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

"""Each remedy that an error gives is followed here, and the program then works."""

import gc
import multiprocessing

import cupy
import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from tests.gpu.card.test_cards import on_three_cards

POOL = cupy.get_default_memory_pool()
X = np.random.default_rng(0).standard_normal((2048, 4), np.float32)


def deep():
    ml.seed(0)
    middle = [layer for _ in range(20) for layer in (L.Linear(16, 16), L.ReLU())]
    return ml.Sequential([L.Linear(4, 16), *middle])


def step(model, x):
    return ml.training.SGD(0.1).minimize(lambda: model(x).mean(), model).item()


@pytest.fixture
def pool_limit():
    ml.current_device()
    gc.collect()
    ml.trim_memory()
    yield lambda room: POOL.set_limit(POOL.total_bytes() + room)
    POOL.set_limit(0)


@pytest.mark.parametrize("remedy", ["smaller batch", "float16", "free other", "use_device('cpu')"])
def test_running_out_of_memory(remedy, pool_limit):
    with ml.use_device("cpu"):
        expected = step(deep(), X[:512] if remedy == "smaller batch" else X)
    pool_limit(4_100_000)  # `other` takes 1.6 MB, and the step 2.9 MB in float32
    model, other = deep(), L.Linear(512, 768)
    other(np.ones((1, 512), np.float32))
    with pytest.raises(ml.DeviceError, match="out of memory") as caught:
        step(model, X)
    assert remedy in str(caught.value)  # the error stays alive, as in an `except` block
    if remedy == "float16":
        model.set_precision("float16")
    elif remedy == "free other":
        other.free_ref()
    with ml.use_device("cpu" if "cpu" in remedy else "cuda"):
        found = step(model, X[:512] if remedy == "smaller batch" else X)
    assert found == pytest.approx(expected, 1e-2)


def test_a_model_can_be_narrowed_on_a_card_that_has_no_room_at_all(pool_limit):
    model = L.Linear(512, 512)
    expected = model(x := np.ones((1, 512), np.float32)).numpy()
    ml.trim_memory()
    pool_limit(0)
    model.set_precision("float16", storage="float16")
    np.testing.assert_allclose(model(x).numpy(), expected, atol=1e-2)


def test_a_card_that_is_full_or_taken_or_not_there(emulated):
    script = """
import pytest
def assert_works_on(name):
    with ml.use_device(name) as device:
        assert str(device) == name and ml.ops.add(x, x).tolist() == (2 * x).tolist()
def upload_unless_on_card_0(*arguments, **keywords):
    if cupy.cuda.runtime.getDevice() == 0:
        raise cupy.cuda.runtime.CUDARuntimeError(status)
    return upload(*arguments, **keywords)
upload, cupy.asarray = cupy.asarray, upload_unless_on_card_0
for status, name, remedy in (2, "cuda", "Stop a"), (46, "cuda", "Wait"), (0, "cuda:3", "0 to 2"):
    with pytest.raises(ml.DeviceError, match=remedy):
        ml.use_device(name)
    assert_works_on("cpu")
    assert_works_on("cuda:2")
cupy.asarray = upload  # the other program has ended
assert_works_on("cuda")
"""
    on_three_cards(script)


def test_forking_before_the_gpu_is_used(emulated):
    """The other remedy for a fork, `spawn`, is followed in test_cards.py."""
    process = multiprocessing.get_context("spawn").Process(target=fork_and_then_use_the_gpu)
    process.start()
    process.join()
    assert process.exitcode == 0


def fork_and_then_use_the_gpu():
    model = L.Linear(4, 2)  # making a model does not count as using the GPU
    with multiprocessing.get_context("fork").Pool(1) as pool:
        expected = model.predict(X[:2])
        np.testing.assert_array_equal(pool.apply(model.predict, (X[:2],)), expected)
        assert pool.apply(ml.current_device).name == "cuda"

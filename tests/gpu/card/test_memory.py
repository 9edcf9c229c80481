import gc

import cupy
import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers._backends.cuda import blas, launch
from tests.gpu.networks import attending, batch_for, convolutional, step, weights
from tests.training import runs

POOL = cupy.get_default_memory_pool()


@pytest.fixture
def level():
    """The pool's use beforehand. The cycle collector is off, so that freeing must be prompt."""
    ml.current_device()
    gc.collect()
    gc.disable()
    yield POOL.used_bytes()
    gc.enable()
    POOL.set_limit(0)


def used(network):
    model, optimizer = network(), ml.training.Adam()
    for _ in range(3):
        step(model, optimizer, *batch_for(network))
        model.predict(batch_for(network)[0])
    return model, optimizer


@pytest.mark.parametrize("network", [convolutional, attending])
def test_freeing_a_model_returns_the_pool_to_its_level(network, level):
    model, _optimizer = used(network)
    assert POOL.used_bytes() > level
    model.free_ref()
    assert POOL.used_bytes() == level


def test_so_does_forgetting_it(level):
    used(convolutional)
    assert POOL.used_bytes() == level


def test_a_check_that_is_still_pending_holds_none_of_it(level):
    with L.Embedding(4, 2) as layer:
        layer(ml.Tensor([1, 2]) + 1)
    assert POOL.used_bytes() == level


def test_so_does_moving_it_to_the_cpu(level):
    model, optimizer = used(convolutional)
    with ml.use_device("cpu"):
        step(model, optimizer, *batch_for(convolutional))
        model.predict(batch_for(convolutional)[0])
        assert POOL.used_bytes() == level


def test_steps_do_not_pile_up(level):
    model, optimizer = used(attending)
    step(model, optimizer, *batch_for(attending))
    after_one = POOL.used_bytes()
    for _ in range(3):
        step(model, optimizer, *batch_for(attending))
    assert POOL.used_bytes() == after_one


def test_trim_memory_gives_cached_blocks_back(level):
    L.Linear(1000, 1000).predict(np.ones((1, 1000), np.float32))
    cached = POOL.free_bytes()
    ml.trim_memory()
    assert POOL.free_bytes() <= cached - 4_000_000


def test_running_out_of_memory_in_predict_says_so_and_can_be_survived(level):
    model, (x, _) = convolutional(), batch_for(convolutional)
    expected = model.predict(x)
    ml.trim_memory()
    POOL.set_limit(POOL.total_bytes() + 200_000)
    free = POOL.free_bytes() + 200_000
    for size in free // 200, free // 600:  # too large to upload, and too large to work on
        with pytest.raises(
            ml.DeviceError, match=r"GPU 0 is out of memory.*smaller batch"
        ) as caught:
            model.predict(np.zeros((size, *x.shape[1:]), np.float32))
        assert isinstance(caught.value, MemoryError)
    del caught
    np.testing.assert_allclose(model.predict(x), expected, atol=1e-6)


@pytest.mark.parametrize(
    "owner, name, kind, status",
    [(blas, "_gemm", "CUBLASError", 3), (launch, "_function", "CUDADriverError", 2)],
)
def test_the_pool_makes_room_for_cublas_and_for_a_kernel(owner, name, kind, status, monkeypatch):
    model, x = ml.Sequential([L.Linear(2, 2), L.Softmax()]), np.ones((1, 2), np.float32)
    expected, real = model.predict(x), getattr(owner, name)
    cupy.empty(1 << 24, np.uint8)

    def fail_above(spare):
        def call(*arguments, **keywords):
            if POOL.free_bytes() > spare:
                raise type(kind, (RuntimeError,), {"status": status})("no room")
            return real(*arguments, **keywords)

        monkeypatch.setattr(owner, name, call)

    fail_above(POOL.free_bytes() - (1 << 23))
    np.testing.assert_array_equal(model.predict(x), expected)
    fail_above(-1)
    with pytest.raises(ml.DeviceError, match=r"GPU 0 is out of memory \(no room\)") as caught:
        model.predict(x)
    assert isinstance(caught.value, MemoryError)


def no_room(*arguments, **keywords):
    raise cupy.cuda.runtime.CUDARuntimeError(2)


def fit(optimizer):
    return runs.trainer(optimizer).fit(*runs.data(), batch_size=16)


@pytest.mark.parametrize(
    "name, use",
    [
        ("exp", lambda: ml.ops.exp(ml.Tensor([1.0]))),
        ("cumsum", lambda: ml.Graph(x := ml.Input((3,)), ml.ops.cumsum(x, 0)).predict([1, 2, 3])),
        ("full", lambda: step(attending(), ml.training.SGD(), *batch_for(attending))),
        ("sqrt", lambda: ml.training.SGD(clip_norm=1).step({ml.Parameter([1.0]): [1.0]})),
        ("concatenate", lambda: ml.training.LBFGS().minimize((x := ml.Tensor(1.0)).sum, x)),
        ("zeros", lambda: L.Embedding(4, 2)(ml.Tensor([1, 2]) + 1)),
        ("stack", lambda: fit(ml.training.SGD())),
        ("where", lambda: runs.trainer().evaluate(*runs.data())),
    ],
)
def test_no_room_for_one_of_cupys_own_kernels_is_the_same_error(name, use, monkeypatch):
    ml.current_device()
    ml.trim_memory()
    size = POOL.total_bytes() + (1 << 24)  # larger than any block that the pool has
    spare = [cupy.empty(size, np.uint8)]

    def fail(*arguments, **keywords):
        # Freed only now, or the pool would cut the weights out of it and could not give it back.
        spare.clear()
        no_room()

    monkeypatch.setattr(cupy, name, fail)
    with pytest.raises(ml.DeviceError, match="GPU 0 is out of memory") as caught:
        use()
    assert isinstance(caught.value, MemoryError)
    assert POOL.total_bytes() < size  # so that the next attempt has room


def test_another_of_cudas_errors_is_not_taken_for_that(monkeypatch):
    def invalid(*arguments):
        raise cupy.cuda.runtime.CUDARuntimeError(1)

    ml.current_device()
    monkeypatch.setattr(cupy, "stack", invalid)
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="invalid"):
        fit(ml.training.SGD())


def test_batches_arrive_without_pinned_memory(monkeypatch):
    expected = fit(ml.training.SGD(0.1))
    monkeypatch.setattr(cupy.cuda, "alloc_pinned_memory", no_room)
    assert fit(ml.training.SGD(0.1)) == expected


@pytest.mark.parametrize("first_step", [True, False])
def test_whichever_allocation_fails_the_model_and_optimizer_go_on_unharmed(first_step, level):
    def train(failing=None):
        model, optimizer = attending(), ml.training.Adam(lr=0.01)
        if not first_step:
            step(model, optimizer, *batch_for(attending))
        sizes = []

        def allocate(size):
            sizes.append(size)
            if len(sizes) == failing:
                raise cupy.cuda.memory.OutOfMemoryError(size, POOL.total_bytes())
            return POOL.malloc(size)

        if failing is not None:
            with cupy.cuda.using_allocator(allocate), pytest.raises(ml.DeviceError, match="memory"):
                step(model, optimizer, *batch_for(attending, 1))
        with cupy.cuda.using_allocator(allocate):
            step(model, optimizer, *batch_for(attending, 1))
        return weights(model), optimizer.steps, len(sizes)

    expected, steps, allocations = train()
    for failing in range(1, allocations + 1):
        found = train(failing)
        np.testing.assert_array_equal(found[0], expected, f"allocation {failing}")
        assert found[1] == steps

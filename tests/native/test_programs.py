"""Whole programs in the engine: they stay in it, and give what op-by-op calls give."""

import gc
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._compile import executable, step_cache
from mindlayers._compile.step import CapturedStep
from mindlayers._core.random import NoiseStream
from tests.cases import floats, integers
from tests.compile.plans import latest


@pytest.fixture(autouse=True)
def on_the_engine():
    with ml.use_device("cpu") as device:
        assert device.engine == "native"
        yield
    ml.set_threads(None)


@pytest.fixture
def never_declined(monkeypatch):
    """A fault in a routine would otherwise show only as a slower answer."""
    monkeypatch.setattr(executable, "_unless_declined", lambda run, plain, *given: run(*given))
    monkeypatch.setattr(CapturedStep, "_with_layers", property(lambda _: pytest.fail("declined")))


def kernels_of(model):
    steps = latest(model)._executable.steps
    assert latest(model)._executable.is_all_native
    return [
        name for step in steps if "routine" in step.kwargs for name in step.kwargs["routine"].names
    ]


def in_numpy(model, *inputs):
    with ml.use_device("numpy"):
        return model(*inputs).numpy()


def inverted_residual(channels, stride=1, kernel=3, activation=L.ReLU6):
    x, inner = ml.Input((None, channels, None, None)), 6 * channels
    body = [L.Conv2d(channels, inner, 1), L.BatchNorm2d(inner), activation()]
    body += [L.Conv2d(inner, inner, kernel, stride, kernel // 2, groups=inner), activation()]
    y = ml.Sequential([*body, L.Conv2d(inner, channels, 1)])(x)
    return ml.Graph(x, y + x if stride == 1 else y)


def test_products_take_in_what_follows_them(never_declined):
    x = ml.Input((None, None, 8))
    model = ml.Graph(x, ops.gelu(L.Linear(8, 8)(ops.relu(L.Linear(8, 8)(x) + x))) * 2 + 1)
    for shape in (2, 3, 8), (1, 1, 8), (9, 70, 8):
        np.testing.assert_allclose(
            model.predict(floats(*shape)), in_numpy(model, floats(*shape)), 1e-5, 1e-6
        )
    assert kernels_of(model) == ["matmul", "matmul"]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("how", [(), (2,), (1, 5, L.SiLU), (2, 7, L.Hardswish)])
def test_depthwise_blocks_run_in_bands(never_declined, how, threads):
    ml.set_threads(threads)
    model = inverted_residual(12, *how)
    for shape in (
        (1, 12, 5, 3),
        (1, 12, 67, 71),
        (2, 12, 3, 2100),
        (3, 12, 301, 9),
        (1, 12, 1, 4000),
    ):
        np.testing.assert_allclose(
            model.predict(floats(*shape)), in_numpy(model, floats(*shape)), 1e-4, 1e-5
        )
    assert kernels_of(model) == ["convolve_in_bands"]


def test_a_transformer_is_one_call_at_every_length(never_declined):
    blocks = [L.TransformerEncoderLayer(24, 3, 40, activation="gelu") for _ in range(2)]
    model = ml.Sequential(
        [L.Embedding(50, 24), *blocks, L.LayerNorm(24), L.Linear(24, 5), L.Softmax(-1)]
    )
    for shape in (2, 7), (1, 1), (5, 60), (2, 8):
        ids = integers(50, *shape)
        np.testing.assert_allclose(model.predict(ids), in_numpy(model, ids), 1e-4, 1e-6)
        assert kernels_of(model).count("attention") == 2
    assert sum("routine" in step.kwargs for step in latest(model)._executable.steps) == 1


def test_prepared_weights_change_no_bit_and_follow_the_weights(never_declined):
    model = ml.Sequential([L.Conv2d(16, 32, 3), L.Flatten(), L.Linear(32 * 100, 90)])
    x = floats(7, 16, 12, 12)
    assert len({model.predict(x).tobytes() for _ in range(4)}) == 1
    for weight in model.parameters():
        weight.assign(weight.numpy() * 2)
    np.testing.assert_allclose(model.predict(x), in_numpy(model, x), 1e-4, 1e-4)


def test_what_the_engine_declines_still_gets_its_answer():
    model, x = ml.Sequential([L.Linear(4, 3), L.ReLU()]), floats(5, 4)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(5, 4)
    model.predict(x)
    for given in unaligned, x[:0], x.astype(">f4"), x.reshape(5, *(1,) * 9, 4):
        np.testing.assert_allclose(model.predict(given), in_numpy(model, given), 1e-5, 1e-6)
    table = ml.Sequential([L.Embedding(9, 4)])
    table.predict(np.array([1, 2]))
    for bad in 9, -1:
        with pytest.raises(ml.InputError, match=f"Embedding.* from 0 to 8, found {bad}"):
            table.predict(np.array([1, bad]))


def random_graph(rng):
    """Images through a random tangle of ops, some of which stay in NumPy."""
    x = ml.Input((None, 4, 6, 6))

    def pick(options):
        return options[rng.integers(len(options))]

    unary = [
        *(ops.relu, ops.gelu, ops.sigmoid, ops.tanh, ops.sin, ops.hardswish, ops.negative, ops.abs),
        lambda a: ops.clip(a * 2 + 1, -1, 3),
        lambda a: ops.swapaxes(a, 2, 3),
        lambda a: ops.flip(a, pick([1, 2])),
        lambda a: a - ops.mean(a, pick([1, 2, (2, 3)]), keepdims=True),
        lambda a: a / (1 + ops.std(a, 3, keepdims=True)),
        lambda a: ops.softmax(a, pick([1, -1])),
        lambda a: ops.reshape(ops.transpose(a, (0, 2, 1, 3)), (-1, 4, 6, 6)),
        lambda a: ops.broadcast_to(a[:, :1], a.shape),
        lambda a: ops.pad(a[..., 1:], [(1, 0)], mode="reflect"),
        lambda a: ops.repeat(a[:, ::2], 2, 1),
        lambda a: L.Conv2d(4, 4, 3, padding=1, groups=pick([1, 4]))(a),
        lambda a: L.Conv2d(4, 4, 1)(a),
        lambda a: L.ConvTranspose2d(4, 4, 2, 2)(L.MaxPool2d(2)(a)),
        lambda a: L.Linear(6, 6)(a),
        lambda a: pick([L.BatchNorm2d(4), L.GroupNorm(2, 4), L.LayerNorm(6), L.Dropout(0.3)])(a),
        lambda a: ops.relu(L.BatchNorm2d(4)(a)),
    ]
    binary = [
        *(ops.add, ops.add, ops.multiply, ops.subtract, ops.maximum, ops.matmul),
        lambda a, b: ops.where(a > 0.1, a, b),
        lambda a, b: ops.concatenate([a[:, :1], b[:, 1:]], 1),
        lambda a, b: ops.scaled_dot_product_attention(a, b, b, dropout_p=pick([0, 0.2])),
    ]
    values = [L.Conv2d(4, 4, 1)(x), x]
    for _ in range(rng.integers(3, 14)):
        a, b = values[-1] if rng.random() < 0.7 else pick(values), pick(values)
        values.append(pick(unary)(a) if rng.random() < 0.65 else pick(binary)(a, b))
    return ml.Graph(x, (values[-1] + values[0], pick(values), values[-2][:, 1]))


@pytest.mark.parametrize("seed", range(150))
def test_random_programs(never_declined, seed):
    model = random_graph(np.random.default_rng(seed))
    for batch in 3, 1:
        x = floats(batch, 4, 6, 6)
        found, kept = model.predict(x), x.copy()
        with ml.use_device("numpy"):
            for ours, theirs in zip(found, model(x), strict=True):
                np.testing.assert_allclose(
                    ours, theirs.numpy(), 1e-3, 1e-4 * max(1, abs(ours).max())
                )
        assert all(y.flags.c_contiguous and not np.shares_memory(y, x) for y in found)
        assert not any(np.shares_memory(found[a], found[a - 1]) for a in range(3))
        assert np.array_equal(x, kept)

    def objective(x):
        first, *others = model(x)
        return ops.mse_loss(first, x) + ops.mean(others[1]), others

    def outcome(run):
        inputs = [ml.Tensor(floats(3, 4, 6, 6))]
        reported, gradients = run(
            step_cache.Pass(objective, inputs, model.parameters(), NoiseStream(1, 2), False, None)
        )
        return [y.numpy().tobytes() for y in (*reported, *gradients.values())]

    programs = step_cache.StepCache()
    found = [outcome(lambda wanted: programs.run_built_in(wanted, ())) for _ in range(2)]
    assert programs.captured and found[1] == found[0]


def test_many_threads_may_call_one_model():
    ml.set_threads(3)
    model = ml.Sequential([inverted_residual(8), L.GlobalAvgPool(), L.Flatten(), L.Linear(8, 300)])
    inputs = [floats(1 + n % 3, 8, 30 + n, 40) for n in range(12)]
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(model.predict, inputs * 5))
    assert all(np.array_equal(y, model.predict(x)) for x, y in zip(inputs * 5, found))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_forked_child_has_threads_of_its_own():
    ml.set_threads(3)
    model, x, done = ml.Sequential([L.Linear(300, 300)]), floats(100, 300), threading.Event()
    expected = model.predict(x)
    busy = threading.Thread(target=lambda: [model.predict(x) for _ in iter(done.is_set, True)])
    busy.start()
    try:
        for _ in range(5):
            if not (child := os.fork()):
                signal.alarm(30)
                os._exit(int(not np.array_equal(model.predict(x), expected)))
            assert os.waitpid(child, 0)[1] == 0
    finally:
        done.set()
        busy.join()


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="this system has no timer signal")
def test_a_signal_is_handled_in_the_middle_of_a_long_call():
    """The handler runs several times within one call of the engine, and may end it."""
    model = ml.Sequential([L.Linear(700, 700)] * 400)
    x, handled = floats(300, 700), []
    ml.set_threads(1)
    expected = model.predict(x)
    assert sum("routine" in step.kwargs for step in latest(model)._executable.steps) == 1

    def handler(number, frame):
        if frame.f_code.co_name == "call":
            handled.append(time.monotonic())
            if len(handled) == 2:
                raise KeyboardInterrupt

    earlier = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, 0.02, 0.02)
    try:
        with pytest.raises(KeyboardInterrupt):
            model.predict(x)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)
    gc.collect()
    assert np.array_equal(model.predict(x), expected)

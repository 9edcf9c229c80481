"""A kernel that the card gets wrong never gives a user a wrong answer."""

import warnings

import cupy
import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._backends import current_backend
from mindlayers._backends.checks.cases import CASES
from mindlayers._backends.checks.report import check_overrides
from mindlayers._backends.cuda import blas, launch, probe, symbols, verdicts
from mindlayers._backends.cuda.overrides import OVERRIDES
from mindlayers._cli.main import main
from tests.gpu.networks import attending, batch_for, convolutional, step, weights

X = np.random.default_rng(0).standard_normal((3, 5)).astype(np.float32)


@pytest.fixture
def restart(monkeypatch, tmp_path, emulated):
    """Start with no verdicts. Calling the result forgets all that a process has in memory."""
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    blocks = []

    def again():
        launch._function.cache_clear()
        monkeypatch.setattr(verdicts, "_named", set())
        monkeypatch.setattr(probe, "_backends", {})
        blocks.append(ml.use_device("cuda"))
        blocks[-1].__enter__()

    again()
    yield again
    launch._function.cache_clear()
    for block in reversed(blocks):
        block.__exit__(None, None, None)


@pytest.fixture
def plant(monkeypatch, restart):
    def replace(file, right, wrong):
        read = launch.read
        assert right in read(file)
        monkeypatch.setattr(
            launch, "read", lambda n: read(n).replace(right, wrong) if n == file else read(n)
        )

    return replace


def warned(run):
    with warnings.catch_warnings(record=True, action="always") as caught:
        result = run()
    return result, [str(warning.message) for warning in caught]


def on_cpu(run):
    with ml.use_device("cpu"):
        return run()


def softmax(x=X):
    return ops.softmax(x, -1).numpy()


def test_every_override_has_cases():
    assert set(OVERRIDES) <= set(CASES)


def test_a_right_kernel_is_tried_once_for_each_variant_and_driver(restart, traffic, monkeypatch):
    def trials(x=X):
        with traffic() as seen:
            assert warned(lambda: softmax(x))[1] == []
        assert seen["softmax"] == 1
        return seen["trials"]

    assert [trials(), trials(), trials(X.astype(np.float64))] == [1, 0, 1]
    restart()
    assert trials() == 0
    restart()
    monkeypatch.setattr(verdicts, "_setting", lambda card: "another driver")
    assert trials() == 1


@pytest.mark.parametrize(
    "right, wrong",
    [
        ("warp < blockDim.x / 32", "warp < blockDim.x / 64"),  # only rows of several warps show it
        ("row += gridDim.x * blockDim.y", "row += 1 << 30"),  # only more rows than blocks do
        ("Acc peak = row_max", "Acc peak = no_such_function"),
    ],
)
def test_a_wrong_softmax_is_replaced_and_named_once(right, wrong, plant, restart, traffic):
    plant("softmax.cu", right, wrong)
    for trials in 1, 0:
        with traffic() as seen:
            found, messages = warned(lambda: [softmax(), softmax()])
        np.testing.assert_allclose(found, [on_cpu(softmax)] * 2, rtol=1e-5)
        assert len(messages) == 1 and "kernel softmax failed its check" in messages[0]
        assert (seen["trials"], seen["softmax"], seen["downloads"]) == (trials, 0, 2)
        restart()


def test_a_fault_in_one_variant_spares_the_others(plant, monkeypatch):
    plant("softmax.cu", "/ total);", "/ total * (sizeof(Index) / 4));")
    assert warned(softmax)[1] == []
    monkeypatch.setattr(launch, "NARROW_INDEX_LIMIT", 0)
    found, messages = warned(softmax)
    assert len(messages) == 1
    np.testing.assert_allclose(found, on_cpu(softmax), rtol=1e-5)


@pytest.mark.parametrize(
    "network, file, right, wrong, named",
    [
        (convolutional, "random.cu", "round < 10", "round < 9", "dropout"),
        (convolutional, "optimizer.cu", "seen % ARRIVAL + 1", "1", "apply_updates"),
        (attending, "sorting.cu", "extern", "broken extern", "scatter_add_rows"),
    ],
)
def test_training_goes_on_without_reading_back(network, file, right, wrong, named, plant, traffic):
    def train():
        model, optimizer = network(), ml.training.Adam(lr=0.01)
        step(model, optimizer, *batch_for(network))
        with traffic() as seen:
            step(model, optimizer, *batch_for(network, 1))
        assert (seen["downloads"], seen["syncs"], seen["trials"]) == (0, 0, 0)
        return weights(model)

    plant(file, right, wrong)
    found, messages = warned(train)
    assert f"kernel {named} failed" in messages[0]
    np.testing.assert_allclose(found, on_cpu(train), atol=2e-5)


def test_a_bad_index_is_found_although_its_kernel_is_wrong(plant):
    plant("indices.cu", "id >= high", "id > high")
    with pytest.warns(ml.MindLayersWarning, match="flag_bad_index"):
        rows = ops.embedding(ml.Tensor([1, 3]) + 0, X)
    with pytest.raises(ml.InputError, match="found 3"):
        rows.numpy()


def test_a_wrong_generated_kernel_is_replaced(restart, monkeypatch):
    monkeypatch.setitem(symbols._FOR_FLOATS, "tanh", "tanh({0}) * 1.01f")
    model = ml.Graph(x := ml.Input(("n", 5)), ops.tanh(x * 2))
    found, messages = warned(lambda: model.predict(X))
    np.testing.assert_allclose(found, np.tanh(X * 2), rtol=1e-5)
    assert len(messages) == 1 and "elementwise" in messages[0]


def test_a_generated_kernel_that_loses_nan_is_replaced(restart, monkeypatch):
    monkeypatch.setitem(symbols._FOR_FLOATS, "maximum", "{0} > {1} ? {0} : {1}")
    model = ml.Graph(x := ml.Input(("n", 2)), ops.relu(x * 2))
    found, messages = warned(lambda: model.predict(np.array([[np.nan, -1]], np.float32)))
    np.testing.assert_array_equal(found, [[np.nan, 0]])
    assert "elementwise" in messages[0]


def test_an_overflow_in_a_check_does_not_make_the_users_call_run_again(restart):
    def noise():
        ml.seed(0)
        model = ml.Graph(x := ml.Input(("n", 5)), ops.random_uniform(x.shape, x, 3.0))
        model.set_precision("float16")
        return model.predict(X)

    np.testing.assert_allclose(noise(), on_cpu(noise), atol=1e-2)


def test_a_chain_that_magnifies_rounding_is_not_taken_for_a_fault(restart):
    model = ml.Graph(x := ml.Input(("n", 5)), ops.floor(ops.log(ops.exp(ops.floor(x * 9)))))
    assert warned(lambda: model.predict(X))[1] == []


def test_a_wrong_product_is_replaced(restart, monkeypatch):
    monkeypatch.setattr(blas, "_gemm", lambda left, right, result, *_: result.fill(0))
    layer = L.Linear(5, 2)
    found, messages = warned(lambda: layer(X).numpy())
    np.testing.assert_allclose(found, on_cpu(lambda: layer(X).numpy()), atol=1e-6)
    assert len(messages) == 1 and "matmul" in messages[0]


def test_a_damaged_or_unwritable_cache_only_costs_a_trial(restart, tmp_path, traffic, monkeypatch):
    softmax()
    (verdict,) = tmp_path.glob("mindlayers-*/*")
    verdict.write_bytes(b"\xff")
    for cache in tmp_path, verdict:
        monkeypatch.setenv("CUPY_CACHE_DIR", str(cache))
        restart()
        with traffic() as seen:
            assert warned(softmax)[1] == []
        assert (seen["trials"], seen["softmax"]) == (1, 1)


def test_a_full_card_is_not_held_against_a_kernel(restart, monkeypatch):
    def no_room(*_):
        raise cupy.cuda.runtime.CUDARuntimeError(2)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(launch, "_function", no_room)
        softmax()
    assert warned(softmax)[1] == []


def test_after_a_repair_the_command_brings_a_kernel_back(restart, traffic, monkeypatch):
    def no_headers(*_):
        raise RuntimeError("no headers")

    with monkeypatch.context() as patch:
        patch.setattr(launch, "_module", no_headers)
        warned(softmax)
    restart()
    assert "mindlayers info --check" in warned(softmax)[1][0]
    for k in current_backend().contexts.values():
        for name in set(k.overrides) - {"softmax"}:
            del k.overrides[name]
    assert main(["info", "--check"]) == 0
    restart()
    with traffic() as seen:
        assert warned(softmax)[1] == []
    assert seen["softmax"] == 1


def test_the_command_finds_a_fault_that_has_a_fallback(plant, tmp_path, capsys):
    plant("softmax.cu", "warp < blockDim.x / 32", "warp < blockDim.x / 64")
    warned(softmax)
    for k in current_backend().contexts.values():
        for name in set(k.overrides) - {"softmax", "matmul"}:
            del k.overrides[name]
    assert main(["info", "--check"]) == 1
    assert "1 kernels ok, 1 wrong" in capsys.readouterr().out
    assert not list(tmp_path.glob("mindlayers-*/*"))


@pytest.mark.parametrize(
    "kernel, file, right, wrong",
    [
        ("apply_updates", "optimizer.cu", "if (skip && *skip) return;", ""),
        ("squared_norm", "squared_norm.cu", "+= value * value", "+= (T)(value * value)"),
        ("squared_norm", "squared_norm.cu", "total += v", "if (value == value) total += v"),
        ("take_rows", "embedding.cu", "id += table_rows", "id = 0"),
        ("combine_rows", "embedding.cu", "value != value ||", ""),
        ("sort_order", "sorting.cu", "|| (b != b && a == a)", ""),
        ("max_pool", "pooling.cu", "|| peak != peak", ""),
        ("avg_pool", "pooling.cu", "if (divisor) return divisor;", ""),
        ("pad", "padding.cu", "place < -n || place >= 2 * n", "false"),
        ("batch_norm_training", "channel_norm.cu", "distance = 16", "distance = 8"),
        ("layer_norm", "layer_norm.cu", "per_unit = 1 / unit", "per_unit = 1"),
        ("col2im", "columns.cu", "distance / dilation", "distance"),
    ],
)
def test_the_checks_reach_branches_that_ordinary_values_miss(kernel, file, right, wrong, plant):
    plant(file, right, wrong)
    for k in current_backend().contexts.values():
        for name in set(k.overrides) - {kernel}:
            del k.overrides[name]
    (finding,) = check_overrides(current_backend(), precisions=["float32"])
    assert finding.verdict == "wrong" and "values are wrong" in finding.problems[0]

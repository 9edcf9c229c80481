import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers.compat.tuned import channel_tiles, chunks
from tests.ops.sequence.oracle import (
    assert_close,
    assert_slopes_match_differences,
    compare_layers,
    flip,
    pick,
    scattered,
    seeds,
    sizes,
    twins,
)


@seeds(40)
def test_running_norms_match_pytorch_in_and_after_training(rng):
    name, axes = pick(
        rng,
        *(("BatchNorm1d", 2), ("BatchNorm1d", 3), ("BatchNorm2d", 4), ("BatchNorm3d", 5)),
        ("InstanceNorm2d", 4),
    )
    channels = pick(rng, 1, 3, 4)
    momentum = pick(rng, 0.1, 0.7, 1.0 if name == "InstanceNorm2d" else None)
    layer, module = twins(rng, name, channels, pick(rng, 1e-5, 0.1), momentum, flip(rng), flip(rng))
    for training in (True, True, False):
        shape = (pick(rng, 2, 5), channels, *sizes(rng, axes - 2, low=2))
        compare_layers(layer, module, scattered(rng, rng.normal(3, 2, shape)), training=training)
        if layer.track_running_stats:
            assert_close(layer.running_mean, module.running_mean)
            assert_close(layer.running_var, module.running_var)


@seeds(16)
def test_group_norm_matches_pytorch(rng):
    groups, width = sizes(rng, 2, high=3)
    shape = (pick(rng, 2, 3), groups * width, *sizes(rng, pick(rng, 1, 2, 3), low=2))
    pair = twins(rng, "GroupNorm", groups, groups * width, pick(rng, 1e-5, 0.1), flip(rng))
    compare_layers(*pair, scattered(rng, rng.normal(3, 2, shape)))


@seeds(16)
@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_trailing_norms_match_pytorch(name, rng):
    row = sizes(rng, pick(rng, 1, 2))
    eps = pick(rng, 0.1, 1e-5 if name == "LayerNorm" else None)
    named = {"use_bias": flip(rng)} if name == "LayerNorm" else {}
    pair = twins(rng, name, row[0] if len(row) == 1 else row, eps, flip(rng), **named)
    compare_layers(*pair, scattered(rng, rng.normal(3, 2, sizes(rng, pick(rng, 0, 1, 2)) + row)))


@seeds(12)
def test_local_response_norm_matches_pytorch(rng):
    pair = twins(rng, "LocalResponseNorm", *sizes(rng, 1, high=7), *rng.uniform(0.2, 2, 3).tolist())
    compare_layers(*pair, scattered(rng, rng.standard_normal(sizes(rng, pick(rng, 3, 4)))))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "shape", [(37, 6, 23, 25), (2, 6, 131, 127), (2, 2, 263, 269), (700, 34, 2, 3)], ids=str
)
def test_inputs_of_several_tiles_match_pytorch(shape, channels_last, dtype, monkeypatch):
    for module in chunks, channel_tiles:
        monkeypatch.setattr(module, "TILE", 2**16)
    rng = np.random.default_rng(0)
    x = rng.normal(2, 1, shape)
    x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1) if channels_last else x
    batch_norm = twins(rng, "BatchNorm2d", shape[1], dtype=dtype)
    compare_layers(*batch_norm, x, dtype=dtype)
    compare_layers(*batch_norm, x, dtype=dtype, training=True)
    compare_layers(*twins(rng, "GroupNorm", 2, shape[1], dtype=dtype), x, dtype=dtype)
    compare_layers(*twins(rng, "LayerNorm", shape[3], dtype=dtype), x, dtype=dtype)


def test_channels_last_images_stay_so():
    x = ml.Tensor._wrap(np.ones((9, 40, 40, 8), np.float32).transpose(0, 3, 1, 2))
    for training in (False, True):
        for layer in (L.BatchNorm2d(8), L.GroupNorm(2, 8), L.ReLU(), L.GELU(), L.Dropout()):
            with ml.Tape(training):
                assert layer(x)._data.strides == x._data.strides, layer


def test_statistics_given_as_tensors_have_gradients():
    rng = np.random.default_rng(0)
    arrays = rng.standard_normal((3, 2, 4)), *rng.uniform(0.5, 2, (4, 2))
    assert_slopes_match_differences(ops.batch_norm, *arrays)


def test_a_frozen_batch_norm_uses_and_keeps_its_statistics():
    layer = L.BatchNorm1d(1, eps=0, running_mean=[1], running_var=[4]).freeze()
    with ml.Tape(training=True):
        assert layer([[5.0], [3.0]]).tolist() == [[2], [1]]
    assert (layer.running_mean.item(), layer.running_var.item()) == (1, 4)
    with ml.Tape(training=True):
        assert layer.unfreeze()([[5.0], [3.0]]).numpy().tolist() == [[1], [-1]]
    assert layer.running_mean.item() == pytest.approx(1.3)


def test_a_step_that_fails_leaves_the_statistics():
    layer = L.BatchNorm1d(2)
    with pytest.raises(ml.InputError), ml.Tape(training=True):
        ops.cross_entropy(layer([[5.0, 1.0], [3.0, 2.0]]), [0, 2])
    assert layer.running_mean.tolist() == [0, 0]


NORMS = [
    lambda: L.BatchNorm2d(4),
    lambda: L.InstanceNorm2d(4, track_running_stats=True),
    lambda: L.GroupNorm(2, 4),
    lambda: L.LayerNorm(3),
    lambda: L.RMSNorm(3),
]


@pytest.mark.parametrize("make", NORMS)
def test_an_empty_batch_changes_nothing(make):
    layer = make()
    with ml.Tape(training=True) as tape:
        y = layer(np.zeros((0, 4, 2, 3), np.float32))
        total = ops.sum(y * tape.watch(ml.Tensor(1.0)))
    assert y.shape == (0, 4, 2, 3)
    assert not any(g.numpy().any() for g in tape.gradients(total, layer.parameters()).values())
    assert layer.equals(make())


@pytest.mark.parametrize("make", NORMS)
@pytest.mark.parametrize(("dtype", "scale"), [("float32", 2.0**100), ("float16", 2.0**13)])
def test_values_whose_squares_overflow_are_still_normalised(make, dtype, scale):
    rng = np.random.default_rng(0)
    x, direction = (rng.standard_normal((2, 4, 2, 3)).astype(np.float16) for _ in range(2))

    def run(precision):
        with ml.Tape(training=True) as tape:
            large = tape.watch(ml.Tensor(x.astype(float) * scale, precision))
            y = make().replace(precision=precision)(large)
            total = ops.sum(y * direction)
        return y, tape.gradients(total, [large])[large].numpy().astype(float) * scale

    for found, expected in zip(run(dtype), run("float64")):
        assert_close(found, expected, 2e-3)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_statistics_of_many_rows_do_not_drift(dtype):
    rows = 5000 if dtype != "float32" else 1_000_000
    x = ml.Tensor(np.random.default_rng(0).normal(20, 1, (rows, 2)), dtype)
    exact = x.numpy().astype(float)
    y, mean, variance = ops.batch_norm_training(x)
    np.testing.assert_allclose(mean.numpy(), exact.mean(axis=0), rtol=1e-5)
    np.testing.assert_allclose(variance.numpy(), exact.var(axis=0), rtol=1e-4)
    expected = (exact - exact.mean(axis=0)) / exact.std(axis=0)
    assert_close(y, expected, 4e-3)
    assert_close(ops.layer_norm(x.T, rows), expected.T, 4e-3)


def train(layer, x):
    with ml.Tape(training=True):
        return layer(x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: L.BatchNorm2d(3)(np.ones((2, 3, 4))), r"BatchNorm2d.*3, height.*\(2, 3, 4\)"),
        (lambda: L.BatchNorm1d(3)(ml.Input(("n", 4))), r"BatchNorm1d.*\(batch, 3\) or.*'n', 4"),
        (lambda: train(L.BatchNorm1d(3), np.ones((1, 3))), r"more than one value.*\(1, 3\)"),
        (lambda: L.BatchNorm1d(3, momentum=2), r"BatchNorm1d.*momentum.*at most 1"),
        (lambda: L.GroupNorm(4, 6), r"GroupNorm.*4 groups, found 6"),
        (lambda: L.GroupNorm(2, 4, affine=False)(np.ones((1, 6))), r"GroupNorm.*4.*\(1, 6\)"),
        (lambda: ops.group_norm(np.ones((1, 6)), 4), r"4 groups.*\(1, 6\)"),
        (lambda: L.LayerNorm((2, 3))(np.ones(3)), r"LayerNorm.*\(2, 3\).*\(3,\)"),
        (lambda: L.LayerNorm(()), r"LayerNorm.*at least one axis"),
        (lambda: L.RMSNorm(3, eps=-1), r"RMSNorm.*eps.*-1"),
        (lambda: L.LocalResponseNorm(3)(np.ones(4)), r"LocalResponseNorm.*channels.*\(4,\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ml.MindLayersError, match=message):
        call()


@pytest.mark.parametrize("rows", [255, 256, 300])
def test_layer_norm_on_many_short_rows(rows):
    x, weight, bias = (np.random.RandomState(0).randn(*s) for s in [(rows, 5), (5,), (5,)])
    expected = torch.layer_norm(torch.tensor(x), (5,), torch.tensor(weight), torch.tensor(bias))
    np.testing.assert_allclose(ops.layer_norm(x, 5, weight, bias).numpy(), expected, atol=1e-12)


@pytest.mark.parametrize("offset", [0, 1.4, 1.5, 1000])
@pytest.mark.parametrize("make", [lambda n: n.GroupNorm(2, 4), lambda n: n.BatchNorm2d(4)])
def test_a_large_mean_costs_the_variance_no_digits(make, offset):
    x = np.random.default_rng(0).normal(offset, 1, (3, 4, 100, 100)).astype(np.float32)
    with ml.Tape(training=True):
        y = make(ml.layers)(x).numpy()
    expected = make(torch.nn).double()(torch.tensor(x).double()).detach().numpy()
    np.testing.assert_allclose(y.std(), expected.std(), rtol=2e-6)
    np.testing.assert_allclose(y, expected, rtol=0, atol=4e-6 * (1 + offset))

import math

import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.ops.sequence.oracle import compare, compare_layers, pick, scattered, seeds, sizes, twins

ACTIVATIONS = [
    *(
        (name, ())
        for name in [
            "ReLU",
            "ReLU6",
            "SELU",
            "GELU",
            "SiLU",
            "Mish",
            "Sigmoid",
            "Tanh",
            "Hardswish",
        ]
    ),
    *((name, ()) for name in ["LeakyReLU", "ELU", "Softplus", "Hardtanh", "PReLU"]),
    ("LeakyReLU", (-1.5,)),
    ("ELU", (0.3,)),
    ("GELU", ("tanh",)),
    ("Softplus", (3.0, 4.0)),
    ("Hardtanh", (-3.0, 0.5)),
]
each_activation = pytest.mark.parametrize(("name", "settings"), ACTIVATIONS, ids=str)


@each_activation
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_activation_matches_pytorch(name, settings, dtype):
    rng = np.random.default_rng(0)
    layer, module = twins(rng, name, *settings, dtype=dtype)
    kinks = np.array([-3, -1, 0, 0.5, 1, 3, 6, -30, 30.0])
    several_chunks = np.moveaxis(rng.normal(0, 4, (3, 41, 43, 7)), -1, 1)
    for x in (np.array(0.3), kinks, np.zeros((0, 3)), several_chunks):
        compare_layers(layer, module, x, dtype=dtype)


def test_hardsigmoid_has_a_slope_of_exactly_one_sixth():
    # PyTorch's own slope is a float32 sixth, even in float64.
    x = np.array([-4, -3, -1, 0, 2.5, 3, 4])
    compare(L.Hardsigmoid(), lambda x: torch.nn.functional.relu6(x + 3) / 6, x)


@each_activation
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_large_values_stay_finite_and_nan_stays_nan(name, settings, dtype):
    large = 3e4 if dtype == "float16" else 1e30
    layer = getattr(L, name)(*settings, precision=dtype)
    with ml.Tape() as tape:
        x = tape.watch(ml.Tensor([-large, -100, 100, large], dtype))
        y = layer(x)
        total = ops.sum(y)
    assert np.isfinite(y.numpy()).all()
    assert np.isfinite(tape.gradients(total, [x])[x].numpy()).all()
    assert np.isnan(layer([np.nan, 1.0]).numpy()).tolist() == [True, False]


@pytest.mark.parametrize(("dtype", "ulps"), [("float64", 2), ("float32", 8)])
def test_erf_is_exact_to_rounding(dtype, ulps):
    x = np.concatenate([np.linspace(-7, 7, 20001), np.geomspace(1e-30, 1e30, 500), [np.inf]])
    x = x.astype(dtype)
    expected = [math.erf(value) for value in x]
    np.testing.assert_allclose(ops.erf(x).numpy(), expected, rtol=ulps * np.finfo(dtype).eps)
    compare(ops.erf, torch.erf, x[:20001:100], dtype=dtype)


@pytest.mark.parametrize("count", [20001, 300001], ids=["formula", "table"])
def test_float32_gelu_is_the_exact_one(count):
    x = np.linspace(-12, 12, count, dtype=np.float32)
    expected = torch.nn.functional.gelu(torch.tensor(x).double()).numpy()
    np.testing.assert_allclose(ops.gelu(x).numpy(), expected, rtol=0, atol=1e-6)
    np.testing.assert_allclose(ops.gelu(x).numpy(), expected, rtol=1e-3, atol=1e-7)  # the tail
    edges = np.float32([-np.inf, np.inf, np.nan, 0, 3e38, -3e38, 1e-30])
    with ml.Tape() as tape:
        watched = tape.watch(ml.Tensor(np.r_[edges, x]))
        y = ops.gelu(watched)
        total = ops.sum(y)
    slope = tape.gradients(total, [watched])[watched].numpy()
    np.testing.assert_allclose(y.numpy()[:7], [0, np.inf, np.nan, 0, 3e38, 0, 5e-31], rtol=1e-6)
    np.testing.assert_allclose(slope[:7], [0, 1, np.nan, 0.5, 1, 0, 0.5], atol=1e-6)
    exact = torch.tensor(x).double().requires_grad_()
    torch.nn.functional.gelu(exact).sum().backward()
    np.testing.assert_allclose(slope[7:], exact.grad, rtol=0, atol=1e-6)


def test_relu_blocks_an_infinite_gradient():
    with ml.Tape() as tape:
        x = tape.watch(ml.Tensor([-1.0, 4.0]))
        total = ops.sum(ops.sqrt(ops.relu(x)))
    assert tape.gradients(total, [x])[x].tolist() == [0, 0.25]


def test_numbers_and_integers_become_floats():
    assert ops.sigmoid(0).item() == 0.5
    assert ops.leaky_relu(np.array([-2, 2]), 0.25).tolist() == [-0.5, 2]


@seeds(8)
def test_prelu_by_channel_matches_pytorch(rng):
    x = scattered(rng, rng.standard_normal(sizes(rng, pick(rng, 2, 3, 4))))
    compare_layers(*twins(rng, "PReLU", x.shape[1]), x)


@seeds(16)
@pytest.mark.parametrize("name", ["Softmax", "LogSoftmax"])
def test_softmax_matches_pytorch(name, rng):
    shape = pick(rng, sizes(rng, 1), sizes(rng, 2), sizes(rng, 4), (300, 7, 40), (0, 3), (3, 0))
    x = scattered(rng, rng.normal(pick(rng, 0, -500), pick(rng, 1, 20, 1000), shape))
    compare_layers(*twins(rng, name, int(rng.integers(-x.ndim, x.ndim))), x)


def test_softmax_keeps_rows_apart_and_survives_extremes():
    x = np.array([[3e38, 3e38], [-3e38, 3e38], [-np.inf, -200], [np.nan, 0], [0, 0]], np.float32)
    expected = [[0.5, 0.5], [0, 1], [0, 1], [np.nan, np.nan], [0.5, 0.5]]
    np.testing.assert_array_equal(ops.softmax(x).numpy(), expected)
    assert ops.log_softmax([[0.0, -1e4]]).tolist() == [[0, -1e4]]


def test_log_softmax_keeps_the_tiny_logarithm_of_a_near_certainty():
    certain = ops.log_softmax(np.array([0, -30], np.float32)).numpy()
    np.testing.assert_allclose(certain, [-math.exp(-30), -30], rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: L.Softmax(2)(np.ones((2, 3))), r"Softmax.*axis.*\(2, 3\).*found 2"),
        (lambda: L.PReLU(4)(np.ones((2, 3))), r"PReLU.*\(2, 3\).*\(4,\)"),
        (lambda: L.Hardtanh(1, -1), r"Hardtanh.*min_val.*1.0 and -1.0"),
        (lambda: L.GELU("fast"), r"GELU.*approximate.*'fast'"),
        (lambda: L.Softplus(0), r"Softplus.*beta.*above 0"),
        (lambda: L.ReLU()(np.array([1j])), r"ReLU.*real.*complex128"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ml.MindLayersError, match=message):
        call()

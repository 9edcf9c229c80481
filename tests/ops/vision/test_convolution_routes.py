"""Every fast route against the plain one and PyTorch, on awkward shapes and small tiles."""

import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from mindlayers import layers as L
from mindlayers._backends import HOST
from mindlayers._host import threads
from mindlayers.compat.reference import columns, convolution
from mindlayers.compat.reference.windows import Window
from mindlayers.compat.tuned import host_convolution, routes, winograd
from mindlayers.compat.tuned.host_convolution import PreparedConvolution
from mindlayers.compat.tuned.tiles import channels_first, channels_last

K = HOST.contexts["float32", False]
SAME = Window((3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)))


@pytest.fixture(autouse=True)
def default_threads():
    yield
    threads.set_threads(None)


def random_case(kind, random):
    def draw(low, high, count):
        return tuple(int(n) for n in random.integers(low, high + 1, count))

    rank = {"winograd": 2, "depthwise": draw(1, 2, 1)[0]}.get(kind, draw(1, 3, 1)[0])
    kernel, stride, dilation = draw(1, 4, rank), draw(1, 3, rank), draw(1, 3, rank)
    groups, channels, out = draw(1, 3, 1)[0], draw(1, 14, 1)[0], draw(1, 5, 1)[0]
    pads = tuple(draw(-1, 4, 2) for _ in range(rank))
    if kind == "winograd":
        kernel, stride, dilation, groups = (int(random.choice([3, 5])),) * 2, (1, 1), (1, 1), 1
        pads = tuple(draw(0, 1, 2) for _ in pads) if random.random() < 0.5 else pads
    elif kind == "depthwise":
        groups, channels, out = draw(2, 6, 1)[0], 1, 1
    elif kind == "pointwise":
        kernel, pads = (1,) * rank, ((0, 0),) * rank
        stride = draw(1, 2, 1) * rank
    window = Window(kernel, stride, dilation, pads)
    least = [max(3, window.span(axis) - sum(pads[axis])) for axis in range(rank)]
    size = [n + extra for n, extra in zip(least, draw(0, 12 // rank + 3, rank))]
    x = random.standard_normal((*draw(1, 4, 1), groups * channels, *size))
    return x, random.standard_normal((groups * out, channels, *kernel)), window, groups


def expected(x, weight, window, groups, random):
    x, weight = torch.tensor(x, requires_grad=True), torch.tensor(weight, requires_grad=True)
    padded = torch.nn.functional.pad(x, [n for pair in reversed(window.pads) for n in pair])
    convolve = getattr(torch, f"conv{x.ndim - 2}d")
    y = convolve(padded, weight, None, window.stride, 0, window.dilation, groups)
    gradient = random.standard_normal(y.shape)
    y.backward(torch.tensor(gradient))
    return gradient, (y.detach().numpy(), x.grad.numpy(), weight.grad.numpy())


@pytest.mark.parametrize("kind", ["general", "winograd", "depthwise", "pointwise"])
@pytest.mark.parametrize("seed", range(30))
def test_routes_agree_with_pytorch(kind, seed, monkeypatch):
    random = np.random.default_rng(seed)
    x, weight, window, groups = random_case(kind, random)
    gradient, wanted = expected(x, weight, window, groups, random)
    monkeypatch.setattr(winograd, "saves_time", lambda *_: True)
    monkeypatch.setattr(winograd, "spreading_saves_time", lambda *_: True)
    if seed % 2:
        for route in (routes.Unrolled, routes.Depthwise, winograd.Winograd):
            monkeypatch.setattr(route, "pixels_per_tile", lambda _: seed * 3)
        monkeypatch.setattr(columns, "WORKSPACE", seed * 100)
        threads.set_threads(1 + seed % 3)
    if seed % 4 > 1:
        x, gradient = (channels_first(channels_last(a).copy()) for a in (x, gradient))
    fast = (
        PreparedConvolution(weight, None, window, groups)(x),
        host_convolution.input_gradient(gradient, weight, x.shape[2:], window, groups),
        host_convolution.weight_gradient(gradient, x, window, groups),
    )
    plain = (
        columns.forward(K, x, weight, window, groups),
        columns.input_gradient(K, gradient, weight, x.shape[2:], window, groups),
        columns.weight_gradient(K, gradient, x, window, groups),
    )
    for found, answer in zip(fast + plain, wanted * 2):
        np.testing.assert_allclose(found, answer, rtol=0, atol=1e-9, strict=True)


@pytest.mark.parametrize("size", [(14, 14), (11, 17)])
@pytest.mark.parametrize("kernel", [(3, 3), (5, 5)])
def test_winograds_own_transpose_over_several_tiles(size, kernel):
    random, window = np.random.default_rng(0), SAME._replace(kernel=kernel, pads=((0, 0), (1, 0)))
    x = random.standard_normal((21, 48, *size))
    weight = random.standard_normal((64, 48, *kernel))
    gradient, (_, wanted, _) = expected(x, weight, window, 1, random)
    threads.set_threads(2)
    found = host_convolution._spread(gradient, weight, size, window, 1)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=1e-9, strict=True)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    ("shape", "out", "window"),
    [
        ((21, 1, 28, 28), 6, Window((5, 5), (1, 1), (1, 1), ((2, 2), (2, 2)))),
        ((2, 9, 301, 62), 3, Window((2, 4), (2, 1), (3, 1), ((1, 0), (-1, 2)))),
        ((5, 2, 9, 12, 14), 1, Window((1, 3, 3), (1, 1, 1), (1, 1, 1), ((0, 0),) * 3)),
    ],
)
def test_a_few_filters_take_pixels_abreast_and_match_pytorch(shape, out, window, count):
    random = np.random.default_rng(0)
    x = random.standard_normal(shape)
    weight = random.standard_normal((out, shape[1], *window.kernel))
    gradient, (y, _, d_weight) = expected(x, weight, window, 1, random)
    threads.set_threads(count)
    prepared = PreparedConvolution(weight, None, window, 1)
    np.testing.assert_allclose(prepared(x), y, rtol=0, atol=1e-9, strict=True)
    assert list(prepared.packed) == [routes.Abreast]
    found = host_convolution.weight_gradient(gradient, x, window, 1)
    np.testing.assert_allclose(found, d_weight, rtol=0, atol=1e-9, strict=True)
    x[0] = np.nan
    np.testing.assert_allclose(prepared(x)[1:], y[1:], rtol=0, atol=1e-9)


def wide_layer(dtype=np.float32, kernel=(3, 3)):
    random = np.random.default_rng(0)
    x = random.random((3, 64, 23, 30)).astype(dtype)
    assert winograd.saves_time((48, 64, *kernel), 3, (23, 30), reused=False)
    return x, random.standard_normal((48, 64, *kernel)).astype(dtype), random


@pytest.mark.parametrize("kernel", [(3, 3), (5, 5)])
def test_winograd_is_accurate_in_float32(kernel):
    (x, weight, random), window = wide_layer(kernel=kernel), SAME._replace(kernel=kernel)
    gradient, wanted = expected(x.astype(float), weight.astype(float), window, 1, random)
    gradient = gradient.astype(np.float32)
    found = (
        convolution.convolve(K, x, weight, None, window, 1),
        convolution.convolve_input_gradient(K, gradient, weight, x.shape[2:], window, 1),
        convolution.convolve_weight_gradient(K, gradient, x, window, 1),
    )
    for ours, answer in zip(found, wanted):
        assert ours.dtype == np.float32
        assert abs(ours - answer).max() < 2e-5 * abs(answer).max()


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_bad_sample_reaches_neither_another_nor_a_later_call(poison):
    x, weight, _ = wide_layer()
    prepared = PreparedConvolution(weight, None, SAME, 1)
    clean = prepared(x)
    spoiled = x.copy()
    spoiled[1] = poison
    y = prepared(spoiled)
    assert not np.isfinite(y[1]).any()
    np.testing.assert_array_equal(y[[0, 2]], clean[[0, 2]])
    np.testing.assert_array_equal(prepared(x), clean)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Conv2d", (32, 3, 1, 1)),
        ("Conv2d", (32, 5)),
        ("Conv2d", (4, 3, 1, 1)),
        ("ConvTranspose2d", (32, 3)),
    ],
)
def test_a_bad_pixel_spoils_only_the_windows_that_hold_it(poison, name, arguments):
    x = np.ones((4, 32, 32, 32), np.float32)
    x[1, 7, 13, 13] = poison
    layer = getattr(L, name)(32, *arguments)
    spoilt = ~np.isfinite(layer.predict(x))
    assert spoilt.sum() == spoilt[1].sum() == arguments[0] * arguments[1] ** 2


def test_bias_residual_and_clamp_from_many_threads():
    x, weight, random = wide_layer(np.float64)
    bias, residual = random.standard_normal(48), random.standard_normal((3, 48, 23, 30))
    prepared = PreparedConvolution(weight, bias, SAME, 1)
    threads.set_threads(2)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda n: prepared(x * n, residual, (0, 6)), range(6)))
    plain = columns.forward(K, x, weight, SAME, 1)
    for n, y in enumerate(results):
        answer = np.clip(plain * n + bias[:, None, None] + residual, 0, 6)
        np.testing.assert_allclose(y, answer, rtol=0, atol=1e-9)


@pytest.mark.parametrize("shape", [(256, 8, 32, 32), (1, 8, 512, 512), (1, 8, 512 * 512)])
def test_workspace_is_bounded(shape, monkeypatch):
    monkeypatch.setattr(columns, "WORKSPACE", 1 << 19)
    rank = len(shape) - 2
    window = Window((5,) * rank, (1,) * rank, (1,) * rank, ((2, 2),) * rank)
    x, weight = np.ones(shape, np.float32), np.ones((8, 8, *window.kernel), np.float32)
    for work in (
        lambda: convolution.convolve(K, x, weight, None, window, 1),
        lambda: convolution.convolve_input_gradient(K, x, weight, shape[2:], window, 1),
        lambda: convolution.convolve_weight_gradient(K, x, x, window, 1),
        lambda: columns.forward(K, x, weight, window, 1),
    ):
        threads.set_threads(1)
        tracemalloc.start()
        work()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 1.75 * x.nbytes

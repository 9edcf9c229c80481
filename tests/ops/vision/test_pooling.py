import numpy as np
import pytest
import torch

from mindlayers import layers as L
from mindlayers import ops
from tests.ops.vision.oracle import Draws, assert_matches, close, values_and_gradients


def pair(name, *settings, **keywords):
    return getattr(L, name)(*settings, **keywords), getattr(torch.nn, name)(*settings, **keywords)


def window(draw, rank):
    kernel = draw.each(1, 4, rank)
    return (
        kernel,
        draw.pick(None, draw.each(1, 3, rank)),
        tuple(draw.one(0, k // 2) for k in kernel),
    )


def assert_maxima_match(name, settings, keywords, x):
    assert_matches(*pair(name, *settings, **keywords), x)
    ours, peer = pair(name, *settings, return_indices=True, **keywords)
    close(ours.predict(x)[1], peer(torch.tensor(x).contiguous())[1])


@pytest.mark.parametrize("seed", range(36))
def test_max_pooling_matches_pytorch(seed, blocks):
    draw, rank = Draws(seed), 1 + seed % 3
    x = draw.array(draw.one(1, 3), draw.one(1, 3), *draw.each(7, 10, rank))
    x = x.round() if seed % 2 else x  # ties
    settings = *window(draw, rank), draw.each(1, 2, rank)
    assert_maxima_match(f"MaxPool{rank}d", settings, {"ceil_mode": draw.pick(True, False)}, x)


@pytest.mark.parametrize("seed", range(36))
def test_average_pooling_matches_pytorch(seed, blocks):
    draw, rank = Draws(seed), 1 + seed % 3
    kernel, stride, padding = window(draw, rank)
    keywords = draw.pick(
        {}, {"count_include_pad": False}, {"divisor_override": 5} if rank > 1 else {}
    )
    layers = pair(f"AvgPool{rank}d", kernel, stride, padding, draw.pick(True, False), **keywords)
    assert_matches(*layers, draw.array(draw.one(1, 3), draw.one(1, 3), *draw.each(4, 9, rank)))


@pytest.mark.parametrize("seed", range(30))
def test_adaptive_pooling_matches_pytorch(seed):
    draw, rank = Draws(seed), 1 + seed % 3
    size = draw.pick(1, draw.each(1, 7, rank), (*(None,) * (rank - 1), 2))
    x = draw.array(2, 3, *draw.each(1, 9, rank))
    assert_matches(*pair(f"AdaptiveAvgPool{rank}d", size), x)
    assert_maxima_match(f"AdaptiveMaxPool{rank}d", (size,), {}, x.round() if seed % 2 else x)


@pytest.mark.parametrize("size", [(5,), (1, 1), (17, 19), (2, 3, 4)])
def test_global_pooling_matches_pytorch(size):
    for seed in range(3):
        x = Draws(seed).array(2, 3, *size)
        assert_matches(L.GlobalAvgPool(), lambda t: t.flatten(2).mean(2), x)
        assert_matches(L.GlobalMaxPool(), lambda t: t.flatten(2).max(2).values, x)
    assert L.GlobalAvgPool(keepdims=True).predict(x).shape == (2, 3, *(1,) * len(size))


def test_a_window_of_more_taps_than_a_byte_counts():
    assert_maxima_match("MaxPool2d", (17, 3), {}, np.arange(800.0).reshape(1, 2, 20, 20))


def test_a_grid_of_large_windows():
    for seed in range(3):
        assert_maxima_match("MaxPool2d", ((9, 10),), {}, Draws(seed).array(2, 3, 18, 30).round())


def test_dilated_average_pooling():
    close(
        L.AvgPool1d(2, 1, dilation=2).predict(np.float64([[[1, 2, 5, 8]]])), np.float64([[[3, 5]]])
    )


def test_padding_is_not_counted_in_a_same_mean_and_never_wins_a_maximum():
    assert L.AvgPool1d(3, 2, "same").predict([[[10.0, 20.0]]]).item() == 15
    assert L.AvgPool1d(3, 2, "same", count_include_pad=True).predict([[[10.0, 20.0]]]).item() == 10
    for padding in (1, "same", "same_lower", ((2, 0), (0, 2))):
        for dtype in (np.float32, np.int8):
            y = L.MaxPool2d(3, 2, padding, ceil_mode=True).predict(np.full((1, 1, 4, 5), -7, dtype))
            assert y.dtype == dtype and (y == -7).all()


@pytest.mark.parametrize("layer", [L.MaxPool1d(3, 2), L.AdaptiveMaxPool1d(1)], ids=repr)
def test_a_nan_wins_and_an_infinite_gradient_stays_with_the_winner(layer):
    x = np.float64([[[1, np.nan, 3]], [[1, 5, 3]]])
    y, gradient, _ = values_and_gradients(layer, x, np.float64([[[2]], [[np.inf]]]))
    close(y, np.float64([[[np.nan]], [[5]]]))
    close(gradient, np.float64([[[0, 2, 0]], [[0, np.inf, 0]]]))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_mean_of_a_large_channel_is_accurate(dtype):
    last = np.full((1, 1000, 1000, 2), 0.1, dtype).transpose(0, 3, 1, 2)
    for x in last, last.copy():
        np.testing.assert_allclose(ops.adaptive_avg_pool(x, 1).numpy(), dtype(0.1), rtol=1e-5)

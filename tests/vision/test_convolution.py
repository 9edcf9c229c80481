import numpy as np
import pytest
import torch
from torch.nn import functional as F

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.vision.oracle import Draws, assert_matches, close, values_and_gradients


def pair(name, *settings, bias=True, **keywords):
    ours = getattr(L, name)(*settings, use_bias=bias, precision="float64", **keywords)
    return ours, getattr(torch.nn, name)(*settings, bias=bias, **keywords)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(45))
def test_convolution_matches_pytorch(seed):
    draw, rank = Draws(seed), 1 + seed % 3
    groups, padding = draw.one(1, 3), draw.pick(draw.each(0, 2, rank), 1, "same", "valid")
    channels = groups * draw.one(1, 3), groups * draw.one(1, 6)
    stride = 1 if padding == "same" else draw.each(1, 3, rank)
    layers = pair(
        f"Conv{rank}d",
        *channels,
        draw.each(1, 4, rank),
        stride,
        padding,
        draw.each(1, 2, rank),
        groups,
        bias=draw.pick(True, False),
        padding_mode=draw.pick("zeros", "zeros", "reflect", "replicate", "circular"),
    )
    assert_matches(*layers, draw.array(draw.one(1, 3), channels[0], *draw.each(7, 10, rank)))


@pytest.mark.parametrize("seed", range(36))
def test_transposed_convolution_matches_pytorch(seed):
    draw, rank = Draws(seed), 1 + seed % 3
    groups, stride, dilation = draw.one(1, 3), draw.each(1, 3, rank), draw.each(1, 3, rank)
    channels = groups * draw.one(1, 6), groups * draw.one(1, 3)
    extra = tuple(draw.one(0, max(s, d) - 1) for s, d in zip(stride, dilation))
    settings = *channels, draw.each(1, 4, rank), stride, draw.each(0, 2, rank), extra, groups
    layers = pair(f"ConvTranspose{rank}d", *settings, bias=seed % 2 == 0, dilation=dilation)
    assert_matches(*layers, draw.array(draw.one(1, 3), channels[0], *draw.each(5, 7, rank)))


def test_a_layer_wide_enough_for_winograd_matches_pytorch():
    assert_matches(*pair("Conv2d", 48, 64, 3, 1, 1), Draws(0).array(4, 48, 15, 18))


@pytest.mark.parametrize("name", ["same", "same_lower"])
@pytest.mark.parametrize("mode", ["zeros", "replicate"])
def test_same_padding_puts_the_odd_pixel_on_the_stated_side(name, mode):
    for length, kernel, stride in np.ndindex(6, 4, 3):
        length, kernel, stride = length + 1, kernel + 1, stride + 1
        layer = L.Conv1d(1, 1, kernel, stride, name, padding_mode=mode, precision="float64")
        x = Draws(length).array(1, 1, length)
        outputs = -(-length // stride)
        total = max((outputs - 1) * stride + kernel - length, 0)
        before = total // 2 if name == "same" else total - total // 2
        explicit = layer.replace(padding=((before, total - before),))
        padded = F.pad(torch.tensor(x), (before, total - before), mode.replace("zeros", "constant"))
        weights = (torch.tensor(p.numpy()) for p in layer.parameters())
        expected = F.conv1d(padded, *weights, stride)
        close(layer(x).numpy(), expected)
        close(explicit(x).numpy(), expected)
        assert layer(ml.Input(x.shape)).shape == (1, 1, outputs)


@pytest.mark.parametrize(("kernel", "stride"), [(3, 2), (4, 2), (2, 1), (3, 3)])
def test_same_transposed_convolution_is_the_gradient_of_same_convolution(kernel, stride):
    draw = Draws(0)
    down = L.Conv2d(2, 3, kernel, stride, "same", use_bias=False, precision="float64")
    up = L.ConvTranspose2d(3, 2, kernel, stride, "same", use_bias=False, weight=down.weight)
    small = draw.array(2, 3, 4, 5)
    _, gradient, _ = values_and_gradients(down, draw.array(2, 2, 4 * stride, 5 * stride), small)
    close(up(small).numpy(), gradient)


def test_integer_input_is_convolved_as_floats():
    y = ops.conv(np.uint8([[[200, 100, 50]]]), np.uint8([[[2, 1]]])).numpy()
    close(y, np.float32([[[500, 250]]]))


def test_half_precision_is_summed_in_float32():
    y = ops.conv(np.ones((1, 4096, 3), np.float16), np.ones((1, 4096, 3), np.float16)).numpy()
    close(y, np.float16([[[12288]]]))

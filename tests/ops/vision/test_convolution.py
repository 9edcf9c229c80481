import numpy as np
import pytest
import torch
from torch.nn import functional as F

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.ops.vision.oracle import Draws, assert_matches, close, values_and_gradients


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


@pytest.mark.parametrize("size", [(7, 10), [8, 12], (2, 3, 8, 11)], ids=str)
def test_output_size_of_a_call_matches_pytorch(size):
    ours, theirs = pair("ConvTranspose2d", 2, 3, 3, (2, 3), 1, 1)
    for name, parameter in theirs.double().named_parameters():
        ours[name].assign(parameter.detach().numpy())
    x = np.random.default_rng(0).normal(size=(2, 2, 4, 4))
    expected = theirs(torch.tensor(x), output_size=size).detach().numpy()
    for y in ours(x, size).numpy(), ours.predict(x, output_size=size):
        np.testing.assert_allclose(y, expected, atol=1e-9)


def test_output_size_follows_a_skip_connection_of_free_size():
    x = ml.Input(("batch", 1, "height", "width"))
    up = L.ConvTranspose2d(2, 1, 3, 2, 1)(L.Conv2d(1, 2, 3, 2, 1)(x), output_size=x.shape)
    model = ml.from_json(ml.Graph(x, L.Concatenate()(x, up)).to_json())
    for size in (6, 7), (7, 6), (1, 2):
        image = np.ones((2, 1, *size))
        assert model.predict(image).shape == model(image).shape == (2, 2, *size)


@pytest.mark.parametrize(
    ("padding", "size", "message"),
    [
        (1, (9, 8), r"from \(7, 7\) to \(8, 8\) for an input of shape \(1, 1, 4, 4\), found"),
        (1, (7, 6), r"from \(7, 7\) to \(8, 8\)"),
        ("same", (8, 9), r"from \(8, 8\) to \(8, 8\)"),
        (1, 8, "2 or 4 integers, found 8"),
        (1, (8, 7.5), "2 or 4 integers"),
    ],
)
def test_an_output_size_out_of_reach_is_refused(padding, size, message):
    layer = L.ConvTranspose2d(1, 1, 3, 2, padding)
    for call in layer, layer.predict:
        with pytest.raises(ml.InputError, match=f"ConvTranspose2d: output_size: .*{message}"):
            call(np.ones((1, 1, 4, 4)), output_size=size)

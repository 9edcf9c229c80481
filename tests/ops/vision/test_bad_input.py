import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.cases.vision import CASES
from tests.ops.vision.oracle import values_and_gradients


@pytest.mark.parametrize(
    ("name", "settings", "keywords", "words"),
    [
        ("Conv2d", (3, 8, 3), {"groups": 2}, "2 groups, found in_channels=3"),
        ("ConvTranspose2d", (4, 3, 3), {"groups": 2}, "out_channels=3"),
        ("Conv2d", (3, 8, (3, 3, 3)), {}, "kernel_size: expected one value or a tuple of 2"),
        ("Conv2d", (3, 8, 3), {"padding": (1, 1, 1, 1)}, "padding: expected one value"),
        ("Conv2d", (3, 8, 3), {"padding": "full"}, "'same'"),
        ("Conv2d", (3, 8, 3), {"padding": -1}, "padding"),
        ("Conv1d", (3, 8, 3), {"stride": 0}, "stride"),
        ("Conv2d", (3, 8, 3), {"bias": False}, "use_bias=False"),
        ("ConvTranspose1d", (3, 8, 3), {"output_padding": (1, 1)}, "output_padding"),
        ("MaxPool2d", (2, 2, 2), {}, "every window meets the input"),
        ("AvgPool2d", (0,), {}, "kernel_size"),
        ("AdaptiveAvgPool2d", ((1, 2, 3),), {}, "output_size"),
        ("ZeroPad2d", ((1, 2),), {}, "a tuple of 4"),
        ("Upsample", (), {}, "either a size or a scale_factor"),
        ("Upsample", (4, 2), {}, "either a size or a scale_factor"),
        ("Upsample", (None, float("inf")), {}, "scale_factor"),
        ("Upsample", (4,), {"align_corners": True}, "align_corners"),
        ("Upsample", ((4, 4),), {"mode": "linear"}, "a tuple of 1"),
        ("ImgPadding", (0, 4), {}, "size_x"),
        ("ImgPadding", (4, 4, "top"), {}, "horizontal_align"),
        ("ImgBandSelect", ((),), {}, "at least one"),
        ("SharedConv2d", (1, 1, 2), {"offset": -1}, "inside the array"),
        ("SharedConv2d", (1, 1, 2), {"input_window": ((2, 2), (0, 4))}, "input_window"),
        (
            "SharedDeconv2d",
            (1, 1, 2),
            {"output_window": ((0, 4), (0, 4)), "output_size": 3},
            "within",
        ),
    ],
)
def test_bad_settings_are_refused_at_construction(name, settings, keywords, words):
    with pytest.raises(ml.SettingError) as caught:
        getattr(L, name)(*settings, **keywords)
    assert name in str(caught.value) and words in str(caught.value)


BAD_SHAPES = [
    (L.Conv2d(3, 8, 3), (2, 4, 5, 5), "(8, 3, 3, 3)"),
    (L.Conv2d(3, 8, 3), (3, 5, 5), "(batch, 3, height, width)"),
    (
        L.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"),
        (2, 4, 5, 5),
        "(batch, 3, height, width)",
    ),
    (L.Conv2d(3, 8, 3, dilation=2), (2, 3, 4, 9), "(5, 5) or more"),
    (L.Conv1d(3, 8, 3, padding="same"), (2, 3, 0), "(1,) or more"),
    (L.ConvTranspose1d(3, 8, 3, padding=2), (2, 3, 2), "some output is left"),
    (L.ConvTranspose2d(3, 8, 3), (2, 8, 5, 5), "(batch, 3, height, width)"),
    (L.MaxPool2d(3), (2, 3, 2, 9), "(3, 3) or more"),
    (L.AvgPool2d(2), (3, 8, 8), "(batch, channels, height, width)"),
    (L.AdaptiveMaxPool2d(2), (2, 3, 0, 4), "no empty axis"),
    (L.GlobalAvgPool(), (2, 3), "(batch, channels, ...)"),
    (L.ZeroPad2d(-3), (1, 1, 5, 8), "crop more than all"),
    (L.ZeroPad2d(1), (5,), "2 axes"),
    (L.ReflectionPad1d(1), (1, 1, 0), "an empty axis"),
    (L.Upsample(4, mode="bilinear"), (1, 1, 5), "bilinear"),
    (L.Upsample(4), (1, 1, 0), "no empty axis"),
    (L.Upsample(scale_factor=0.25), (1, 1, 3), "to nothing"),
    (L.PixelShuffle(2), (1, 6, 2, 2), "multiple of 4"),
    (L.PixelUnshuffle(2), (1, 1, 4, 5), "multiples of 2"),
    (L.ImgPadding(4, 4), (3, 4, 4), "(batch, channels, height, width)"),
    (L.ImgModulusCrop(4, 4), (1, 1, 3, 9), "(4, 4) or more"),
    (L.ImgBandSelect((0, 3)), (1, 3, 2, 2), "4 channels"),
    (L.ImgTileSubnet(L.Conv2d(1, 1, 3), 8, 8, 1), (1, 1, 9, 9), "keep the size"),
    (L.ImgTileSubnet(L.MaxPool2d(2), 3, 3, 2), (1, 1, 5, 5), "whole factor"),
    (L.SharedConv2d(1, 1, 3), (1, 1, 2, 5), "(3, 5) or more"),
    (L.SharedConv2d(1, 1, 3, input_window=((0, 9), (0, 4))), (1, 1, 5, 5), "holds the window"),
    (L.SharedDeconv2d(1, 1, 3, output_size=6), (1, 1, 5, 5), "needs (7, 7)"),
]


@pytest.mark.parametrize(("layer", "shape", "words"), BAD_SHAPES, ids=lambda v: str(v)[:24])
def test_a_bad_shape_names_the_layer_and_both_shapes(layer, shape, words):
    for call in (
        lambda: layer(np.ones(shape)),
        lambda: layer.predict(np.ones(shape)),
        lambda: layer(ml.Input(shape)),
    ):
        with pytest.raises(ml.InputError) as caught:
            call()
        for part in (type(layer).__name__, str(shape), words):
            assert part in str(caught.value)


X = np.ones((1, 2, 4, 4), np.float32)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: ops.conv(X, np.ones((3, 1, 2, 2)), groups=2), "divides into 2 groups"),
        (lambda: ops.conv(X, np.ones((3, 2))), "3 to 5 non-empty axes"),
        (lambda: ops.conv(X, np.ones((3, 2, 2, 2)), np.ones(2)), r"bias of shape \(3,\)"),
        (lambda: ops.conv(X * 1j, np.ones((3, 2, 2, 2))), "real numbers"),
        (lambda: ops.pad(X, (1, 1, 2, 2)), "pads"),
        (lambda: ops.pad(X, [(1, 1)], "edge"), "replicate"),
        (lambda: ops.pad(X.astype(np.uint8), [(1, 1)], value=-1), "fits uint8"),
        (lambda: ops.pad(X.astype(np.int32), [(1, 1)], value=np.nan), "fits int32"),
        (lambda: ops.max_pool(X, 2000, 1, 1000), "far too large"),
        (lambda: ops.avg_pool(X, 2000, padding="same"), "far too large"),
        (lambda: ops.resize(X), "either a size or a scale"),
        (lambda: ops.resize(X, 2, axes=(3, -1)), "distinct"),
        (lambda: ops.resize(X, 2, axes=(4,)), "axis"),
    ],
)
def test_bad_arguments_of_ops(call, words):
    with pytest.raises(ml.MindLayersError, match=words):
        call()


@pytest.mark.parametrize("case", [c for c in CASES if not c.options], ids=lambda case: case.name)
def test_an_empty_batch_gives_empty_outputs_and_zero_gradients(case):
    layer, (x,) = case.build(), case.inputs
    if getattr(layer, "return_indices", False):
        assert len(layer.predict(x[:0])[1]) == 0
        layer = layer.replace(return_indices=False)
    empty = layer.predict(x)[:0]
    y, x_gradient, gradients = values_and_gradients(layer, x[:0], empty)
    assert y.shape == layer.predict(x[:0]).shape == empty.shape and x_gradient.shape == x[:0].shape
    assert not any(gradient.any() for gradient in gradients.values())

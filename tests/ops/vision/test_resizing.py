import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers.ops._resizing import scaled
from tests.ops.vision.oracle import Draws, assert_matches, close, values_and_gradients

RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "area", *RANKS])
@pytest.mark.parametrize("seed", range(9))
def test_upsample_matches_pytorch(mode, seed, blocks):
    draw, rank = Draws(seed), RANKS.get(mode, 1 + seed % 3)
    scales = tuple(draw.pick(0.5, 0.75, 1.75, 2.0, 3.0) for _ in range(rank))
    settings = draw.pick(
        {"size": draw.each(1, 11, rank)},
        {"scale_factor": scales},
        {"scale_factor": scales[0], "recompute_scale_factor": True},
    )
    if mode in RANKS:
        settings["align_corners"] = draw.pick(None, True, False)
    layers = (module.Upsample(mode=mode, **settings) for module in (L, torch.nn))
    assert_matches(*layers, draw.array(2, 3, *draw.each(2, 7, rank)))


@pytest.mark.parametrize("scale", [1.1, 7 / 3])
def test_a_position_that_should_be_whole_is_not_rounded_down(scale):
    x = np.arange(60, dtype=np.float32)[None, None]
    wanted = torch.nn.Upsample(scale_factor=scale)(torch.tensor(x))
    assert L.Upsample(scale_factor=scale).predict(x).tolist() == wanted.tolist()


def test_a_scale_that_is_no_simple_fraction():
    layer, x = L.Upsample(scale_factor=1.7, mode="bilinear"), Draws(0).array(1, 2, 10, 7)
    expected = torch.nn.Upsample(scale_factor=1.7, mode="bilinear")(torch.tensor(x))
    symbol = ml.Input((1, 2, "height", "width"), "float64")
    close(ml.Graph(symbol, layer(symbol)).predict(x), expected)


@pytest.mark.parametrize("seed", range(48))
def test_resize_matches_onnx_and_its_gradient_is_its_transpose(seed):
    draw = Draws(seed)
    x, method = draw.array(2, *draw.each(3, 8, 3)), draw.pick("nearest", "linear", "cubic")
    names = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric"
    coordinates = [*names.split(), "tf_crop_and_resize"][seed % 6]
    rounding = draw.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    antialias, outside = (method != "nearest" and draw.pick(True, False) for _ in range(2))
    region, axes = np.float64([[-0.21, 0.83], [0.27, 1.31]]), draw.pick([1, 3], [3, 2])
    target = np.float32([draw.pick(0.5, 0.75, 1.25, 2) for _ in axes])
    if coordinates == "half_pixel_symmetric":
        # The reference misplaces its filter where a position is within rounding of a whole number.
        x, target = draw.array(2, 4, 6, 8), target + np.float32(0.11)
    node = onnx.helper.make_node(
        "Resize",
        ["x", "region", "scales"],
        ["y"],
        axes=axes,
        mode=method,
        coordinate_transformation_mode=coordinates,
        nearest_mode=rounding,
        antialias=antialias,
        exclude_outside=outside,
        cubic_coeff_a=-0.5,
        extrapolation_value=9.0,
    )
    (expected,) = ReferenceEvaluator(node).run(
        None, {"x": x, "region": region.T.ravel(), "scales": target}
    )
    symbol = ml.Input(x.shape, "float64")
    resized = ops.resize(
        symbol,
        scale=target,
        axes=axes,
        method=method,
        coordinates=coordinates,
        rounding=rounding,
        cubic_coefficient=-0.5,
        exclude_outside=outside,
        antialias=antialias,
        region=region,
        fill=9,
    )
    graph, upstream = ml.Graph(symbol, resized), draw.array(*expected.shape)
    y, gradient, _ = values_and_gradients(graph, x, upstream)
    np.testing.assert_allclose(y, expected, atol=1e-5)  # the reference rounds some terms to float32
    close(np.vdot(gradient, x), np.vdot(upstream, y - graph.predict(0 * x)))


@pytest.mark.parametrize(("policy", "size"), [("not_larger", (3, 6)), ("not_smaller", (6, 12))])
def test_resize_can_keep_the_aspect_ratio(policy, size):
    x = Draws(0).array(1, 1, 4, 8)
    close(ops.resize(x, 6, aspect_ratio=policy).numpy(), ops.resize(x, size).numpy())


def test_nearest_keeps_labels_and_linear_gives_floats():
    labels = np.int64([[[3, 2**60 + 1]]])
    close(L.Upsample(4).predict(labels) - labels.repeat(2, 2), np.zeros((1, 1, 4), np.int64))
    close(
        L.Upsample(4, mode="linear").predict(np.uint8([[[0, 2]]])), np.float32([[[0, 0.5, 1.5, 2]]])
    )


@pytest.mark.parametrize("factor", [1, 2, 3])
def test_pixel_shuffling_matches_pytorch(factor):
    for name, shape in ("PixelShuffle", (2, 36, 3, 4)), ("PixelUnshuffle", (2, 3, 6, 12)):
        ours, peer = (getattr(module, name)(factor) for module in (L, torch.nn))
        x = Draws(factor).array(*shape)
        assert_matches(ours, peer, x)
        close(ours.predict(x[0]), peer(torch.tensor(x[0])))


@pytest.mark.parametrize("scale", [0.7, 0.8, 1.1, 1.2, 2.3, 1 / 3, 7 / 3])
def test_a_scaled_length_is_that_of_float_arithmetic(scale):
    assert all(scaled(n, scale) == int(n * scale) for n in range(20_000))

import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.ops.vision.oracle import Draws, assert_matches, close, values_and_gradients


@pytest.mark.parametrize("kind", ["Constant", "Zero", "Reflection", "Replication", "Circular"])
@pytest.mark.parametrize("seed", range(6))
def test_padding_layers_match_pytorch(kind, seed, blocks):
    draw, rank = Draws(seed), 1 + seed % 3
    padding = draw.pick(2, draw.each(0, 4, 2 * rank), draw.each(-1, 3, 2 * rank))
    if kind == "Circular" and np.min(padding) < 0:  # PyTorch would wrap what is left after cropping
        padding = 3
    settings = (padding, -1.5) if kind == "Constant" else (padding,)
    layers = (getattr(module, f"{kind}Pad{rank}d")(*settings) for module in (L, torch.nn))
    assert_matches(*layers, draw.array(2, 3, *draw.each(5, 7, rank)))


@pytest.mark.parametrize(
    ("mode", "numpy_mode"),
    [
        ("reflect", "reflect"),
        ("symmetric", "symmetric"),
        ("replicate", "edge"),
        ("circular", "wrap"),
    ],
)
@pytest.mark.parametrize("seed", range(12))
def test_wide_and_negative_pads_match_numpy(mode, numpy_mode, seed):
    draw = Draws(seed)
    x = draw.array(2, 2, *draw.each(1, 4, 2))
    pads = [(before := draw.one(-5, 9), draw.one(max(-5, 1 - n - before), 9)) for n in x.shape[2:]]
    places = np.pad(np.arange(x[0, 0].size).reshape(x.shape[2:]), 9, numpy_mode)
    places = places[tuple(slice(9 - b, 9 + n + a) for n, (b, a) in zip(x.shape[2:], pads))]
    symbol = ml.Input(("n", 2, "h", "w"), "float64")
    graph = ml.Graph(symbol, ops.pad(symbol, pads, mode))
    assert_matches(graph, lambda t: t.flatten(2)[:, :, places], x)


def test_the_fill_value_is_held_as_the_input_holds_it():
    assert ops.pad(np.int64([1]), [(0, 1)], value=2**62 + 1).numpy()[1] == 2**62 + 1
    assert ops.pad(np.array([False]), [(1, 0)], value=True).numpy().tolist() == [True, False]
    layer = L.ConstantPad1d((1, 0), 0.3, precision="bfloat16")
    assert layer.predict([[[1.0]]])[0, 0, 0] == 0.30078125


def image(text):
    return np.float64([[[row.split() for row in text.split("/")]]])


@pytest.mark.parametrize(
    ("x", "settings", "y", "gradient"),
    [
        ("1 2 3", (6, 1), "1 1 2 3 3 2", "3 9 9"),
        ("1 2 3", (6, 1, "center", "center", True), "2 1 1 2 3 3", "5 5 11"),
        (
            "1 2 / 3 4",
            (5, 3, "left", "right"),
            "1 2 2 1 0 / 1 2 2 1 0 / 3 4 4 3 0",
            "20 20 / 25 25",
        ),
        ("1 2 3 4 5", (2, 1), "3 4", "0 0 1 2 0"),
    ],
)
def test_worked_examples_of_image_padding(x, settings, y, gradient):
    upstream = np.arange(1.0, image(y).size + 1).reshape(image(y).shape)
    found = values_and_gradients(L.ImgPadding(*settings), image(x), upstream)
    close(found[0], image(y))
    close(found[1], image(gradient))


def sources(n, m, align, round_up, mirror):
    """MindsEye's rule for one axis: the pixel that each output reads, or `n` for none."""
    middle = int((np.ceil if round_up else np.floor)((m - n) / 2))
    offset = {"left": 0, "top": 0, "center": middle}.get(align, m - n)
    places = [j - offset for j in range(m)]
    if mirror:
        places = [-1 - s if s < 0 else 2 * n - 1 - s if s >= n else s for s in places]
    return [s if 0 <= s < n else n for s in places]


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize(
    ("kind", "target"),
    [
        (L.ImgPadding, lambda n, size: size),
        (L.ImgCrop, lambda n, size: size),
        (L.ImgMinSize, max),
        (L.ImgModulusPadding, lambda n, size: n + -n % size),
        (L.ImgModulusCrop, lambda n, size: n - n % size),
    ],
)
def test_image_tools_follow_the_rule(kind, target, seed):
    draw = Draws(seed)
    height, width = draw.each(1, 6, 2)
    size_y, size_x = (draw.one(1, n if kind is L.ImgModulusCrop else 14) for n in (height, width))
    across = draw.pick("left", "center", "center", "right")
    down = draw.pick("left", "top", "center", "center", "right", "bottom")
    round_up, mirror = draw.pick(True, False), kind is L.ImgPadding
    fill = {} if kind in (L.ImgPadding, L.ImgModulusCrop) else {"value": 0.5}
    rows = sources(height, target(height, size_y), down, round_up, mirror)
    columns = sources(width, target(width, size_x), across, round_up, mirror)
    assert_matches(
        kind(size_x, size_y, across, down, round_up, **fill),
        lambda t: torch.nn.functional.pad(t, (0, 1, 0, 1), **fill)[:, :, rows][..., columns],
        draw.array(2, 3, height, width),
    )


def test_band_select():
    assert_matches(
        L.ImgBandSelect([2, 0, 2]), lambda t: t[:, [2, 0, 2]], Draws(0).array(2, 3, 4, 5)
    )

import tracemalloc

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from tests.ops.vision.oracle import Draws, close, values_and_gradients

NETWORKS = {
    "keeps the size": lambda: [L.Conv2d(2, 3, 3, padding=1), L.Conv2d(3, 2, 3, padding=1)],
    "enlarges": lambda: [L.Conv2d(2, 9, 5, padding=2), L.PixelShuffle(3)],
    "shrinks, rounding up": lambda: [L.Conv2d(2, 2, 3, 2, padding=1)],
    "shrinks, rounding down": lambda: [L.Conv2d(2, 2, 3, padding=1), L.MaxPool2d(2)],
}


@pytest.mark.parametrize("network", NETWORKS)
@pytest.mark.parametrize("size", [(3, 4), (12, 8), (7, 13), (13, 5)])
def test_tiles_with_enough_overlap_give_the_whole_images_answer(network, size):
    whole = ml.Sequential(NETWORKS[network]())
    whole.set_precision("float64")
    tiled, draw = L.ImgTileSubnet(whole, 4, 6, overlap=2), Draws(0)
    x = draw.array(2, 2, *size)
    upstream = draw.array(*whole(x).shape)
    y, dx, weights = values_and_gradients(tiled, x, upstream)
    expected = values_and_gradients(whole, x, upstream)
    for found, answer in zip((y, dx, *weights.values()), (*expected[:2], *expected[2].values())):
        close(found, answer)
    close(tiled.predict(x), expected[0])
    assert tiled(ml.Input(("batch", 2, *size))).shape == ("batch", *y.shape[1:])
    free = ml.Input((2, 2, "height", "width"), "float64")
    close(ml.Graph(free, tiled(free)).predict(x), expected[0])


def test_without_overlap_each_tile_stands_alone():
    conv = L.Conv2d(1, 1, 3, padding=1, weight=np.ones((1, 1, 3, 3)), use_bias=False)
    y = L.ImgTileSubnet(conv, 3, 9).predict(np.ones((1, 1, 1, 5)))
    assert y.ravel().tolist() == [2, 3, 2, 2, 2]


def test_memory_is_bounded_by_the_tile():
    wide = ml.Sequential(
        [L.Conv2d(1, 128, 3, padding=1), L.Conv2d(128, 128, 1), L.Conv2d(128, 1, 1)]
    )
    tiled, x = L.ImgTileSubnet(wide, 32, 32, 1), np.ones((1, 1, 384, 384), np.float32)
    tracemalloc.start()
    tiled.predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 128 * x.nbytes / 8

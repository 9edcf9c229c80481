"""The worked examples of shared convolution, and a plain-loop twin. Both are channels-last."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from tests.ops.vision.oracle import Draws, assert_free_sizes_agree, close, values_and_gradients

FILTER = [[[4, 1], [-1, -2]]]


def run(layer, x, upstream):
    """One channels-last sample through a layer: its output, input gradient and weight gradient."""
    x, upstream = (np.float64(a).transpose(2, 0, 1)[None] for a in (x, upstream))
    y, x_gradient, gradients = values_and_gradients(layer, x, upstream)
    assert_free_sizes_agree(layer, x, y)
    return [a.transpose(1, 2, 0) for a in (y[0], x_gradient[0], gradients["weight"])]


def test_worked_example_of_convolution():
    geometry = {"offset": (0, -1), "input_window": ((1, 4), (1, 4))}
    layer = L.SharedConv2d(
        1, 2, 2, (1, 2), **geometry, activation="relu", weight=FILTER, precision="float64"
    )
    y, dx, dw = run(layer, np.arange(1, 17).reshape(4, 4, 1), np.arange(1, 9).reshape(2, 2, 2))
    assert y[..., 0].tolist() == y[..., 1].tolist() == [[0, 1], [5, 9]]
    assert dw[..., 0].tolist() == [[313, 346], [445, 478]]
    assert dx[..., 0].tolist() == [[0, 0, 0, 0], [0, 0, 28, 7], [0, 11, 53, 1], [0, -22, -15, -30]]


def test_worked_example_of_deconvolution():
    layer = L.SharedDeconv2d(2, 1, 2, activation="relu", weight=FILTER, precision="float64")
    y, dx, dw = run(layer, [[[1, 0], [2, 1]], [[0, -1], [1, 1]]], np.arange(1, 10).reshape(3, 3, 1))
    assert y[..., 0].tolist() == [[4, 13, 3], [0, 2, 0], [1, 0, 0]]
    assert dw[..., 0].tolist() == [[17, 6], [8, 5]]
    assert dx[..., 0].tolist() == dx[..., 1].tolist() == [[-4, 6], [-2, 20]]


class Geometry:
    """Random buffers and windows, as (rows, columns, channels), in which the kernel fits."""

    def __init__(self, draw):
        self.kernel, self.stride = draw.each(1, 3, 2), draw.each(1, 3, 2)
        self.small = [(start, start + draw.one(1, 3)) for start in draw.each(0, 2, 3)]
        self.big = [(start, start + draw.one(1, 5)) for start in draw.each(0, 2, 3)]
        self.offset = tuple(draw.one(-start, 2) for start, _ in self.big[:2])
        last = self.touched(*(stop - start - 1 for start, stop in self.small[:2]))
        self.small_buffer = [stop + draw.one(0, 2) for _, stop in self.small]
        self.big_buffer = [max(b[1], s.stop) + draw.one(0, 2) for b, s in zip(self.big, last)]

    def touched(self, *position):
        starts = [
            b[0] + i * d + o for b, i, d, o in zip(self.big, position, self.stride, self.offset)
        ]
        return (*(slice(s, s + k) for s, k in zip(starts, self.kernel)), slice(*self.big[2]))

    def links(self):
        """Each small-side position's cells, and the big-side cells that it touches."""
        (top, bottom), (left, right), channels = self.small
        for i, j in np.ndindex(bottom - top, right - left):
            yield (top + i, left + j, slice(*channels)), self.touched(i, j)

    def layer(self, kind, source, source_buffer, target, target_buffer):
        return kind(
            source_buffer[2],
            target_buffer[2],
            self.kernel,
            self.stride,
            offset=self.offset,
            input_window=(source[2], *source[:2]),
            output_window=(target[2], *target[:2]),
            output_size=target_buffer[:2],
            activation="sigmoid",
            precision="float64",
        )


def only(window, values):
    kept = np.zeros_like(values)
    inside = tuple(slice(*pair) for pair in window)
    kept[inside] = values[inside]
    return kept


@pytest.mark.parametrize("seed", range(20))
def test_convolution_matches_plain_loops(seed):
    g = Geometry(draw := Draws(seed))
    layer = g.layer(L.SharedConv2d, g.big, g.big_buffer, g.small, g.small_buffer)
    x, upstream = draw.array(*g.big_buffer), draw.array(*g.small_buffer)
    w = layer.weight.numpy().transpose(1, 2, 0)
    y, dx, dw = np.zeros(g.small_buffer), np.zeros(g.big_buffer), np.zeros(w.shape)
    for cells, touched in g.links():
        y[cells] = 1 / (1 + np.exp(-(x[touched] * w).sum()))
        delta = (upstream[cells] * y[cells] * (1 - y[cells])).sum()
        dw += delta * x[touched]
        dx[touched] += delta * w
    for found, expected in zip(run(layer, x, upstream), (y, only(g.big, dx), dw)):
        close(found, expected)


@pytest.mark.parametrize("seed", range(20))
def test_deconvolution_matches_plain_loops(seed):
    g = Geometry(draw := Draws(seed))
    layer = g.layer(L.SharedDeconv2d, g.small, g.small_buffer, g.big, g.big_buffer)
    x, upstream = draw.array(*g.small_buffer), draw.array(*g.big_buffer)
    w = layer.weight.numpy().transpose(1, 2, 0)
    a, dx, dw = np.zeros(g.big_buffer), np.zeros(g.small_buffer), np.zeros(w.shape)
    for cells, touched in g.links():
        a[touched] += x[cells].sum() * w
    y = only(g.big, 1 / (1 + np.exp(-a)))
    delta = upstream * y * (1 - y)
    for cells, touched in g.links():
        dw += x[cells].sum() * delta[touched]
        dx[cells] = (delta[touched] * w).sum()
    for found, expected in zip(run(layer, x, upstream), (y, dx, dw)):
        close(found, expected)


def test_a_tied_pair_are_transposes_and_their_gradients_add_up():
    draw = Draws(0)
    down = L.SharedConv2d(2, 3, 3, 2, precision="float64")
    up = L.SharedDeconv2d(3, 2, 3, 2, weight=down.weight)
    big, upstream, small = draw.array(2, 2, 7, 9), draw.array(2, 2, 7, 9), draw.array(2, 3, 3, 4)
    close(np.vdot(down.predict(big), small), np.vdot(big, up.predict(small)))
    _, middle, of_up = values_and_gradients(up, down.predict(big), upstream)
    _, _, of_down = values_and_gradients(down, big, middle)
    (together,) = values_and_gradients(ml.Sequential([down, up]), big, upstream)[2].values()
    close(together, of_up["weight"] + of_down["weight"])


def test_any_layer_can_be_the_activation():
    plain, x = L.SharedConv2d(2, 3, 2), Draws(0).array(2, 2, 4, 4)
    fused = plain.replace(activation=L.LeakyReLU(0.25))
    a = plain.predict(x)
    np.testing.assert_allclose(fused.predict(x), np.maximum(a, a / 4), atol=1e-6)


def test_the_tied_autoencoder_example_finds_its_motif(capsys):
    runpy.run_path(Path(__file__).parents[3] / "examples/tied_autoencoder.py", run_name="__main__")
    printed = capsys.readouterr().out
    assert "still tied after saving: True" in printed
    assert float(printed.split()[-1]) > 0.99

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.ops.sequence.oracle import compare_layers, pick, seeds, sizes, twins


def train(layer, x):
    """The output, and the gradient of its sum."""
    with ml.Tape(training=True) as tape:
        x = tape.watch(ml.Tensor._wrap(x))
        y = layer(x)
        total = ops.sum(y)
    return y.numpy(), tape.gradients(total, [x])[x].numpy()


@pytest.mark.parametrize("p", [0.0, 0.25, 0.9])
def test_dropout_keeps_the_expected_share_and_mean(p):
    y, gradient = train(L.Dropout(p), np.ones((300, 300)))
    assert set(np.unique(y)) <= {0, 1 / (1 - p)}
    assert (y == 0).mean() == pytest.approx(p, abs=0.01)
    np.testing.assert_array_equal(gradient, y)


@pytest.mark.parametrize("kind", [L.Dropout, L.Dropout2d])
def test_dropping_everything_gives_zeros(kind):
    y, gradient = train(kind(1.0), np.full((2, 3, 2, 2), np.inf))
    assert not y.any() and not gradient.any()


def test_dropout2d_drops_whole_channels():
    y, gradient = train(L.Dropout2d(0.75), np.ones((50, 40, 2, 3)))
    assert (y == y[:, :, :1, :1]).all()
    assert (y == 4).mean() == pytest.approx(0.25, abs=0.03)
    np.testing.assert_array_equal(gradient, y)


def test_gaussian_noise_is_normal():
    y, gradient = train(L.GaussianNoise(0.5), np.ones((300, 300)))
    assert (y.mean(), y.std()) == pytest.approx((1, 0.5), abs=0.01)
    assert (np.abs(y - 1) > 1).mean() == pytest.approx(0.0455, abs=0.004)
    assert (gradient == 1).all()


@pytest.mark.parametrize("kind", [L.Dropout, L.Dropout2d, L.GaussianNoise])
def test_noise_follows_the_seed_and_the_step_but_not_the_layout(kind):
    x = np.ones((9, 8, 30, 31))
    ml.seed(1)
    first, second = (train(kind(), x)[0] for _ in range(2))
    assert (first != second).any()
    ml.seed(1)
    channels_last = np.ones((9, 30, 31, 8)).transpose(0, 3, 1, 2)
    np.testing.assert_array_equal(train(kind(), channels_last)[0], first)
    with ml.Tape():
        np.testing.assert_array_equal(kind()(x).numpy(), x)


@seeds(12)
def test_embedding_matches_pytorch(rng):
    rows, width = sizes(rng, 2, low=2, high=150)
    ids = np.asarray(rng.integers(rows, size=pick(rng, (), (0,), sizes(rng, 2), (90, 80))))
    compare_layers(*twins(rng, "Embedding", rows, width, pick(rng, None, 0, -2)), ids)


def test_the_padding_row_starts_at_zero():
    assert L.Embedding(3, 4, padding_idx=-1).weight.numpy().any(axis=1).tolist() == [1, 1, 0]


def test_many_repeated_ids_are_summed_in_float32():
    layer = L.Embedding(200, 3, precision="float16")
    with ml.Tape() as tape:
        total = ops.sum(layer(np.full(4096, 199, np.uint8)))
    assert tape.gradients(total, [layer.weight])[layer.weight].tolist()[199] == [4096] * 3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: L.Embedding(5, 2)([0, 5]), r"Embedding.*id.*0 to 4, found 5"),
        (lambda: L.Embedding(5, 2).predict([-1]), r"Embedding.*id.*0 to 4, found -1"),
        (lambda: L.Embedding(5, 2)([0.0]), r"Embedding.*integer, found float"),
        (lambda: L.Embedding(5, 2, 5), r"Embedding.*padding_idx from -5 to 4, found 5"),
        (lambda: L.Dropout(1.5), r"Dropout.*p.*at most 1.*1.5"),
        (lambda: L.Dropout2d()(np.ones((2, 3))), r"Dropout2d.*channels.*\(2, 3\)"),
        (lambda: L.GaussianNoise(-1), r"GaussianNoise.*std"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ml.MindLayersError, match=message):
        call()

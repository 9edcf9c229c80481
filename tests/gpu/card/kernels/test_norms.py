import numpy as np
import pytest

from mindlayers.compat.reference import channel_norms, norms
from tests.gpu.card.kernels.compare import check, on_host, run_override, scrambled, values

EPS = 1e-5


def affine(precision, width, present):
    return (
        (values(precision, width, seed=2), values(precision, width, seed=3))
        if present
        else (None, None)
    )


@pytest.mark.parametrize("shape", [(1, 3), (9, 33), (3, 1031), (300, 5)], ids=str)
@pytest.mark.parametrize("centred", [True, False])
def test_layer_norm(precision, shape, centred):
    x, (weight, bias) = values(precision, *shape, offset=1), affine(precision, shape[1], centred)
    _, mean, rstd = check(norms.layer_norm, precision, x, weight, bias, EPS, centred)
    gradient = values(precision, *shape, seed=1)
    check(norms.layer_norm_backward, precision, gradient, x, weight, mean, rstd, centred)


def test_layer_norm_of_huge_and_constant_rows():
    x = np.float32([[3e30, -1e30, 2e29, 0], [7, 7, 7, 7]])
    expected = on_host(norms.layer_norm, x, None, None, EPS, True)[0]
    found = run_override(norms.layer_norm, "float32", x, None, None, EPS, True)[0]
    np.testing.assert_allclose(found.get(), expected, atol=1e-6)


# Both ways of laying threads out, each with one slice and with several.
@pytest.mark.parametrize("shape", [(5, 35), (300, 3, 2), (2, 3, 5, 7), (3, 2, 53, 29)], ids=str)
@pytest.mark.parametrize("learns", [True, False])
def test_batch_norm(precision, shape, learns):
    x, (weight, bias) = values(precision, *shape, offset=2), affine(precision, shape[1], learns)
    _, mean, variance = check(channel_norms.batch_norm_training, precision, x, weight, bias, EPS)
    arguments = values(precision, *shape, seed=1), x, weight, mean, variance, EPS
    check(channel_norms.batch_norm_training_backward, precision, *arguments)
    check(channel_norms.batch_norm_inference, precision, x, mean, variance, weight, bias, EPS)


@pytest.mark.parametrize(
    "shape, groups", [((3, 6), 2), ((2, 6, 3, 5), 3), ((2, 3, 9), 3), ((2, 2, 4500), 1)], ids=str
)
@pytest.mark.parametrize("learns", [True, False])
def test_group_norm(precision, shape, groups, learns):
    x, (weight, bias) = values(precision, *shape, offset=2), affine(precision, shape[1], learns)
    _, mean, variance = check(channel_norms.group_norm, precision, x, weight, bias, groups, EPS)
    arguments = values(precision, *shape, seed=1), x, weight, mean, variance, EPS
    check(channel_norms.group_norm_backward, precision, *arguments)


def test_values_whose_squares_overflow_are_still_normalised():
    x, gradient = values("float32", 2, 4, 9, scale=1e30), values("float32", 2, 4, 9, seed=1)
    _, mean, variance = check(channel_norms.group_norm, "float32", x, None, None, 2, EPS)
    check(channel_norms.group_norm_backward, "float32", gradient, x, None, mean, variance, EPS)


def test_variance_is_accurate_beside_a_large_mean():
    x = scrambled(values("float32", 4, 2, 3000, offset=1e4))
    variance = run_override(channel_norms.batch_norm_training, "float32", x, None, None, EPS)[2]
    np.testing.assert_allclose(variance.get(), x.astype("f8").var((0, 2)), rtol=1e-4)

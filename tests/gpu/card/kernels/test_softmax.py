import numpy as np
import pytest

from mindlayers.compat.reference import attention, losses, softmax
from tests.gpu.card.kernels.compare import check, run_override, values

# One element, less and more than a warp, and a row that takes a whole block.
WIDTHS = [1, 5, 33, 1031]


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax(precision, name, width):
    y = check(getattr(softmax, name), precision, values(precision, 11, width, scale=3), -1)
    gradient = values(precision, 11, width, seed=1)
    y = y.astype(gradient.dtype)
    check(getattr(softmax, f"{name}_backward"), precision, gradient, y, -1)


def test_softmax_along_an_inner_axis():
    y = check(softmax.softmax, "float32", values("float32", 2, 5, 3, 4), 1)
    check(softmax.softmax_backward, "float32", values("float32", 2, 5, 3, 4), y.astype("f4"), 1)


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_of_extreme_values(name):
    rows = [[1e4, 0, -1e4], [-np.inf, 0, 1], [-np.inf] * 3, [np.nan, 0, 1], [np.inf, 0, 1]]
    check(getattr(softmax, name), "float32", np.float32(rows), 1)


def test_a_near_certainty_keeps_its_tiny_logarithm():
    logits, labels = np.float32([[0, -30], [5, 5]]), np.array([0, 0])
    expected = np.log1p([np.exp(-30), 1])
    logs = run_override(softmax.log_softmax, "float32", logits, 1)
    found = run_override(losses.cross_entropy, "float32", logits, labels, None, -100, 0.0)
    np.testing.assert_allclose([-logs.get()[:, 0], found.get()], [expected] * 2, rtol=1e-5)


@pytest.mark.parametrize("first_row", [None, 0, 2])
@pytest.mark.parametrize("kind", ["none", "boolean", "added"])
def test_masked_softmax(precision, kind, first_row):
    bias = values(precision, 2, 1, 5, 35, seed=1)
    shown = bias > 0
    shown[1, 0, 3] = False
    bias[~shown] = -np.inf
    mask = {"none": None, "boolean": shown, "added": bias}[kind]
    y = check(softmax.masked_softmax, precision, values(precision, 2, 3, 5, 35), mask, first_row)
    assert kind == "none" or not y[1, :, 3].any()


def test_masked_softmax_of_long_rows_with_a_key_mask():
    shown = values("float32", 2, 1, 1, 1031) > 0
    check(softmax.masked_softmax, "float32", values("float32", 2, 2, 2, 1031), shown, 1028)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries, keys", [(5, 7), (7, 5)])
def test_attention(precision, causal, queries, keys):
    query = values(precision, 2, queries, 3, 4).swapaxes(1, 2)
    key, value = values(precision, 2, 3, keys, 4), values(precision, 2, 3, keys, 6)
    mask, how = values(precision, 2, 1, queries, keys) > 0, attention.Attending(0.3, causal)
    # The weights are rounded to 16 bits on their way into a tensor core.
    tolerance = {"bfloat16": 5e-3}.get(precision)
    check(attention.attention, precision, query, key, value, mask, how, tolerance=tolerance)


@pytest.mark.parametrize("classes", WIDTHS)
@pytest.mark.parametrize("weighted, smoothing", [(False, 0.0), (True, 0.0), (True, 0.2)])
def test_cross_entropy(precision, classes, weighted, smoothing):
    logits = values(precision, 11, classes, scale=3)
    labels = np.random.default_rng(0).integers(classes, size=11)
    labels[[2, 10]] = -100
    weight = np.abs(values(precision, classes)) if weighted else None
    settings = logits, labels, weight, -100, smoothing
    check(losses.cross_entropy, precision, *settings)
    if classes > 1:  # with one, it is zero but for rounding
        check(losses.cross_entropy_backward, precision, values(precision, 11), *settings)


def test_cross_entropy_of_narrow_labels_and_hidden_classes():
    logits, labels = np.float32([[0, -np.inf, 2], [1e4, 0, -1e4]]), np.uint8([2, 1])
    check(losses.cross_entropy, "float32", logits, labels, None, 255, 0.0)
    check(
        losses.cross_entropy_backward, "float32", np.ones(2, "f4"), logits, labels, None, 255, 0.0
    )

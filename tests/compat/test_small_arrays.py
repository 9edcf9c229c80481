"""The short paths for small arrays keep the accuracy and the special values of the long ones."""

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (1, 1, 5), (5, 1, 1), (1, 5, 1), (1, 5, 4), (4, 5, 1)]
)
def test_zero_times_nan_is_nan_in_a_product(shape):
    rows, depth, columns = shape
    for left, right in (0, np.nan), (np.nan, 0):
        a, b = np.full((rows, depth), left, "f"), np.full((depth, columns), right, "f")
        assert np.isnan(ops.matmul(a, b).numpy()).all()


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint64"])
def test_labels_of_any_integer_type(dtype):
    logits, labels = np.random.default_rng(0).normal(size=(40, 10)), np.arange(40) % 10
    expected = np.log(np.exp(logits).sum(1)) - logits[np.arange(40), labels]
    found = ops.cross_entropy(logits, labels.astype(dtype), reduction="none")
    np.testing.assert_allclose(found.numpy(), expected, rtol=1e-12)


@pytest.mark.parametrize(
    "layer", [L.Sigmoid(), L.SiLU(), L.Softmax(), L.GELU(), L.LayerNorm(64)], ids=repr
)
def test_huge_values_give_no_warning_and_the_answer_of_float64(layer):
    x = (np.random.default_rng(0).normal(size=(32, 64)) * 1e25).astype(np.float32)
    model = ml.Sequential([layer, L.ReLU()])
    wide = ml.from_json(model.to_json())
    wide.set_precision("float64")
    expected = wide.predict(x.astype(np.float64))
    with ml.Tape() as tape:
        tape.watch(given := ml.Tensor(x))
        taped = model(given)
        loss = taped.sum()
    tape.gradients(loss, [given])
    for found in taped.numpy(), *(model(x).numpy() for _ in range(3)), model.predict(x):
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)

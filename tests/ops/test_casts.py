"""Casts from floats to integers saturate. tests/gpu runs this on the card too."""

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import ops

VALUES = [np.nan, np.inf, -np.inf, -1, -0.75, 2.5, 256, -256, 2.0**15, 2.0**31, 2.0**63, 2.0**64]


def exactly(value, dtype):
    limits = np.iinfo(dtype)
    return 0 if np.isnan(value) else int(min(max(float(value), int(limits.min)), int(limits.max)))


@pytest.mark.parametrize(
    "source, dtype",
    [
        ("float32", "uint8"),
        ("float32", "int64"),
        ("float16", "int16"),
        ("bfloat16", "int32"),
        ("float64", "uint64"),
    ],
)
def test_a_cast_to_integers_saturates(source, dtype):
    x = ops.astype(np.array(VALUES), source)
    expected = [exactly(value, dtype) for value in x.numpy()]
    model = ml.Graph(given := ml.Input(("n",)), ops.astype(ops.astype(given, source), dtype))
    assert ops.astype(x, dtype).numpy().tolist() == expected
    assert model.predict(np.array(VALUES)).tolist() == expected
    assert ops.astype(x[3], dtype).item() == expected[3]

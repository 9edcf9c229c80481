"""An exported cast from floats to integers saturates, as the model's own does."""

import numpy as np
import pytest

from mindlayers import ops
from tests.interop.onnx_export.running import Exported, graph_of
from tests.ops.test_casts import VALUES, exactly

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


@pytest.mark.parametrize("source", ["float16", "bfloat16", "float32", "float64"])
def test_a_cast_to_integers_saturates(source, tmp_path):
    def casts(x):
        return tuple(ops.astype(ops.astype(x, source), dtype) for dtype in INTEGERS)

    x = np.array([*VALUES, 2.0**31 - 1, 2.0**31 - 128, -(2.0**31), -(2.0**63), 2.0**32, 127.9])
    values = ops.astype(x, source).numpy()
    wanted = [np.array([exactly(value, dtype) for value in values], dtype) for dtype in INTEGERS]
    Exported(graph_of(casts, x), tmp_path).agrees(x, wanted=wanted)

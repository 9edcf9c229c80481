import numpy as np
import pytest

from mindlayers.compat.reference.reductions import sort_order
from tests.gpu.card.kernels.compare import check, values


@pytest.mark.parametrize(
    "shape, axis", [((2, 0), 1), ((3, 1), 1), ((5, 129, 2), 1), ((2, 2100), -1)], ids=str
)
def test_ties_keep_their_order_and_nan_comes_last(precision, shape, axis):
    x = values(precision, *shape, scale=4).round()
    x[x == 2], x[x == 3] = np.nan, np.inf
    check(sort_order, precision, x, axis)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64"])
def test_other_types(dtype):
    check(sort_order, "float32", np.array([3, -1, 0, 3, -128, 0]).astype(dtype), 0)

import numpy as np
import pytest

from mindlayers.compat.reference import convolution, linear, pooling, reductions
from mindlayers.compat.reference.windows import Window
from tests.gpu.card.kernels.compare import check, values


@pytest.mark.parametrize("axes", [(), (0,), (1, 2), (0, 1, 2)])
def test_sums(axes, precision):
    x = values(precision, 3, 5, 7)
    check(reductions.total, precision, x, axes)
    check(linear.sum_over, precision, x, axes)


def test_long_sums_do_not_drift():
    columns = np.full((100_000, 2), 0.1, np.float32)
    exact = {"tolerance": 2e-7}
    check(reductions.total, "float32", columns, (0,), **exact)
    check(linear.sum_over, "float32", columns, (0,), **exact)
    check(convolution.convolve_bias_gradient, "float32", columns[..., None], **exact)
    whole = Window((100_000,), (1,), (1,), ((0, 0),))
    check(pooling.avg_pool, "float32", columns.T[None], whole, True, None, **exact)

import math

import cupy
import numpy as np
import pytest

from mindlayers._backends import current_backend
from mindlayers._backends.cuda.overrides import sums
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


@pytest.mark.parametrize("axes", [(0,), (3,), (0, 2, 3), (1, 3), (0, 1, 2, 3)])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (1, 0, 2, 3), (3, 2, 1, 0)])
def test_long_sums_in_any_layout(axes, order, monkeypatch):
    monkeypatch.setattr(sums, "_MOST_TERMS_IN_ONE_PASS", 0)
    x = values("float32", 9, 3, 4, 11).transpose(order).copy().transpose(np.argsort(order))
    check(reductions.total, "float32", x, axes)
    check(linear.sum_over, "float32", x[:, :1], axes)


def test_a_few_long_sums_fill_the_card(monkeypatch):
    blocks = []
    monkeypatch.setattr(sums, "launch", lambda _, grid, *__, **___: blocks.append(grid.blocks))
    gradient = cupy.empty((64, 3, 256, 256), np.float32)
    sums.convolve_bias_gradient(current_backend().contexts["float32", False], gradient)
    assert math.prod(blocks[0]) >= 1000

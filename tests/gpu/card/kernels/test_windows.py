import numpy as np
import pytest

from mindlayers._backends import current_backend
from mindlayers.compat.reference import columns, convolution, pooling
from mindlayers.compat.reference.windows import Window
from tests.gpu.card.kernels.compare import TOLERANCES, check, on_card, on_host, scrambled, values

SETTINGS = {
    "1d": ((3, 2, 37), Window((4,), (3,), (2,), ((3, 1),))),
    "2d": ((2, 3, 11, 9), Window((3, 2), (2, 1), (1, 3), ((1, 2), (1, 0)))),
    "3d": ((1, 2, 5, 4, 7), Window((2, 3, 2), (1, 2, 3), (2, 1, 1), ((1, 0), (1, 1), (0, 1)))),
    "gaps": ((2, 1, 9, 9), Window((2, 2), (4, 3), (1, 1), ((0, 0), (0, 0)))),
    "pointwise": ((1, 3, 4, 5), Window((1, 1), (1, 1), (1, 1), ((0, 0), (0, 0)))),
    "global": ((2, 3, 7, 9), Window((7, 9), (7, 9), (1, 1), ((0, 0), (0, 0)))),
    "many taps": ((1, 2, 18, 17), Window((17, 16), (1, 1), (1, 1), ((0, 1), (1, 0)))),
}
CROPPING = ((2, 2, 9, 8), Window((3, 2), (2, 2), (1, 1), ((-2, 1), (1, -3))))
OVERHANGING = ((2, 2, 8, 6), Window((3, 3), (2, 2), (1, 1), ((1, 1), (0, 0)), ceil_mode=True))


def each(extra):
    return pytest.mark.parametrize(
        "shape, window", [*SETTINGS.values(), extra], ids=[*SETTINGS, "edge"]
    )


@each(CROPPING)
def test_im2col_and_col2im(precision, shape, window):
    x = values(precision, *shape)
    unrolled = check(columns.im2col, precision, x, window, tolerance=0)
    check(columns.col2im, precision, values(precision, *unrolled.shape), shape[2:], window)


@each(OVERHANGING)
def test_max_pool(precision, shape, window):
    x = values(precision, *shape, offset=-3).round()  # ties, and no value that padding would beat
    y = check(pooling.max_pool, precision, x, window, tolerance=0)
    winners = check(pooling.max_pool_winners, precision, x, y, window)
    gradient = values(precision, *y.shape)
    check(pooling.max_pool_backward, precision, gradient, winners, shape[2:], window)


@pytest.mark.parametrize("taps, pad", [(3, 1), (8, 0)])
def test_max_pool_of_special_values(taps, pad):
    x = np.float32([[[-np.inf, -np.inf, 1, np.nan, np.inf, np.nan, 2, np.inf]]])
    window = Window((taps,), (1,), (1,), ((pad, pad),))
    check(
        pooling.max_pool_winners,
        "float32",
        x,
        check(pooling.max_pool, "float32", x, window),
        window,
    )


@each(OVERHANGING)
@pytest.mark.parametrize("counting", [(True, None), (False, None), (True, 3)], ids=str)
def test_avg_pool(precision, shape, window, counting):
    y = check(pooling.avg_pool, precision, values(precision, *shape), window, *counting)
    gradient = values(precision, *y.shape)
    check(pooling.avg_pool_backward, precision, gradient, shape[2:], window, *counting)


def test_inputs_are_read_through_their_strides():
    shape, window = SETTINGS["2d"]
    x = scrambled(values("float32", *shape))
    check(columns.im2col, "float32", x, window)
    check(pooling.max_pool, "float32", x, window)
    check(pooling.avg_pool, "float32", x, window, False, None)


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("workspace", [1 << 20, 250])
def test_convolution_in_bounded_workspace(precision, groups, workspace, monkeypatch):
    window = SETTINGS["2d"][1]
    x, weight = values(precision, 3, 4, 11, 9), values(precision, 6, 4 // groups, 3, 2)
    gradient = values(precision, 3, 6, *window.output_size((11, 9)))
    k, unrolled = current_backend().contexts[precision, False], []
    im2col = k.overrides["im2col"]

    def recording(*arguments):
        unrolled.append(im2col(*arguments))
        return unrolled[-1]

    monkeypatch.setitem(k.overrides, "im2col", recording)
    monkeypatch.setattr(columns, "WORKSPACE", workspace)
    for kernel, *arguments in [
        (convolution.convolve, x, weight, values(precision, 6), window, groups),
        (convolution.convolve_input_gradient, gradient, weight, (11, 9), window, groups),
        (convolution.convolve_weight_gradient, gradient, x, window, groups),
    ]:
        expected, found = on_host(kernel, *arguments), kernel(k, *map(on_card, arguments))
        allowed = TOLERANCES[precision] * np.abs(expected).max()
        np.testing.assert_allclose(found.get(), expected, rtol=0, atol=allowed)
    assert max(piece.size for piece in unrolled) <= workspace

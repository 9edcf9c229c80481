import itertools
from typing import get_args

import numpy as np
import pytest

from mindlayers.compat.reference.padding import PadMode, pad, pad_backward
from tests.gpu.card.kernels.compare import check, run_override, scrambled, values

MODES = get_args(PadMode)


def both_ways(precision, x, pads, mode):
    y = check(pad, precision, x, pads, mode, 0.5, tolerance=0)
    check(pad_backward, precision, values(precision, *y.shape, seed=1), pads, mode)


@pytest.mark.parametrize("mode", MODES)
def test_images(precision, mode):
    x = values(precision, 2, 3, 5, 7)
    both_ways(precision, x, ((0, 0), (0, 0), (2, 13), (-1, 9)), mode)


@pytest.mark.parametrize("mode", MODES)
def test_every_small_pad_and_crop(mode):
    for length, before, after in itertools.product((1, 2, 3), (-4, -1, 0, 1, 7), (-4, -1, 0, 2, 8)):
        if length + before + after > 0:
            both_ways("float32", values("float32", length), ((before, after),), mode)


def test_strided_input_and_gradient():
    x, pads = scrambled(values("float32", 2, 3, 4, 5)), ((0, 0), (0, 0), (1, 2), (3, 0))
    y = check(pad, "float32", x, pads, "mirror", 0.0)
    check(pad_backward, "float32", scrambled(values("float32", *y.shape)), pads, "mirror")


@pytest.mark.parametrize("dtype, fill", [("bool", 1), ("int16", -3), ("int64", 2**53 + 1)])
def test_other_types_are_moved_exactly(dtype, fill):
    x = np.arange(5).astype(dtype)
    y = run_override(pad, "float32", x, ((2, 1),), "constant", fill)
    np.testing.assert_array_equal(y.get(), np.pad(x, (2, 1), constant_values=fill), strict=True)

import numpy as np

from mindlayers import ops
from tests.cases import floats, integers, op_case

A, B = integers(256, 2, 3, 4).astype(np.uint8), (integers(128, 4, 5) - 64).astype(np.int8)
ZEROS, SCALES = (integers(9, 5) - 4).astype(np.int8), floats(5, low=0.001, high=0.01)
CODES = integers(256, 5, 2, 8).astype(np.uint8)
BLOCK_SCALES = floats(5, 2, low=0.01, high=0.1)
BLOCK_ZEROS = integers(16, 5, 2).astype(np.uint8)
FILTERS = (integers(128, 5, 3, 2) - 64).astype(np.int8)
ZERO = np.array(7, np.uint8)


def dynamic_quantize(x):
    codes, scale, zero = ops.dynamic_quantize(x)
    return codes, ops.full_like(x, scale), zero


CASES = [
    op_case(
        "dynamic_quantize",
        dynamic_quantize,
        np.float32([[-1, 0.5, 2], [14.9375, 0, 3.25]]),
        gradients=False,
    ),
    op_case("integer_matmul", lambda a: ops.integer_matmul(a, B, ZERO, ZEROS), A, gradients=False),
    op_case(
        "integer_conv",
        lambda x: (
            ops.integer_conv(x, FILTERS, ZERO, ZEROS, stride=2, padding=1),
            ops.integer_conv(x, FILTERS[:3, :1], ZERO, groups=3),
        ),
        A,
        gradients=False,
    ),
    op_case(
        "quantized_matmul",
        lambda a, bias: ops.quantized_matmul(a, B, ZERO, ZEROS, 0.03125, SCALES, bias),
        A,
        floats(5),
    ),
    op_case(
        "block_linear",
        lambda x: ops.block_linear(x[:, :27], CODES, BLOCK_SCALES, BLOCK_ZEROS),
        floats(3, 27),
    ),
]

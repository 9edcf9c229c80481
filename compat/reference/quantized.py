"""Products of quantised matrices, and the rounding of floats to the integers that they take."""

import math

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, exact_kernel, kernel
from mindlayers.compat.reference.convolution import convolve
from mindlayers.compat.reference.linear import matmul
from mindlayers.compat.reference.windows import Window


@kernel
def dynamic_quantize(k: Context, x: Array) -> tuple[Array, Array, Array]:
    """`x` as uint8, with the float32 scale and the uint8 zero point that span its range and 0."""
    xp, x = k.xp, x.astype(np.float32, copy=False)
    zero = xp.zeros((), np.float32)
    low, high = (xp.minimum(x.min(), zero), xp.maximum(x.max(), zero)) if x.size else (zero, zero)
    scale = xp.where(low == high, zero + 1, (high - low) / (zero + 255)).astype(np.float32)
    zero_point = xp.rint(xp.clip(-low / scale, 0, 255))
    whole = xp.clip(xp.rint(x / scale) + zero_point, 0, 255)
    return whole.astype(np.uint8), scale, zero_point.astype(np.uint8)


def _centred(x: Array, zero: Array | None) -> Array:
    wide = x.astype(np.float64)
    if zero is not None:
        wide -= zero
    return wide


@exact_kernel
def integer_matmul(
    k: Context, a: Array, b: Array, a_zero: Array | None, b_zero: Array | None
) -> Array:
    """`(a - a_zero) @ (b - b_zero)` as int32, for int8 or uint8 arrays of two or more axes.

    float64 holds every such sum exactly, and has the fast product that integers lack in NumPy.
    """
    sums = matmul(k, _centred(a, a_zero), _centred(b, b_zero))
    return sums.astype(np.int64).astype(np.int32)


@kernel
def quantized_matmul(
    k: Context,
    a: Array,
    b: Array,
    a_zero: Array | None,
    b_zero: Array | None,
    a_scale: Array,
    b_scale: Array,
    bias: Array | None,
) -> Array:
    """The integer product of two matrices, times both scales and plus a bias."""
    y = integer_matmul(k, a, b, a_zero, b_zero).astype(np.float32)
    y *= a_scale * b_scale
    return y if bias is None else y + bias


def unpack_bits(k: Context, packed: Array, bits: int) -> Array:
    """The numbers of `bits` bits in each byte along the last axis, the lowest bits first."""
    shifts = k.xp.arange(0, 8, bits, dtype=np.uint8)
    codes = (packed[..., None] >> shifts) & np.uint8(2**bits - 1)
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * (8 // bits))


def dequantize_blocks(
    k: Context, codes: Array, scales: Array, zeros: Array | None, bits: int, width: int
) -> Array:
    """The float32 matrix `(out, width)` that the blocks of `block_linear` stand for."""
    weight = unpack_bits(k, codes, bits).astype(np.float32)
    weight -= 2 ** (bits - 1) if zeros is None else zeros[..., None]
    weight *= scales[..., None]
    return weight.reshape(len(weight), weight.shape[1] * weight.shape[2])[:, :width]


_VALUES_AT_ONCE = 1 << 20


@kernel
def block_linear(
    k: Context, x: Array, codes: Array, scales: Array, zeros: Array | None, bits: int
) -> Array:
    """`x @ weight.T` for a matrix `x`, where each block of a weight's row has its own scale.

    `codes` is uint8 `(out, blocks, bytes)`, and `scales` and `zeros` are `(out, blocks)`. Only a
    few rows of the weight are floats at any time.
    """
    y = k.xp.empty((len(x), len(codes)), x.dtype)
    step = max(_VALUES_AT_ONCE // max(x.shape[1], 1), 1)
    for start in range(0, len(codes), step):
        rows = slice(start, start + step)
        own_zeros = None if zeros is None else zeros[rows]
        weight = dequantize_blocks(k, codes[rows], scales[rows], own_zeros, bits, x.shape[1])
        y[:, rows] = matmul(k, x, weight.astype(x.dtype, copy=False).T)
    return y


@exact_kernel
def integer_convolve(
    k: Context,
    x: Array,
    weight: Array,
    x_zero: Array | None,
    weight_zero: Array | None,
    window: Window,
    groups: int,
) -> Array:
    """The convolution of `x - x_zero` with `weight - weight_zero`, as int32.

    `x_zero` is one value, and `weight_zero` one or one for each output channel.
    """
    if groups > 1:  # each product would be too small to gain from integers
        per_filter = None if weight_zero is None else weight_zero.reshape(-1, *(1,) * (x.ndim - 1))
        sums = convolve(k, _centred(x, x_zero), _centred(weight, per_filter), None, window, groups)
        return k.xp.rint(sums).astype(np.int64).astype(np.int32)
    size, taps = window.output_size(x.shape[2:]), math.prod(window.kernel)
    patches = k.xp.zeros((len(x), *size, x.shape[1], taps), x.dtype)
    if x_zero is not None:
        patches[...] = x_zero  # the padding stands for 0
    channels_first = k.xp.moveaxis(patches, -2, 1)
    for tap, (outputs, inputs) in enumerate(window.taps(x.shape[2:])):
        channels_first[..., tap][outputs] = x[inputs]
    rows, filters = patches.reshape(-1, x.shape[1] * taps), weight.reshape(len(weight), -1)
    sums = integer_matmul(k, rows, filters.T, x_zero, weight_zero)
    return k.xp.moveaxis(sums.reshape(len(x), *size, len(weight)), -1, 1)

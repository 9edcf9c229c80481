"""Matrix products, sums, and the rows of tables."""

import math
from typing import Any

import numpy as np

from mindlayers._backends.native.kernels.registry import replaces
from mindlayers._backends.native.machine import FLOAT32, Machine, need, need_floats
from mindlayers._compact import Compact
from mindlayers._dtypes import Array
from mindlayers._ir.shapes import broadcast
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.reference import convolution, embedding, linear, quantized, reductions

NO_LIMITS = -math.inf, math.inf  # of the clamp that ends a product
_LEAST_BLOCK = 16  # codes, so that a vector never spans two blocks


@replaces(linear.matmul)
def matmul(m: Machine, k: Context, a: Array, b: Array, bias: Array | None = None) -> Array:
    need_floats(a, b, bias)
    stack = a.shape[:-2] if b.ndim == 2 else broadcast(a.shape[:-2], b.shape[:-2])
    y = m.empty((*stack, a.shape[-2], b.shape[-1]))
    m.run("matmul", (y, a, b, bias, None, m.store_of(b)), (0,), NO_LIMITS)
    return y


@replaces(linear.linear)
def dense(m: Machine, k: Context, x: Array, weight: Array | Compact, bias: Array | None) -> Array:
    if not isinstance(weight, Compact):
        return matmul(m, k, x, weight.T, bias)
    x, bias = widen(x), widen(bias)
    need_floats(x, bias)
    y = m.empty((x.shape[0], len(weight)))
    m.run("matmul", (y, x, weight.values.T, bias, None, None, weight.scales), (0,), NO_LIMITS)
    return y


@replaces(linear.linear_backward)
def linear_backward(m: Machine, k: Context, grad: Array, x: Array, weight: Array) -> list[Array]:
    grad, x, weight = widen(grad), widen(x), widen(weight)
    return [matmul(m, k, grad, weight), matmul(m, k, grad.T, x)]


@replaces(quantized.block_linear)
def block_linear(
    m: Machine, k: Context, x: Array, codes: Array, scales: Array, zeros: Array | None, bits: int
) -> Array:
    need_floats(x, scales)
    block = codes.shape[2] * 8 // bits
    need(block >= _LEAST_BLOCK and block.bit_count() == 1)
    y = m.empty((x.shape[0], codes.shape[0]))
    zeros = None if zeros is None else zeros.astype(FLOAT32, copy=False)
    m.run("matmul", (y, x, codes, None, None, None, scales, zeros), (bits,), NO_LIMITS)
    return y


@replaces(quantized.dynamic_quantize)
def dynamic_quantize(m: Machine, k: Context, x: Array) -> tuple[Array, Array, Array]:
    need_floats(x)
    results = m.empty(x.shape, np.uint8), m.empty(()), m.empty((), np.uint8)
    m.run("quantize", (*results, x))
    return results


def _integer_product(m: Machine, dtype: Any, a: Array, b: Array, *operands: Any) -> Array:
    a_zero, b_zero, a_scale, b_scale, bias = operands
    need(
        b.ndim == 2 and (a_zero is None or not a_zero.ndim) and (b_zero is None or b_zero.ndim < 2)
    )
    y = m.empty((*a.shape[:-1], b.shape[1]), dtype)
    arrays = y, a, b, bias, None, m.store_of(b), a_scale, b_scale, a_zero, b_zero
    m.run("integer_matmul", arrays, (), NO_LIMITS)
    return y


@replaces(quantized.integer_matmul)
def integer_matmul(m: Machine, k: Context, a: Array, b: Array, *zeros: Array | None) -> Array:
    return _integer_product(m, np.int32, a, b, *zeros, None, None, None)


@replaces(quantized.quantized_matmul)
def quantized_matmul(m: Machine, k: Context, a: Array, b: Array, *operands: Any) -> Array:
    need_floats(*operands[2:])
    return _integer_product(m, FLOAT32, a, b, *operands)


@replaces(reductions.total)
def total(m: Machine, k: Context, x: Array, axes: tuple[int, ...], divisor: Any = 1) -> Array:
    need_floats(x)
    y = m.empty(_kept(x, axes))
    m.run("sum", (y, x), (), (divisor,))
    return y


@replaces(linear.sum_over)
def sum_over(m: Machine, k: Context, x: Array, axes: tuple[int, ...], divisor: Any = 1) -> Array:
    need_floats(x)
    y = m.empty([size for axis, size in enumerate(x.shape) if axis not in axes])
    m.run("sum", (y.reshape(_kept(x, axes)), x), (), (divisor,))
    return y


def _kept(x: Array, axes: tuple[int, ...]) -> list[Any]:
    return [1 if axis in axes else size for axis, size in enumerate(x.shape)]


@replaces(convolution.convolve_bias_gradient)
def convolve_bias_gradient(m: Machine, k: Context, gradient: Array) -> Array:
    return sum_over(m, k, gradient, (0, *range(2, gradient.ndim)))


def _rows(m: Machine, table: Array, ids: Array, scales: Array | None) -> Array:
    need(table.ndim == 2 and ids.dtype.kind in "iu")
    rows = m.empty((*ids.shape, table.shape[1]))
    m.run("take_rows", (rows, table, ids, scales))
    return rows


@replaces(embedding.take_rows)
def take_rows(m: Machine, k: Context, table: Array, ids: Array) -> Array:
    need_floats(table)
    return _rows(m, table, ids, None)


@replaces(embedding.take_compact_rows)
def take_compact_rows(m: Machine, k: Context, table: Compact, ids: Array) -> Array:
    return _rows(m, table.values, ids, table.scales)


@replaces(embedding.scatter_add_rows)
def scatter_add_rows(m: Machine, k: Context, rows: Array, ids: Array, count: int) -> Array:
    need_floats(rows)
    table = m.empty((count, rows.shape[1]))
    m.run("scatter_add_rows", (table, rows, ids))
    return table

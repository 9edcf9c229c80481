"""Matrix products straight from cuBLAS.

CuPy's own `@` widens batches of float16, copies transposed batches, and leaves TF32 to an
environment variable. Here operands are read where they lie, and the compute type is explicit.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import cupy
import numpy as np

from mindlayers._backends.cuda import cublas, proofs
from mindlayers._backends.cuda.bfloat16 import is_bfloat16
from mindlayers._backends.cuda.launch import accumulator, steps
from mindlayers._backends.cuda.memory import with_room
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context

# cublasComputeType_t. All sum in float32 or better. The FAST ones let tensor cores round
# float32 operands, which loses nothing where those hold 16-bit values.
FLOAT32, FLOAT64, FAST_FLOAT16, FAST_BFLOAT16, FAST_TF32 = 68, 70, 74, 75, 77

_DATA_TYPES = {"f": 0, "d": 1, "e": 2, "E": 14}  # cudaDataType, by NumPy's code; "E" is bfloat16
_DEFAULT_ALGORITHM = -1
_LARGEST_SIZE = 2**31 - 1


class _Operand(NamedTuple):
    array: Array
    transposed: bool
    leading: int
    batch_step: int


def multiply(k: Context, a: Array, b: Array, float32_compute: int, scale: float = 1.0) -> Array:
    """`scale * a @ b` in float32 or float64, or `NotImplemented` for what cuBLAS cannot take."""
    if not {a.dtype.char, b.dtype.char} <= _DATA_TYPES.keys() or min(a.ndim, b.ndim) < 2:
        return NotImplemented
    dtype = _common_type(a.dtype, b.dtype, float32_compute)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if a.ndim + b.ndim > 4 else ()
    shape = (*batch, a.shape[-2], b.shape[-1])
    if a.shape[-1] != b.shape[-2] or max(math.prod(shape[:-1]), *b.shape[-2:]) > _LARGEST_SIZE:
        return NotImplemented
    if not a.size or not b.size:
        return cupy.zeros(shape, accumulator(dtype))
    compute = {2: FLOAT32, 4: float32_compute, 8: FLOAT64}[dtype.itemsize]
    proofs.require(proofs.Variant("gemm", (("T", dtype), ("compute", compute)), _described_route))
    if batch and b.ndim == 2:  # one large product beats a batch of small ones
        a, batch = a.reshape(-1, a.shape[-1]), ()
    left = _operand(a.astype(dtype, copy=False), batch)
    right = _operand(b.astype(dtype, copy=False), batch)
    result = cupy.empty(shape, accumulator(dtype))
    with_room(_gemm, left, right, result, math.prod(batch), compute, scale)
    return result


def _common_type(a: np.dtype[Any], b: np.dtype[Any], float32_compute: int) -> np.dtype[Any]:
    """The type for both operands. It is bfloat16 if tensor cores would round to that anyway."""
    if not (is_bfloat16(a) or is_bfloat16(b)):
        return np.promote_types(a, b)
    if float32_compute == FAST_BFLOAT16 and max(a.itemsize, b.itemsize) <= 4:
        return a if is_bfloat16(a) else b
    return np.promote_types(accumulator(a), accumulator(b))


def _described_route(variant: proofs.Variant) -> str:
    try:
        return f"{variant.constants} in cuBLAS {with_room(cublas.version)}"
    except (OSError, AttributeError, RuntimeError):  # its trial fails too, and says why
        return f"{variant.constants} without cuBLAS"


def _operand(array: Array, batch: tuple[int, ...]) -> _Operand:
    if array.shape[:-2] != batch:
        array = cupy.broadcast_to(array, (*batch, *array.shape[-2:]))
    operand = _in_place(array) or _in_place(_packed_like(array))
    assert operand is not None
    return operand


def _packed_like(array: Array) -> Array:
    """Make a contiguous copy. A transposed matrix stays transposed, which is quicker to copy."""
    if array.strides[-2] == array.itemsize:
        return array.swapaxes(-1, -2).copy(order="C").swapaxes(-1, -2)
    return array.copy(order="C")


def _in_place(array: Array) -> _Operand | None:
    """Describe the matrices so that cuBLAS reads them without a copy, or give None if it cannot."""
    *batch, rows, columns = array.shape
    *batch_steps, row_step, column_step = steps(array)
    axes = [(size, step) for size, step in zip(batch, batch_steps) if size > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in pairwise(axes)):
        return None
    batch_step = axes[-1][1] if axes else 0
    layouts = (rows, row_step, columns, column_step), (columns, column_step, rows, row_step)
    for transposed, (lines, line_step, length, step) in enumerate(layouts):
        leading = line_step if lines > 1 else length
        if (step == 1 or length == 1) and length <= leading <= _LARGEST_SIZE and batch_step >= 0:
            return _Operand(array, bool(transposed), leading, batch_step)
    return None


def _gemm(
    left: _Operand, right: _Operand, result: Array, batch: int, compute: int, scale: float
) -> None:
    (rows, depth), columns = left.array.shape[-2:], result.shape[-1]
    factors = np.array([scale, 0], result.dtype)  # of the product, and of what the result held
    alpha = factors.ctypes.data
    beta = alpha + factors.itemsize
    # cuBLAS is column-major, so it is asked for the transposed product, right by left.
    first, second = (_described(operand.array, operand.leading) for operand in (right, left))
    third = _described(result, columns)
    head = int(right.transposed), int(left.transposed), columns, rows, depth, alpha
    if batch == 1:
        cublas.queue(
            "cublasGemmEx", *head, *first, *second, beta, *third, compute, _DEFAULT_ALGORITHM
        )
        return
    operands = *first, right.batch_step, *second, left.batch_step, beta, *third, rows * columns
    cublas.queue("cublasGemmStridedBatchedEx", *head, *operands, batch, compute, _DEFAULT_ALGORITHM)


def _described(array: Array, leading: int) -> tuple[Any, ...]:
    return array.data.ptr, _DATA_TYPES[array.dtype.char], leading

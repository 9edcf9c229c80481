"""cuBLAS's matrix products, done by NumPy. Arguments that cuBLAS refuses are refused here."""

import ctypes
import functools
import sys
import types

import numpy as np
from cuda import pathfinder

from tests.gpu.cupy_on_cpu import card, compiler, graphs

FLOAT32, FLOAT64, FLOAT16, COMPLEX64, COMPLEX128, BFLOAT16 = 0, 1, 2, 4, 5, 14
TYPE_NAMES = {
    FLOAT32: "float32",
    FLOAT64: "float64",
    FLOAT16: "float16",
    COMPLEX64: "complex64",
    COMPLEX128: "complex128",
    BFLOAT16: "bfloat16",
}
COMPUTE_TYPES = {
    68: "32F",
    69: "32F_PEDANTIC",
    74: "32F_FAST_16F",
    75: "32F_FAST_16BF",
    77: "32F_FAST_TF32",
    70: "64F",
    71: "64F_PEDANTIC",
}
_DROPPED_BITS = {"32F_FAST_TF32": 13, "32F_FAST_16BF": 16}


def install():
    import cupy_backends.cuda.libs

    module = types.ModuleType("cupy_backends.cuda.libs.cublas")
    vars(module).update(
        {f"CUBLAS_COMPUTE_{name}": code for code, name in COMPUTE_TYPES.items()},
        CUBLAS_OP_N=0,
        CUBLAS_OP_T=1,
        CUBLAS_OP_C=2,
        CUBLAS_GEMM_DEFAULT=-1,
        CUBLAS_GEMM_DEFAULT_TENSOR_OP=99,
        create=lambda: 1,
        destroy=lambda handle: None,
        gemmEx=_outside_capture(_single),
        gemmStridedBatchedEx=_outside_capture(_strided),
        sgemmBatched=_by_pointers(FLOAT32),
        dgemmBatched=_by_pointers(FLOAT64),
        cgemmBatched=_by_pointers(COMPLEX64),
        zgemmBatched=_by_pointers(COMPLEX128),
    )
    sys.modules[module.__name__] = cupy_backends.cuda.libs.cublas = module
    find = pathfinder.load_nvidia_dynamic_lib
    pathfinder.load_nvidia_dynamic_lib = lambda name: _library() if name == "cublas" else find(name)


def _outside_capture(function):
    """CuPy's own wrappers refuse to run while the current stream is captured."""

    def run(*arguments):
        if sys.modules["cupy"].cuda.get_current_stream().is_capturing():
            raise NotImplementedError("calling cuBLAS API during stream capture is unsupported")
        function(*arguments)

    return run


@functools.cache
def _library():
    """A real shared library, so that its callers have to pass what cuBLAS's header declares."""
    path = compiler.library("cublas.cpp")
    ctypes.c_void_p.in_dll(ctypes.CDLL(path), "emu_product").value = ctypes.cast(
        _product, ctypes.c_void_p
    ).value
    return types.SimpleNamespace(abs_path=path)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_ssize_t, ctypes.c_bool, ctypes.POINTER(ctypes.c_longlong))
def _product(stream, has_workspace, given):
    arguments = given[:22]
    try:
        if not graphs.is_capturing(stream):
            _strided(*arguments)
            return 0
        if not has_workspace:  # cuBLAS would have to allocate
            graphs.spoil(stream)
        # The factors are read now, as they lie in the host's memory.
        size = 8 if COMPUTE_TYPES[arguments[-1]].startswith("64F") else 4
        factors = [ctypes.create_string_buffer(ctypes.string_at(given[n], size)) for n in (6, 15)]
        arguments[6], arguments[15] = map(ctypes.addressof, factors)
        graphs.record(stream, lambda _: _strided(*arguments, counts=False), factors)
    except RuntimeError as error:
        return 7 if "INVALID_VALUE" in str(error) else 15
    return 0


def _view(pointer, code, shape, steps):
    dtype = np.dtype(TYPE_NAMES[code])
    size = (1 + sum((length - 1) * step for length, step in zip(shape, steps))) * dtype.itemsize
    if size <= 0 or 0 in shape:
        return np.zeros(shape, dtype)
    memory = (ctypes.c_char * size).from_address(pointer)
    return np.ndarray(shape, dtype, memory, 0, [step * dtype.itemsize for step in steps])


def _matrices(operand, transposed, batch, rows, columns):
    """A batch of column-major matrices, from (pointer, type, leading dimension, batch stride)."""
    pointer, code, leading, stride = operand
    if leading < max(1, columns if transposed else rows):
        raise RuntimeError("CUBLAS_STATUS_INVALID_VALUE: a leading dimension is too small")
    steps = (stride, leading, 1) if transposed else (stride, 1, leading)
    view = _view(pointer, code, (batch, rows, columns), steps)
    return view.conj() if transposed == 2 else view


def _multiply(transposes, sizes, alpha, a, b, beta, c, batch, compute):
    m, n, k = sizes
    widened = a[1] in (FLOAT16, BFLOAT16) and c[1] == FLOAT32
    if a[1] != b[1] or not (c[1] == a[1] or widened):
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED: this mix of types")
    double = a[1] in (FLOAT64, COMPLEX128)
    if double != compute.startswith("64F") or ("FAST" in compute and a[1] != FLOAT32):
        raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED: this compute type")
    wide = FLOAT32 if a[1] in (FLOAT16, BFLOAT16) else a[1]
    left = _matrices(a, transposes[0], batch, m, k).astype(TYPE_NAMES[wide])
    right = _matrices(b, transposes[1], batch, k, n).astype(TYPE_NAMES[wide])
    if "FAST" in compute:
        left, right = _rounded(left, compute), _rounded(right, compute)
    result = _matrices(c, 0, batch, m, n)
    alpha, beta = (_view(pointer, wide, (), ())[()] for pointer in (alpha, beta))
    with np.errstate(all="ignore"):
        result[...] = alpha * (left @ right) + (beta * result.astype(left.dtype) if beta else 0)


def _rounded(values, compute):
    """What a tensor core sees of float32 operands."""
    if compute == "32F_FAST_16F":
        with np.errstate(over="ignore"):
            return values.astype(np.float16).astype(np.float32)
    dropped = _DROPPED_BITS[compute]
    bits = (values.view(np.uint32) + np.uint32(1 << dropped - 1)) >> dropped << dropped
    return np.where(np.isnan(values), values, bits.view(np.float32))


def _count(code, compute):
    card.counts["products"] += 1
    card.products[TYPE_NAMES[code], compute] += 1


def _plain_compute_type(code):
    return "64F" if code in (FLOAT64, COMPLEX128) else "32F"


def _strided(handle, transpose_a, transpose_b, m, n, k, alpha, *rest, counts=True):
    a, b, beta, c, batch, compute = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13], rest[14]
    compute = COMPUTE_TYPES.get(compute) or _plain_compute_type(compute)  # or a data type
    if counts:
        _count(a[1], compute)
    _multiply((transpose_a, transpose_b), (m, n, k), alpha, a, b, beta, c, batch, compute)


def _single(*given):
    _strided(*given[:10], 0, *given[10:13], 0, *given[13:17], 0, 1, *given[17:])


def _by_pointers(code):
    def multiply(handle, transpose_a, transpose_b, m, n, k, alpha, *rest):
        a, lda, b, ldb, beta, c, ldc, batch = rest
        compute = _plain_compute_type(code)
        _count(code, compute)
        for x, y, z in zip(*((ctypes.c_size_t * batch).from_address(p) for p in (a, b, c))):
            left, right, result = (x, code, lda, 0), (y, code, ldb, 0), (z, code, ldc, 0)
            transposes = (transpose_a, transpose_b)
            _multiply(transposes, (m, n, k), alpha, left, right, beta, result, 1, compute)

    return _outside_capture(multiply)

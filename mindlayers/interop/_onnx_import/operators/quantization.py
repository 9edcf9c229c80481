"""Quantised models. Stored integers stay integers, and their products are exact."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers import ops
from mindlayers._core.cast import cast
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import INTEGERS
from mindlayers._ir.shapes import checked_axis
from mindlayers.interop._onnx_import.applying import applied
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.model import DTYPES, Known, Unsupported, dtype_named
from mindlayers.interop._onnx_import.operators.axes import lined_up
from mindlayers.interop._onnx_import.operators.convolution import AUTO_PAD, window
from mindlayers.interop._onnx_metadata import ROLE
from mindlayers.ops._axes import along

# No file can name this, as the standard has no such operator.
SCALED_PRODUCT = "<scaled product>"
DEQUANTIZED_BY = "dequantised by"  # among the forms of a weight, the call that made it
_TYPES = {"output_dtype": (0, *DTYPES), "precision": (0, *DTYPES)}


def setting(call: Call, position: int, axis: int | None = None, like: Tensor | None = None) -> Any:
    """A scale or a zero point, lined up with the tensor that it is for. It is never trained."""
    if not call.has(position):
        return 0
    values = call.as_tensor(call.input(position), trainable=False)
    if values.ndim == 0 or like is None or axis is None or values.shape == (1,):
        return ops.reshape(values, ()) if values.shape == (1,) else values
    if call["block_size"]:
        length = like.shape[checked_axis(axis, like.shape)]
        return ops.repeat(values, call["block_size"], axis)[along(axis, slice(length))]
    return lined_up(values, axis, like.ndim) if values.ndim == 1 else values


def _centred(x: Tensor, zero: Any, dtype: str) -> Tensor:
    wide = ops.astype(x, dtype)
    return wide - ops.astype(zero, dtype) if isinstance(zero, Tensor) else wide


def quantized(real: Tensor, zero: Any, dtype: str) -> Tensor:
    if dtype not in INTEGERS:
        raise Unsupported(f"quantising to {dtype} is not supported")
    limits = np.iinfo(dtype)
    whole = ops.round(real if real.dtype == "float64" else cast(real, "float32")) + zero
    return cast(ops.clip(whole, limits.min, limits.max), dtype)


@operator("QuantizeLinear", allowed=_TYPES)
def _quantize(call: Call) -> Any:
    x, axis = call.tensor(), call["axis"]
    dtype = call.input(2).dtype if call.has(2) else DTYPES.get(call["output_dtype"], "uint8")
    precision = DTYPES.get(call["precision"], call.input(1).dtype)
    real = cast(x, precision) / cast(setting(call, 1, axis, x), precision)
    return quantized(real, setting(call, 2, axis, x), dtype)


@operator("DequantizeLinear", allowed=_TYPES, keeps_weight=True, reads_4_bits=True)
def _dequantize(call: Call) -> Any:
    x, axis = stored(call, call.input(0)), call["axis"]
    y = _centred(x, setting(call, 2, axis, x), "float32") * setting(call, 1, axis, x)
    y = cast(y, dtype_named(call["output_dtype"]) if call["output_dtype"] else call.input(1).dtype)
    if call.folding and call.node.notes.get(ROLE) == "weight":
        weight = Known(y._data, y.dtype, call.input(0).name.removesuffix("_quantized"), True)
        weight.scales = call.input(1).array
        weight.forms[DEQUANTIZED_BY] = replace(call, folding=False)
        return weight
    return y


def pack_bits(values: NDArray[Any], bits: int) -> NDArray[Any]:
    """Numbers of `bits` bits packed into bytes along the last axis, the lowest bits first."""
    grouped = values.astype(np.uint8).reshape(*values.shape[:-1], -1, 8 // bits)
    packed: NDArray[Any] = np.bitwise_or.reduce(
        grouped << np.arange(0, 8, bits, dtype=np.uint8), -1
    )
    return packed


def dequantized(call: Call, codes: Any, scale: int, zero: int) -> Any:
    """`codes` as floats, by the scale and the zero point at these positions among the inputs."""
    return applied(call, "DequantizeLinear", codes, call.input(scale), call.input(zero))


@operator("DynamicQuantizeLinear")
def _quantize_by_range(call: Call) -> Any:
    return ops.dynamic_quantize(call.tensor())


def stored(call: Call, value: Any) -> Tensor:
    """Stored integers become a parameter that never trains, so that they keep their name."""
    if isinstance(value, Known) and not call.folding:
        return call.workspace.parts.parameter(value)
    return call.as_tensor(value)


def transposed_once(matrix: Known) -> Known:
    """Stored integers as `(in, out)`. Every caller gets the same object, so it is saved once."""
    turned: Known = matrix.forms.setdefault("transposed", matrix.like(matrix.array.T))
    return turned


def zero_point(
    call: Call, position: int, axis: int | None = None, like: Tensor | None = None
) -> Tensor | None:
    zero = call.input(position)
    if zero is None or (isinstance(zero, Known) and zero.is_all(0)):
        return None
    found: Tensor = setting(call, position, axis, like)
    return found


def _matrix_sums(call: Call, first: int, second: int, zeros: tuple[int, int]) -> Tensor:
    a, b = stored(call, call.input(first)), stored(call, call.input(second))
    a_zero, b_zero = zero_point(call, zeros[0], -2, a), zero_point(call, zeros[1], -1, b)
    return ops.integer_matmul(a, b, a_zero, b_zero)


@operator(SCALED_PRODUCT)
def _scaled_product(call: Call) -> Any:
    """Its inputs are a, b, their scales, their zero points and a bias."""
    a, b = call.tensor(), stored(call, call.input(1))
    zeros = zero_point(call, 4), zero_point(call, 5)
    return ops.quantized_matmul(a, b, *zeros, setting(call, 2), setting(call, 3), call.optional(6))


def _requantized(call: Call, sums: Tensor, first: Any, second: Any) -> Tensor:
    scale = cast(first, "float32") * cast(second, "float32") / cast(setting(call, 6), "float32")
    return quantized(cast(sums, "float32") * scale, setting(call, 7), call.input(7).dtype)


@operator("MatMulInteger")
def _integer_product(call: Call) -> Any:
    return _matrix_sums(call, 0, 1, (2, 3))


@operator("QLinearMatMul")
def _quantized_product(call: Call) -> Any:
    sums = _matrix_sums(call, 0, 3, (2, 5))
    return _requantized(call, sums, setting(call, 1, -2, sums), setting(call, 4, -1, sums))


def convolution_sums(call: Call, weight: int, zeros: tuple[int, int]) -> Tensor:
    filters = stored(call, call.input(weight))
    x_zero, weight_zero = (zero_point(call, position) for position in zeros)
    settings = {**window(call, filters.ndim - 2), "groups": call["group"]}
    return ops.integer_conv(call.tensor(), filters, x_zero, weight_zero, **settings)


@operator("ConvInteger", allowed=AUTO_PAD)
def _integer_convolution(call: Call) -> Any:
    return convolution_sums(call, 1, (2, 3))


@operator("QLinearConv", allowed=AUTO_PAD)
def _quantized_convolution(call: Call) -> Any:
    sums = convolution_sums(call, 3, (2, 5))
    if call.has(8):
        sums = sums + lined_up(call.tensor(8), 1, sums.ndim)
    return _requantized(call, sums, setting(call, 1), setting(call, 4, 1, sums))

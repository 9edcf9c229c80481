"""Rules for quantised products, whose weights stay integers in the file."""

from typing import Any

import numpy as np

from mindlayers._ir.dims import known
from mindlayers._tree import leaves
from mindlayers.interop._onnx_export.shaping import pad_node
from mindlayers.interop._onnx_export.windows import padded, unpadded, window_attributes
from mindlayers.interop._onnx_export.wires import Rules, Unexportable, Wire, rules_for
from mindlayers.ops._convolution import conv_window


def _dynamic_quantize(x: Wire) -> list[Wire]:
    return x.to("float32").several("DynamicQuantizeLinear", ["uint8", "float32", "uint8"])


def _integer_matmul(a: Wire, b: Wire, a_zero: Wire | None, b_zero: Wire | None) -> Any:
    sides = (a, a_zero), (b, b_zero)
    # ONNX Runtime has a kernel for one zero point of `a`, and for one of `b` or of each column.
    is_usual = (not a_zero or not a_zero.ndim) and (
        not b_zero or b_zero.shape in ((), b.shape[1:] if b.ndim == 2 else ())
    )
    types_fit = all(not zero or zero.dtype == x.dtype for x, zero in sides)
    if is_usual and types_fit and (a.dtype, b.dtype) != ("int8", "uint8"):
        return a.op("MatMulInteger", b, a_zero, b_zero, dtype="int32")
    left, right = (x.to("int32") - zero.to("int32") if zero else x.to("int32") for x, zero in sides)
    return left @ right


def _integer_conv(
    x: Wire, weight: Wire, x_zero: Wire | None, weight_zero: Wire | None, groups: int, **rest: Any
) -> Any:
    window, rank = conv_window(x.shape, weight.shape, **rest), x.ndim - 2
    if not known(*leaves(window.pads)):
        x, window = padded(x, window.pads, x_zero or 0), unpadded(window)

    def sums(filters: Wire, zero: Wire | None) -> Wire:
        settings = window_attributes(window)
        return x.op("ConvInteger", filters, x_zero, zero, dtype="int32", group=groups, **settings)

    if weight_zero is None or not weight_zero.ndim:
        return sums(weight, weight_zero)
    # ONNX Runtime takes one zero point for all filters, so theirs are taken off afterwards.
    totals = sums(weight.like(1).expand(weight.shape), None)
    return sums(weight, None) - totals * weight_zero.to("int32").trailed(rank)


def _quantized_matmul(*operands: Any) -> Any:
    a_scale, b_scale, bias = operands[4:]
    scale = a_scale.to("float32") * b_scale.to("float32")
    y = _integer_matmul(*operands[:4]).to("float32") * scale
    return y.to(bias.dtype) + bias if bias else y


def _block_linear(x: Wire, codes: Wire, scales: Wire, zeros: Wire | None, *, bits: int) -> Wire:
    rows, blocks, size = codes.shape
    block = size * (8 // bits)
    if not known(rows, blocks, size) or block < 16 or block & (block - 1):
        raise Unexportable("expected fixed sizes, and blocks of 16, 32, 64 or another power of 2")
    if x.dtype == "float64":
        x.graph.narrowed.add("MatMulNBits")
    width = x.shape[-1]
    if not known(width):  # the operator needs a fixed width, and zeros add nothing to the sums
        x = pad_node(x, ((0, 0),) * (x.ndim - 1) + ((0, blocks * block - width),))
        width = blocks * block
    return x.to("float32").op(
        "com.microsoft.MatMulNBits",
        codes,
        scales.to("float32"),
        zeros and _zero_points(zeros, bits),
        K=width,
        N=rows,
        bits=bits,
        block_size=block,
    )


def _zero_points(zeros: Wire, bits: int) -> Wire:
    """Whole zero points are packed as the codes are, and others are floats."""
    values, in_a_byte = zeros.array, 8 // bits
    if zeros.dtype == "uint8" and bits == 8:
        return zeros
    if zeros.dtype != "uint8" or values is None or (values >> bits).any():
        return zeros.to("float32")
    padded = np.pad(values, [(0, 0), (0, -values.shape[1] % in_a_byte)])
    shifted = padded.reshape(len(values), -1, in_a_byte) << np.arange(0, 8, bits)
    return zeros.graph.constant(shifted.sum(-1), "uint8")


RULES: Rules = rules_for(
    {
        "dynamic_quantize": _dynamic_quantize,
        "integer_conv": _integer_conv,
        "integer_matmul": _integer_matmul,
        "quantized_matmul": _quantized_matmul,
        "block_linear": _block_linear,
    }
)

"""Recognising the integer products that quantisers spell out with several operators."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from mindlayers import ops
from mindlayers._core.cast import cast
from mindlayers._core.tensor import Tensor
from mindlayers.interop._onnx_import.applying import applied
from mindlayers.interop._onnx_import.call import OPERATORS, Call
from mindlayers.interop._onnx_import.matching import both_ways
from mindlayers.interop._onnx_import.model import Known, Value
from mindlayers.interop._onnx_import.operators.axes import lined_up
from mindlayers.interop._onnx_import.operators.quantization import (
    DEQUANTIZED_BY,
    SCALED_PRODUCT,
    convolution_sums,
    pack_bits,
    setting,
    transposed_once,
)


def scaled_product(call: Call) -> Iterator[Call]:
    """An integer product that is turned into floats, and multiplied by the scales of its sides."""
    for first, second in both_ways(call.inputs):
        floats, scales = call.source(first, "Cast"), call.source(second, "Mul")
        product = floats and call.source(floats.input(0), "MatMulInteger")
        if product and scales and product.is_read_once():
            a, b, *zeros = map(product.input, range(4))
            for pair in both_ways(scales.inputs):
                if not any(isinstance(scale, Known) and scale.is_weight for scale in pair):
                    yield call.made_up(SCALED_PRODUCT, a, b, *pair, *zeros)


def biased_product(call: Call) -> Iterator[Call]:
    """A product as `scaled_product` finds it, to which a bias is added."""
    for first, bias in both_ways(call.inputs):
        product = call.source(first, SCALED_PRODUCT)
        if product and not product.has(6) and product.is_read_once() and isinstance(bias, Known):
            yield call.made_up(SCALED_PRODUCT, *map(product.input, range(6)), bias)


def of_dequantized(call: Call) -> Tensor | None:
    """Run a Conv, Gemm or MatMul on the integers from which its weight was dequantised.

    That is possible if its input is dequantised too, or if the weight is in blocks. In any other
    case the result is None.
    """
    weight = call.input(1)
    stored = weight.forms.get(DEQUANTIZED_BY) if isinstance(weight, Known) else None
    if call.operator not in ("Conv", "Gemm", "MatMul") or stored is None:
        return None
    if stored["block_size"]:
        return _in_blocks(call, stored)
    given = call.source(call.input(0), "DequantizeLinear")
    if given is None or not {given.input(0).dtype, stored.input(0).dtype} <= {"int8", "uint8"}:
        return None
    is_matrix = call.operator != "Conv"
    outputs_axis = int(is_matrix and not call["transB"])
    is_per_output = not stored["block_size"] and (stored["axis"] or 0) % weight.ndim == outputs_axis
    if not _is_single(given.input(1)) or not (_is_single(stored.input(1)) or is_per_output):
        return None
    x, a_scale, a_zero = map(given.input, range(3))
    codes, b_scale, b_zero = map(stored.input, range(3))
    if not is_matrix:
        product = call.made_up("ConvInteger", x, codes, a_zero, b_zero, **call.attributes)
        sums = convolution_sums(product, 1, (2, 3))
        y = cast(sums, "float32") * (setting(given, 1) * setting(stored, 1, 1, sums))
        y = y + lined_up(call.tensor(2), 1, y.ndim) if call.has(2) else y
        return cast(y, weight.dtype)
    bias, is_plain = (
        call.input(2),
        not call["transA"] and {call["alpha"], call["beta"]} <= {None, 1},
    )
    if (
        weight.ndim != 2
        or not is_plain
        or (call.has(2) and bias.shape != (weight.shape[outputs_axis],))
    ):
        return None
    codes = transposed_once(codes) if call["transB"] else codes
    y = applied(call, SCALED_PRODUCT, x, codes, a_scale, b_scale, a_zero, b_zero, bias)
    return cast(y, weight.dtype)


def _is_single(scale: Known | Tensor) -> bool:
    return (scale.shape if isinstance(scale, Known) else scale._shape) in ((), (1,))


def _in_blocks(call: Call, stored: Call) -> Tensor | None:
    codes, size = stored.input(0), stored["block_size"]
    if call.operator != "MatMul" or codes.ndim != 2 or stored["axis"] not in (0, -2):
        return None
    if size < 16 or size & (size - 1) or codes.array.itemsize > 1:
        return None
    bits: Literal[4, 8] = 4 if codes.has_4_bits else 8
    middle = 2 ** (bits - 1)
    if "blocks" not in codes.forms:
        shift = np.int16(middle * (codes.dtype == "int8"))  # the op takes codes from 0
        rows = np.pad(codes.array.T + shift, [(0, 0), (0, -len(codes.array) % size)])
        scales = stored.input(1).array.T
        zeros = stored.input(2).array.T if stored.has(2) else np.zeros(scales.shape, np.uint8)
        codes.forms["blocks"] = (
            Known(pack_bits(rows.reshape(len(rows), -1, size), bits), "uint8", codes.name),
            Known(scales.copy(), stored.input(1).dtype),
            None
            if (zeros + shift == middle).all()
            else Known((zeros + shift).astype(np.uint8), "uint8"),
        )
    packed, *others = codes.forms["blocks"]
    settings = (value and call.as_tensor(value) for value in others)
    weight = call.workspace.parts.parameter(packed)
    return ops.block_linear(call.tensor(), weight, *settings, bits=bits)


def kept_narrow(value: Value) -> Value:
    """A dequantised matrix or kernel as a step of the graph, so that its integers are saved."""
    if not isinstance(value, Known) or DEQUANTIZED_BY not in value.forms or value.ndim < 2:
        return value
    if "recorded" not in value.forms:
        stored = value.forms[DEQUANTIZED_BY]
        value.forms["recorded"] = OPERATORS[stored.operator].convert(stored)
    recorded: Tensor = value.forms["recorded"]
    return recorded

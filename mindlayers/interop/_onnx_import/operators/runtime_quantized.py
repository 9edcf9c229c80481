"""ONNX Runtime's quantised operators."""

from dataclasses import replace
from typing import Any

import numpy as np

from mindlayers import ops
from mindlayers._core.cast import cast
from mindlayers._core.tensor import Tensor
from mindlayers._ir.shapes import checked_axis
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.quantized import unpack_bits
from mindlayers.interop._onnx_import.applying import applied, apply
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.model import Known, Unsupported
from mindlayers.interop._onnx_import.operators.convolution import AUTO_PAD
from mindlayers.interop._onnx_import.operators.quantization import (
    SCALED_PRODUCT,
    dequantized,
    quantized,
    setting,
    stored,
    transposed_once,
    zero_point,
)
from mindlayers.interop._onnx_import.runtime_signatures import RUNTIME
from mindlayers.ops._axes import along

_QLINEAR = f"{RUNTIME}QLinear"
_OF_ONE_INPUT = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax")
_BITS = {"bits": (2, 4, 8)}


def _real(call: Call, position: int) -> Any:
    """An input that its scale and its zero point follow, as floats."""
    return dequantized(call, call.input(position), position + 1, position + 2)


def _rounded(call: Call, y: Any, scale: int, dtype: str) -> Tensor:
    return quantized(call.as_tensor(y) / setting(call, scale), setting(call, scale + 1), dtype)


@operator(*(_QLINEAR + name for name in _OF_ONE_INPUT), allowed=AUTO_PAD)
def _of_one(call: Call) -> Any:
    x = call.as_tensor(_real(call, 0))
    if call["channels_last"]:
        x = ops.transpose(x, (0, x.ndim - 1, *range(1, x.ndim - 1)))
    step = call.made_up(call.operator.removeprefix(_QLINEAR), x, **call.attributes)
    y = call.as_tensor(apply(replace(step, opset=call["opset"] or step.opset))[0])
    if call["channels_last"]:
        y = ops.transpose(y, (0, *range(2, y.ndim), 1))
    return _rounded(call, y, 3, call.input(0).dtype)


@operator(f"{_QLINEAR}Add", f"{_QLINEAR}Mul")
def _of_two(call: Call) -> Any:
    y = applied(call, call.operator.removeprefix(_QLINEAR), _real(call, 0), _real(call, 3))
    return _rounded(call, y, 6, call.input(0).dtype)


@operator(f"{_QLINEAR}Where")
def _where(call: Call) -> Any:
    y = applied(call, "Where", call.input(0), _real(call, 1), _real(call, 4))
    return _rounded(call, y, 7, call.input(1).dtype)


@operator(f"{_QLINEAR}Concat")
def _concatenate(call: Call) -> Any:
    parts = (_real(call, position) for position in range(2, len(call.inputs), 3))
    return _rounded(
        call, applied(call, "Concat", *parts, axis=call["axis"]), 0, call.input(1).dtype
    )


@operator(f"{RUNTIME}QGemm")
def _gemm(call: Call) -> Any:
    a, b = ops.transpose(call.tensor()) if call["transA"] else call.tensor(), call.input(3)
    if call["transB"]:
        b = transposed_once(b) if isinstance(b, Known) else ops.transpose(b)
    sums = ops.integer_matmul(a, stored(call, b), zero_point(call, 2), zero_point(call, 5))
    sums = sums + call.tensor(6) if call.has(6) else sums
    scale = setting(call, 1) * setting(call, 4) * call["alpha"]
    if not call.has(7):
        return cast(sums, "float32") * scale
    return quantized(cast(sums, "float32") * (scale / setting(call, 7)), setting(call, 8), a.dtype)


@operator(f"{RUNTIME}MatMulIntegerToFloat")
def _product_as_floats(call: Call) -> Any:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = map(call.input, range(7))
    is_usual = b.ndim == 2 and b_scale.ndim < 2 and a_scale.shape in ((), (1,))
    if is_usual:
        return cast(applied(call, SCALED_PRODUCT, *call.inputs), a_scale.dtype)
    sums = call.as_tensor(applied(call, "MatMulInteger", a, b, a_zero, b_zero))
    y = cast(cast(sums, "float32") * (setting(call, 2) * setting(call, 3)), a_scale.dtype)
    return y if bias is None else y + call.tensor(6)


@operator(f"{RUNTIME}DynamicQuantizeMatMul")
def _quantize_and_multiply(call: Call) -> Any:
    a, scale, zero = ops.dynamic_quantize(call.tensor())
    b, b_scale, b_zero, bias = map(call.input, range(1, 5))
    return _product_as_floats(replace(call, inputs=[a, b, scale, b_scale, zero, b_zero, bias]))


def _stored_array(call: Call, position: int) -> Any:
    if not isinstance(known := call.input(position), Known):
        raise Unsupported(f"expected input {position} to be stored in the model")
    return known.array


def _reshaped(call: Call, position: int, array: Any) -> Known:
    """An input in the layout that our op takes. Nodes that share the input share this too."""
    known = call.input(position)
    form = f"as {array.shape}"
    made: Known = known.forms.setdefault(form, Known(array, known.dtype, known.name))
    return made


@operator(f"{RUNTIME}MatMulNBits", allowed={**_BITS, "weight_prepacked": (0,)})
def _block_product(call: Call) -> Any:
    if call.has(4):
        raise Unsupported("the input g_idx is not supported")
    x, bits, rows = call.tensor(), call["bits"], call["N"]
    blocks, zeros = -(-call["K"] // call["block_size"]), None
    shape = rows, blocks, call["block_size"] * bits // 8
    codes = _reshaped(call, 1, _stored_array(call, 1).reshape(shape))
    scales = _reshaped(call, 2, _stored_array(call, 2).reshape(rows, blocks))
    if call.has(3):
        points = _stored_array(call, 3).reshape(rows, -1)
        if points.dtype == np.uint8:
            points = unpack_bits(Context(), points, bits)[:, :blocks].copy()
        zeros = call.as_tensor(_reshaped(call, 3, points))
    y = ops.block_linear(x, stored(call, codes), call.as_tensor(scales), zeros, bits=bits)
    return y + call.tensor(5) if call.has(5) else y


@operator(f"{RUNTIME}GatherBlockQuantized", allowed=_BITS, reads_4_bits=True)
def _gather_blocks(call: Call) -> Any:
    """Only the rows that are looked up become floats."""
    table, ids, bits = call.input(0), call.tensor(1), call["bits"]
    axis, blocked = (
        checked_axis(call[name], table.shape) for name in ("gather_axis", "quantize_axis")
    )
    if axis != 0 or blocked != table.ndim - 1 or not blocked:
        raise Unsupported("expected a lookup along the first axis, and blocks along the last")
    is_packed = not (isinstance(table, Known) and table.has_4_bits)

    def rows(position: int) -> Tensor:
        found = ops.take(stored(call, call.input(position)), ids, 0)
        if position != 2 and is_packed and bits < 8:
            shifts = call.as_tensor(Known.of(np.arange(0, 8, bits, dtype=np.uint8)))
            found = ops.flatten(ops.right_shift(found[..., None], shifts) & (2**bits - 1), -2)
        return cast(found, "float32")

    def for_each_value(blocks: Tensor) -> Tensor:
        return ops.repeat(blocks, call["block_size"], -1)[along(-1, slice(codes.shape[-1]))]

    codes = rows(0)
    zeros = for_each_value(rows(3)) if call.has(3) else 2 ** (bits - 1) * is_packed
    return cast((codes - zeros) * for_each_value(rows(2)), call.input(2).dtype)


@operator(
    f"{RUNTIME}DynamicQuantizeLSTM",
    allowed={
        "activations": [("Sigmoid", "Tanh", "Tanh") * count for count in (1, 2)],
        "direction": ("forward", "reverse", "bidirectional"),
        "input_forget": (0,),
    },
)
def _lstm(call: Call) -> Any:
    if call.has(7):
        raise Unsupported("peepholes are not supported")
    passes = [_lstm_pass(call, direction) for direction in range(call.input(1).shape[0])]
    outputs, *states = zip(*passes)
    return ops.stack(outputs, 1), *map(ops.stack, states)


def _lstm_pass(call: Call, direction: int) -> tuple[Tensor, Tensor, Tensor]:
    """One direction. The whole input is quantised at once, and the state again in every step."""

    def product(x: Tensor, weight: int, scale: int, bias: Tensor | None = None) -> Tensor:
        codes, x_scale, x_zero = ops.dynamic_quantize(x)
        matrix, b_scale, b_zero = (own[position] for position in (weight, scale, scale + 1))
        return ops.quantized_matmul(codes, matrix, x_zero, b_zero, x_scale, b_scale, bias)

    def of_direction(position: int) -> Tensor:
        known, values = call.input(position), np.asarray(_stored_array(call, position)[direction])
        part = Known(values, known.dtype, known.name)
        part = known.forms.setdefault(f"direction {direction}", part)
        return stored(call, part) if position < 3 else call.as_tensor(part)

    own = {position: of_direction(position) for position in (1, 2, 8, 9, 10, 11)}
    x, size = call.tensor(), call.input(2).shape[1]
    steps, batch = x.shape[:2]
    biases = call.tensor(3)[direction] if call.has(3) else None
    driven = product(x, 1, 8, None if biases is None else biases[: 4 * size] + biases[4 * size :])
    first = [call.tensor(i)[direction] if call.has(i) else ops.zeros((batch, size)) for i in (5, 6)]
    running = None
    if call.has(4):
        running = ops.less(ops.arange(steps)[:, None, None], call.tensor(4)[:, None])

    def step(state: list[Tensor], given: tuple[Tensor, Tensor | None]) -> Any:
        (hidden, cell), (signal, is_running) = state, given
        admit, emit, forget, new = ops.split(signal + product(hidden, 2, 10), 4, 1)
        cell = ops.sigmoid(forget) * cell + ops.sigmoid(admit) * ops.tanh(new)
        hidden = ops.sigmoid(emit) * ops.tanh(cell)
        if is_running is None:
            return [hidden, cell], hidden
        kept = [ops.where(is_running, *pair) for pair in zip((hidden, cell), state)]
        return kept, ops.where(is_running, hidden, 0)

    backwards = direction == 1 or call["direction"] == "reverse"
    last, outputs = ops.scan(step, first, (driven, running), reverse=backwards)
    return outputs, last[0], last[1]

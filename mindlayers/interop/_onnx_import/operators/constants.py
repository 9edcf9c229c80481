"""Operators that make a tensor from settings or from another's shape."""

import math
from typing import Any

import numpy as np

from mindlayers import ops
from mindlayers._core.cast import cast
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.model import DTYPES, Known, Unsupported, dtype_named
from mindlayers.interop._onnx_import.operators.axes import positions

_PLAIN_VALUES = {
    "value_float": "float32",
    "value_floats": "float32",
    "value_int": "int64",
    "value_ints": "int64",
}


@operator("Constant", allowed={"value_string": (), "value_strings": ()})
def _constant(call: Call) -> Any:
    for name, dtype in _PLAIN_VALUES.items():
        if call[name] is not None:
            return Known(np.array(call[name], dtype), dtype)
    known = call["value"] or call["sparse_value"]
    if known is None:
        raise Unsupported("expected an attribute that holds its value, found none")
    return Known(known.array, known.dtype, call.node.outputs[0], has_4_bits=known.has_4_bits)


@operator("ConstantOfShape")
def _constant_of_shape(call: Call) -> Any:
    value = call["value"] or Known.of(np.float32(0))
    (number,) = value.numbers()
    return ops.full(tuple(call.numbers(0) or ()), number, value.dtype)


@operator("Identity")
def _identity(call: Call) -> Any:
    return ops.stop_gradient(call.tensor()) if call.node.stops_gradient else call.input(0)


@operator("Shape")
def _shape(call: Call) -> Any:
    x, part = call.input(0), slice(call["start"], call["end"])
    if isinstance(x, Tensor) and x._shape is None:
        return ops.shape(x)[part]
    return Known.of(x.shape[part])


@operator("Size")
def _size(call: Call) -> Any:
    x = call.input(0)
    if isinstance(x, Tensor) and x._shape is None:
        return ops.prod(ops.shape(x))
    return Known.of(np.array(math.prod(x.shape), object))


@operator("Range")
def _range(call: Call) -> Any:
    dtype = call.input(0).dtype
    # Exact values, since the count of steps can turn on the last bit.
    bounds = [
        value.array.item() if isinstance(value, Known) else call.number(position)
        for position, value in enumerate(call.inputs)
    ]
    if dtype in FLOATS and all(isinstance(bound, float) for bound in bounds):
        start, stop, step = map(np.dtype("float32" if dtype != "float64" else dtype).type, bounds)
        count = max(math.ceil((stop - start) / step), 0)
        return cast(ops.arange(count, dtype="float64") * bounds[2] + bounds[0], dtype)
    return ops.arange(bounds[0], bounds[1], bounds[2], dtype)


@operator("EyeLike", allowed={"dtype": DTYPES})
def _eye_like(call: Call) -> Any:
    x = call.input(0)
    rows, columns = x.shape
    diagonal = ops.equal(positions(rows, 0, 2) + call["k"], ops.arange(columns))
    return cast(diagonal, x.dtype if call["dtype"] is None else dtype_named(call["dtype"]))


@operator("OneHot")
def _one_hot(call: Call) -> Any:
    depth, values = call.number(1), call.tensor(2)
    depth = cast(depth, "int64") if isinstance(depth, Tensor) else depth
    depth = int(depth) if isinstance(depth, float) else depth
    indices = ops.expand_dims(cast(call.tensor(), "int64"), call["axis"])
    if call.opset >= 11:
        indices = ops.where(ops.less(indices, 0), indices + depth, indices)
    chosen = ops.equal(indices, positions(depth, call["axis"], indices.ndim))
    return ops.where(chosen, values[1], values[0])


@operator("BlackmanWindow", "HammingWindow", "HannWindow", allowed={"output_datatype": DTYPES})
def _window(call: Call) -> Any:
    size = call.number(0)
    if call.operator == "HammingWindow":
        terms = (25 / 46, 21 / 46) if call["alpha"] is None else (call["alpha"], call["beta"])
    else:
        terms = (0.5, 0.5) if call.operator == "HannWindow" else (0.42, 0.5, 0.08)  # type: ignore[assignment]
    angle = ops.arange(size, dtype="float64") * math.tau / (size - (not call["periodic"]))
    window = sum(ops.cos(angle * n) * ((-1) ** n * term) for n, term in enumerate(terms))
    return ops.astype(window, dtype_named(call["output_datatype"]))

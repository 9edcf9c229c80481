"""Matrix products, which become `Linear` layers wherever one side is a weight."""

from typing import Any

import numpy as np

from mindlayers import layers, ops
from mindlayers._core.cast import cast
from mindlayers._core.tensor import Tensor
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.model import Known
from mindlayers.interop._onnx_import.operators.axes import swapped_last


def linear_weight(call: Call) -> Known | None:
    """The second input of a Gemm or a MatMul as `(out, in)`, if it can be a layer's weight."""
    matrix = call.input(1)
    shape = matrix._shape if isinstance(matrix, Tensor) else matrix.shape
    if call.folding or len(shape or ()) != 2:
        return None
    if call["transB"]:
        return matrix if call.weights(1) else None
    # A weight that something else reads too, such as a tied embedding, is transposed as it runs.
    turned = call.source(matrix, "Transpose")
    if turned is not None and turned.weights(0) and turned["perm"] in (None, (1, 0)):
        weight: Known = turned.input(0)
        return weight
    # A constant matrix, such as a filter bank, is no weight to train.
    learned = isinstance(matrix, Known) and (matrix.is_weight or call.has(2))
    return call.rearranged(1, "transposed", np.transpose) if learned else None


def _linear(call: Call, x: Tensor, weight: Known, bias: Known | None) -> Any:
    outputs, inputs = weight.shape
    sizes = {"in_features": inputs, "out_features": outputs, "use_bias": bias is not None}
    return call.layer(layers.Linear, **sizes, weight=weight, bias=bias)(x)


@operator("MatMul")
def _matmul(call: Call) -> Any:
    if (weight := linear_weight(call)) is not None:
        return _linear(call, call.tensor(), weight, None)
    return ops.matmul(call.tensor(), call.tensor(1))


@operator("Gemm")
def _gemm(call: Call) -> Any:
    x, alpha, beta = call.tensor(), call["alpha"], call["beta"]
    if call["transA"] and x.ndim > 1:
        x = ops.transpose(x, swapped_last(x.ndim))
    if (weight := linear_weight(call)) is None:
        y = ops.matmul(x, ops.transpose(call.tensor(1)) if call["transB"] else call.tensor(1))
    elif alpha == beta == 1 and (bias := vector(call, 2, weight.shape[0])) is not None:
        return _linear(call, x, weight, bias)
    else:
        y = _linear(call, x, weight, None)
    y = y if alpha == 1 else y * alpha
    if call.has(2) and beta:
        y = y + (call.tensor(2) if beta == 1 else call.tensor(2) * beta)
    return cast(y, x.dtype) if x.dtype.startswith(("int", "uint")) else y


def vector(call: Call, position: int, length: int) -> Known | None:
    """An input as a weight of one axis, if any other axes are leading ones of size 1."""
    known = call.input(position)
    if not isinstance(known, Known) or not call.weights(position):
        return None
    if known.shape[-1:] != (length,) or known.array.size != length:
        return None
    return known if known.ndim == 1 else call.rearranged(position, "flat", np.ravel)


@operator("Einsum")
def _einsum(call: Call) -> Any:
    return ops.einsum(call["equation"], *map(call.as_tensor, call.inputs))

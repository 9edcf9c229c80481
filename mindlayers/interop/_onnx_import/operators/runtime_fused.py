"""ONNX Runtime's fused operators, each as the standard ones that it was made from."""

from typing import Any

from mindlayers import ops
from mindlayers._core.cast import cast
from mindlayers._core.tensor import Tensor
from mindlayers.interop._onnx_import.applying import applied
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.model import Known, Unsupported, Value
from mindlayers.interop._onnx_import.operators.axes import swapped_last
from mindlayers.interop._onnx_import.operators.convolution import AUTO_PAD
from mindlayers.interop._onnx_import.operators.quantization import dequantized
from mindlayers.interop._onnx_import.runtime_signatures import RUNTIME

# The activations that can follow a product, and the names of their parameters.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _plus(call: Call, x: Value, *others: Value) -> Any:
    for other in others:
        x = x if other is None else applied(call, "Add", x, other)
    return x


@operator(f"{RUNTIME}FusedConv", allowed={**AUTO_PAD, "activation": _ACTIVATIONS})
def _conv(call: Call) -> Any:
    y = _plus(call, applied(call, "Conv", *call.inputs[:3], **call.attributes), call.input(3))
    if call["activation"] is None:
        return y
    settings = dict(zip(_ACTIVATIONS[call["activation"]], call["activation_params"] or ()))
    return applied(call, call["activation"], y, **settings)


@operator(f"{RUNTIME}FusedGemm", allowed={"activation": _ACTIVATIONS})
def _gemm(call: Call) -> Any:
    y = applied(call, "Gemm", *call.inputs, **call.attributes)
    if call["activation"] is None:
        return y
    given = {name: call[f"activation_{name}"] for name in _ACTIVATIONS[call["activation"]]}
    return applied(call, call["activation"], y, **{k: v for k, v in given.items() if v is not None})


@operator(f"{RUNTIME}FusedMatMul")
def _matmul(call: Call) -> Any:
    sides = []
    for name, x in zip("AB", call.inputs):
        if call[f"transBatch{name}"]:
            x = applied(call, "Transpose", x, perm=(*range(1, x.ndim - 1), 0, x.ndim - 1))
        if call[f"trans{name}"] and x.ndim > 1:
            x = applied(call, "Transpose", x, perm=swapped_last(x.ndim))
        sides.append(x)
    y = applied(call, "MatMul", *sides)
    if call["alpha"] == 1:
        return y
    return applied(call, "Mul", y, applied(call, "CastLike", Known.of(call["alpha"], "float64"), y))


@operator(f"{RUNTIME}Gelu", f"{RUNTIME}BiasGelu", f"{RUNTIME}FastGelu")
def _gelu(call: Call) -> Any:
    approximate = "tanh" if call.operator.endswith("FastGelu") else "none"
    return applied(call, "Gelu", _plus(call, *call.inputs), approximate=approximate)


@operator(f"{RUNTIME}QuickGelu")
def _quick_gelu(call: Call) -> Any:
    return applied(call, "Swish", call.input(0), alpha=call["alpha"])


@operator("SimplifiedLayerNormalization")
def _rms_norm(call: Call) -> Any:
    return applied(call, "RMSNormalization", *call.inputs, **call.attributes)


@operator(f"{RUNTIME}SkipLayerNormalization", f"{RUNTIME}SkipSimplifiedLayerNormalization")
def _add_and_norm(call: Call) -> Any:
    if call.wants(1) or call.wants(2):
        raise Unsupported("its outputs for training, the mean and the deviation, are not supported")
    is_rms = "Simplified" in call.operator
    weights, bias = (
        (call.inputs[2:3], call.input(3)) if is_rms else (call.inputs[2:4], call.input(4))
    )
    total = _plus(call, call.input(0), bias, call.input(1))
    norm = "RMSNormalization" if is_rms else "LayerNormalization"
    return applied(call, norm, total, *weights, epsilon=call["epsilon"]), None, None, total


@operator(f"{RUNTIME}EmbedLayerNormalization", f"{RUNTIME}QEmbedLayerNormalization")
def _embed_and_norm(call: Call) -> Any:
    ids, is_quantised = call.tensor(), call.operator.endswith("QEmbedLayerNormalization")

    def real(values: Any, position: int) -> Any:
        """The scales and the zero points follow the mask, in the order of their tensors."""
        if not is_quantised:
            return values
        return dequantized(call, values, position + 6, position + 11)

    def rows(position: int, indices: Value) -> Any:
        return real(applied(call, "Gather", call.input(position), indices), position)

    has_places = call.has(8) and not is_quantised
    places = call.tensor(8) if has_places else ops.arange(ids.shape[1])
    total: Tensor = _plus(
        call, rows(2, ids), rows(3, places), rows(4, call.input(1)) if call.has(1) else None
    )
    weights = (real(call.input(position), position) for position in (5, 6))
    y = applied(call, "LayerNormalization", total, *weights, epsilon=call["epsilon"])
    mask = call.tensor(7) if call.has(7) else ops.zeros_like(ids)
    return y, cast(ops.sum(ops.equal(mask, 1), 1), "int32"), total

"""Activations and dropout."""

import math
from typing import Any

from mindlayers import layers, ops
from mindlayers._core.cast import cast
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS
from mindlayers._ir.shapes import checked_axis
from mindlayers._layer.layer import Layer
from mindlayers.interop._common.formulas import softsign
from mindlayers.interop._onnx_import.call import Call, operator
from mindlayers.interop._onnx_import.model import Known, Unsupported
from mindlayers.interop._onnx_import.operators.axes import fixed, positions

_PLAIN: dict[str, type[Layer]] = {
    "HardSwish": layers.Hardswish,
    "Mish": layers.Mish,
    "Relu": layers.ReLU,
    "Sigmoid": layers.Sigmoid,
    "Softplus": layers.Softplus,
    "Tanh": layers.Tanh,
}
_APPROXIMATIONS = {"approximate": ("none", "tanh")}
_SELU = {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805}


@operator(*_PLAIN)
def _plain(call: Call) -> Any:
    x = call.tensor()
    if call.operator == "Relu" and x.dtype not in FLOATS:
        return ops.maximum(x, 0)
    return call.layer(_PLAIN[call.operator])(x)


@operator("LeakyRelu")
def _leaky_relu(call: Call) -> Any:
    return call.layer(layers.LeakyReLU, negative_slope=call["alpha"])(call.tensor())


@operator("PRelu")
def _prelu(call: Call) -> Any:
    x, slope = call.tensor(), call.input(1)
    if isinstance(slope, Known) and x._shape is not None and slope.ndim <= x.ndim > 1:
        count = slope.array.size
        aligned = (1,) * (x.ndim - slope.ndim) + slope.shape
        if aligned[1] == count and (weight := call.rearranged(1, "flat", lambda a: a.reshape(-1))):
            return call.layer(layers.PReLU, num_parameters=count, weight=weight)(x)
    return ops.where(ops.greater(x, 0), x, x * call.tensor(1))


@operator("Elu")
def _elu(call: Call) -> Any:
    return call.layer(layers.ELU, alpha=call["alpha"])(call.tensor())


@operator("Selu")
def _selu(call: Call) -> Any:
    if all(math.isclose(call[name], usual, rel_tol=1e-6) for name, usual in _SELU.items()):
        return call.layer(layers.SELU)(call.tensor())
    return _elu(call) * call["gamma"]


@operator("Celu")
def _celu(call: Call) -> Any:
    x, alpha = call.tensor(), call["alpha"]
    return ops.where(ops.greater(x, 0), x, ops.expm1(ops.minimum(x, 0) / alpha) * alpha)


@operator("Gelu", "GeGLU", allowed=_APPROXIMATIONS)
def _gelu(call: Call) -> Any:
    return _gated(call, call.layer(layers.GELU, approximate=call["approximate"])(call.tensor()))


@operator("Swish", "SwiGLU")
def _swish(call: Call) -> Any:
    x, alpha = call.tensor(), call["alpha"]
    return _gated(call, call.layer(layers.SiLU)(x) if alpha == 1 else x * ops.sigmoid(x * alpha))


def _gated(call: Call, gate: Tensor) -> Tensor:
    return gate * call.tensor(1) if call.has(1) else gate


def is_pytorch_hard_sigmoid(call: Call) -> bool:
    return math.isclose(call["alpha"], 1 / 6, rel_tol=1e-6) and call["beta"] == 0.5


@operator("HardSigmoid")
def _hard_sigmoid(call: Call) -> Any:
    if is_pytorch_hard_sigmoid(call):
        return call.layer(layers.Hardsigmoid)(call.tensor())
    return ops.hardtanh(call.tensor() * call["alpha"] + call["beta"], 0, 1)


@operator("Softsign")
def _softsign(call: Call) -> Any:
    return softsign(call.tensor())


@operator("ThresholdedRelu")
def _thresholded_relu(call: Call) -> Any:
    return ops.where(ops.greater(call.tensor(), call["alpha"]), call.tensor(), 0)


@operator("Shrink")
def _shrink(call: Call) -> Any:
    x = call.tensor()
    moved = x - ops.sign(x) * call["bias"]
    return cast(ops.where(ops.greater(ops.abs(x), call["lambd"]), moved, 0), x.dtype)


@operator("Clip")
def _clip(call: Call) -> Any:
    x, limits = call.tensor(), []
    for position, name in enumerate(("min", "max"), 1):
        value = call.input(position)
        learned = isinstance(value, Tensor) or (value is not None and value.is_weight)
        limits.append(call.tensor(position) if learned else call.number(position, name))
    if x.dtype in FLOATS and fixed(*limits) and limits == [0, 6]:
        return call.layer(layers.ReLU6)(x)
    return ops.clip(x, *limits)


@operator("Softmax", "LogSoftmax", "Hardmax")
def _softmax(call: Call) -> Any:
    x, axis = call.tensor(), call["axis"]
    # Until opset 13 these work on all the axes from `axis` on, taken as one.
    if call.opset < 13 and axis != -1 and checked_axis(axis, x.shape) < x.ndim - 1:
        return ops.reshape(_along(call, ops.flatten(x, axis), -1), x.shape)
    return _along(call, x, axis)


def _along(call: Call, x: Tensor, axis: int) -> Any:
    if call.operator == "Hardmax":
        places = positions(x.shape[axis], axis, x.ndim)
        return cast(ops.equal(ops.argmax(x, axis, keepdims=True), places), x.dtype)
    return call.layer(getattr(layers, call.operator), dim=axis)(x)


@operator("Dropout")
def _dropout(call: Call) -> Any:
    """A layer that drops values when the imported model is trained, and at no other time."""
    x, ratio, training = call.tensor(), call.number(1, "ratio", 0.5), call.number(2, default=False)
    if not fixed(training):
        raise Unsupported("a training_mode that the model computes is not supported")
    if training and (not fixed(ratio) or (ratio and (call.wants(1) or call["seed"] is not None))):
        raise Unsupported("in training mode, a seed, a mask or a varying ratio is not supported")
    if training and ratio and "dropout" not in call.node.notes:
        raise Unsupported(
            "it drops values in inference too, which a converted model cannot do; pass "
            "dropout='training' (--dropout training) to drop them in training only"
        )
    y = call.layer(layers.Dropout, p=ratio)(x) if fixed(ratio) and ratio else x
    return (y, ops.ones_like(x, "bool" if call.opset >= 10 else None)) if call.wants(1) else y

"""Activation functions."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

from mindlayers._core.fused import backward_of
from mindlayers._core.op import Op, op
from mindlayers._core.operands import shape_of
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import IN_MEMORY, Array
from mindlayers._errors import InputError, SettingError
from mindlayers._ir import batching
from mindlayers._ir.dims import Shape, differ
from mindlayers._ir.shapes import same_shape, same_shape_along
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.reference import activations as kernels
from mindlayers.compat.reference import softmax as softmaxes
from mindlayers.ops._logic import where
from mindlayers.ops._reductions import max as largest
from mindlayers.ops._transforms import clip, exp, expm1, log, log1p, stop_gradient, tanh
from mindlayers.serialization.fields import Above

__all__ = [
    "elu",
    "erf",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "log_softmax",
    "mish",
    "prelu",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
]

Approximation = Literal["none", "tanh"]
Positive = Annotated[float, Above(0)]

_activation = op(shape=same_shape, style="elementwise")


def _as_array(k: Context, x: Array | float) -> Array:
    return widen(k.xp.full((), x, IN_MEMORY[k.precision])) if isinstance(x, float) else x


def _activate(k: Context, x: Array, name: str, *settings: float) -> Array:
    return kernels.activate(k, _as_array(k, x), name, *settings)


def _formula_name(activation: Op, settings: dict[str, Any]) -> tuple[Any, ...]:
    """The name of the kernel's formula, and its settings."""
    if "approximate" in settings:
        return ("gelu" if settings["approximate"] == "none" else "gelu_tanh",)
    return activation.name, *settings.values()


def _defined_as(activation: Op) -> Callable[[Callable[..., Tensor]], Any]:
    """Give an activation its backward kernel, and the definition that nested tapes use."""

    @backward_of(activation)
    def backward(k: Context, g: Array, x: Array, **settings: Any) -> Array:
        return kernels.activate_backward(k, g, x, *_formula_name(activation, settings))

    return activation.definition


@_activation
def _relu(k: Context, x: Array) -> Array:
    return kernels.relu(k, _as_array(k, x))


@backward_of(_relu)
def _relu_backward(k: Context, g: Array, y: Array) -> Array:
    return kernels.relu_backward(k, g, y)


@_relu.definition
def _(x: Tensor) -> Tensor:
    return where(x <= 0, 0, x)


def relu(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`max(x, 0)`."""
    return _relu(x, out=out)


@_activation
def _sigmoid(k: Context, x: Array) -> Array:
    return _activate(k, x, "sigmoid")


@backward_of(_sigmoid)
def _sigmoid_backward(k: Context, g: Array, y: Array) -> Array:
    return kernels.sigmoid_backward(k, g, y)


@_sigmoid.definition
def _(x: Tensor) -> Tensor:
    rises = x > 0
    small = exp(where(rises, -x, x))
    return where(rises, 1, small) / (1 + small)


def sigmoid(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return _sigmoid(x, out=out)


@_activation
def _erf(k: Context, x: Array) -> Array:
    return _activate(k, x, "erf")


_erf.gradient(lambda y, x: [lambda g: g * exp(-x * x) * (2 / math.sqrt(math.pi))])


def erf(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """The error function."""
    return _erf(x, out=out)


@_activation
def _gelu(k: Context, x: Array, *, approximate: Approximation = "none") -> Array:
    return _activate(k, x, *_formula_name(_gelu, {"approximate": approximate}))


@_defined_as(_gelu)
def _(x: Tensor, *, approximate: str) -> Tensor:
    if approximate == "none":
        return x * (1 + erf(x / math.sqrt(2))) / 2
    near = clip(x, -30, 30)  # the curve is straight beyond, and the cube could overflow
    return x * sigmoid(near * (1 + 0.044715 * near * near) * math.sqrt(8 / math.pi))


def gelu(
    x: TensorLike, approximate: Approximation = "none", *, out: TensorLike | None = None
) -> Tensor:
    """`x * (1 + erf(x / sqrt(2))) / 2`, or its approximation through `tanh`."""
    return _gelu(x, approximate=approximate, out=out)


@_activation
def _silu(k: Context, x: Array) -> Array:
    return _activate(k, x, "silu")


@_defined_as(_silu)
def _(x: Tensor) -> Tensor:
    return x * sigmoid(x)


def silu(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`x * sigmoid(x)`."""
    return _silu(x, out=out)


@_activation
def _mish(k: Context, x: Array) -> Array:
    return _activate(k, x, "mish")


@_defined_as(_mish)
def _(x: Tensor) -> Tensor:
    return x * tanh(softplus(x))


def mish(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return _mish(x, out=out)


@_activation
def _leaky_relu(k: Context, x: Array, *, negative_slope: float = 0.01) -> Array:
    return _activate(k, x, "leaky_relu", negative_slope)


@_defined_as(_leaky_relu)
def _(x: Tensor, *, negative_slope: float) -> Tensor:
    return where(x > 0, x, x * negative_slope)


def leaky_relu(
    x: TensorLike, negative_slope: float = 0.01, *, out: TensorLike | None = None
) -> Tensor:
    """`x` above zero, and `negative_slope * x` elsewhere."""
    return _leaky_relu(x, negative_slope=negative_slope, out=out)


@_activation
def _elu(k: Context, x: Array, *, alpha: float = 1.0) -> Array:
    return _activate(k, x, "elu", alpha)


@_defined_as(_elu)
def _(x: Tensor, *, alpha: float) -> Tensor:
    return where(x > 0, x, alpha * expm1(where(x > 0, 0, x)))


def elu(x: TensorLike, alpha: float = 1.0, *, out: TensorLike | None = None) -> Tensor:
    """`x` above zero, and `alpha * (exp(x) - 1)` elsewhere."""
    return _elu(x, alpha=alpha, out=out)


@_activation
def _selu(k: Context, x: Array) -> Array:
    return _activate(k, x, "selu")


@_defined_as(_selu)
def _(x: Tensor) -> Tensor:
    return kernels.SELU_SCALE * elu(x, kernels.SELU_ALPHA)


def selu(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`1.0507 * elu(x, 1.6733)`, with the constants that keep unit variance."""
    return _selu(x, out=out)


@_activation
def _softplus(k: Context, x: Array, *, beta: Positive = 1.0, threshold: float = 20.0) -> Array:
    return _activate(k, x, "softplus", beta, threshold)


@_defined_as(_softplus)
def _(x: Tensor, *, beta: float, threshold: float) -> Tensor:
    scaled = x * beta
    rises = scaled > 0
    curve = where(rises, scaled, 0) + log1p(exp(where(rises, -scaled, scaled)))
    return where(scaled > threshold, x, curve / beta)


def softplus(
    x: TensorLike, beta: float = 1.0, threshold: float = 20.0, *, out: TensorLike | None = None
) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, or `x` itself where `beta * x > threshold`."""
    return _softplus(x, beta=beta, threshold=threshold, out=out)


def check_limits(min_val: float, max_val: float) -> None:
    if not min_val <= max_val:
        raise SettingError(f"expected min_val to be at most max_val, found {min_val} and {max_val}")


def _hardtanh_shape(x: Shape, *, min_val: float, max_val: float) -> Shape:
    check_limits(min_val, max_val)
    return x


@op(shape=_hardtanh_shape, style="elementwise")
def _hardtanh(k: Context, x: Array, *, min_val: float = -1.0, max_val: float = 1.0) -> Array:
    return _activate(k, x, "hardtanh", min_val, max_val)


@_defined_as(_hardtanh)
def _(x: Tensor, *, min_val: float, max_val: float) -> Tensor:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


def hardtanh(
    x: TensorLike, min_val: float = -1.0, max_val: float = 1.0, *, out: TensorLike | None = None
) -> Tensor:
    """Clip `x` to `min_val` and `max_val`. The gradient is zero at and beyond those limits."""
    return _hardtanh(x, min_val=min_val, max_val=max_val, out=out)


def relu6(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """Clip `x` to the range from 0 to 6."""
    return hardtanh(x, 0.0, 6.0, out=out)


@_activation
def _hardsigmoid(k: Context, x: Array) -> Array:
    return _activate(k, x, "hardsigmoid")


@_defined_as(_hardsigmoid)
def _(x: Tensor) -> Tensor:
    return (hardtanh(x, -3.0, 3.0) + 3) / 6


def hardsigmoid(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return _hardsigmoid(x, out=out)


@_activation
def _hardswish(k: Context, x: Array) -> Array:
    return _activate(k, x, "hardswish")


@_defined_as(_hardswish)
def _(x: Tensor) -> Tensor:
    return x * hardsigmoid(x)


def hardswish(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return _hardswish(x, out=out)


def _prelu_shape(x: Shape, weight: Shape) -> Shape:
    channels = x[1] if len(x) > 1 else 1
    if len(weight) > 1 or (weight and differ(weight[0], 1) and differ(weight[0], channels)):
        raise InputError(
            f"expected one slope, or one for each channel of an input of shape {x}, "
            f"found a weight of shape {weight}"
        )
    return x


def _along_channels(weight: Any, rank: int) -> Any:
    return weight.reshape([weight.size if axis == 1 else 1 for axis in range(rank)])


@op(shape=_prelu_shape, batch=batching.first_axis_of_first_operand)
def _prelu(k: Context, x: Array, weight: Array) -> Array:
    return kernels.prelu(k, x, _along_channels(weight, x.ndim))


@backward_of(_prelu)
def _prelu_backward(k: Context, g: Array, x: Array, weight: Array, *, needs: Any) -> list[Array]:
    slope = _along_channels(weight, x.ndim)
    return [
        kernels.prelu_backward(k, g, x, slope) if needs[0] else None,
        kernels.prelu_backward_slope(k, g, x, slope.shape).reshape(weight.shape)
        if needs[1]
        else None,
    ]


@_prelu.definition
def _(x: Any, weight: Any) -> Tensor:
    if isinstance(weight, Tensor):
        weight = _along_channels(weight, len(shape_of(x) or ()))
    return where(x > 0, x, x * weight)


def prelu(x: TensorLike, weight: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`leaky_relu` with a learned slope. `weight` holds one slope, or one per channel (axis 1)."""
    return _prelu(x, weight, out=out)


def _from_the_top(x: Tensor, axis: int) -> Tensor:
    """Subtract the largest value along the axis, so that no exponential overflows."""
    return x if 0 in x.shape else x - largest(stop_gradient(x), axis, keepdims=True)


@op(shape=same_shape_along, style="kernel", batch=batching.along_another_axis)
def _softmax(k: Context, x: Array, *, axis: int = -1) -> Array:
    return softmaxes.softmax(k, x, axis)


@backward_of(_softmax)
def _softmax_backward(k: Context, g: Array, y: Array, *, axis: int) -> Array:
    return softmaxes.softmax_backward(k, g, y, axis)


@_softmax.definition
def _(x: Tensor, *, axis: int) -> Tensor:
    terms = exp(_from_the_top(x, axis))
    return terms / terms.sum(axis, keepdims=True)


def softmax(x: TensorLike, axis: int = -1, *, out: TensorLike | None = None) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    return _softmax(x, axis=axis, out=out)


@op(shape=same_shape_along, style="kernel", batch=batching.along_another_axis)
def _log_softmax(k: Context, x: Array, *, axis: int = -1) -> Array:
    return softmaxes.log_softmax(k, x, axis)


@backward_of(_log_softmax)
def _log_softmax_backward(k: Context, g: Array, y: Array, *, axis: int) -> Array:
    return softmaxes.log_softmax_backward(k, g, y, axis)


@_log_softmax.definition
def _(x: Tensor, *, axis: int) -> Tensor:
    shifted = _from_the_top(x, axis)
    return shifted - log(exp(shifted).sum(axis, keepdims=True))


def log_softmax(x: TensorLike, axis: int = -1, *, out: TensorLike | None = None) -> Tensor:
    """The logarithm of `softmax`. It stays finite even where `softmax` would round to zero."""
    return _log_softmax(x, axis=axis, out=out)

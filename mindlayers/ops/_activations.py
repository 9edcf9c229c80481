"""Activation functions."""

from typing import Annotated, Any, Literal

from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import IN_MEMORY, Array
from mindlayers._errors import InputError, SettingError
from mindlayers._ir.dims import Shape, differ
from mindlayers._ir.shapes import checked_axis, same_shape
from mindlayers.compat import activations as kernels
from mindlayers.compat import softmax as softmaxes
from mindlayers.compat.kernel import Context, widen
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


def _activate(k: Context, x: Array, name: str, *settings: float) -> tuple[Array, Any]:
    x = _as_array(k, x)
    y = kernels.activate(k, x, name, *settings)
    return y, [lambda g: kernels.activate_backward(k, g, x, name, *settings)]


@_activation
def _relu(k: Context, x: Array) -> tuple[Array, Any]:
    y = kernels.relu(k, _as_array(k, x))
    return y, [lambda g: kernels.relu_backward(k, g, y)]


def relu(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`max(x, 0)`."""
    return _relu(x, out=out)


@_activation
def _sigmoid(k: Context, x: Array) -> tuple[Array, Any]:
    y = kernels.activate(k, _as_array(k, x), "sigmoid")
    return y, [lambda g: kernels.sigmoid_backward(k, g, y)]


def sigmoid(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return _sigmoid(x, out=out)


@_activation
def _erf(k: Context, x: Array) -> tuple[Array, Any]:
    return _activate(k, x, "erf")


def erf(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """The error function."""
    return _erf(x, out=out)


@_activation
def _gelu(k: Context, x: Array, *, approximate: Approximation = "none") -> tuple[Array, Any]:
    return _activate(k, x, "gelu" if approximate == "none" else "gelu_tanh")


def gelu(
    x: TensorLike, approximate: Approximation = "none", *, out: TensorLike | None = None
) -> Tensor:
    """`x * (1 + erf(x / sqrt(2))) / 2`, or its approximation through `tanh`."""
    return _gelu(x, approximate=approximate, out=out)


@_activation
def _silu(k: Context, x: Array) -> tuple[Array, Any]:
    return _activate(k, x, "silu")


def silu(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`x * sigmoid(x)`."""
    return _silu(x, out=out)


@_activation
def _mish(k: Context, x: Array) -> tuple[Array, Any]:
    return _activate(k, x, "mish")


def mish(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return _mish(x, out=out)


@_activation
def _leaky_relu(k: Context, x: Array, *, negative_slope: float = 0.01) -> tuple[Array, Any]:
    return _activate(k, x, "leaky_relu", negative_slope)


def leaky_relu(
    x: TensorLike, negative_slope: float = 0.01, *, out: TensorLike | None = None
) -> Tensor:
    """`x` above zero, and `negative_slope * x` elsewhere."""
    return _leaky_relu(x, negative_slope=negative_slope, out=out)


@_activation
def _elu(k: Context, x: Array, *, alpha: float = 1.0) -> tuple[Array, Any]:
    return _activate(k, x, "elu", alpha)


def elu(x: TensorLike, alpha: float = 1.0, *, out: TensorLike | None = None) -> Tensor:
    """`x` above zero, and `alpha * (exp(x) - 1)` elsewhere."""
    return _elu(x, alpha=alpha, out=out)


@_activation
def _selu(k: Context, x: Array) -> tuple[Array, Any]:
    return _activate(k, x, "selu")


def selu(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`1.0507 * elu(x, 1.6733)`, with the constants that keep unit variance."""
    return _selu(x, out=out)


@_activation
def _softplus(
    k: Context, x: Array, *, beta: Positive = 1.0, threshold: float = 20.0
) -> tuple[Array, Any]:
    return _activate(k, x, "softplus", beta, threshold)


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
def _hardtanh(
    k: Context, x: Array, *, min_val: float = -1.0, max_val: float = 1.0
) -> tuple[Array, Any]:
    return _activate(k, x, "hardtanh", min_val, max_val)


def hardtanh(
    x: TensorLike, min_val: float = -1.0, max_val: float = 1.0, *, out: TensorLike | None = None
) -> Tensor:
    """`x` held between two limits. The gradient is zero at the limits and beyond them."""
    return _hardtanh(x, min_val=min_val, max_val=max_val, out=out)


def relu6(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`x` held between 0 and 6."""
    return hardtanh(x, 0.0, 6.0, out=out)


@_activation
def _hardsigmoid(k: Context, x: Array) -> tuple[Array, Any]:
    return _activate(k, x, "hardsigmoid")


def hardsigmoid(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return _hardsigmoid(x, out=out)


@_activation
def _hardswish(k: Context, x: Array) -> tuple[Array, Any]:
    return _activate(k, x, "hardswish")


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


@op(shape=_prelu_shape)
def _prelu(k: Context, x: Array, weight: Array) -> tuple[Array, Any]:
    slope = weight.reshape([weight.size if axis == 1 else 1 for axis in range(x.ndim)])
    return kernels.prelu(k, x, slope), [
        lambda g: kernels.prelu_backward(k, g, x, slope),
        lambda g: kernels.prelu_backward_slope(k, g, x, slope.shape).reshape(weight.shape),
    ]


def prelu(x: TensorLike, weight: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`leaky_relu` with a learned slope: one in all, or one for each index of axis 1."""
    return _prelu(x, weight, out=out)


def _along_axis(x: Shape, *, axis: int) -> Shape:
    checked_axis(axis, x)
    return x


@op(shape=_along_axis, style="kernel")
def _softmax(k: Context, x: Array, *, axis: int = -1) -> tuple[Array, Any]:
    y = softmaxes.softmax(k, x, axis)
    return y, [lambda g: softmaxes.softmax_backward(k, g, y, axis)]


def softmax(x: TensorLike, axis: int = -1, *, out: TensorLike | None = None) -> Tensor:
    """`exp(x)`, scaled to sum to 1 along `axis`."""
    return _softmax(x, axis=axis, out=out)


@op(shape=_along_axis, style="kernel")
def _log_softmax(k: Context, x: Array, *, axis: int = -1) -> tuple[Array, Any]:
    y = softmaxes.log_softmax(k, x, axis)
    return y, [lambda g: softmaxes.log_softmax_backward(k, g, y, axis)]


def log_softmax(x: TensorLike, axis: int = -1, *, out: TensorLike | None = None) -> Tensor:
    """The logarithm of `softmax`, which stays finite where that would underflow."""
    return _log_softmax(x, axis=axis, out=out)

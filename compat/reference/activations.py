"""Activation functions. At a kink, each takes the slope that PyTorch takes."""

import math
from collections.abc import Callable
from typing import Any

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, kernel
from mindlayers.compat.reference import special
from mindlayers.compat.reference.formulas import elementwise, kept

SELU_ALPHA = 1.6732632423543772848170429916717
SELU_SCALE = 1.0507009873554804934193349852946
_NO_TAIL = 40  # the normal distribution's tail is zero from here on
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def _positive(xp: Any, x: Array) -> Array:
    return xp.maximum(x, 0)


def _negative(xp: Any, x: Array) -> Array:
    return xp.minimum(x, 0)


def _clamp(xp: Any, x: Array, low: float, high: float) -> Array:
    return xp.clip(x, low, high)


def _clamp_backward(xp: Any, grad: Array, x: Array, low: float, high: float) -> Array:
    return kept(xp, grad, ~((x <= low) | (x >= high)))


def _leaky_relu(xp: Any, x: Array, slope: Array) -> Array:
    if isinstance(slope, float) and 0 < slope <= 1:
        return xp.maximum(x, slope * x)
    return _positive(xp, x) + slope * _negative(xp, x)


def _leaky_relu_backward(xp: Any, grad: Array, x: Array, slope: Array) -> Array:
    rising = x > 0
    return kept(xp, grad, rising) + slope * kept(xp, grad, ~rising)


def _elu(xp: Any, x: Array, alpha: float) -> Array:
    return _positive(xp, x) + alpha * special.expm1_of_negative(xp, _negative(xp, x))


def _elu_backward(xp: Any, grad: Array, x: Array, alpha: float) -> Array:
    return _leaky_relu_backward(xp, grad, x, alpha * xp.exp(_negative(xp, x)))


def _gelu(xp: Any, x: Array) -> Array:
    size, y = xp.minimum(xp.abs(x), _NO_TAIL), _positive(xp, x)
    y -= special.times_normal_tail(xp, size, size)
    return y


def _gelu_backward(xp: Any, grad: Array, x: Array) -> Array:
    size = xp.minimum(xp.abs(x), _NO_TAIL)
    slope = xp.exp(x * x * -0.5)
    slope *= size
    slope *= -1 / math.sqrt(2 * math.pi)
    slope += special.times_normal_tail(xp, 1, size)
    # So far this is the slope at -abs(x), and the slopes at x and -x sum to 1.
    slope += (x > 0) * (1 - 2 * slope)
    return grad * slope


def _gelu_tanh(xp: Any, x: Array) -> Array:
    return special.times_sigmoid(xp, x, x * (GELU_LINEAR + GELU_CUBIC * (x * x)))


def _gelu_tanh_backward(xp: Any, grad: Array, x: Array) -> Array:
    x = xp.clip(x, -30, 30)  # the slope is flat out there, and the cube could overflow
    square = x * x
    gate = special.sigmoid(xp, x * (GELU_LINEAR + GELU_CUBIC * square))
    return grad * gate * (1 + (1 - gate) * x * (GELU_LINEAR + 3 * GELU_CUBIC * square))


def _sigmoid_backward(xp: Any, grad: Array, x: Array) -> Array:
    gate = special.sigmoid(xp, x)
    return grad * gate * (1 - gate)


def _silu_backward(xp: Any, grad: Array, x: Array) -> Array:
    gate = special.sigmoid(xp, x)
    return grad * gate * (1 + x * (1 - gate))


def _mish_gate(xp: Any, x: Array) -> Array:
    """`tanh(softplus(x))` from a single exponential."""
    growth = xp.exp(xp.minimum(x, 20))
    growth *= growth + 2
    return growth / (growth + 2)


def _mish_backward(xp: Any, grad: Array, x: Array) -> Array:
    gate = _mish_gate(xp, x)
    return grad * (gate + special.times_sigmoid(xp, x, x) * (1 - gate * gate))


def _softplus(xp: Any, x: Array, beta: float, threshold: float) -> Array:
    scaled = x * beta
    return xp.where(scaled > threshold, x, special.softplus(xp, scaled) / beta)


def _softplus_backward(xp: Any, grad: Array, x: Array, beta: float, threshold: float) -> Array:
    scaled = x * beta
    return xp.where(scaled > threshold, grad, special.times_sigmoid(xp, grad, scaled))


def _hardsigmoid(xp: Any, x: Array) -> Array:
    return _clamp(xp, x + 3, 0, 6) / 6


def _hardswish_backward(xp: Any, grad: Array, x: Array) -> Array:
    return _clamp_backward(xp, grad * (x / 3 + 0.5), x, -3, 3) + kept(xp, grad, x >= 3)


# By name: the value, of (xp, x, *settings), and the gradient, of (xp, grad, x, *settings).
FORMULAS: dict[str, tuple[Callable[..., Array], Callable[..., Array]]] = {
    "elu": (_elu, _elu_backward),
    "erf": (special.erf, lambda xp, grad, x: grad * xp.exp(-x * x) * (2 / math.sqrt(math.pi))),
    "gelu": (_gelu, _gelu_backward),
    "gelu_tanh": (_gelu_tanh, _gelu_tanh_backward),
    "hardsigmoid": (_hardsigmoid, lambda xp, grad, x: _clamp_backward(xp, grad / 6, x, -3, 3)),
    "hardswish": (lambda xp, x: x * _hardsigmoid(xp, x), _hardswish_backward),
    "hardtanh": (_clamp, _clamp_backward),
    "leaky_relu": (_leaky_relu, _leaky_relu_backward),
    "mish": (lambda xp, x: x * _mish_gate(xp, x), _mish_backward),
    "selu": (
        lambda xp, x: SELU_SCALE * _elu(xp, x, SELU_ALPHA),
        lambda xp, grad, x: SELU_SCALE * _elu_backward(xp, grad, x, SELU_ALPHA),
    ),
    "sigmoid": (special.sigmoid, _sigmoid_backward),
    "silu": (lambda xp, x: special.times_sigmoid(xp, x, x), _silu_backward),
    "softplus": (_softplus, _softplus_backward),
}


@kernel
def activate(k: Context, x: Array, name: str, *settings: float) -> Array:
    """The activation that `FORMULAS` has under `name`."""
    value = FORMULAS[name][0]
    return elementwise(lambda x: value(k.xp, x, *settings), x)


@kernel
def activate_backward(k: Context, grad: Array, x: Array, name: str, *settings: float) -> Array:
    gradient = FORMULAS[name][1]
    return elementwise(lambda x, grad: gradient(k.xp, grad, x, *settings), x, grad)


@kernel
def relu(k: Context, x: Array) -> Array:
    return k.xp.maximum(x, 0)


@kernel
def relu_backward(k: Context, grad: Array, y: Array) -> Array:
    """ReLU's gradient, from its output. The next layer keeps that, so the input can be freed."""
    return kept(k.xp, grad, y != 0)


@kernel
def sigmoid_backward(k: Context, grad: Array, y: Array) -> Array:
    return grad * y * (1 - y)


@kernel
def prelu(k: Context, x: Array, slope: Array) -> Array:
    """`slope` broadcasts to the shape of `x`."""
    return _leaky_relu(k.xp, x, slope)


@kernel
def prelu_backward(k: Context, grad: Array, x: Array, slope: Array) -> Array:
    return _leaky_relu_backward(k.xp, grad, x, slope)


@kernel
def prelu_backward_slope(k: Context, grad: Array, x: Array, shape: tuple[int, ...]) -> Array:
    """`shape` is the slope's, with as many axes as `x`."""
    terms = grad * _negative(k.xp, x)
    shared = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return terms.sum(axis=shared, dtype="float64", keepdims=True).astype(x.dtype)

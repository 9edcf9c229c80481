"""Activations, pointwise losses and masks, as formulas."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from mindlayers._backends.native.formulas import Formula
from mindlayers._backends.native.kernels.registry import replaces
from mindlayers._backends.native.machine import Machine, need, need_floats
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import activations, dropout, formulas, losses, random, rounding

formula = lru_cache(maxsize=256, typed=True)(Formula)


def _silu_backward(xp: Any, grad: Any, x: Any) -> Any:
    gate = xp.sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


def _gelu_tanh(xp: Any, x: Any) -> Any:
    return x * xp.sigmoid(x * (activations.GELU_LINEAR + activations.GELU_CUBIC * (x * x)))


# The commonest activations have steps of their own. The others are the reference's formulas.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    **activations.FORMULAS,
    "gelu": (lambda xp, x: xp.gelu(x), lambda xp, grad, x: grad * xp.gelu_slope(x)),
    "gelu_tanh": (_gelu_tanh, activations.FORMULAS["gelu_tanh"][1]),
    "sigmoid": (lambda xp, x: xp.sigmoid(x), activations.FORMULAS["sigmoid"][1]),
    "silu": (lambda xp, x: xp.silu(x), _silu_backward),
}
_RELU = Formula(lambda xp, x: xp.maximum(x, 0), 1)
_KEPT = Formula(lambda xp, x, keep: xp.kept(x, keep), 2)


def _sigmoid_backward(xp: Any, grad: Any, y: Any) -> Any:
    return grad * y * (1 - y)


def _scaled_and_kept(xp: Any, x: Any, keep: Any, scale: float) -> Any:
    return xp.kept(x * scale, keep)


def _to_bfloat16(xp: Any, x: Any) -> Any:
    return xp.bfloat16(x)


def _slope_times(xp: Any, *rest: Any) -> Any:
    """The gradient of a loss, from its gradient, its arrays, its settings and its formula."""
    grad, *given, slope = rest
    return slope(xp, *given) * grad


@replaces(activations.activate)
def activate(m: Machine, k: Context, x: Array, name: str, *settings: float) -> Array:
    need_floats(x)
    return m.map(formula(_ACTIVATIONS[name][0], 1, *settings), m.like(x), x)


@replaces(activations.activate_backward)
def activate_backward(
    m: Machine, k: Context, grad: Array, x: Array, name: str, *settings: float
) -> Array:
    need_floats(grad, x)
    return m.map(formula(_ACTIVATIONS[name][1], 2, *settings), m.like(x), grad, x)


@replaces(activations.relu)
def relu(m: Machine, k: Context, x: Array) -> Array:
    need_floats(x)
    return m.map(_RELU, m.like(x), x)


@replaces(activations.relu_backward)
def relu_backward(m: Machine, k: Context, grad: Array, y: Array) -> Array:
    need_floats(grad, y)
    return m.map(_KEPT, m.like(y), grad, y)


@replaces(activations.sigmoid_backward)
def sigmoid_backward(m: Machine, k: Context, grad: Array, y: Array) -> Array:
    need_floats(grad, y)
    return m.map(formula(_sigmoid_backward, 2), m.like(y), grad, y)


@replaces(activations.prelu)
def prelu(m: Machine, k: Context, x: Array, slope: Array) -> Array:
    need_floats(x, slope)
    return m.map(formula(_ACTIVATIONS["leaky_relu"][0], 2), m.like(x), x, slope)


@replaces(activations.prelu_backward)
def prelu_backward(m: Machine, k: Context, grad: Array, x: Array, slope: Array) -> Array:
    need_floats(grad, x, slope)
    return m.map(formula(_ACTIVATIONS["leaky_relu"][1], 3), m.like(x), grad, x, slope)


@replaces(rounding.round_to_bfloat16)
def round_to_bfloat16(m: Machine, k: Context, x: Array) -> Array:
    need_floats(x)
    return m.map(formula(_to_bfloat16, 1), m.like(x), x)


@replaces(losses.pointwise_loss)
def pointwise_loss(
    m: Machine, k: Context, name: str, settings: tuple[float, ...], *arrays: Array
) -> Array:
    need_floats(*arrays)
    loss = formula(losses.FORMULAS[name][0], len(arrays), *settings)
    return m.map(loss, m.like(arrays[0]), *arrays)


@replaces(losses.pointwise_loss_backward)
def pointwise_loss_backward(
    m: Machine,
    k: Context,
    grad: Array,
    position: int,
    name: str,
    settings: tuple[float, ...],
    *arrays: Array,
) -> Array:
    need_floats(grad, *arrays)
    slope = formula(_slope_times, 1 + len(arrays), *settings, losses.FORMULAS[name][1 + position])
    return m.map(slope, m.like(arrays[0]), grad, *arrays)


@replaces(formulas.zero_unless)
def zero_unless(m: Machine, k: Context, values: Array, keep: Array) -> Array:
    need_floats(values)  # the engine declines a mask that is larger than the values
    return m.map(_KEPT, m.like(values), values, keep)


@replaces(dropout.scale_kept)
def scale_kept(m: Machine, k: Context, x: Array, keep: Array, scale: float) -> Array:
    need_floats(x)
    return m.map(formula(_scaled_and_kept, 2, scale), m.like(x), x, keep)


def least_kept_word(rate: float) -> int:
    need(rate < 1)
    return int(rate * 2**32)


@replaces(random.keep_mask)
def keep_mask(m: Machine, k: Context, draw: random.Draw, count: int, rate: float) -> Array:
    keep = m.empty((count,), bool)
    m.run("keep_mask", (keep, m.words_of(draw)), (least_kept_word(rate),))
    return keep


@replaces(dropout.dropout)
def dropped(
    m: Machine, k: Context, x: Array, draw: random.Draw, rate: float
) -> tuple[Array, Array]:
    need_floats(x)
    keep = keep_mask(m, k, draw, x.size, rate).reshape(x.shape)
    return scale_kept(m, k, x, keep, dropout.survivor_scale(rate)), keep

"""Activations, pointwise losses and masks, as formulas."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from mindlayers._backends.native.formulas import Formula
from mindlayers._backends.native.kernels.registry import replaces
from mindlayers._backends.native.machine import FLOAT32, LARGE, Machine, need, need_floats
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


_ARITHMETIC = {
    name: Formula(lambda xp, a, b, name=name: getattr(xp, name)(a, b), 2)
    for name in ("add", "subtract", "multiply", "divide")
}


def _is_large(x: Any) -> bool:
    """Whether this is a large array. A register is not, as NumPy's functions record well on it."""
    return type(x) is np.ndarray and x.size >= LARGE and x.dtype == FLOAT32


@replaces(formulas.arithmetic)
def arithmetic(m: Machine, k: Context, name: str, a: Any, b: Any) -> Array:
    if k.xp is not np or not (_is_large(a) or _is_large(b)) or name not in _ARITHMETIC:
        return getattr(k.xp, name)(a, b)
    arrays = [np.asarray(x, FLOAT32) if type(x) is float else x for x in (a, b)]
    need(all(type(x) is np.ndarray and x.dtype == FLOAT32 for x in arrays))
    y = m.like(*arrays, shape=np.broadcast_shapes(*(x.shape for x in arrays)))
    return m.map(_ARITHMETIC[name], y, *arrays)


@replaces(formulas.reshaped)
def reshaped(m: Machine, k: Context, x: Array, shape: tuple[int, ...]) -> Array:
    if _is_large(x) and not x.flags.c_contiguous:
        try:
            return x.reshape(shape, copy=False)
        except ValueError:
            x, given = m.empty(x.shape), x
            m.run("copy", (x, given))
        except TypeError:  # NumPy 2.0 cannot be told not to copy
            pass
    return x.reshape(shape)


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

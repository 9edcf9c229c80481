"""Activations, a cache-sized chunk at a time."""

import functools

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import activations
from mindlayers.compat.reference.activations import FORMULAS
from mindlayers.compat.tuned.chunks import (
    CHUNK,
    in_chunks,
)
from mindlayers.compat.tuned.overrides.registry import overrides
from mindlayers.compat.tuned.quick import bound, masked, quick_numpy
from mindlayers.compat.tuned.tabulated import Tabulated

_WORTH_A_TABLE = 1024  # elements; a smaller model would not repay the making of the table
_GELU = Tabulated(lambda x: FORMULAS["gelu"][0](np, x))
_GELU_SLOPE = Tabulated(lambda x: FORMULAS["gelu"][1](np, 1, x))


def _is_tabulated(x: Array, name: str) -> bool:
    return name == "gelu" and x.size >= _WORTH_A_TABLE and x.dtype == np.float32


@overrides(activations.activate)
def activate(k: Context, x: Array, name: str, *settings: float) -> Array:
    if _is_tabulated(x, name):
        return in_chunks(_GELU, x, takes_out=True)
    value = FORMULAS[name][0]
    return in_chunks(lambda x: value(quick_numpy, x, *settings), x)


@overrides(activations.activate_backward)
def activate_backward(k: Context, grad: Array, x: Array, name: str, *settings: float) -> Array:
    if _is_tabulated(x, name):
        return in_chunks(lambda x, grad: _GELU_SLOPE(x) * grad, x, grad)
    gradient = FORMULAS[name][1]
    return in_chunks(lambda x, grad: gradient(quick_numpy, grad, x, *settings), x, grad)


def _relu(x: Array, out: Array | None = None) -> Array:
    return np.maximum(x, bound(x, 0), out=out)


def _relu_backward(y: Array, grad: Array, out: Array | None = None) -> Array:
    return masked(grad, y != 0, out)


@overrides(activations.relu)
def relu(k: Context, x: Array) -> Array:
    return _relu(x) if x.size <= CHUNK else in_chunks(_relu, x, takes_out=True)


@overrides(activations.relu_backward)
def relu_backward(k: Context, grad: Array, y: Array) -> Array:
    if y.size <= CHUNK:
        return _relu_backward(y, grad)
    return in_chunks(_relu_backward, y, grad, takes_out=True)


@overrides(activations.sigmoid_backward)
def sigmoid_backward(k: Context, grad: Array, y: Array) -> Array:
    return in_chunks(lambda y, grad: grad * y * (1 - y), y, grad)


@overrides(activations.prelu)
def prelu(k: Context, x: Array, slope: Array) -> Array:
    return in_chunks(functools.partial(FORMULAS["leaky_relu"][0], quick_numpy), x, slope)


@overrides(activations.prelu_backward)
def prelu_backward(k: Context, grad: Array, x: Array, slope: Array) -> Array:
    return in_chunks(functools.partial(FORMULAS["leaky_relu"][1], quick_numpy), grad, x, slope)


@overrides(activations.prelu_backward_slope)
def prelu_backward_slope(k: Context, grad: Array, x: Array, shape: tuple[int, ...]) -> Array:
    terms = in_chunks(lambda grad, x: grad * quick_numpy.minimum(x, 0), grad, x)
    shared = tuple(axis for axis, size in enumerate(shape) if size == 1)
    return terms.sum(axis=shared, dtype="float64", keepdims=True).astype(x.dtype)

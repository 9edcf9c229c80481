"""Initial values for `param`. An initialiser is any function from a shape to an array.

Values are drawn on the host from `seed`'s bits, so they are the same on every device.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mindlayers._core.random import next_weight_draw
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import random

__all__ = [
    "fan_in_uniform",
    "glorot_uniform",
    "he_uniform",
    "normal",
    "ones",
    "per_layer",
    "uniform",
    "zeros",
]

_Shape: TypeAlias = tuple[int, ...]
_Initializer: TypeAlias = Callable[[_Shape], NDArray[Any]]


def zeros(shape: _Shape) -> NDArray[Any]:
    """Fill the weight with zeros."""
    return np.zeros(shape, np.float32)


def ones(shape: _Shape) -> NDArray[Any]:
    """Fill the weight with ones."""
    return np.ones(shape, np.float32)


def uniform(bound: float) -> _Initializer:
    """An initialiser that draws uniformly between `-bound` and `bound`."""

    def draw(shape: _Shape) -> NDArray[Any]:
        values: NDArray[Any] = random.uniform(Context(), next_weight_draw(), math.prod(shape))
        values -= 0.5
        values *= 2 * bound
        return values.reshape(shape)

    return draw


def normal(std: float = 1.0) -> _Initializer:
    """An initialiser that draws from a normal distribution with a mean of zero."""

    def draw(shape: _Shape) -> NDArray[Any]:
        values: NDArray[Any] = random.normal(Context(), next_weight_draw(), math.prod(shape))
        values *= std
        return values.reshape(shape)

    return draw


def _fan_in(shape: _Shape) -> int:
    return max(math.prod(shape[1:] or shape), 1)


def fan_in_uniform(shape: _Shape) -> NDArray[Any]:
    """Draw uniformly within `1 / sqrt(fan_in)`, as PyTorch does for dense and conv weights."""
    return uniform(_fan_in(shape) ** -0.5)(shape)


def he_uniform(shape: _Shape) -> NDArray[Any]:
    """Draw uniformly within `sqrt(6 / fan_in)`, which keeps the variance through a ReLU."""
    return uniform(math.sqrt(6 / _fan_in(shape)))(shape)


def glorot_uniform(shape: _Shape) -> NDArray[Any]:
    """Draw uniformly within `sqrt(6 / (fan_in + fan_out))`, as Keras does by default."""
    fan_out = math.prod(shape[:1] + shape[2:])
    return uniform(math.sqrt(6 / (_fan_in(shape) + fan_out)))(shape)


@dataclass(frozen=True)
class _PerLayer:
    choose: Callable[[Any], _Initializer | ArrayLike]


def per_layer(choose: Callable[[Any], _Initializer | ArrayLike]) -> _PerLayer:
    """Choose an initialiser from the layer's settings.

    For example: `per_layer(lambda layer: normal(layer.std))`.
    """
    return _PerLayer(choose)


def __dir__() -> list[str]:
    return __all__

"""A dense layer on the host, with its bias, residual and clamp applied in place."""

import math

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.tuned.products import WAKES_BLAS, product


class PreparedDense:
    """A dense layer. `weight` and `bias` must have the inputs' dtype, and must not change."""

    def __init__(self, weight: Array, bias: Array | None) -> None:
        # A transposed copy would be quicker for small weights, but round unlike a plain call.
        self.transposed = weight.T
        self.bias = None if bias is None else bias.reshape(1, -1)
        # NumPy's `maximum` is several times quicker against a row than against a number.
        self.zeros = np.zeros((1, len(weight)), weight.dtype)

    def __call__(
        self, x: Array, residual: Array | None = None, clamp: tuple[float, float] | None = None
    ) -> Array:
        """`clip(x @ weight.T + bias + residual, *clamp)` in a new array."""
        rows = x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
        small = len(rows) * self.transposed.size < WAKES_BLAS and rows.shape[1] > 1
        y = rows.dot(self.transposed) if small else product(rows, self.transposed)
        if self.bias is not None:
            y += self.bias
        shaped = y if rows is x else y.reshape(*x.shape[:-1], y.shape[1])
        if residual is not None:
            shaped += residual
        if clamp == (0, math.inf):
            np.maximum(y, self.zeros, out=y)
        elif clamp is not None:
            y.clip(*clamp, out=y)
        return shaped

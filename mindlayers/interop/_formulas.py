"""Activations that several frameworks have and that are no op of ours, written with our ops."""

from mindlayers import ops
from mindlayers._core.tensor import Tensor


def glu(x: Tensor, dim: int = -1) -> Tensor:
    values, gates = ops.split(x, 2, dim)
    return values * ops.sigmoid(gates)


def softsign(x: Tensor) -> Tensor:
    return x / (1 + ops.abs(x))


def log_sigmoid(x: Tensor) -> Tensor:
    return -ops.softplus(-x)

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


def ramp(x: Tensor) -> Tensor:
    """The hard sigmoid of Keras 2 and DL4J, which is steeper than PyTorch's."""
    return ops.hardtanh(0.2 * x + 0.5, 0.0, 1.0)

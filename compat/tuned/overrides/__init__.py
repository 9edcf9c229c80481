"""The NumPy back end's kernels, each with the signature of the reference one that it replaces."""

from mindlayers.compat.tuned.overrides import (  # noqa: F401
    activations,
    attention,
    channel_norms,
    convolution,
    dropout,
    embedding,
    linear,
    losses,
    norms,
    optimizers,
    padding,
    pooling,
    resampling,
    softmax,
    statistics,
)
from mindlayers.compat.tuned.overrides.registry import OVERRIDES

__all__ = ["OVERRIDES"]

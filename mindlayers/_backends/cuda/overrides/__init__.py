"""Launches of the kernels in `../kernels`, each with the signature of the one it replaces."""

from mindlayers._backends.cuda.overrides import (  # noqa: F401
    attention,
    compact,
    contraction,
    copies,
    elementwise,
    embedding,
    fourier,
    indices,
    norms,
    optimizers,
    padding,
    random,
    softmax,
    sorting,
    sums,
    tables,
    windows,
)
from mindlayers._backends.cuda.overrides.registry import OVERRIDES

__all__ = ["OVERRIDES"]

"""The engine's kernels. Each takes a machine, and then the arguments of the one that it replaces.

A kernel raises `Declined` for whatever the C library does not cover, and NumPy then runs it.
"""

from mindlayers._backends.native.kernels import (  # noqa: F401
    elementwise,
    images,
    norms,
    products,
    sequences,
    training,
)
from mindlayers._backends.native.kernels.registry import KERNELS

__all__ = ["KERNELS"]

"""Pairwise arithmetic, with broadcasting."""

from typing import Any

from mindlayers._core.op import op
from mindlayers._core.shapes import broadcast
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context

__all__ = ["add", "multiply"]


@op(shape=broadcast, domain="any", style="elementwise")
def _add(k: Context, a: Array, b: Array) -> Any:
    return k.xp.add(a, b), [lambda g: g, lambda g: g]


@op(shape=broadcast, domain="any", style="elementwise")
def _multiply(k: Context, a: Array, b: Array) -> Any:
    return k.xp.multiply(a, b), [lambda g: g * b, lambda g: g * a]


def add(a: TensorLike, b: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`a + b`."""
    return _add(a, b, out=out)


def multiply(a: TensorLike, b: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """`a * b`."""
    return _multiply(a, b, out=out)

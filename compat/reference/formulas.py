"""Helpers for elementwise formulas, which are functions of `(xp, *arrays, *settings)`."""

from collections.abc import Callable
from typing import Any

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, exact_kernel


def elementwise(formula: Callable[..., Array], *arrays: Array) -> Array:
    """`formula(*arrays)`, where the others broadcast to the first.

    Arrays with no axes are given one, or NumPy would make scalars, which take no `out=`.
    """
    if arrays[0].ndim:
        return formula(*arrays)
    return formula(*(a.reshape(1) for a in arrays)).reshape(())


def kept(xp: Any, values: Array, keep: Array) -> Array:
    """`values` where `keep` is true and zero elsewhere, even in place of infinity or NaN."""
    return xp.where(keep, values, values.dtype.type(0))


@exact_kernel
def arithmetic(k: Context, name: str, a: Any, b: Any) -> Array:
    """NumPy's function of this name, such as `add`, of two arrays or numbers."""
    return getattr(k.xp, name)(a, b)


@exact_kernel
def reshaped(k: Context, x: Array, shape: tuple[int, ...]) -> Array:
    """A view in another shape, or else a row-major copy."""
    return x.reshape(shape)


@exact_kernel
def zero_unless(k: Context, values: Array, keep: Array) -> Array:
    """`kept` as a kernel, for whole arrays outside a formula."""
    return kept(k.xp, values, keep)

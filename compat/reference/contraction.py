"""Sums of products over axes that are named by letters."""

from collections.abc import Sequence
from typing import Any

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, exact_kernel


@exact_kernel
def contract(k: Context, terms: Sequence[str], arrays: Sequence[Array], result: str) -> Array:
    return einsum(k.xp, terms, arrays, result)


def einsum(xp: Any, terms: Sequence[str], arrays: Sequence[Array], result: str) -> Array:
    return xp.asarray(xp.einsum(f"{','.join(terms)}->{result}", *arrays, optimize=len(arrays) > 1))

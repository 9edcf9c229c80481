"""Contractions that are matrix products, for which CuPy's einsum would use no tensor cores."""

import math
from collections.abc import Sequence

from mindlayers._backends.cuda.overrides.registry import overrides
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import contraction
from mindlayers.compat.reference.linear import matmul


@overrides(contraction.contract)
def contract(k: Context, terms: Sequence[str], arrays: Sequence[Array], result: str) -> Array:
    if _is_product(terms, result) and all(x.dtype.kind == "f" for x in arrays):
        return _as_product(k, terms, arrays, result)
    return NotImplemented


def _is_product(terms: Sequence[str], result: str) -> bool:
    """Two terms with no diagonal, whose sums are all over letters that they share."""
    if len(terms) != 2 or any(len(set(term)) < len(term) for term in terms):
        return False
    left, right = map(set, terms)
    return left ^ right <= set(result) < left | right


def _as_product(k: Context, terms: Sequence[str], arrays: Sequence[Array], result: str) -> Array:
    (left, right), (a, b) = terms, arrays
    sizes = dict(zip(left + right, a.shape + b.shape))
    batch = [c for c in left if c in right and c in result]
    summed = [c for c in left if c not in result]
    rows, columns = [c for c in left if c not in right], [c for c in right if c not in left]

    def matrices(term: str, x: Array, *groups: list[str]) -> Array:
        ordered = x.transpose([term.index(c) for group in groups for c in group])
        return ordered.reshape([math.prod(sizes[c] for c in group) for group in groups])

    y = matmul(
        k, matrices(left, a, batch, rows, summed), matrices(right, b, batch, summed, columns)
    )
    letters = batch + rows + columns
    return y.reshape([sizes[c] for c in letters]).transpose([letters.index(c) for c in result])

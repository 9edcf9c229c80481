"""Sums of products in Einstein's notation."""

import math
import re
import string
from collections.abc import Sequence
from typing import Any

from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array
from mindlayers._errors import InputError, SettingError
from mindlayers._ir.dims import Shape, differ
from mindlayers._ir.shapes import broadcast
from mindlayers.compat.kernel import Context
from mindlayers.compat.linear import matmul
from mindlayers.compat.threads import limited_blas
from mindlayers.ops._elementwise import numbers_only

__all__ = ["einsum"]

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?")


def parse(equation: str, shapes: Sequence[Shape]) -> tuple[list[str], str]:
    """A letter for every axis of each input, and of the result."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not all(map(_TERM.fullmatch, (*terms, result))):
        raise SettingError(f"expected an equation such as 'ij,jk->ik', found {equation!r:.80}")
    unnamed = [len(shape) - len(term.replace("...", "")) for term, shape in zip(terms, shapes)]
    if len(terms) != len(shapes) or any(
        extra < 0 or (extra and "..." not in term) for term, extra in zip(terms, unnamed)
    ):
        found = " and ".join(map(str, shapes)) or "none"
        raise InputError(f"expected inputs with the axes of {equation!r:.80}, found {found}")
    spare = "".join(c for c in string.ascii_letters if c not in equation)[: max(unnamed)]
    if len(spare) < max(unnamed):
        raise InputError(f"expected at most {len(string.ascii_letters)} different axes")
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    terms = [
        term.replace("...", spare[len(spare) - extra :]) for term, extra in zip(terms, unnamed)
    ]
    result = result.replace("...", spare)
    if len(set(result)) < len(result) or not set(result) <= set("".join(terms)):
        raise SettingError(
            f"expected the result to have distinct letters of the inputs, found {equation!r:.80}"
        )
    return terms, result


def _einsum_shape(*shapes: Shape, equation: str) -> Shape:
    terms, result = parse(equation, shapes)
    sizes: dict[str, Any] = {}
    for term, shape in zip(terms, shapes):
        for letter, size in zip(term, shape):
            earlier = sizes.get(letter, 1)
            if differ(size, shape[term.index(letter)]) or (
                differ(size, earlier) and 1 not in (size, earlier)
            ):
                found = " and ".join(map(str, shapes))
                raise InputError(f"expected sizes that agree with {equation!r:.80}, found {found}")
            (sizes[letter],) = broadcast((earlier,), (size,))
    return tuple(sizes[letter] for letter in result)


def _contract(k: Context, terms: Sequence[str], arrays: Sequence[Array], result: str) -> Array:
    # CuPy's einsum would leave tensor cores unused.
    if not k.on_host and _is_product(terms, result) and all(x.dtype.kind == "f" for x in arrays):
        return _as_product(k, terms, arrays, result)
    equation = f"{','.join(terms)}->{result}"
    with limited_blas():
        return k.xp.asarray(k.xp.einsum(equation, *arrays, optimize=len(arrays) > 1))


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


def _without_ones(term: str, x: Array) -> tuple[str, Array]:
    """An axis of size 1 only broadcasts, so the sum is the same without it."""
    kept = [(letter, size) for letter, size in zip(term, x.shape) if size != 1]
    return "".join(letter for letter, _ in kept), x.reshape([size for _, size in kept])


def _gradient(k: Context, term: str, shape: Shape, others: list[tuple[str, Array]]) -> Array:
    sizes = dict(zip(term, shape))
    met = "".join(c for c in sizes if any(c in other for other, _ in others))
    values = _contract(k, [t for t, _ in others], [x for _, x in others], met)
    values = values.reshape([size if letter in met else 1 for letter, size in sizes.items()])
    if len(sizes) == len(term):
        return k.xp.broadcast_to(values, shape)
    # A repeated letter reads a diagonal, and only that has a gradient.
    gradient = k.xp.zeros(shape, values.dtype)
    strides = [sum(s for c, s in zip(term, gradient.strides) if c == letter) for letter in sizes]
    k.xp.lib.stride_tricks.as_strided(gradient, tuple(sizes.values()), strides)[...] = values
    return gradient


@op(shape=_einsum_shape, domain="any", result=numbers_only, is_product=True)
def _einsum(k: Context, *arrays: Array, equation: str) -> Any:
    shapes = [x.shape for x in arrays]
    terms, result = parse(equation, shapes)
    inputs = list(map(_without_ones, terms, arrays))
    result = "".join(c for c in result if any(c in term for term, _ in inputs))
    y = _contract(k, [t for t, _ in inputs], [x for _, x in inputs], result)
    plain = y.shape

    def backward(g: Array, needs: list[bool]) -> list[Array]:
        gradients = []
        for place, (term, x) in enumerate(inputs):
            others = [(result, g.reshape(plain)), *inputs[:place], *inputs[place + 1 :]]
            found = _gradient(k, term, x.shape, others) if needs[place] else None
            gradients.append(None if found is None else found.reshape(shapes[place]))
        return gradients

    return y.reshape(_einsum_shape(*shapes, equation=equation)), backward


def einsum(equation: str, *arrays: TensorLike, out: TensorLike | None = None) -> Tensor:
    """NumPy's `einsum`, with ellipses, diagonals and broadcasting.

    >>> einsum("ij,j->i", [[1, 2], [3, 4]], [10, 1]).tolist()
    [12, 34]
    """
    return _einsum(*arrays, equation=equation, out=out)

"""Sums of products in Einstein's notation."""

import re
import string
from collections.abc import Sequence
from typing import Any

from mindlayers._core.fused import backward_of
from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array
from mindlayers._errors import InputError, SettingError
from mindlayers._ir.dims import Shape, differ
from mindlayers._ir.shapes import broadcast
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.contraction import contract
from mindlayers.ops._elementwise import numbers_only

__all__ = ["einsum"]

_TERM = re.compile(r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?")


def parse(equation: str, shapes: Sequence[Shape]) -> tuple[list[str], str]:
    """Expand the equation to one letter for every axis of each input, and of the result."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not all(map(_TERM.fullmatch, (*terms, result))):
        raise SettingError(f"expected an equation such as 'ij,jk->ik', found {equation!r:.80}")
    unnamed = [len(shape) - len(term.replace("...", "")) for term, shape in zip(terms, shapes)]
    if len(terms) != len(shapes) or any(
        extra < 0 or (extra and "..." not in term) for term, extra in zip(terms, unnamed)
    ):
        found = " and ".join(map(str, shapes)) or "none"
        raise InputError(f"expected input shapes that match {equation!r:.80}, found {found}")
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
            f"expected distinct letters of the inputs after '->', found {equation!r:.80}"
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


def _without_ones(term: str, x: Array) -> tuple[str, Array]:
    """Drop the axes of size 1. They only broadcast, so the sum is the same without them."""
    kept = [(letter, size) for letter, size in zip(term, x.shape) if size != 1]
    return "".join(letter for letter, _ in kept), x.reshape([size for _, size in kept])


def _gradient(k: Context, term: str, shape: Shape, others: list[tuple[str, Array]]) -> Array:
    sizes = dict(zip(term, shape))
    met = "".join(c for c in sizes if any(c in other for other, _ in others))
    values = contract(k, [t for t, _ in others], [x for _, x in others], met)
    values = values.reshape([size if letter in met else 1 for letter, size in sizes.items()])
    if len(sizes) == len(term):
        return k.xp.broadcast_to(values, shape)
    # A repeated letter reads a diagonal, and only that has a gradient.
    gradient = k.xp.zeros(shape, values.dtype)
    strides = [sum(s for c, s in zip(term, gradient.strides) if c == letter) for letter in sizes]
    k.xp.lib.stride_tricks.as_strided(gradient, tuple(sizes.values()), strides)[...] = values
    return gradient


@op(shape=_einsum_shape, domain="any", result=numbers_only, is_product=True)
def _einsum(k: Context, *arrays: Array, equation: str) -> Array:
    shapes = [x.shape for x in arrays]
    terms, result = parse(equation, shapes)
    inputs = list(map(_without_ones, terms, arrays))
    result = "".join(c for c in result if any(c in term for term, _ in inputs))
    y = contract(k, [t for t, _ in inputs], [x for _, x in inputs], result)
    return y.reshape(_einsum_shape(*shapes, equation=equation))


@backward_of(_einsum, linear_in=range(2**16))
def _einsum_backward(
    k: Context, g: Array, *arrays: Array, needs: Any, shapes: list[Shape], equation: str
) -> list[Array]:
    terms, result = parse(equation, shapes)
    gradients: list[Array] = []
    for place, (term, shape) in enumerate(zip(terms, shapes)):
        if not needs[place]:
            gradients.append(None)
            continue
        others = [_without_ones(t, x) for i, (t, x) in enumerate(zip(terms, arrays)) if i != place]
        long = [(letter, size) for letter, size in zip(term, shape) if size != 1]
        letters, sizes = "".join(letter for letter, _ in long), tuple(size for _, size in long)
        found = _gradient(k, letters, sizes, [_without_ones(result, g), *others])
        gradients.append(found.reshape(shape))
    return gradients


def einsum(equation: str, *arrays: TensorLike, out: TensorLike | None = None) -> Tensor:
    """NumPy's `einsum`, with ellipses, diagonals and broadcasting.

    >>> einsum("ij,j->i", [[1, 2], [3, 4]], [10, 1]).tolist()
    [12, 34]
    """
    return _einsum(*arrays, equation=equation, out=out)

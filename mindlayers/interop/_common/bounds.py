"""The range in which an expression of free sizes is certain to lie."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

from mindlayers._ir.dims import expression_of

Bounds = tuple[float, float]


def bounds_of(size: Any, shortest: int = 0) -> Bounds:
    """A lower and an upper bound on a size, if no free axis is shorter than `shortest`."""

    def within(expression: Any) -> Bounds:
        if isinstance(expression, tuple):
            return reduce(_RULES[expression[0]], map(within, expression[1:]))
        return (shortest, math.inf) if isinstance(expression, str) else (expression, expression)

    return within(expression_of(size))


def _product(first: Bounds, second: Bounds) -> Bounds:
    corners = [a * b if a and b else 0 for a in first for b in second]
    return min(corners), max(corners)


def _quotient(top: Bounds, bottom: Bounds) -> Bounds:
    if bottom[0] <= 0:
        return (0 if min(top[0], bottom[0]) >= 0 else -math.inf), math.inf
    corners = [a if math.isinf(a) else a // b for a in top for b in bottom]
    return min(corners), max(corners)


_RULES: dict[str, Callable[[Bounds, Bounds], Bounds]] = {
    "+": lambda a, b: (a[0] + b[0], a[1] + b[1]),
    "*": _product,
    "//": _quotient,
    "max": lambda a, b: (max(a[0], b[0]), max(a[1], b[1])),
    "min": lambda a, b: (min(a[0], b[0]), min(a[1], b[1])),
}

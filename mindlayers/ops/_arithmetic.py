"""Pairwise arithmetic, with broadcasting."""

from typing import Any

from mindlayers._dtypes import INEXACT, Array
from mindlayers.compat.kernel import Context
from mindlayers.ops._elementwise import binary, numbers_only

__all__ = [
    "add",
    "arctan2",
    "divide",
    "floor_divide",
    "fmod",
    "maximum",
    "minimum",
    "multiply",
    "power",
    "remainder",
    "subtract",
]


def _add(k: Context, a: Array, b: Array) -> Any:
    return k.xp.add(a, b), [lambda g: g, lambda g: g]


def _subtract(k: Context, a: Array, b: Array) -> Any:
    return k.xp.subtract(a, b), [lambda g: g, lambda g: -g]


def _multiply(k: Context, a: Array, b: Array) -> Any:
    return k.xp.multiply(a, b), [lambda g: g * b, lambda g: g * a]


def _divide(k: Context, a: Array, b: Array) -> Any:
    y = k.xp.divide(a, b)
    return y, [lambda g: g / b, lambda g: -g * y / b]


def _remainder(k: Context, a: Array, b: Array) -> Any:
    return k.xp.remainder(a, b), [lambda g: g, lambda g: -g * k.xp.floor_divide(a, b)]


def _fmod(k: Context, a: Array, b: Array) -> Any:
    return k.xp.fmod(a, b), [lambda g: g, lambda g: -g * k.xp.trunc(a / b)]


def _raised(xp: Any, base: Array, exponent: Array) -> Array:
    # `power` is some twenty times slower than multiplying.
    if isinstance(exponent, float) and exponent in (1, 2, 3):
        result = xp.multiply(base, 1 if exponent == 1 else base)
        return result * base if exponent == 3 else result
    return xp.power(base, exponent)


def _power(k: Context, a: Array, b: Array) -> Any:
    xp = k.xp
    if k.precision not in INEXACT:
        # NumPy refuses negative powers of integers, where a GPU cannot: both round towards zero.
        return xp.power(a, abs(b)) * ((b >= 0) | (abs(a) == 1)), None

    def for_base(g: Array) -> Array:
        return g * b * _raised(xp, a, b - (b != 0))  # x ** 0 has no slope, even at 0

    def for_exponent(g: Array) -> Array:
        return xp.where((a == 0) & (b >= 0), 0, g * xp.power(a, b) * xp.log(a))

    return _raised(xp, a, b), [for_base, for_exponent]


def _share(k: Context, g: Array, loses: Array, tied: Array) -> Array:
    return k.xp.where(loses, 0, k.xp.where(tied, g / 2, g))


def _maximum(k: Context, a: Array, b: Array) -> Any:
    return k.xp.maximum(a, b), [
        lambda g: _share(k, g, a < b, a == b),
        lambda g: _share(k, g, b < a, a == b),
    ]


def _minimum(k: Context, a: Array, b: Array) -> Any:
    return k.xp.minimum(a, b), [
        lambda g: _share(k, g, a > b, a == b),
        lambda g: _share(k, g, b > a, a == b),
    ]


def _arctan2(k: Context, a: Array, b: Array) -> Any:
    def over_square(top: Array) -> Array:
        square = a * a + b * b
        return top / (square + (square == 0))

    return k.xp.arctan2(a, b), [lambda g: over_square(g * b), lambda g: over_square(-g * a)]


add = binary("add", "`a + b`.", _add)
subtract = binary("subtract", "`a - b`.", _subtract, result=numbers_only)
multiply = binary("multiply", "`a * b`.", _multiply)
divide = binary("divide", "`a / b`. Integers give floats.", _divide, domain="inexact")
power = binary("power", "`a ** b`.", _power, result=numbers_only, grows=True)
floor_divide = binary("floor_divide", "`a // b`.", domain="real", result=numbers_only)
remainder = binary(
    "remainder", "`a % b`, with the sign of `b`.", _remainder, domain="real", result=numbers_only
)
fmod = binary(
    "fmod", "The remainder with the sign of `a`.", _fmod, domain="real", result=numbers_only
)
maximum = binary(
    "maximum", "The larger of each pair. Ties share the gradient.", _maximum, domain="real"
)
minimum = binary(
    "minimum", "The smaller of each pair. Ties share the gradient.", _minimum, domain="real"
)
arctan2 = binary(
    "arctan2", "The angle of the point `(b, a)`, in radians.", _arctan2, domain="float"
)

"""Pairwise arithmetic, with broadcasting."""

from typing import Any

from mindlayers._core.cast import unchanged
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import INEXACT, Array
from mindlayers.compat.kernel import Context
from mindlayers.ops._elementwise import Binary, binary, numbers_only
from mindlayers.ops._logic import equal, not_equal, where
from mindlayers.ops._transforms import abs as magnitude
from mindlayers.ops._transforms import log, trunc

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


def _add_gradient(y: Tensor, a: Any, b: Any) -> Any:
    return [unchanged, unchanged]


def _subtract_gradient(y: Tensor, a: Any, b: Any) -> Any:
    return [unchanged, lambda g: -g]


def _multiply_gradient(y: Tensor, a: Any, b: Any) -> Any:
    return [lambda g: g * b, lambda g: g * a]


def _divide_gradient(y: Tensor, a: Any, b: Any) -> Any:
    return [lambda g: g / b, lambda g: -g * y / b]


def _remainder_gradient(y: Tensor, a: Any, b: Any) -> Any:
    return [unchanged, lambda g: -g * floor_divide(a, b)]


def _fmod_gradient(y: Tensor, a: Any, b: Any) -> Any:
    return [unchanged, lambda g: -g * trunc(divide(a, b))]


def _power(k: Context, a: Array, b: Array) -> Array:
    xp = k.xp
    if k.precision not in INEXACT:
        # NumPy refuses negative powers of integers, but a GPU cannot. Both round towards zero here.
        return xp.power(a, abs(b)) * ((b >= 0) | (abs(a) == 1))
    if isinstance(b, float) and b in (1, 2, 3):  # multiplying is some twenty times faster
        result = xp.multiply(a, 1 if b == 1 else a)
        return result * a if b == 3 else result
    return xp.power(a, b)


def _power_gradient(y: Tensor, a: Any, b: Any) -> Any:
    def for_base(g: Tensor) -> Tensor:
        # `x ** 0` has no slope, even at 0, where `x ** -1` is infinite.
        lowers = b != 0 if isinstance(b, int | float) else not_equal(b, 0) | (magnitude(a) > 1e-30)
        return multiply(g * b, power(a, b - lowers))

    def for_exponent(g: Tensor) -> Tensor:
        return g * y * log(where(equal(a, 0) & (b >= 0), 1.0, a))

    return [for_base, for_exponent]


def _share(g: Tensor, loses: Tensor, tied: Tensor) -> Tensor:
    return where(loses, 0, where(tied, g / 2, g))


def _maximum_gradient(y: Tensor, a: Any, b: Any) -> Any:
    return [lambda g: _share(g, a < b, equal(a, b)), lambda g: _share(g, b < a, equal(a, b))]


def _minimum_gradient(y: Tensor, a: Any, b: Any) -> Any:
    return [lambda g: _share(g, a > b, equal(a, b)), lambda g: _share(g, b > a, equal(a, b))]


def _arctan2_gradient(y: Tensor, a: Any, b: Any) -> Any:
    def over_square(top: Tensor) -> Tensor:
        square = a * a + b * b
        return divide(top, square + equal(square, 0))

    return [lambda g: over_square(g * b), lambda g: over_square(-g * a)]


add = binary("add", "`a + b`.", _add_gradient)
subtract = binary("subtract", "`a - b`.", _subtract_gradient, result=numbers_only)
multiply: Binary = binary("multiply", "`a * b`.", _multiply_gradient)
divide: Binary = binary(
    "divide", "`a / b`. Integers give floats.", _divide_gradient, domain="inexact"
)
power: Binary = binary(
    "power", "`a ** b`.", _power_gradient, _power, result=numbers_only, grows=True
)
floor_divide: Binary = binary("floor_divide", "`a // b`.", domain="real", result=numbers_only)
remainder = binary(
    "remainder",
    "`a % b`, with the sign of `b`.",
    _remainder_gradient,
    domain="real",
    result=numbers_only,
)
fmod = binary(
    "fmod",
    "The remainder with the sign of `a`.",
    _fmod_gradient,
    domain="real",
    result=numbers_only,
)
maximum = binary(
    "maximum", "The larger of each pair. Ties share the gradient.", _maximum_gradient, domain="real"
)
minimum = binary(
    "minimum",
    "The smaller of each pair. Ties share the gradient.",
    _minimum_gradient,
    domain="real",
)
arctan2 = binary(
    "arctan2", "The angle of the point `(b, a)`, in radians.", _arctan2_gradient, domain="float"
)

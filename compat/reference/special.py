"""The error function and its relatives, which NumPy lacks, as elementwise formulas."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from mindlayers._dtypes import Array

# Chebyshev fits, highest power first.
# erf(x) / x in powers of x**2, for |x| <= 1, to 8e-18.
_ERF_NEAR = (
    -7.795898827002142e-10,
    1.3720064546777686e-08,
    -1.6208483801871705e-07,
    1.6447424703317362e-06,
    -1.492473690741966e-05,
    0.00012055294904839707,
    -0.0008548325975389692,
    0.0052239776071164225,
    -0.02686617064323777,
    0.11283791670945006,
    -0.37612638903183543,
    1.1283791670955126,
)
# erfc(x) * exp(x**2) in powers of (x - 3) / (x + 3), for 1 <= x <= 6, to 1e-17.
_ERF_FAR = (
    1.2801900862962662e-06,
    2.023603179641757e-06,
    -8.008021319412685e-06,
    -1.284889451252353e-05,
    6.406182073530546e-05,
    4.525472635483354e-05,
    -0.0005970623517093284,
    0.0007077464443901538,
    0.004269136347508256,
    -0.024392499318273194,
    0.07166583719774874,
    -0.15011593650078744,
    0.24560380171233195,
    -0.32623356004303716,
    0.17900115118138996,
)
_ERF_IS_ONE = 6.0  # from here on, to float64's precision

# artanh(erf(x / sqrt(2))) / x in powers of x**2, to float32's precision. It only grows beyond
# the fitted range, so the result saturates as it should.
_ARTANH = (
    1.8056472166e-9,
    -1.3344779257e-7,
    3.9691319689e-6,
    -5.5240323695e-5,
    -3.3129443009e-5,
    0.036334282795,
    0.79788421633,
)
_ARTANH_OF_ERF = tuple(c * 2 ** (6.5 - i) for i, c in enumerate(_ARTANH))

# normal_cdf(-x) ** (-1 / 16) for x >= 0: a minimax fit that gives the tail to 7e-8.
_ROOT_OF_TAIL = (
    7.053975508e-07,
    -4.686974729e-07,
    7.089569807e-05,
    9.05935064e-06,
    0.003445719275,
    0.02206938761,
    0.05207596879,
    2 ** (1 / 16),
)


def polynomial(coefficients: Sequence[float], x: Array) -> Array:
    total = x * coefficients[0]
    for coefficient in coefficients[1:-1]:
        total += coefficient
        total *= x
    total += coefficients[-1]
    return total


def erf(xp: Any, x: Array) -> Array:
    if x.dtype != np.float64:
        inner = polynomial(_ARTANH_OF_ERF, x * x)
        inner *= x
        return xp.tanh(inner, out=inner)
    size = xp.minimum(xp.abs(x), _ERF_IS_ONE)
    square = size * size
    near = size * polynomial(_ERF_NEAR, square)
    far = 1 - xp.exp(-square) * polynomial(_ERF_FAR, (size - 3) / (size + 3))
    return xp.copysign(xp.where(size < 1, near, far), x)


def times_normal_tail(xp: Any, factor: Array, size: Array) -> Array:
    """`factor` times the probability that a standard normal value is above `size`, from 0 up."""
    if size.dtype == np.float64:
        return 0.5 * factor * (1 - erf(xp, size * math.sqrt(0.5)))
    # Four squarings cost a fraction of one `exp`.
    odds = polynomial(_ROOT_OF_TAIL, size)
    for _ in range(4):
        odds *= odds
    return xp.divide(factor, odds, out=odds)


def times_sigmoid(xp: Any, factor: Array, x: Array) -> Array:
    """`factor / (1 + exp(-x))`. An overflow on the way still gives the right answer."""
    odds = -x
    xp.exp(odds, out=odds)
    odds += 1
    return xp.divide(factor, odds, out=odds)


def sigmoid(xp: Any, x: Array) -> Array:
    return times_sigmoid(xp, 1, x)


# Without AVX-512, NumPy vectorises `log` and `tanh` but not `log1p` and `expm1`.


def expm1_of_negative(xp: Any, x: Array) -> Array:
    half = xp.tanh(0.5 * x)
    return 2 * half / (1 - half)


def softplus_excess(xp: Any, x: Array) -> Array:
    """`softplus(x) - max(x, 0)`, which is `log1p(exp(-abs(x)))`."""
    small = xp.exp(-xp.abs(x))
    rounded = 1 + small
    return xp.log(rounded) + (small - (rounded - 1)) / rounded


def softplus(xp: Any, x: Array) -> Array:
    """`log(1 + exp(x))`, without overflow."""
    return xp.maximum(x, 0) + softplus_excess(xp, x)

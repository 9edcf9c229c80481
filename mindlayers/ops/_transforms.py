"""Elementwise functions of one tensor."""

import math
from collections.abc import Callable
from typing import Any, overload

import numpy as np

from mindlayers._core.cast import _astype, unchanged
from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import Array, dtype_name
from mindlayers._ir import batching
from mindlayers._ir.shapes import broadcast, same_shape
from mindlayers.compat.kernel import Context
from mindlayers.ops._elementwise import Unary, numbers_only, real_part_type, unary
from mindlayers.ops._logic import where

__all__ = [
    "abs",
    "arccos",
    "arccosh",
    "arcsin",
    "arcsinh",
    "arctan",
    "arctanh",
    "astype",
    "ceil",
    "clip",
    "copy",
    "cos",
    "cosh",
    "exp",
    "expm1",
    "floor",
    "log",
    "log1p",
    "log2",
    "log10",
    "negative",
    "reciprocal",
    "round",
    "sign",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "stop_gradient",
    "tan",
    "tanh",
    "trunc",
]


def _rounding(name: str) -> Callable[[Any, Array], Array]:
    def rounded(xp: Any, x: Array) -> Array:
        x = xp.asarray(x)
        # Integers must not pass through floats, which cannot hold the large ones.
        return getattr(xp, name)(x) if x.dtype.kind == "f" else x.copy()

    return rounded


negative = unary("negative", "`-x`.", by_output=lambda g, y: -g, domain="any", result=numbers_only)
abs = unary(
    "abs",
    "The magnitude, which is real for complex values.",
    by_input=lambda g, x: g * sign(x),
    domain="any",
    result=real_part_type,
)
sign: Unary = unary("sign", "The sign: -1, 0 or 1.", domain="real", result=numbers_only)
square = unary("square", "`x * x`.", by_input=lambda g, x: 2 * g * x, domain="any", grows=True)
reciprocal = unary("reciprocal", "`1 / x`.", by_output=lambda g, y: -g * y * y)
sqrt: Unary = unary("sqrt", "The square root.", by_output=lambda g, y: g / (2 * y))

exp = unary("exp", "`e ** x`.", by_output=lambda g, y: g * y, grows=True)
expm1 = unary(
    "expm1", "`exp(x) - 1`, accurate near 0.", by_output=lambda g, y: g * (y + 1), grows=True
)
log = unary("log", "The natural logarithm.", by_input=lambda g, x: g / x)
log1p = unary("log1p", "`log(1 + x)`, accurate near 0.", by_input=lambda g, x: g / (1 + x))
log2 = unary("log2", "The logarithm to base 2.", by_input=lambda g, x: g / (x * math.log(2)))
log10 = unary("log10", "The logarithm to base 10.", by_input=lambda g, x: g / (x * math.log(10)))

sin: Unary = unary("sin", "The sine of `x` in radians.", by_input=lambda g, x: g * cos(x))
cos: Unary = unary("cos", "The cosine of `x` in radians.", by_input=lambda g, x: -g * sin(x))
tan = unary("tan", "The tangent of `x` in radians.", by_output=lambda g, y: g * (1 + y * y))
arcsin = unary("arcsin", "The inverse of `sin`.", by_input=lambda g, x: g / sqrt(1 - x * x))
arccos = unary("arccos", "The inverse of `cos`.", by_input=lambda g, x: -g / sqrt(1 - x * x))
arctan = unary("arctan", "The inverse of `tan`.", by_input=lambda g, x: g / (1 + x * x))

sinh: Unary = unary("sinh", "The hyperbolic sine.", by_input=lambda g, x: g * cosh(x))
cosh: Unary = unary("cosh", "The hyperbolic cosine.", by_input=lambda g, x: g * sinh(x))
tanh = unary("tanh", "The hyperbolic tangent.", by_output=lambda g, y: g * (1 - y * y))
arcsinh = unary("arcsinh", "The inverse of `sinh`.", by_output=lambda g, y: g / cosh(y))
arccosh = unary("arccosh", "The inverse of `cosh`.", by_output=lambda g, y: g / sinh(y))
arctanh = unary("arctanh", "The inverse of `tanh`.", by_input=lambda g, x: g / (1 - x * x))

floor = unary("floor", "Round down.", value=_rounding("floor"), domain="real")
ceil = unary("ceil", "Round up.", value=_rounding("ceil"), domain="real")
trunc = unary("trunc", "Round towards zero.", value=_rounding("trunc"), domain="real")
round = unary(
    "round",
    "Round to the nearest whole number, halves to even.",
    value=_rounding("rint"),
    domain="real",
)


@op(shape=same_shape, domain="any", style="movement", batch=batching.always)
def _copy(k: Context, x: Array) -> Array:
    return x.copy()


_copy.gradient(lambda y, x: [unchanged])


def copy(x: TensorLike, *, out: TensorLike | None = None) -> Tensor:
    """A copy that shares no memory with `x`. Gradients pass through it."""
    return _copy(x, out=out)


@op(shape=same_shape, domain="any", style="movement", batch=batching.always)
def _stop_gradient(k: Context, x: Array) -> Array:
    return x


@overload
def stop_gradient(x: tuple[Tensor, ...]) -> tuple[Tensor, ...]: ...
@overload
def stop_gradient(x: TensorLike) -> Tensor: ...
def stop_gradient(x: Any) -> Tensor | tuple[Tensor, ...]:
    """The same values, which a tape treats as constants. A tuple of tensors gives a tuple."""
    if isinstance(x, tuple) and any(isinstance(part, Tensor) for part in x):
        return tuple(map(stop_gradient, x))
    return _stop_gradient(x)


@op(shape=broadcast, domain="real", style="elementwise")
def _clip(k: Context, x: Array, low: Array | None, high: Array | None) -> Array:
    xp = k.xp
    y = x if low is None else xp.maximum(x, low)
    y = y if high is None else xp.minimum(y, high)
    return xp.array(x) if y is x else y


@_clip.gradient
def _(y: Tensor, x: Any, low: Any, high: Any) -> Any:
    least, most = -math.inf if low is None else low, math.inf if high is None else high
    return [
        lambda g: where((x >= least) & (x <= most), g, 0),
        lambda g: where((x < least) & (least <= most), g, 0),
        lambda g: where((x > most) | (most < least), g, 0),
    ]


def clip(
    x: TensorLike,
    min: TensorLike | None = None,
    max: TensorLike | None = None,
    *,
    out: TensorLike | None = None,
) -> Tensor:
    """Limit the values to the range from `min` to `max`. A limit of None is not applied."""
    return _clip(x, min, max, out=out)


def astype(x: TensorLike, dtype: object) -> Tensor:
    """`x` with elements of `dtype`. Floats become integers by rounding towards zero."""
    # As a bare number it would be rounded to float32 on the way.
    return _astype(np.asarray(x) if isinstance(x, float | complex) else x, dtype=dtype_name(dtype))

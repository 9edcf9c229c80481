"""Complex numbers and Fourier transforms. Gradients do not pass through complex values."""

from typing import Any

from mindlayers._core.cast import unchanged
from mindlayers._core.op import op
from mindlayers._core.operands import as_operand
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import COMPLEXES, Array
from mindlayers._errors import InputError
from mindlayers._ir.dims import Shape
from mindlayers._ir.shapes import checked_axis
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference.reductions import fourier
from mindlayers.ops._axes import Integer, possible, replaced
from mindlayers.ops._elementwise import real_part_type, unary
from mindlayers.serialization.fields import Size

__all__ = ["angle", "conj", "fft", "ifft", "imag", "real"]

_PART: dict[str, Any] = {"domain": "any", "result": real_part_type, "style": "formula"}

real = unary(
    "real",
    "The real part.",
    value=lambda xp, x: x.real.copy(),
    by_output=lambda g, y: g,
    **_PART,
)
imag = unary(
    "imag",
    "The imaginary part.",
    value=lambda xp, x: x.imag.copy(),
    by_output=lambda g, y: None,
    **_PART,
)
angle = unary(
    "angle",
    "The angle in the complex plane, in radians.",
    value=lambda xp, x: xp.arctan2(x.imag, x.real),
    by_output=lambda g, y: None,
    result=real_part_type,
    style="formula",
)
conj = unary("conj", "The complex conjugate.", by_output=lambda g, y: g, domain="any")


def conjugated(x: TensorLike) -> TensorLike:
    """`conj(x)`, at no cost for real values."""
    operand = as_operand(x)
    is_complex = isinstance(operand, complex) or getattr(operand, "dtype", None) in COMPLEXES
    return conj(x) if is_complex else x


def _spectrum_shape(x: Shape, *, n: int | None, axis: int) -> Shape:
    length = x[checked_axis(axis, x)]
    if n is None and length == 0:
        raise InputError(f"expected at least one value on axis {axis}, found shape {x}")
    return possible(replaced(x, axis, length if n is None else n))


_transform = op(
    shape=_spectrum_shape,
    domain="inexact",
    result=lambda dtype, **_: "complex128" if dtype in ("float64", "complex128") else "complex64",
)


def _never_run(y: Tensor, x: Tensor, **settings: Any) -> Any:
    """A gradient rule that exists only so that a tape refuses the op instead of giving zeros."""
    return [unchanged]


@_transform
def _fft(k: Context, x: Array, *, n: Size | None, axis: int) -> Array:
    return fourier(k, x, n or x.shape[axis], axis, False)


_fft.gradient(_never_run)


def fft(
    x: TensorLike, n: Integer | None = None, axis: int = -1, *, out: TensorLike | None = None
) -> Tensor:
    """The discrete Fourier transform along an axis. `n` first cuts or zero-pads that axis."""
    return _fft(x, n=n, axis=axis, out=out)


@_transform
def _ifft(k: Context, x: Array, *, n: Size | None, axis: int) -> Array:
    return fourier(k, x, n or x.shape[axis], axis, True)


_ifft.gradient(_never_run)


def ifft(
    x: TensorLike, n: Integer | None = None, axis: int = -1, *, out: TensorLike | None = None
) -> Tensor:
    """The inverse of `fft`, which divides by the length."""
    return _ifft(x, n=n, axis=axis, out=out)

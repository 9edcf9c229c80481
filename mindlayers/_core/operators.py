"""Python's operators and NumPy's methods on a tensor. Each one calls a function in `ops`.

Ops are written with tensors, so this is the one file that refers to a later part of the package.
It looks `mindlayers.ops` up at each call, as that does not exist yet when this file is imported.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import mindlayers
from mindlayers._errors import SettingError
from mindlayers._ir.dims import Dim

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from mindlayers._core.tensor import Tensor, TensorLike
    from mindlayers.ops._axes import Integers


class Operators:
    """The base of `Tensor` that holds its arithmetic."""

    __slots__ = ()

    # With this, NumPy leaves `array * tensor` to the tensor.
    __array_priority__ = 1000

    # Tensors are hashed by identity, so that they can be the keys of a dict of gradients.
    __hash__ = object.__hash__

    if TYPE_CHECKING:  # `Tensor` defines it. It lets a type checker pass `self` to an op.

        def __array__(self) -> NDArray[Any]: ...

    def __add__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.add(self, other)

    def __radd__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.add(other, self)

    def __sub__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.subtract(self, other)

    def __rsub__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.subtract(other, self)

    def __mul__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.multiply(self, other)

    def __rmul__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.multiply(other, self)

    def __truediv__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.divide(self, other)

    def __rtruediv__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.divide(other, self)

    def __floordiv__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.floor_divide(self, other)

    def __rfloordiv__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.floor_divide(other, self)

    def __mod__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.remainder(self, other)

    def __rmod__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.remainder(other, self)

    def __pow__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.power(self, other)

    def __rpow__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.power(other, self)

    def __matmul__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.matmul(self, other)

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.matmul(other, self)

    def __and__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.bitwise_and(self, other)

    def __rand__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.bitwise_and(other, self)

    def __or__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.bitwise_or(self, other)

    def __ror__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.bitwise_or(other, self)

    def __xor__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.bitwise_xor(self, other)

    def __rxor__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.bitwise_xor(other, self)

    def __lshift__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.left_shift(self, other)

    def __rlshift__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.left_shift(other, self)

    def __rshift__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.right_shift(self, other)

    def __rrshift__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.right_shift(other, self)

    def __neg__(self) -> Tensor:
        return mindlayers.ops.negative(self)

    def __pos__(self) -> Tensor:
        return mindlayers.ops.copy(self)

    def __abs__(self) -> Tensor:
        return mindlayers.ops.abs(self)

    def __invert__(self) -> Tensor:
        return mindlayers.ops.invert(self)

    def __lt__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.less(self, other)

    def __le__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.less_equal(self, other)

    def __gt__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.greater(self, other)

    def __ge__(self, other: TensorLike) -> Tensor:
        return mindlayers.ops.greater_equal(self, other)

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return mindlayers.ops.equal(self, other) if _comparable(other) else NotImplemented

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return mindlayers.ops.not_equal(self, other) if _comparable(other) else NotImplemented

    def __getitem__(self, key: object) -> Tensor:
        return mindlayers.ops.getitem(self, key)

    def astype(self, dtype: object) -> Tensor:
        """The values as `dtype`. Floats become integers by rounding towards zero."""
        return mindlayers.ops.astype(self, dtype)

    def copy(self, *, out: TensorLike | None = None) -> Tensor:
        """A copy that shares no memory with this tensor. Gradients pass through it."""
        return mindlayers.ops.copy(self, out=out)

    def clip(
        self,
        min: TensorLike | None = None,
        max: TensorLike | None = None,
        *,
        out: TensorLike | None = None,
    ) -> Tensor:
        """Limit the values to the range from `min` to `max`. A limit of None is not applied."""
        return mindlayers.ops.clip(self, min, max, out=out)

    def conj(self, *, out: TensorLike | None = None) -> Tensor:
        """The complex conjugate."""
        return mindlayers.ops.conj(self, out=out)

    def reshape(self, *shape: Integers) -> Tensor:
        """The values in a new shape, given as a tuple or size by size. One size may be -1."""
        return mindlayers.ops.reshape(self, _together(shape))

    def transpose(self, *axes: Integers | None) -> Tensor:
        """Put the axes in the given order, as a tuple or one by one. By default, reverse them."""
        return mindlayers.ops.transpose(self, _together(axes or (None,)))

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        """Merge the axes from `start_dim` to `end_dim`, both included."""
        return mindlayers.ops.flatten(self, start_dim, end_dim)

    def squeeze(self, axis: Integers | None = None) -> Tensor:
        """Drop the given axes, which must have size 1. By default, drop every axis of size 1."""
        return mindlayers.ops.squeeze(self, axis)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        """Exchange two axes."""
        return mindlayers.ops.swapaxes(self, axis1, axis2)

    def sum(
        self,
        axis: Integers | None = None,
        *,
        keepdims: bool = False,
        out: TensorLike | None = None,
        dtype: None = None,
    ) -> Tensor:
        """The sum over the given axes, or over all. Integers are added in 64 bits."""
        _refuse_dtype(dtype)
        return mindlayers.ops.sum(self, axis, keepdims=keepdims, out=out)

    def prod(
        self,
        axis: Integers | None = None,
        *,
        keepdims: bool = False,
        out: TensorLike | None = None,
        dtype: None = None,
    ) -> Tensor:
        """The product over the given axes, or over all."""
        _refuse_dtype(dtype)
        return mindlayers.ops.prod(self, axis, keepdims=keepdims, out=out)

    def mean(
        self,
        axis: Integers | None = None,
        *,
        keepdims: bool = False,
        out: TensorLike | None = None,
        dtype: None = None,
    ) -> Tensor:
        """The average over the given axes, or over all."""
        _refuse_dtype(dtype)
        return mindlayers.ops.mean(self, axis, keepdims=keepdims, out=out)

    def var(
        self,
        axis: Integers | None = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        out: TensorLike | None = None,
        dtype: None = None,
    ) -> Tensor:
        """The variance: the sum of squared deviations, divided by `count - ddof`."""
        _refuse_dtype(dtype)
        return mindlayers.ops.var(self, axis, ddof=ddof, keepdims=keepdims, out=out)

    def std(
        self,
        axis: Integers | None = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
        out: TensorLike | None = None,
        dtype: None = None,
    ) -> Tensor:
        """The standard deviation, which is the square root of `var`."""
        _refuse_dtype(dtype)
        return mindlayers.ops.std(self, axis, ddof=ddof, keepdims=keepdims, out=out)

    def cumsum(
        self, axis: int | Tensor | None = None, *, out: TensorLike | None = None, dtype: None = None
    ) -> Tensor:
        """Running sums along an axis. Without an axis, the tensor is flattened first."""
        _refuse_dtype(dtype)
        return mindlayers.ops.cumsum(self, axis, out=out)

    def max(
        self, axis: Integers | None = None, *, keepdims: bool = False, out: TensorLike | None = None
    ) -> Tensor:
        """The largest value. Ties share the gradient."""
        return mindlayers.ops.max(self, axis, keepdims=keepdims, out=out)

    def min(
        self, axis: Integers | None = None, *, keepdims: bool = False, out: TensorLike | None = None
    ) -> Tensor:
        """The smallest value. Ties share the gradient."""
        return mindlayers.ops.min(self, axis, keepdims=keepdims, out=out)

    def argmax(
        self, axis: Integers | None = None, *, keepdims: bool = False, out: TensorLike | None = None
    ) -> Tensor:
        """The first position of the largest value."""
        return mindlayers.ops.argmax(self, axis, keepdims=keepdims, out=out)

    def argmin(
        self, axis: Integers | None = None, *, keepdims: bool = False, out: TensorLike | None = None
    ) -> Tensor:
        """The first position of the smallest value."""
        return mindlayers.ops.argmin(self, axis, keepdims=keepdims, out=out)

    def any(
        self, axis: Integers | None = None, *, keepdims: bool = False, out: TensorLike | None = None
    ) -> Tensor:
        """Whether any value is non-zero."""
        return mindlayers.ops.any(self, axis, keepdims=keepdims, out=out)

    def all(
        self, axis: Integers | None = None, *, keepdims: bool = False, out: TensorLike | None = None
    ) -> Tensor:
        """Whether every value is non-zero."""
        return mindlayers.ops.all(self, axis, keepdims=keepdims, out=out)

    @property
    def T(self) -> Tensor:
        """The tensor with its axes in reverse order."""
        return mindlayers.ops.transpose(self)

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes exchanged."""
        return mindlayers.ops.swapaxes(self, -1, -2)

    @property
    def real(self) -> Tensor:
        """The real part."""
        return mindlayers.ops.real(self)

    @property
    def imag(self) -> Tensor:
        """The imaginary part."""
        return mindlayers.ops.imag(self)


class _DtypeError(SettingError, TypeError):
    """A `dtype` given to a reduction. On a `TypeError`, `np.cumsum` computes the result itself."""


def _refuse_dtype(dtype: object) -> None:
    """Reductions take `dtype` only because `np.mean(tensor)` and the like pass None for it."""
    if dtype is not None:
        raise _DtypeError(f"expected None as dtype, found {dtype!r:.40}: call astype() first")


def _comparable(value: object) -> bool:
    return isinstance(value, int | float | complex | list | Dim) or hasattr(value, "__array__")


def _together(items: tuple[Any, ...]) -> Any:
    """Sizes or axes as one argument, whether they were given one by one or as a tuple."""
    return items[0] if len(items) == 1 else items

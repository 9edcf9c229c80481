"""Python's operators and NumPy's methods on a tensor, each a spelling of a function in `ops`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mindlayers._ir.dims import Dim

if TYPE_CHECKING:
    from mindlayers._core.tensor import Tensor


def _call(name: str, /, *args: Any, **kwargs: Any) -> Tensor:
    # Ops are built on tensors, so they can only be looked up at the call.
    result: Tensor = getattr(sys.modules["mindlayers.ops"], name)(*args, **kwargs)
    return result


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("dtype", "") is None:
            del kwargs["dtype"]  # `np.mean(tensor)` and its like pass this on
        return _call(name, self, *args, **kwargs)

    method.__doc__ = f"The same as `ops.{name}`."
    return method


def _reflected(name: str) -> Callable[[Any, Any], Tensor]:
    return lambda self, other: _call(name, other, self)


def _comparable(value: object) -> bool:
    return isinstance(value, int | float | complex | list | Dim) or hasattr(value, "__array__")


def _together(items: tuple[Any, ...]) -> Any:
    """NumPy's methods take sizes and axes either one by one or as a tuple."""
    return items[0] if len(items) == 1 else items


class Operators:
    __slots__ = ()

    # Makes `array * tensor` ours rather than NumPy's.
    __array_priority__ = 1000

    __add__, __radd__ = _method("add"), _reflected("add")
    __sub__, __rsub__ = _method("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _method("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _method("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _method("remainder"), _reflected("remainder")
    __pow__, __rpow__ = _method("power"), _reflected("power")
    __matmul__, __rmatmul__ = _method("matmul"), _reflected("matmul")
    __and__, __rand__ = _method("bitwise_and"), _reflected("bitwise_and")
    __or__, __ror__ = _method("bitwise_or"), _reflected("bitwise_or")
    __xor__, __rxor__ = _method("bitwise_xor"), _reflected("bitwise_xor")
    __lshift__, __rlshift__ = _method("left_shift"), _reflected("left_shift")
    __rshift__, __rrshift__ = _method("right_shift"), _reflected("right_shift")
    __neg__, __pos__ = _method("negative"), _method("copy")
    __abs__, __invert__ = _method("abs"), _method("invert")
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __getitem__ = _method("getitem")

    def __eq__(self, other: object) -> Any:
        return _call("equal", self, other) if _comparable(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return _call("not_equal", self, other) if _comparable(other) else NotImplemented

    # By identity, so that tensors can be the keys of gradients.
    __hash__ = object.__hash__

    astype, copy, clip, conj = _method("astype"), _method("copy"), _method("clip"), _method("conj")
    flatten, squeeze, swapaxes = _method("flatten"), _method("squeeze"), _method("swapaxes")
    sum, prod, cumsum = _method("sum"), _method("prod"), _method("cumsum")
    mean, var, std = _method("mean"), _method("var"), _method("std")
    max, argmax, any = _method("max"), _method("argmax"), _method("any")
    min, argmin, all = _method("min"), _method("argmin"), _method("all")

    def reshape(self, *shape: Any) -> Tensor:
        """The same as `ops.reshape`. The sizes may be given one by one."""
        return _call("reshape", self, _together(shape))

    def transpose(self, *axes: Any) -> Tensor:
        """The same as `ops.transpose`. The axes may be given one by one."""
        return _call("transpose", self, _together(axes or (None,)))

    @property
    def T(self) -> Tensor:
        """The axes in reverse order."""
        return _call("transpose", self)

    @property
    def mT(self) -> Tensor:
        """Each matrix of a stack transposed."""
        return _call("swapaxes", self, -1, -2)

    @property
    def real(self) -> Tensor:
        return _call("real", self)

    @property
    def imag(self) -> Tensor:
        return _call("imag", self)

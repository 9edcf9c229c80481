"""Python's operators and NumPy's methods on a tensor, each a spelling of a function in `ops`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mindlayers._core.tensor import Tensor


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        # Ops are built on tensors, so they can only be looked up at the call.
        result: Tensor = getattr(sys.modules["mindlayers.ops"], name)(self, *args, **kwargs)
        return result

    method.__doc__ = f"The same as `ops.{name}`."
    return method


def _reflected(name: str) -> Callable[[Any, Any], Tensor]:
    method = _method(name)
    return lambda self, other: method(other, self)


class Operators:
    __slots__ = ()

    # Makes `array * tensor` ours rather than NumPy's.
    __array_priority__ = 1000

    __add__, __radd__ = _method("add"), _reflected("add")
    __sub__, __rsub__ = _method("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _method("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _method("divide"), _reflected("divide")
    __matmul__, __rmatmul__ = _method("matmul"), _reflected("matmul")
    __getitem__ = _method("getitem")
    astype = _method("astype")

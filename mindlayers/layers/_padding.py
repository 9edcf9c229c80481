"""Padding layers. `padding` is one amount, or `(left, right, top, bottom, front, back)` as far as
there are axes: the last axis comes first, as in PyTorch. A negative amount crops."""

from typing import ClassVar

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._layer.layer import Layer
from mindlayers.compat.reference.padding import PadMode
from mindlayers.ops._windows import per_axis

__all__ = [
    "CircularPad1d",
    "CircularPad2d",
    "CircularPad3d",
    "ConstantPad1d",
    "ConstantPad2d",
    "ConstantPad3d",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReflectionPad3d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "ReplicationPad3d",
    "ZeroPad1d",
    "ZeroPad2d",
    "ZeroPad3d",
]


class _Pad(Layer):
    _rank: ClassVar[int]
    _mode: ClassVar[PadMode] = "constant"

    padding: int | tuple[int, ...]

    def validate(self) -> None:
        sides = per_axis("padding", self.padding, 2 * self._rank)
        self._pads = tuple(zip(sides[-2::-2], sides[::-2]))

    def forward(self, x: Tensor) -> Tensor:
        return ops.pad(x, self._pads, self._mode)


class _ConstantPad(_Pad):
    value: float = 0.0

    def forward(self, x: Tensor) -> Tensor:
        return ops.pad(x, self._pads, value=self.value)


class ConstantPad1d(_ConstantPad, type="ConstantPad1d"):
    """Pad by `(left, right)`, with `value`."""

    _rank = 1


class ConstantPad2d(_ConstantPad, type="ConstantPad2d"):
    """Pad by `(left, right, top, bottom)`, with `value`."""

    _rank = 2


class ConstantPad3d(_ConstantPad, type="ConstantPad3d"):
    """Pad by `(left, right, top, bottom, front, back)`, with `value`."""

    _rank = 3


class ZeroPad1d(_Pad, type="ZeroPad1d"):
    """Pad by `(left, right)`, with zeros."""

    _rank = 1


class ZeroPad2d(_Pad, type="ZeroPad2d"):
    """Pad by `(left, right, top, bottom)`, with zeros."""

    _rank = 2


class ZeroPad3d(_Pad, type="ZeroPad3d"):
    """Pad by `(left, right, top, bottom, front, back)`, with zeros."""

    _rank = 3


class ReflectionPad1d(_Pad, type="ReflectionPad1d"):
    """Pad by `(left, right)`, as `c b | a b c | b a`."""

    _rank = 1
    _mode = "reflect"


class ReflectionPad2d(_Pad, type="ReflectionPad2d"):
    """Pad by `(left, right, top, bottom)`, as `c b | a b c | b a`."""

    _rank = 2
    _mode = "reflect"


class ReflectionPad3d(_Pad, type="ReflectionPad3d"):
    """Pad by `(left, right, top, bottom, front, back)`, as `c b | a b c | b a`."""

    _rank = 3
    _mode = "reflect"


class ReplicationPad1d(_Pad, type="ReplicationPad1d"):
    """Pad by `(left, right)`, as `a a | a b c | c c`."""

    _rank = 1
    _mode = "replicate"


class ReplicationPad2d(_Pad, type="ReplicationPad2d"):
    """Pad by `(left, right, top, bottom)`, as `a a | a b c | c c`."""

    _rank = 2
    _mode = "replicate"


class ReplicationPad3d(_Pad, type="ReplicationPad3d"):
    """Pad by `(left, right, top, bottom, front, back)`, as `a a | a b c | c c`."""

    _rank = 3
    _mode = "replicate"


class CircularPad1d(_Pad, type="CircularPad1d"):
    """Pad by `(left, right)`, as `b c | a b c | a b`."""

    _rank = 1
    _mode = "circular"


class CircularPad2d(_Pad, type="CircularPad2d"):
    """Pad by `(left, right, top, bottom)`, as `b c | a b c | a b`."""

    _rank = 2
    _mode = "circular"


class CircularPad3d(_Pad, type="CircularPad3d"):
    """Pad by `(left, right, top, bottom, front, back)`, as `b c | a b c | a b`."""

    _rank = 3
    _mode = "circular"

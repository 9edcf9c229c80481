"""Layers that combine several inputs into one."""

from collections.abc import Callable
from functools import reduce
from typing import Any

from mindlayers import ops
from mindlayers._core.layer import Layer
from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError
from mindlayers.ops._joining import common_shape

__all__ = ["Add", "Concatenate", "Multiply", "Residual"]


def _unpacked(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The inputs, given one by one or as the tuple that the layer before made."""
    if len(inputs) == 1 and isinstance(inputs[0], tuple | list):
        inputs = tuple(inputs[0])
    if not inputs:
        raise InputError("expected at least one input, found none")
    return inputs


def _combined(function: Callable[[Any, Any], Tensor], inputs: tuple[Any, ...]) -> Tensor:
    inputs = _unpacked(inputs)
    if shapes := [x._shape for x in inputs if isinstance(x, Tensor) and x._shape is not None]:
        common_shape(shapes)
    return reduce(function, inputs)  # type: ignore[no-any-return]


class Add(Layer, type="Add"):
    """The sum of any number of inputs of one shape. To broadcast, write `a + b`.

    >>> Add().predict([1.0, 2.0], [3.0, 4.0], [5.0, 6.0])
    array([ 9., 12.])
    """

    def forward(self, *inputs: Tensor) -> Tensor:
        return _combined(ops.add, inputs)


class Multiply(Layer, type="Multiply"):
    """The product of any number of inputs of one shape. To broadcast, write `a * b`.

    >>> Multiply().predict([1.0, 2.0], [3.0, 4.0])
    array([3., 8.])
    """

    def forward(self, *inputs: Tensor) -> Tensor:
        return _combined(ops.multiply, inputs)


class Concatenate(Layer, type="Concatenate"):
    """Any number of inputs joined along `axis`, by default the channels or features.

    >>> Concatenate(1).predict([[1.0]], [[2.0, 3.0]])
    array([[1., 2., 3.]])
    """

    axis: int = 1

    def forward(self, *inputs: Tensor) -> Tensor:
        return ops.concatenate(_unpacked(inputs), self.axis)


class Residual(Layer, type="Residual"):
    """`body(x) + x`, or `body(x) + shortcut(x)`. Further inputs go to `body`.

    >>> from mindlayers.layers import Linear
    >>> Residual(Linear(1, 1, weight=[[3]], bias=[0])).predict([[2]])
    array([[8.]], dtype=float32)
    """

    body: Layer
    shortcut: Layer | None = None

    def forward(self, x: Tensor, *others: Any, **named: Any) -> Tensor:
        y = self.body(x, *others, **named)
        return _combined(ops.add, (y, x if self.shortcut is None else self.shortcut(x)))

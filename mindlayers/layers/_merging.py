"""Layers that combine several inputs into one."""

from collections.abc import Callable
from dataclasses import KW_ONLY
from functools import reduce
from typing import Any

from mindlayers import ops
from mindlayers._core.tensor import Tensor, as_tensor
from mindlayers._errors import InputError
from mindlayers._ir.dims import count
from mindlayers._layer.layer import Layer
from mindlayers._module.call_checks import not_an_array
from mindlayers.ops._joining import common_shape

__all__ = ["Add", "Concatenate", "Multiply", "Residual"]


def _unpacked(inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The inputs, given one by one or as the tuple that the layer before made."""
    if len(inputs) == 1 and isinstance(inputs[0], tuple | list):
        inputs = tuple(inputs[0])
    if not inputs:
        raise InputError("expected at least one input, found none")
    for position, x in enumerate(inputs):
        if isinstance(x, tuple):  # several outputs of a layer, which an op would stack
            raise not_an_array(f"input {position}", x)
    return inputs


def _as_rows(x: Tensor) -> Tensor:
    return ops.flatten(ops.expand_dims(x, -1), 1)


def _combined(
    function: Callable[[Any, Any], Tensor], inputs: tuple[Any, ...], flat: bool = False
) -> Tensor:
    inputs = _unpacked(inputs)
    if flat:
        samples = [as_tensor(x).shape[1:] for x in inputs]
        shape = next((sample for sample in samples if count(sample) != 1), samples[0])
        return ops.unflatten(reduce(function, map(_as_rows, inputs)), 1, shape)
    if shapes := [x._shape for x in inputs if isinstance(x, Tensor) and x._shape is not None]:
        common_shape(shapes)
    return reduce(function, inputs)  # type: ignore[no-any-return]


class Add(Layer, type="Add"):
    """The sum of any number of inputs of one shape. To broadcast, write `a + b`.

    With `flat`, each sample is flattened first, so the inputs need only the same number of values.
    An input with one value in each sample, or with a batch of one, is repeated to fit. The result
    has the shape of the first input whose samples have more than one value.

    >>> Add().predict([1.0, 2.0], [3.0, 4.0], [5.0, 6.0])
    array([ 9., 12.])
    """

    _: KW_ONLY
    flat: bool = False

    def forward(self, *inputs: Tensor) -> Tensor:
        return _combined(ops.add, inputs, self.flat)


class Multiply(Layer, type="Multiply"):
    """The product of any number of inputs of one shape, or with `flat` as in `Add`.

    >>> Multiply().predict([1.0, 2.0], [3.0, 4.0])
    array([3., 8.])
    """

    _: KW_ONLY
    flat: bool = False

    def forward(self, *inputs: Tensor) -> Tensor:
        return _combined(ops.multiply, inputs, self.flat)


class Concatenate(Layer, type="Concatenate"):
    """Joins any number of inputs along `axis`, which by default holds the channels or features.

    With `flat`, each sample is flattened first.

    >>> Concatenate(1).predict([[1.0]], [[2.0, 3.0]])
    array([[1., 2., 3.]])
    """

    axis: int = 1
    _: KW_ONLY
    flat: bool = False

    def forward(self, *inputs: Tensor) -> Tensor:
        parts = _unpacked(inputs)
        return ops.concatenate([*map(_as_rows, parts)] if self.flat else parts, self.axis)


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
        if not isinstance(y, Tensor):
            raise not_an_array("the output of body", y)
        return _combined(ops.add, (y, x if self.shortcut is None else self.shortcut(x)))

"""Layers that learn an offset, a factor or a whole value."""

from dataclasses import KW_ONLY
from typing import Any

from mindlayers import ops
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError
from mindlayers._ir.dims import shapes_differ
from mindlayers._layer.layer import Layer
from mindlayers._module.fields import OrArray, param
from mindlayers.ops._axes import as_tuple
from mindlayers.serialization.fields import Count, Size

__all__ = ["Bias", "Constant", "Scale"]


def _lined_up(values: Tensor, x: Tensor, axis: int | None) -> Tensor:
    """`values` with axes of size 1 added, so that its first axis meets `axis` of `x`."""
    if x._shape is None and (axis is None or axis < 0):
        after = 0 if axis is None else max(-axis - values.ndim, 0)
    else:
        first = x.ndim - values.ndim if axis is None else axis + x.ndim * (axis < 0)
        met = x.shape[first : first + values.ndim]
        wanted = tuple(size if own == 1 else own for own, size in zip(values.shape, met))
        if first < 0 or len(met) < values.ndim or shapes_differ(wanted, met):
            place = "on its last axes" if axis is None else f"from axis {axis}"
            raise InputError(
                f"expected an input with the sizes {values.shape} {place}, found shape {x.shape}"
            )
        after = x.ndim - first - values.ndim
    return ops.reshape(values, (*values.shape, *(1,) * after)) if after else values


class Bias(Layer, type="Bias"):
    """`x + bias`, with a learned `bias` of the given `shape`.

    The bias lines up with the last axes of `x`, or with the axes that start at `axis`. Use `axis=1`
    for the channels of images. A size of 1 broadcasts, and a shape of `()` is a single number.

    >>> Bias(2, bias=[10, 20]).predict([[1, 2]])
    array([[11., 22.]], dtype=float32)
    """

    shape: Size | tuple[Size, ...] = ()
    axis: int | None = None
    _: KW_ONLY
    bias: OrArray[Parameter] = param(lambda s: s.shape, init=0.0)

    def forward(self, x: Tensor) -> Tensor:
        return x + _lined_up(self.bias, x, self.axis)


class Scale(Layer, type="Scale"):
    """`x * weight`, with `shape` and `axis` as in `Bias`.

    >>> Scale(weight=3).predict([[1, 2]])
    array([[3., 6.]], dtype=float32)
    """

    shape: Size | tuple[Size, ...] = ()
    axis: int | None = None
    _: KW_ONLY
    weight: OrArray[Parameter] = param(lambda s: s.shape, init=1.0)

    def forward(self, x: Tensor) -> Tensor:
        return x * _lined_up(self.weight, x, self.axis)


class Constant(Layer, type="Constant"):
    """Returns the stored `value`, which is learned unless the layer is frozen.

    If it is called with an input, it returns a copy of the value for each sample.

    >>> Constant(2, value=[1, 2]).predict([[0], [0]])
    array([[1., 2.],
           [1., 2.]], dtype=float32)
    """

    shape: Count | tuple[Count, ...] = ()
    _: KW_ONLY
    value: OrArray[Parameter] = param(lambda s: s.shape, init=0.0)

    def forward(self, x: Tensor | None = None) -> Tensor:
        if x is None:
            return ops.copy(self.value)
        if x._shape == ():
            raise InputError("expected an input with a batch axis, found shape ()")
        batch: Any = ops.shape(x)[0] if x._shape is None else x.shape[0]
        return ops.broadcast_to(self.value, (batch, *as_tuple(self.shape)))

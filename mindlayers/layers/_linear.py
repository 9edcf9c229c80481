"""Layers that multiply matrices."""

from dataclasses import KW_ONLY

from mindlayers import init, ops
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError
from mindlayers._layer.layer import Layer
from mindlayers._module.fields import OrArray, param
from mindlayers.serialization.fields import Size

__all__ = ["GramMatrix", "Linear"]


class Linear(Layer, type="Linear"):
    """`x @ weight.T + bias`, from `(..., in_features)` to `(..., out_features)`.

    >>> Linear(2, 1, weight=[[3, 4]], bias=[1]).predict([[1, 2]])
    array([[12.]], dtype=float32)
    """

    in_features: Size
    out_features: Size
    use_bias: bool = True
    _: KW_ONLY
    weight: OrArray[Parameter] = param(lambda s: (s.out_features, s.in_features))
    bias: OrArray[Parameter | None] = param(
        lambda s: (s.out_features,) if s.use_bias else None,
        init.per_layer(lambda s: init.uniform(s.in_features**-0.5)),
    )

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class GramMatrix(Layer, type="GramMatrix"):
    """The products of each pair of channels, from `(N, C, ...)` to `(N, C, C)`.

    They are averaged over the positions, or summed if `normalize` is false.

    >>> GramMatrix().predict([[[1.0, 3.0], [2.0, 0.0]]])
    array([[[5., 1.],
            [1., 2.]]])
    """

    normalize: bool = True

    def forward(self, x: Tensor) -> Tensor:
        if x._shape is not None and x.ndim < 3:
            raise InputError(f"expected an input of shape (N, C, ...), found {x.shape}")
        rows = ops.flatten(x, 2)
        columns = ops.transpose(rows, (0, 2, 1))
        if self.normalize:  # before the product, whose sum could overflow float16
            positions = ops.shape(rows)[2] if rows._shape is None else rows.shape[2]
            rows = rows / positions
        return rows @ columns

"""Dense layers."""

from mindlayers import init, ops
from mindlayers._core.fields import param
from mindlayers._core.layer import Layer
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers.serialization.fields import Size

__all__ = ["Linear"]


class Linear(Layer, type="Linear"):
    """`x @ weight.T + bias`, from `(..., in_features)` to `(..., out_features)`.

    >>> Linear(2, 1, weight=[[3, 4]], bias=[1]).predict([[1, 2]])
    array([[12.]], dtype=float32)
    """

    in_features: Size
    out_features: Size
    use_bias: bool = True
    weight: Parameter = param(lambda s: (s.out_features, s.in_features))
    bias: Parameter | None = param(
        lambda s: (s.out_features,) if s.use_bias else None,
        init.per_layer(lambda s: init.uniform(s.in_features**-0.5)),
    )

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)

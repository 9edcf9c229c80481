"""Activation layers. Each keeps its input's shape."""

from dataclasses import KW_ONLY

from mindlayers import ops
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._layer.layer import Layer
from mindlayers._module.fields import OrArray, param
from mindlayers.init import per_layer
from mindlayers.ops._activations import Approximation, Positive, check_limits
from mindlayers.serialization.fields import Size

__all__ = [
    "ELU",
    "GELU",
    "SELU",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "LogSoftmax",
    "Mish",
    "PReLU",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "Tanh",
]


class ReLU(Layer, type="ReLU"):
    """`max(x, 0)`.

    >>> ReLU().predict([-1.0, 2.0])
    array([0., 2.])
    """

    def forward(self, x: Tensor) -> Tensor:
        return ops.relu(x)


class ReLU6(Layer, type="ReLU6"):
    """`min(max(x, 0), 6)`."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.relu6(x)


class LeakyReLU(Layer, type="LeakyReLU"):
    """`x` above zero, and `negative_slope * x` elsewhere."""

    negative_slope: float = 0.01

    def forward(self, x: Tensor) -> Tensor:
        return ops.leaky_relu(x, self.negative_slope)


class PReLU(Layer, type="PReLU"):
    """`LeakyReLU` with a learned slope, either a single one or one for each channel (axis 1).

    >>> PReLU(2, init=0.5).predict([[-1, 3]])
    array([[-0.5,  3. ]], dtype=float32)
    """

    num_parameters: Size = 1
    init: float = 0.25
    _: KW_ONLY
    weight: OrArray[Parameter] = param(lambda s: (s.num_parameters,), per_layer(lambda s: s.init))

    def forward(self, x: Tensor) -> Tensor:
        return ops.prelu(x, self.weight)


class ELU(Layer, type="ELU"):
    """`x` above zero, and `alpha * (exp(x) - 1)` elsewhere."""

    alpha: float = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return ops.elu(x, self.alpha)


class SELU(Layer, type="SELU"):
    """`1.0507 * elu(x, 1.6733)`. These constants keep the variance near 1 from layer to layer."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.selu(x)


class GELU(Layer, type="GELU"):
    """`x * (1 + erf(x / sqrt(2))) / 2`, or with `approximate="tanh"` the form that GPT-2 uses."""

    approximate: Approximation = "none"

    def forward(self, x: Tensor) -> Tensor:
        return ops.gelu(x, self.approximate)


class SiLU(Layer, type="SiLU"):
    """`x * sigmoid(x)`."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.silu(x)


class Mish(Layer, type="Mish"):
    """`x * tanh(softplus(x))`."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.mish(x)


class Sigmoid(Layer, type="Sigmoid"):
    """`1 / (1 + exp(-x))`."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.sigmoid(x)


class Tanh(Layer, type="Tanh"):
    """The hyperbolic tangent."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.tanh(x)


class Softplus(Layer, type="Softplus"):
    """`log(1 + exp(beta * x)) / beta`, or `x` itself where `beta * x > threshold`."""

    beta: Positive = 1.0
    threshold: float = 20.0

    def forward(self, x: Tensor) -> Tensor:
        return ops.softplus(x, self.beta, self.threshold)


class Hardtanh(Layer, type="Hardtanh"):
    """`min(max(x, min_val), max_val)`."""

    min_val: float = -1.0
    max_val: float = 1.0

    def validate(self) -> None:
        check_limits(self.min_val, self.max_val)

    def forward(self, x: Tensor) -> Tensor:
        return ops.hardtanh(x, self.min_val, self.max_val)


class Hardsigmoid(Layer, type="Hardsigmoid"):
    """`relu6(x + 3) / 6`."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.hardsigmoid(x)


class Hardswish(Layer, type="Hardswish"):
    """`x * relu6(x + 3) / 6`."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.hardswish(x)


class Softmax(Layer, type="Softmax"):
    """`exp(x)`, scaled to sum to 1 along axis `dim`.

    >>> Softmax().predict([[1000.0, 1000.0]])
    array([[0.5, 0.5]])
    """

    dim: int = -1

    def forward(self, x: Tensor) -> Tensor:
        return ops.softmax(x, self.dim)


class LogSoftmax(Layer, type="LogSoftmax"):
    """The logarithm of `Softmax`, which stays finite where that would underflow."""

    dim: int = -1

    def forward(self, x: Tensor) -> Tensor:
        return ops.log_softmax(x, self.dim)

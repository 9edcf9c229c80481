"""Layers that add noise under `Tape(training=True)`, and otherwise pass their input on."""

from mindlayers import ops
from mindlayers._core.tensor import Tensor
from mindlayers._layer.layer import Layer
from mindlayers._module.pictures import Augmenting
from mindlayers.ops._noise import Deviation
from mindlayers.serialization.fields import Probability

__all__ = ["Dropout", "Dropout2d", "GaussianNoise"]


class Dropout(Augmenting, Layer, type="Dropout"):
    """In training, zero each value with probability `p`, and divide the others by `1 - p`.

    >>> Dropout(0.9).predict([1.0, 2.0])
    array([1., 2.])
    """

    p: Probability = 0.5

    def forward(self, x: Tensor) -> Tensor:
        return ops.dropout(x, self.p)


class Dropout2d(Augmenting, Layer, type="Dropout2d"):
    """`Dropout` of whole channels of `(batch, channels, ...)` inputs."""

    p: Probability = 0.5

    def forward(self, x: Tensor) -> Tensor:
        return ops.dropout2d(x, self.p)


class GaussianNoise(Augmenting, Layer, type="GaussianNoise"):
    """In training, add normal noise with a mean of zero and a standard deviation of `std`."""

    std: Deviation = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return ops.gaussian_noise(x, self.std)

"""What the layers that vary pictures at random have in common."""

from mindlayers import ops
from mindlayers._context.scope import is_training
from mindlayers._core.tensor import Tensor
from mindlayers._layer.layer import Layer
from mindlayers._module.pictures import Augmenting
from mindlayers.layers._image import image_size


class Augmentation(Augmenting, Layer):
    """Varies each picture of `(batch, channels, height, width)` on its own, in training only."""

    def forward(self, x: Tensor) -> Tensor:
        if x._shape is not None:
            image_size(x)  # a wrong shape is wrong outside training too
        return self._varied(x) if is_training() else x

    def _varied(self, x: Tensor) -> Tensor:
        raise NotImplementedError


def draw(x: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    """A uniform random number for each picture, of shape (batch, 1, 1, 1).

    The same bits are drawn in every precision, and the result has at least 32.
    """
    unit = ops.random_uniform((x.shape[0], 1, 1, 1), dtype="float32")
    return (ops.astype(unit, "float64") if x.dtype == "float64" else unit) * (high - low) + low

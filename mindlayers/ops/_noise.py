"""Noise that acts only under `Tape(training=True)`, and is the same on both devices."""

from typing import Annotated, Any

from mindlayers._core.op import op
from mindlayers._core.random import next_noise_draw
from mindlayers._core.tensor import Tensor, TensorLike, as_tensor
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._ir.dims import Shape
from mindlayers._ir.shapes import same_shape
from mindlayers.compat import dropout as kernels
from mindlayers.compat.kernel import Context
from mindlayers.compat.random import keep_mask, normal
from mindlayers.serialization.fields import Min, Probability

__all__ = ["dropout", "dropout2d", "gaussian_noise"]

Deviation = Annotated[float, Min(0)]


@op(shape=same_shape, style="kernel", role="noise")
def _dropout(k: Context, x: Array, *, p: Probability) -> tuple[Array, Any]:
    if not p:
        return x, [lambda g: g]
    y, keep = kernels.dropout(k, x, next_noise_draw(x.size), p)
    return y, [lambda g: kernels.scale_kept(k, g, keep, kernels.survivor_scale(p))]


def dropout(x: TensorLike, p: float = 0.5) -> Tensor:
    """In training, zero each value with probability `p`, and divide the others by `1 - p`."""
    return _dropout(as_tensor(x), p=p)


def _channels_shape(x: Shape, *, p: float) -> Shape:
    if len(x) < 3:
        raise InputError(f"expected an input of shape (batch, channels, ...), found {x}")
    return x


@op(shape=_channels_shape, style="kernel", role="noise")
def _dropout2d(k: Context, x: Array, *, p: Probability) -> tuple[Array, Any]:
    channels = x.shape[0] * x.shape[1]
    keep = keep_mask(k, next_noise_draw(channels), channels, p)
    keep = keep.reshape(x.shape[:2] + (1,) * (x.ndim - 2))

    def scale(array: Array) -> Array:
        return kernels.scale_kept(k, array, keep, kernels.survivor_scale(p))

    return scale(x), [scale]


def dropout2d(x: TensorLike, p: float = 0.5) -> Tensor:
    """`dropout` of whole channels of (batch, channels, ...) arrays."""
    x = as_tensor(x)
    if x._shape is not None:
        _channels_shape(x._shape, p=p)  # a wrong shape is wrong outside training too
    return _dropout2d(x, p=p)


@op(shape=same_shape, role="noise")
def _gaussian_noise(k: Context, x: Array, *, std: Deviation) -> tuple[Array, Any]:
    noise = normal(k, next_noise_draw(x.size), x.size).reshape(x.shape)
    return x + (noise * std).astype(x.dtype), [lambda g: g]


def gaussian_noise(x: TensorLike, std: float = 1.0) -> Tensor:
    """In training, add normal noise with a mean of zero."""
    return _gaussian_noise(as_tensor(x), std=std)

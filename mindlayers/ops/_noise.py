"""Noise that acts only under `Tape(training=True)`, and is the same on both devices."""

from functools import partial
from typing import Annotated, Any

from mindlayers._core.cast import unchanged
from mindlayers._core.facts import Pullback, TapedCall
from mindlayers._core.op import op
from mindlayers._core.random import next_noise_draw
from mindlayers._core.tensor import Tensor, TensorLike, as_tensor
from mindlayers._dtypes import Array
from mindlayers._errors import InputError
from mindlayers._ir.dims import Shape
from mindlayers._ir.shapes import same_shape
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import dropout as kernels
from mindlayers.compat.reference.random import keep_mask, normal
from mindlayers.serialization.fields import Min, Probability

__all__ = ["dropout", "dropout2d", "gaussian_noise"]

Deviation = Annotated[float, Min(0)]


_masking = partial(op, style="kernel", role="noise", dropout_rate="p", has_residual=True)


@_masking(shape=same_shape)
def _dropout(k: Context, x: Array, *, p: Probability) -> tuple[Array, Any]:
    if not p:
        return x, ()
    y, keep = kernels.dropout(k, x, next_noise_draw(x.size), p)
    return y, (keep,)


@op(shape=same_shape, style="kernel", exact=(1,), is_private=True)
def _scale_kept(k: Context, x: Array, residual: Any, *, p: float) -> Array:
    """Apply the mask that an earlier dropout drew."""
    return kernels.scale_kept(k, x, residual[0], kernels.survivor_scale(p)) if residual else x


def _mask_again(call: TapedCall) -> Pullback:
    residual, settings = call.operands[1] if call.residual is None else call.residual, call.settings
    return lambda g, needs: [_scale_kept.call_as(g.dtype, [g, residual], settings), None]


def dropout(x: TensorLike, p: float = 0.5) -> Tensor:
    """In training, zero each value with probability `p`, and divide the others by `1 - p`."""
    return _dropout(as_tensor(x), p=p)


def _channels_shape(x: Shape, *, p: float) -> Shape:
    if len(x) < 3:
        raise InputError(f"expected an input of shape (batch, channels, ...), found {x}")
    return x


@_masking(shape=_channels_shape)
def _dropout2d(k: Context, x: Array, *, p: Probability) -> tuple[Array, Any]:
    channels = x.shape[0] * x.shape[1]
    keep = keep_mask(k, next_noise_draw(channels), channels, p)
    keep = keep.reshape(x.shape[:2] + (1,) * (x.ndim - 2))
    return kernels.scale_kept(k, x, keep, kernels.survivor_scale(p)), (keep,)


_dropout.gradient_rule = _dropout2d.gradient_rule = _scale_kept.gradient_rule = _mask_again


def dropout2d(x: TensorLike, p: float = 0.5) -> Tensor:
    """`dropout` of whole channels of (batch, channels, ...) arrays."""
    x = as_tensor(x)
    if x._shape is not None:
        _channels_shape(x._shape, p=p)  # a wrong shape is wrong outside training too
    return _dropout2d(x, p=p)


@op(shape=same_shape, role="noise")
def _gaussian_noise(k: Context, x: Array, *, std: Deviation) -> Array:
    noise = normal(k, next_noise_draw(x.size), x.size).reshape(x.shape)
    return x + (noise * std).astype(x.dtype)


_gaussian_noise.gradient(lambda y, x, *, std: [unchanged])


def gaussian_noise(x: TensorLike, std: float = 1.0) -> Tensor:
    """In training, add normal noise with a mean of zero."""
    return _gaussian_noise(as_tensor(x), std=std)

"""Normalisation layers. Each keeps its input's shape."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar

from mindlayers import init, ops
from mindlayers._context.scope import is_training
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError, SettingError
from mindlayers._ir.dims import Shape, count, differ, shapes_differ
from mindlayers._layer.layer import Layer
from mindlayers._module.fields import OrArray, param
from mindlayers.ops._axes import as_tuple
from mindlayers.ops._norms import (
    Epsilon,
    _batch_norm_training,
    _count_batch,
    _moving_average,
    values_per_channel,
)
from mindlayers.serialization.fields import Probability, Size

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm2d",
    "LayerNorm",
    "LocalResponseNorm",
    "RMSNorm",
]


def _check_channels(x: Tensor, channels: int, *layouts: tuple[str, ...]) -> None:
    """`layouts` name the axes that may follow the channels; with none, any may."""
    shape = x._shape
    if shape is None:
        return
    fits = len(shape) - 2 in map(len, layouts) if layouts else len(shape) >= 2
    if not fits or differ(shape[1], channels):
        wanted = (", ".join(("batch", str(channels), *axes)) for axes in layouts or [("...",)])
        raise InputError(f"expected an input of shape ({') or ('.join(wanted)}), found {shape}")


def _statistic(layer: Any) -> Shape | None:
    return (layer.num_features,) if layer.track_running_stats else None


class _RunningNorm(Layer):
    _layouts: ClassVar[tuple[tuple[str, ...], ...]]

    num_features: Size
    eps: Epsilon = 1e-5
    momentum: Probability | None = 0.1
    affine: bool = True
    track_running_stats: bool = True
    _: KW_ONLY
    use_bias: bool = True
    weight: OrArray[Parameter | None] = param(
        lambda s: (s.num_features,) if s.affine else None, init.ones
    )
    bias: OrArray[Parameter | None] = param(
        lambda s: (s.num_features,) if s.affine and s.use_bias else None, init.zeros
    )
    running_mean: OrArray[Parameter | None] = param(_statistic, init.zeros, trainable=False)
    running_var: OrArray[Parameter | None] = param(_statistic, init.ones, trainable=False)
    num_batches_tracked: OrArray[Parameter | None] = param(
        lambda s: () if s.track_running_stats and s.momentum is None else None,
        init.zeros,
        trainable=False,
    )

    def _by_running_statistics(self, x: Tensor) -> Tensor | None:
        """The result, or None if this call has to use the statistics of `x` itself."""
        _check_channels(x, self.num_features, *self._layouts)
        mean, variance = self.running_mean, self.running_var
        if mean is None or variance is None or (is_training() and not mean._frozen):
            return None
        return ops.batch_norm(x, mean, variance, self.weight, self.bias, eps=self.eps)

    def _track(self, mean: Tensor, variance: Tensor, values: int, unbias: bool = True) -> None:
        batches, shared = self.num_batches_tracked, {"momentum": self.momentum, "values": values}
        _moving_average(self.running_mean, mean, batches, unbias=False, **shared)
        _moving_average(self.running_var, variance, batches, unbias=unbias, **shared)
        if batches is not None:
            _count_batch(batches)


class _BatchNorm(_RunningNorm):
    _: KW_ONLY
    unbiased: bool = True

    def _saved_settings(self) -> dict[str, Any]:
        settings = self._values()
        if self.unbiased:
            del settings["unbiased"]  # Readers older than this setting refuse it.
        return settings

    def forward(self, x: Tensor, *, counted: Tensor | None = None) -> Tensor:
        if counted is not None:
            counted, wanted = ops.astype(counted, "bool"), (*x.shape[:1], *x.shape[2:])
            if shapes_differ(counted.shape, wanted):
                raise InputError(f"expected counted of shape {wanted}, found {counted.shape}")
        if (y := self._by_running_statistics(x)) is not None:
            return y
        if counted is not None:
            return self._by_counted_statistics(x, counted)
        y, mean, variance = _batch_norm_training.several(x, self.weight, self.bias, eps=self.eps)
        if self.track_running_stats:
            self._track(mean, variance, values_per_channel(x.shape), self.unbiased)
        return y

    def _by_counted_statistics(self, x: Tensor, counted: Tensor) -> Tensor:
        axes = (0, *range(2, x.ndim))
        wide = x if x.dtype == "float64" else x.astype("float32")
        counted = ops.expand_dims(counted, 1)
        values = ops.maximum(ops.sum(ops.astype(counted, wide.dtype)), 1)
        mean = ops.sum(ops.where(counted, wide, 0), axes, keepdims=True) / values
        variance = ops.sum(ops.square(ops.where(counted, wide - mean, 0)), axes) / values
        mean = ops.reshape(mean, (self.num_features,))
        if self.track_running_stats:
            tracked = (
                variance * (values / ops.maximum(values - 1, 1)) if self.unbiased else variance
            )
            self._track(ops.stop_gradient(mean), ops.stop_gradient(tracked), 1, unbias=False)
        return ops.batch_norm(x, mean, variance, self.weight, self.bias, eps=self.eps)


class BatchNorm1d(_BatchNorm, type="BatchNorm1d"):
    """`BatchNorm2d` for `(batch, num_features)` or `(batch, num_features, length)` inputs.

    >>> BatchNorm1d(1, eps=0, running_mean=[1], running_var=[4]).predict([[5]])
    array([[2.]], dtype=float32)
    """

    _layouts = ((), ("length",))


class BatchNorm2d(_BatchNorm, type="BatchNorm2d"):
    """`(x - mean) / sqrt(variance + eps) * weight + bias` for each channel of a batch of images.

    In training, the layer uses the batch's mean and variance, and moves its running statistics
    towards them by the fraction `momentum`. A `momentum` of None averages all batches evenly. In
    inference, or when the layer is frozen, it uses the running statistics and does not change them.

    The running variance has Bessel's correction unless `unbiased` is False. To leave padding out of
    the batch's statistics, call the layer with `counted`. That is a mask of the positions to
    include, in the input's shape without the channel axis.
    """

    _layouts = (("height", "width"),)


class BatchNorm3d(_BatchNorm, type="BatchNorm3d"):
    """`BatchNorm2d` for `(batch, num_features, depth, height, width)` inputs."""

    _layouts = (("depth", "height", "width"),)


class InstanceNorm2d(_RunningNorm, type="InstanceNorm2d"):
    """Normalise each channel of each image by its own statistics.

    With `track_running_stats`, inference uses running averages of those statistics instead.
    """

    _layouts = (("height", "width"),)

    affine: bool = False
    track_running_stats: bool = False

    def forward(self, x: Tensor) -> Tensor:
        if (y := self._by_running_statistics(x)) is not None:
            return y
        if self.track_running_stats and x.shape[0] != 0:
            pixels = count(x.shape[2:])
            if pixels == 1:
                raise InputError(f"expected more than one pixel to train on, found shape {x.shape}")
            wide = x if x.dtype == "float64" else x.astype("float32")
            variance = ops.mean(ops.var(wide, axis=(2, 3)), axis=0)
            self._track(ops.mean(wide, axis=(0, 2, 3)), variance, pixels)
        return ops.instance_norm(x, weight=self.weight, bias=self.bias, eps=self.eps)


class GroupNorm(Layer, type="GroupNorm"):
    """Normalise each group of channels of each `(batch, num_channels, ...)` sample."""

    num_groups: Size
    num_channels: Size
    eps: Epsilon = 1e-5
    affine: bool = True
    _: KW_ONLY
    use_bias: bool = True
    weight: OrArray[Parameter | None] = param(
        lambda s: (s.num_channels,) if s.affine else None, init.ones
    )
    bias: OrArray[Parameter | None] = param(
        lambda s: (s.num_channels,) if s.affine and s.use_bias else None, init.zeros
    )

    def validate(self) -> None:
        if self.num_channels % self.num_groups:
            raise SettingError(
                f"expected num_channels to divide into {self.num_groups} groups, "
                f"found {self.num_channels}"
            )

    def forward(self, x: Tensor) -> Tensor:
        _check_channels(x, self.num_channels)
        return ops.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


def _gain_shape(layer: Any) -> Shape | None:
    return as_tuple(layer.normalized_shape) if layer.elementwise_affine else None


class _TrailingNorm(Layer):
    normalized_shape: Size | tuple[Size, ...]
    _: KW_ONLY
    weight: OrArray[Parameter | None] = param(_gain_shape, init.ones)

    def validate(self) -> None:
        if self.normalized_shape == ():
            raise SettingError("expected normalized_shape to have at least one axis, found ()")


class LayerNorm(_TrailingNorm, type="LayerNorm"):
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the axes of `normalized_shape`.

    >>> LayerNorm(2, eps=0).predict([[1, 5]])
    array([[-1.,  1.]], dtype=float32)
    """

    eps: Epsilon = 1e-5
    elementwise_affine: bool = True
    use_bias: bool = True
    _: KW_ONLY
    bias: OrArray[Parameter | None] = param(
        lambda s: _gain_shape(s) if s.use_bias else None, init.zeros
    )

    def forward(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(_TrailingNorm, type="RMSNorm"):
    """`x / sqrt(mean(x**2) + eps) * weight`, over the axes of `normalized_shape`.

    `eps` defaults to the machine epsilon of float64, or of float32 for any other precision.
    """

    eps: Epsilon | None = None
    elementwise_affine: bool = True

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class LocalResponseNorm(Layer, type="LocalResponseNorm"):
    """`x / (k + alpha * mean(x**2)) ** beta`, with the mean over `size` neighbouring channels."""

    size: Size
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0

    def forward(self, x: Tensor) -> Tensor:
        return ops.local_response_norm(x, self.size, self.alpha, self.beta, self.k)

"""Normalisation. Statistics are summed in at least float32, whatever the precision."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np

from mindlayers._core.fused import backward_of
from mindlayers._core.op import Op, op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import HALVES, Array
from mindlayers._errors import InputError
from mindlayers._ir import batching
from mindlayers._ir.dims import Shape, count, known, shapes_differ
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.reference import channel_norms, norms
from mindlayers.ops import _reductions as reductions
from mindlayers.ops._padding import pad
from mindlayers.ops._statistics import var
from mindlayers.ops._transforms import astype, stop_gradient
from mindlayers.serialization.fields import Count, Min, Probability, Size

__all__ = [
    "batch_norm",
    "batch_norm_training",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "local_response_norm",
    "rms_norm",
]

Epsilon = Annotated[float, Min(0)]


def _check_weights(x: Shape, wanted: Shape, **weights: Shape | None) -> None:
    for name, shape in weights.items():
        if shape is not None and shapes_differ(shape, wanted):
            raise InputError(
                f"expected {name} of shape {wanted} for an input of shape {x}, found {shape}"
            )


def _with_channels(x: Shape, **weights: Shape | None) -> Shape:
    if len(x) < 2:
        raise InputError(f"expected an input of shape (batch, channels, ...), found {x}")
    _check_weights(x, (x[1],), **weights)
    return x


def _along_channels(x: Tensor, *vectors: Any) -> list[Any]:
    """Vectors with a value for each channel, shaped to broadcast with `x`."""
    return [v if v is None else v.reshape(-1, *(1,) * (x.ndim - 2)) for v in vectors]


def _standardised(x: Tensor, axes: tuple[int, ...], eps: float, centred: bool = True) -> Tensor:
    x = x - x.mean(axes, keepdims=True) if centred else x
    return x * ((x * x).mean(axes, keepdims=True) + eps) ** -0.5


def _affine(x: Tensor, weight: Any, bias: Any) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _batch_norm_shape(
    x: Shape, mean: Shape, variance: Shape, weight: Shape | None, bias: Shape | None, **_: Any
) -> Shape:
    return _with_channels(x, running_mean=mean, running_var=variance, weight=weight, bias=bias)


@op(
    shape=_batch_norm_shape,
    style="kernel",
    exact=(1, 2),
    batch=batching.first_axis_of_first_operand,
)
def _batch_norm(
    k: Context,
    x: Array,
    mean: Array,
    variance: Array,
    weight: Array | None,
    bias: Array | None,
    *,
    eps: Epsilon,
) -> Array:
    return channel_norms.batch_norm_inference(k, x, mean, variance, weight, bias, eps)


@backward_of(_batch_norm)
def _batch_norm_backward(
    k: Context,
    g: Array,
    x: Array,
    mean: Array,
    variance: Array,
    weight: Array,
    *,
    needs: Any,
    eps: float,
) -> Sequence[Array]:
    d_x = None
    if needs[0]:
        origin = k.xp.zeros_like(mean)
        d_x = channel_norms.batch_norm_inference(k, g, origin, variance, weight, None, eps)
    if not any(needs[1:]):
        return d_x, None, None, None, None
    d_bias, weighted = channel_norms.batch_norm_inference_sums(k, g, x, mean)
    rstd = (widen(variance) + eps) ** -0.5
    gain = rstd if weight is None else rstd * weight
    return d_x, -d_bias * gain, -0.5 * weighted * gain * rstd * rstd, weighted * rstd, d_bias


@_batch_norm.definition
def _(x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, *, eps: float) -> Tensor:
    mean, variance, weight, bias = _along_channels(x, mean, variance, weight, bias)
    return _affine((x - mean) * (variance + eps) ** -0.5, weight, bias)


def batch_norm(
    x: TensorLike,
    running_mean: TensorLike,
    running_var: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    eps: float = 1e-5,
) -> Tensor:
    """`(x - running_mean) / sqrt(running_var + eps) * weight + bias`, along axis 1."""
    return _batch_norm(x, running_mean, running_var, weight, bias, eps=eps)


def values_per_channel(x: Shape) -> Any:
    return x[0] * count(x[2:])


def _training_shapes(x: Shape, weight: Shape | None, bias: Shape | None, **_: Any) -> list[Shape]:
    _with_channels(x, weight=weight, bias=bias)
    if values_per_channel(x) == 1:
        raise InputError(f"expected more than one value per channel to train on, found shape {x}")
    return [x, x[1:2], x[1:2]]


def _with_statistics(dtype: str, **_: Any) -> list[str]:
    return [dtype, *["float32" if dtype in HALVES else dtype] * 2]


@op(shape=_training_shapes, result=_with_statistics, style="kernel", has_residual=True)
def _batch_norm_training(
    k: Context, x: Array, weight: Array | None, bias: Array | None, *, eps: Epsilon
) -> tuple[Array, Any]:
    y, mean, variance = channel_norms.batch_norm_training(k, x, weight, bias, eps)
    return (y, mean, variance), (mean, variance)


@backward_of(_batch_norm_training, results=3)
def _batch_norm_training_backward(
    k: Context, g: Any, residual: Any, x: Array, weight: Array, *, eps: float
) -> Sequence[Array]:
    mean, variance = residual
    return channel_norms.batch_norm_training_backward(k, g[0], x, weight, mean, variance, eps)


@_batch_norm_training.definition
def _(x: Tensor, weight: Any, bias: Any, *, eps: float) -> tuple[Tensor, ...]:
    _, mean, variance = _batch_norm_training.several(stop_gradient(x), None, None, eps=eps)
    y = _standardised(x, (0, *range(2, x.ndim)), eps)
    return _affine(y, *_along_channels(x, weight, bias)), mean, variance


def batch_norm_training(
    x: TensorLike,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    *,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor, Tensor]:
    """`batch_norm` with the batch's own statistics.

    It returns the result, the batch's mean and the batch's biased variance.
    """
    y, mean, _ = _batch_norm_training.several(x, weight, bias, eps=eps)
    # The op's own statistics are for running averages, and pass no gradient.
    wide, axes = astype(x, mean.dtype), (0, *range(2, y.ndim))
    return y, reductions.mean(wide, axes), var(wide, axes)


@op(shape=lambda running, *_, **__: running, role="update", exact=(0, 2))
def _moving_average(
    k: Context,
    running: Array,
    fresh: Array,
    batches: Array | None,
    *,
    momentum: Probability | None,
    values: Count,
    unbias: bool,
) -> Array:
    """Move `running` towards a new statistic. Without momentum, all batches count equally."""
    if not values:
        return running
    share = 1 / (widen(batches) + 1) if momentum is None else momentum
    correction = values / (values - 1) if unbias else 1
    return widen(running) * (1 - share) + fresh * (share * correction)


@op(shape=lambda batches: batches, role="update", exact=(0,), result="float64")
def _count_batch(k: Context, batches: Array) -> Array:
    return batches + 1


def _group_norm_shape(
    x: Shape, weight: Shape | None, bias: Shape | None, *, num_groups: int, eps: float
) -> Shape:
    _with_channels(x, weight=weight, bias=bias)
    if known(x[1], num_groups) and (x[1] % num_groups or not x[1]):
        raise InputError(f"expected channels that divide into {num_groups} groups, found shape {x}")
    return x


def _by_groups(
    k: Context, x: Array, weight: Array, bias: Array, groups: int, eps: float
) -> tuple[Array, Any]:
    y, mean, variance = channel_norms.group_norm(k, x, weight, bias, groups, eps)
    return y, (mean, variance)


def _group_backward(
    k: Context, g: Array, residual: Any, x: Array, weight: Array, *, eps: float
) -> Sequence[Array]:
    mean, variance = residual
    return channel_norms.group_norm_backward(k, g, x, weight, mean, variance, eps)


def _in_groups(x: Tensor, weight: Any, bias: Any, *, eps: float, num_groups: Any = None) -> Tensor:
    groups = num_groups or x.shape[1]
    rows = x.reshape(x.shape[0], groups, count(x.shape[1:]) // groups)
    y = _standardised(rows, (2,), eps).reshape(x.shape)
    return _affine(y, *_along_channels(x, weight, bias))


def _norm(shape: Any) -> Callable[[Callable[..., Any]], Op]:
    """Declare a norm that treats each sample on its own, and saves its statistics."""
    return op(
        shape=shape, style="kernel", has_residual=True, batch=batching.first_axis_of_first_operand
    )


@_norm(_group_norm_shape)
def _group_norm(
    k: Context,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    *,
    num_groups: Size,
    eps: Epsilon,
) -> tuple[Array, Any]:
    return _by_groups(k, x, weight, bias, num_groups, eps)


backward_of(_group_norm)(_group_backward)
_group_norm.definition(_in_groups)


def group_norm(
    x: TensorLike,
    num_groups: int,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each group of channels of each sample, then scale and shift each channel."""
    return _group_norm(x, weight, bias, num_groups=num_groups, eps=eps)


@_norm(lambda *shapes, eps: _group_norm_shape(*shapes, num_groups=1, eps=eps))
def _instance_norm(
    k: Context, x: Array, weight: Array | None, bias: Array | None, *, eps: Epsilon
) -> tuple[Array, Any]:
    return _by_groups(k, x, weight, bias, x.shape[1], eps)


backward_of(_instance_norm)(_group_backward)
_instance_norm.definition(_in_groups)


def instance_norm(
    x: TensorLike,
    *,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of each sample on its own, then scale and shift each channel."""
    return _instance_norm(x, weight, bias, eps=eps)


def _trailing_shape(
    x: Shape, weight: Shape | None, bias: Shape | None = None, *, normalized_shape: Shape, **_: Any
) -> Shape:
    if not normalized_shape or shapes_differ(x[-len(normalized_shape) :], normalized_shape):
        raise InputError(f"expected an input whose shape ends in {normalized_shape}, found {x}")
    _check_weights(x, normalized_shape, weight=weight, bias=bias)
    return x


def _by_rows(
    k: Context, x: Array, weight: Array, bias: Array, row: Shape, eps: float, centred: bool
) -> tuple[Array, Any]:
    weight, bias = (None if a is None else a.reshape(-1) for a in (weight, bias))
    rows = x.reshape(-1, math.prod(row))
    y, mean, rstd = norms.layer_norm(k, rows, weight, bias, eps, centred)
    return y.reshape(x.shape), (rows, mean, rstd, centred)


def _rows_backward(
    k: Context, g: Array, residual: Any, weight: Array, *, needs: Any, normalized_shape: Shape
) -> Sequence[Array]:
    (rows, mean, rstd, centred), weight = residual, None if weight is None else weight.reshape(-1)
    d_rows = g.reshape(rows.shape)
    d_x, *d_weights = norms.layer_norm_backward(k, d_rows, rows, weight, mean, rstd, centred)
    shaped = (
        d.reshape(normalized_shape) if need else None for d, need in zip(d_weights, needs[1:])
    )
    return d_x.reshape(g.shape), *shaped


def _machine_epsilon(dtype: str) -> float:
    return float(np.finfo("float64" if dtype == "float64" else "float32").eps)


def _as_sizes(size: Any) -> Any:
    several = isinstance(size, list | tuple) or getattr(size, "ndim", 0) > 0
    return size if several else (size,)


@_norm(_trailing_shape)
def _layer_norm(
    k: Context,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    *,
    normalized_shape: tuple[Size, ...],
    eps: Epsilon,
) -> tuple[Array, Any]:
    return _by_rows(k, x, weight, bias, normalized_shape, eps, True)


backward_of(_layer_norm)(_rows_backward)


@_layer_norm.definition
def _(x: Tensor, weight: Any, bias: Any, *, normalized_shape: Shape, eps: float) -> Tensor:
    return _affine(_standardised(x, tuple(range(-len(normalized_shape), 0)), eps), weight, bias)


def layer_norm(
    x: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axes."""
    return _layer_norm(x, weight, bias, normalized_shape=_as_sizes(normalized_shape), eps=eps)


@_norm(_trailing_shape)
def _rms_norm(
    k: Context,
    x: Array,
    weight: Array | None,
    *,
    normalized_shape: tuple[Size, ...],
    eps: Epsilon | None,
) -> tuple[Array, Any]:
    eps = _machine_epsilon(k.precision) if eps is None else eps
    return _by_rows(k, x, weight, None, normalized_shape, eps, False)


backward_of(_rms_norm)(_rows_backward)


@_rms_norm.definition
def _(x: Tensor, weight: Any, *, normalized_shape: Shape, eps: float | None) -> Tensor:
    x = x * 1  # this gives it the type in which the op computes
    eps = _machine_epsilon(x.dtype) if eps is None else eps
    axes = tuple(range(-len(normalized_shape), 0))
    return _affine(_standardised(x, axes, eps, centred=False), weight, None)


def rms_norm(
    x: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike | None = None,
    eps: float | None = None,
) -> Tensor:
    """`x / sqrt(mean(x**2) + eps) * weight`, over the last axes.

    `eps` defaults to the machine epsilon of float64, or of float32 for any other precision.
    """
    return _rms_norm(x, weight, normalized_shape=_as_sizes(normalized_shape), eps=eps)


@op(
    shape=lambda x, **_: _with_channels(x),
    style="kernel",
    batch=batching.first_axis_of_first_operand,
)
def _local_response_norm(
    context: Context, x: Array, *, size: Size, alpha: float, beta: float, k: float
) -> Array:
    return norms.local_response_norm(context, x, size, alpha, beta, k)


@backward_of(_local_response_norm)
def _local_response_norm_backward(
    context: Context, g: Array, x: Array, *, size: int, alpha: float, beta: float, k: float
) -> Array:
    return norms.local_response_norm_backward(context, g, x, size, alpha, beta, k)


@_local_response_norm.definition
def _(x: Tensor, *, size: int, alpha: float, beta: float, k: float) -> Tensor:
    channels = x.shape[1]
    before, after = min(size // 2, channels), min((size - 1) // 2, channels)
    squares = pad(x * x, [(before, after), *[(0, 0)] * (x.ndim - 2)])
    total = sum(squares[:, first : first + channels] for first in range(before + after + 1))
    y: Tensor = x * (k + alpha / size * total) ** -beta
    return y


def local_response_norm(
    x: TensorLike, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """`x / (k + alpha * mean(x**2)) ** beta`, with the mean over `size` neighbouring channels.

    A window of even size reaches one channel further back than forward.
    """
    return _local_response_norm(x, size=size, alpha=alpha, beta=beta, k=k)

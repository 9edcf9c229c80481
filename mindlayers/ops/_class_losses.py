"""Losses over classes, which lie along axis 1, or along the only axis."""

import math
from typing import Any, NoReturn

from mindlayers._backends import IndexRange
from mindlayers._core.fused import backward_of
from mindlayers._core.op import op
from mindlayers._core.tensor import Constant, Tensor, TensorLike, as_tensor
from mindlayers._dtypes import FLOATS, Array
from mindlayers._errors import InputError
from mindlayers._ir.dims import Shape, shapes_differ
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.reference import losses as kernels
from mindlayers.compat.reference.softmax import log_softmax, log_softmax_backward
from mindlayers.ops import _activations as activations
from mindlayers.ops._gathering import take, take_along_axis
from mindlayers.ops._logic import equal, not_equal, where
from mindlayers.ops._losses import Reduction, loss_dtype, reduced
from mindlayers.ops._shaping import expand_dims, squeeze
from mindlayers.ops._transforms import astype
from mindlayers.serialization.fields import Probability

__all__ = ["cross_entropy", "nll_loss"]


def _class_axis(x: Shape) -> int:
    return min(1, len(x) - 1)


def _positions(x: Shape, weight: Shape | None) -> Shape:
    """The input's shape without its axis of classes."""
    if not x or x[_class_axis(x)] == 0:
        raise InputError(f"expected an input of shape (batch, classes, ...), found {x}")
    axis = _class_axis(x)
    if weight is not None and shapes_differ(weight, (x[axis],)):
        raise InputError(
            f"expected a weight for each class of an input of shape {x}, found shape {weight}"
        )
    return x[:axis] + x[axis + 1 :]


def _labelled_shape(
    x: Shape, labels: Shape, weight: Shape | None, *, reduction: str, **_: Any
) -> Shape:
    positions = _positions(x, weight)
    if labels is None or shapes_differ(labels, positions):
        raise InputError(
            f"expected labels of shape {positions} for an input of shape {x}, found {labels}"
        )
    return positions if reduction == "none" else ()


def _label_range(x: Shape, *_: Any, ignore_index: int, **__: Any) -> dict[int, IndexRange]:
    return {1: IndexRange("label", 0, x[_class_axis(x)], ignore_index)}


_labelled = op(
    shape=_labelled_shape,
    result=loss_dtype,
    exact=(1,),
    indices=_label_range,
    style="kernel",
    has_residual=True,
)


def _without_booleans(x: TensorLike, given: TensorLike) -> Tensor:
    """Read booleans as the labels 0 and 1, or as one-hot rows if they have an axis of classes."""
    labels = as_tensor(given, Constant)
    if labels.dtype != "bool":
        return labels
    return astype(labels, "float32" if labels.ndim == as_tensor(x).ndim else "int64")


def _refuse_weight_gradient(*_: Any) -> NoReturn:
    raise InputError(
        "class weights have no gradient: pass them through ops.stop_gradient, or multiply the "
        'losses of reduction="none" by them yourself'
    )


@op(shape=lambda weight: weight, style="movement", is_private=True)
def _class_weights(k: Context, weight: Array) -> Array:
    """Lets a definition refuse a gradient for its class weights, as the backward kernels do."""
    return weight


_class_weights.gradient(lambda y, weight: [_refuse_weight_gradient])


def _as_rows(k: Context, x: Array) -> Array:
    return x.reshape(-1, x.shape[-1]) if x.ndim <= 2 else kernels.class_rows(k, x)


def _total(
    k: Context, losses: Array, labels: Array, weight: Array, ignore_index: int, reduction: str
) -> tuple[Array, Any]:
    """The reduction of each row's loss, and the number that it is divided by."""
    losses = widen(losses)
    if reduction == "mean":
        return kernels.mean_over_labels(k, losses, labels.reshape(-1), weight, ignore_index)
    is_summed = reduction == "sum"
    return kernels.divided_total(k, losses, 1) if is_summed else losses.reshape(labels.shape), 1


def _from_rows(k: Context, rows: Array, labels: Array) -> Array:
    if labels.ndim == 1:
        return rows
    by_class = rows.reshape(*labels.shape, rows.shape[1])
    return by_class if labels.ndim < 2 else k.xp.moveaxis(by_class, -1, 1)


def _by_labels(
    logs: Tensor, labels: Any, weight: Any, ignore_index: int, reduction: str, smoothing: float
) -> Tensor:
    """The definition of both losses, from log-probabilities."""
    axis, counted = _class_axis(logs.shape), not_equal(labels, ignore_index)
    classes = where(counted, labels, 0)
    gains = where(counted, 1.0 if weight is None else take(_class_weights(weight), classes), 0.0)
    picked = squeeze(take_along_axis(logs, expand_dims(classes, axis), axis), axis)
    losses = -where(counted, picked, 0) * gains
    if smoothing:
        spread = _weighted(logs, weight).mean(axis)
        losses = (1 - smoothing) * losses - smoothing * where(counted, spread, 0)
    if reduction != "mean":
        return reduced(losses, reduction)
    divisor = gains.sum()
    return losses.sum() / (divisor + equal(divisor, 0))


def _weighted(x: Any, weight: Any) -> Any:
    if weight is None:
        return x
    return x * _class_weights(weight).reshape(-1, *(1,) * (x.ndim - _class_axis(x.shape) - 1))


@_labelled
def _nll_loss(
    k: Context,
    x: Array,
    labels: Array,
    weight: Array | None,
    *,
    ignore_index: int,
    reduction: Reduction,
) -> tuple[Array, Any]:
    losses = kernels.nll(k, _as_rows(k, x), labels.reshape(-1), weight, ignore_index)
    y, divisor = _total(k, losses, labels, weight, ignore_index, reduction)
    return y, (divisor, x.shape[_class_axis(x.shape)])


@backward_of(_nll_loss)
def _nll_loss_backward(
    k: Context,
    g: Array,
    residual: Any,
    labels: Array,
    weight: Array,
    *,
    needs: Any,
    ignore_index: int,
) -> Array:
    if needs[2]:
        _refuse_weight_gradient()
    divisor, classes = residual
    each = kernels.share_of_each_label(k, g, labels.shape, divisor)
    rows = kernels.nll_backward(k, each, labels.reshape(-1), weight, ignore_index, classes)
    return _from_rows(k, rows, labels)


@_nll_loss.definition
def _(x: Tensor, labels: Any, weight: Any, *, ignore_index: int, reduction: str) -> Tensor:
    return _by_labels(x, labels, weight, ignore_index, reduction, 0.0)


def nll_loss(
    x: TensorLike,
    labels: TensorLike,
    weight: TensorLike | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """`-weight[label] * x[label]`, for log-probabilities `x`. See `cross_entropy`."""
    labels = _without_booleans(x, labels)
    return _nll_loss(x, labels, weight, ignore_index=ignore_index, reduction=reduction)


@_labelled
def _cross_entropy(
    k: Context,
    x: Array,
    labels: Array,
    weight: Array | None,
    *,
    ignore_index: int,
    reduction: Reduction,
    label_smoothing: Probability,
) -> tuple[Array, Any]:
    rows = _as_rows(k, x)
    losses, odds = kernels.cross_entropy_with_odds(
        k, rows, labels.reshape(-1), weight, ignore_index, label_smoothing
    )
    y, divisor = _total(k, losses, labels, weight, ignore_index, reduction)
    return y, (divisor, odds, None if odds else rows)


@backward_of(_cross_entropy)
def _cross_entropy_backward(
    k: Context,
    g: Array,
    residual: Any,
    labels: Array,
    weight: Array,
    *,
    needs: Any,
    ignore_index: int,
    label_smoothing: float,
) -> Array:
    if needs[2]:
        _refuse_weight_gradient()
    divisor, odds, rows = residual
    each = kernels.share_of_each_label(k, g, labels.shape, divisor)
    if odds:
        return _from_rows(k, odds[0] * (each * odds[1])[:, None], labels)
    given = rows, labels.reshape(-1), weight, ignore_index, label_smoothing
    return _from_rows(k, kernels.cross_entropy_backward(k, each, *given), labels)


@_cross_entropy.definition
def _(
    x: Tensor,
    labels: Any,
    weight: Any,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Tensor:
    logs = activations.log_softmax(x, _class_axis(x.shape))
    return _by_labels(logs, labels, weight, ignore_index, reduction, label_smoothing)


def _soft_shape(
    x: Shape, target: Shape, weight: Shape | None, *, reduction: str, **_: Any
) -> Shape:
    positions = _positions(x, weight)
    if shapes_differ(target, x):
        raise InputError(
            f"expected integer labels of shape {positions} or probabilities of shape {x}, "
            f"found floats of shape {target}"
        )
    return positions if reduction == "none" else ()


@op(shape=_soft_shape, result=loss_dtype)
def _soft_cross_entropy(
    k: Context,
    x: Array,
    target: Array,
    weight: Array | None,
    *,
    reduction: Reduction,
    label_smoothing: Probability,
) -> Array:
    axis = _class_axis(x.shape)
    mass = _smoothed(target, label_smoothing) * _gains(x, weight)
    losses = -k.xp.where(mass == 0, mass, log_softmax(k, x, axis) * mass).sum(axis=axis)
    divisor = max(1, losses.size) if reduction == "mean" else 1
    return losses if reduction == "none" else losses.sum(dtype="float64") / divisor


def _smoothed(target: Any, smoothing: float) -> Any:
    return target * (1 - smoothing) + smoothing / target.shape[_class_axis(target.shape)]


def _gains(x: Array, weight: Array | None) -> Any:
    return 1 if weight is None else weight.reshape(-1, *(1,) * (x.ndim - _class_axis(x.shape) - 1))


@backward_of(_soft_cross_entropy)
def _soft_cross_entropy_backward(
    k: Context,
    g: Array,
    x: Array,
    target: Array,
    weight: Array,
    *,
    needs: Any,
    reduction: str,
    label_smoothing: float,
) -> list[Array]:
    if needs[2]:
        _refuse_weight_gradient()
    axis = _class_axis(x.shape)
    divisor = max(1, x.size // x.shape[axis]) if reduction == "mean" else 1
    pull = (k.xp.expand_dims(g, axis) if reduction == "none" else g) / -divisor * _gains(x, weight)
    logs, mass = log_softmax(k, x, axis), _smoothed(target, label_smoothing)
    return [
        log_softmax_backward(k, pull * mass, logs, axis) if needs[0] else None,
        pull * logs * (1 - label_smoothing) if needs[1] else None,
        None,
    ]


@_soft_cross_entropy.definition
def _(x: Tensor, target: Tensor, weight: Any, *, reduction: str, label_smoothing: float) -> Tensor:
    axis = _class_axis(x.shape)
    logs, mass = (
        activations.log_softmax(x, axis),
        _weighted(_smoothed(target, label_smoothing), weight),
    )
    is_impossible = equal(mass, 0) & equal(logs, -math.inf)
    return reduced(-(where(is_impossible, 0, logs) * mass).sum(axis), reduction)


def cross_entropy(
    logits: TensorLike,
    labels: TensorLike,
    weight: TensorLike | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`-weight[label] * log_softmax(logits)[label]`, for (batch, classes, ...) logits.

    `labels` are integers of shape (batch, ...), or probabilities of the logits' shape. Booleans may
    stand for either. Labels equal to `ignore_index` are left out. The mean divides by the total
    weight of the other labels, and is zero if there are none. `weight` gets no gradient.
    """
    shared = {"reduction": reduction, "label_smoothing": label_smoothing}
    labels = _without_booleans(logits, labels)
    if labels.dtype in FLOATS:
        return _soft_cross_entropy(logits, labels, weight, **shared)
    return _cross_entropy(logits, labels, weight, ignore_index=ignore_index, **shared)

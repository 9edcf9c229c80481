"""Losses over classes, which lie along axis 1, or along the only axis."""

from collections.abc import Callable
from typing import Any, NoReturn

from mindlayers._backends import IndexRange
from mindlayers._core.op import op
from mindlayers._core.tensor import Constant, Tensor, TensorLike, as_tensor
from mindlayers._dtypes import FLOATS, Array
from mindlayers._errors import InputError
from mindlayers._ir.dims import Shape, shapes_differ
from mindlayers.compat import losses as kernels
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.softmax import log_softmax, log_softmax_backward
from mindlayers.ops._losses import Reduction, loss_dtype
from mindlayers.ops._transforms import astype
from mindlayers.serialization.fields import Probability

__all__ = ["cross_entropy", "nll_loss"]

# Each row's loss, and a function from their gradients to the rows'.
_RowLosses = tuple[Array, Callable[[Array], Array]]


def _class_axis(x: Shape) -> int:
    return min(1, len(x) - 1)


def _positions(x: Shape, weight: Shape | None) -> Shape:
    """The shape of an input without its classes."""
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
    shape=_labelled_shape, result=loss_dtype, exact=(1,), indices=_label_range, style="kernel"
)


def _without_booleans(x: TensorLike, given: TensorLike) -> Tensor:
    """Booleans as the labels 0 and 1, or as one-hot rows if they have an axis for the classes."""
    labels = as_tensor(given, Constant)
    if labels.dtype != "bool":
        return labels
    return astype(labels, "float32" if labels.ndim == as_tensor(x).ndim else "int64")


def _refuse_weight_gradient(g: Array) -> NoReturn:
    raise InputError(
        "class weights have no gradient: pass them through ops.stop_gradient, or multiply the "
        'losses of reduction="none" by them yourself'
    )


def _by_rows(
    k: Context,
    x: Array,
    labels: Array,
    weight: Array | None,
    ignore_index: int,
    reduction: str,
    run: Callable[[Array, Array], _RowLosses],
) -> tuple[Array, Any]:
    """Run kernels that take (rows, classes) and a label for each row, and reduce."""
    xp, axis, flat = k.xp, _class_axis(x.shape), labels.reshape(-1)
    if x.ndim <= 2:
        rows = x.reshape(-1, x.shape[axis])
    elif k.on_host:  # each class stays contiguous, as NumPy is slow along many short rows
        rows = x.swapaxes(0, 1).reshape(x.shape[1], -1).T
    else:
        rows = xp.moveaxis(x, 1, -1).reshape(-1, x.shape[1])
    losses, backward = run(rows, flat)
    losses, classes, divisor = widen(losses), rows.shape[1], 1
    if reduction == "mean":
        divisor = kernels.label_weights(k, flat, weight, ignore_index, "float64").sum()
        divisor = divisor + (divisor == 0)

    def gradient(g: Array) -> Array:
        each = xp.empty(labels.shape, losses.dtype)
        each[...] = g / divisor
        d_rows = backward(each.reshape(-1)).reshape(*labels.shape, classes)
        return d_rows if labels.ndim < 2 else xp.moveaxis(d_rows, -1, 1)

    if reduction == "none":
        return losses.reshape(labels.shape), [gradient, None, _refuse_weight_gradient]
    return losses.sum(dtype="float64") / divisor, [gradient, None, _refuse_weight_gradient]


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
    def run(rows: Array, flat: Array) -> _RowLosses:
        settings = flat, weight, ignore_index
        losses, classes = kernels.nll(k, rows, *settings), rows.shape[1]
        return losses, lambda g: kernels.nll_backward(k, g, *settings, classes)

    return _by_rows(k, x, labels, weight, ignore_index, reduction, run)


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
    def run(rows: Array, flat: Array) -> _RowLosses:
        given = rows, flat, weight, ignore_index
        if k.on_host and not label_smoothing and (short := kernels.against_rivals(k, *given)):
            return short
        losses = kernels.cross_entropy(k, *given, label_smoothing)
        return losses, lambda g: kernels.cross_entropy_backward(k, g, *given, label_smoothing)

    return _by_rows(k, x, labels, weight, ignore_index, reduction, run)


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
) -> tuple[Array, Any]:
    xp, axis = k.xp, _class_axis(x.shape)
    classes = x.shape[axis]
    gains = 1 if weight is None else weight.reshape((classes,) + (1,) * (x.ndim - axis - 1))
    logs = log_softmax(k, x, axis)
    mass = (target * (1 - label_smoothing) + label_smoothing / classes) * gains
    losses = -xp.where(mass == 0, mass, logs * mass).sum(axis=axis)
    divisor = max(1, losses.size) if reduction == "mean" else 1

    def pull(g: Array) -> Array:
        return (xp.expand_dims(g, axis) if reduction == "none" else g) / -divisor

    return losses if reduction == "none" else losses.sum(dtype="float64") / divisor, [
        lambda g: log_softmax_backward(k, pull(g) * mass, logs, axis),
        lambda g: pull(g) * logs * gains * (1 - label_smoothing),
        _refuse_weight_gradient,
    ]


def cross_entropy(
    logits: TensorLike,
    labels: TensorLike,
    weight: TensorLike | None = None,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`-weight[label] * log_softmax(logits)[label]`, for (batch, classes, ...) logits.

    `labels` are integers of shape (batch, ...), or probabilities of the logits' shape. Booleans
    may stand for either. The mean is over the weights of the labels that are not `ignore_index`,
    and is zero if there are none. `weight` gets no gradient.
    """
    shared = {"reduction": reduction, "label_smoothing": label_smoothing}
    labels = _without_booleans(logits, labels)
    if labels.dtype in FLOATS:
        return _soft_cross_entropy(logits, labels, weight, **shared)
    return _cross_entropy(logits, labels, weight, ignore_index=ignore_index, **shared)

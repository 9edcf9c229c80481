"""Losses that compare an input with a target of the same shape.

A reduced loss is at least float32, so that neither it nor a loss scale overflows float16.
The mean of nothing is zero.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from mindlayers._backends import IndexRange, current_backend
from mindlayers._core import scope
from mindlayers._core.op import Op, op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import HALVES, Array
from mindlayers._errors import InputError
from mindlayers._ir.dims import Shape, shapes_differ
from mindlayers._ir.shapes import broadcast
from mindlayers.compat import losses as kernels
from mindlayers.compat.kernel import Context
from mindlayers.ops._activations import Positive

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "mse_loss",
]

Reduction = Literal["mean", "sum", "none"]
BatchReduction = Literal["mean", "batchmean", "sum", "none"]


def loss_dtype(dtype: str, *, reduction: str, **_: Any) -> str:
    return "float32" if dtype in HALVES and reduction != "none" else dtype


def _loss_shape(x: Shape, target: Shape, *weights: Shape | None, reduction: str, **_: Any) -> Shape:
    # Broadcasting (n, 1) against (n,) would give a plausible loss, and a wrong one.
    if target is None or shapes_differ(x, target):
        raise InputError(f"expected a target of the input's shape {x}, found {target}")
    for weight in weights:
        if weight is not None and shapes_differ(broadcast(x, weight), x):
            raise InputError(f"expected weights that broadcast to shape {x}, found {weight}")
    return x if reduction == "none" else ()


_loss = op(shape=_loss_shape, result=loss_dtype)


def _compare(
    k: Context,
    name: str,
    arrays: Sequence[Array],
    reduction: str,
    weight: Array | None = None,
    settings: tuple[float, ...] = (),
) -> tuple[Array, list[Any]]:
    """The loss, and a gradient function for each of `arrays` and then for `weight`."""
    x = arrays[0]
    counts = {"mean": x.size, "batchmean": x.shape[0] if x.ndim else 1}
    divisor = max(1, counts.get(reduction, 1))

    def unweighted() -> Array:
        return kernels.pointwise_loss(k, name, settings, *arrays)

    def gradient(position: int, g: Array) -> Array:
        g = k.xp.asarray(g / divisor if weight is None else g / divisor * weight)
        return kernels.pointwise_loss_backward(k, g, position, name, settings, *arrays)

    losses = unweighted() if weight is None else unweighted() * weight
    return losses if reduction == "none" else losses.sum(dtype="float64") / divisor, [
        *(partial(gradient, position) for position in range(len(arrays))),
        lambda g: g / divisor * unweighted(),
    ]


@_loss
def _mse_loss(k: Context, x: Array, target: Array, *, reduction: Reduction) -> tuple[Array, Any]:
    return _compare(k, "mse", (x, target), reduction)


def mse_loss(x: TensorLike, target: TensorLike, reduction: Reduction = "mean") -> Tensor:
    """`(x - target) ** 2`."""
    return _mse_loss(x, target, reduction=reduction)


@_loss
def _l1_loss(k: Context, x: Array, target: Array, *, reduction: Reduction) -> tuple[Array, Any]:
    return _compare(k, "l1", (x, target), reduction)


def l1_loss(x: TensorLike, target: TensorLike, reduction: Reduction = "mean") -> Tensor:
    """`abs(x - target)`."""
    return _l1_loss(x, target, reduction=reduction)


@_loss
def _huber_loss(
    k: Context, x: Array, target: Array, *, reduction: Reduction, delta: Positive
) -> tuple[Array, Any]:
    return _compare(k, "huber", (x, target), reduction, settings=(delta,))


def huber_loss(
    x: TensorLike, target: TensorLike, reduction: Reduction = "mean", delta: float = 1.0
) -> Tensor:
    """Half the squared difference up to `delta`, and a straight line beyond."""
    return _huber_loss(x, target, reduction=reduction, delta=delta)


class _Probabilities(IndexRange):
    """Checks the sign of how far each value is out of range, as a GPU can without a pause."""

    def error(self, found: int) -> InputError:
        side = "above 1" if found > 0 else "below 0"
        return InputError(f"expected every {self.what} to be from 0 to 1, found one {side}")

    def check(self, values: Array, loss: Op) -> None:
        locate = partial(loss._locate, scope.running.get())
        current_backend().check_indices((values > 1).astype("int8") - (values < 0), self, locate)


@_loss
def _binary_cross_entropy(
    k: Context, x: Array, target: Array, weight: Array | None, *, reduction: Reduction
) -> tuple[Array, Any]:
    _Probabilities("input (a probability, not a logit)", 0, 1).check(
        x.reshape(-1), _binary_cross_entropy
    )
    _Probabilities("target", 0, 1).check(target.reshape(-1), _binary_cross_entropy)
    return _compare(k, "binary", (x, target), reduction, weight)


def binary_cross_entropy(
    x: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """`-weight * (target * log(x) + (1 - target) * log(1 - x))`, with no logarithm below -100."""
    return _binary_cross_entropy(x, target, weight, reduction=reduction)


@_loss
def _binary_cross_entropy_with_logits(
    k: Context,
    x: Array,
    target: Array,
    pos_weight: Array | None,
    weight: Array | None,
    *,
    reduction: Reduction,
) -> tuple[Array, Any]:
    if weight is None and reduction != "none":  # or else the caller may be masking other values
        _Probabilities("target", 0, 1).check(target.reshape(-1), _binary_cross_entropy_with_logits)
    positive = k.xp.ones((), x.dtype) if pos_weight is None else pos_weight
    return _compare(k, "logistic", (x, target, positive), reduction, weight)


def binary_cross_entropy_with_logits(
    logits: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    reduction: Reduction = "mean",
    pos_weight: TensorLike | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(logits)`; `pos_weight` scales the term of `target`."""
    return _binary_cross_entropy_with_logits(
        logits, target, pos_weight, weight, reduction=reduction
    )


@_loss
def _kl_div(
    k: Context, x: Array, target: Array, *, reduction: BatchReduction, log_target: bool
) -> tuple[Array, Any]:
    return _compare(k, "kl_of_logs" if log_target else "kl", (x, target), reduction)


def kl_div(
    x: TensorLike, target: TensorLike, reduction: BatchReduction = "mean", log_target: bool = False
) -> Tensor:
    """`target * (log(target) - x)`, for log-probabilities `x`.

    `"batchmean"` divides the sum by the batch size, which gives the divergence proper.
    """
    return _kl_div(x, target, reduction=reduction, log_target=log_target)

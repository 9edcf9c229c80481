"""Losses that compare an input with a target of the same shape.

A reduced loss is at least float32, so that neither it nor a loss scale overflows float16.
The mean of nothing is zero.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from mindlayers._backends import IndexRange, current_backend
from mindlayers._context import scope
from mindlayers._core.eager import locate
from mindlayers._core.fused import backward_of
from mindlayers._core.op import Op, op
from mindlayers._core.tensor import Tensor, TensorLike
from mindlayers._dtypes import HALVES, Array
from mindlayers._errors import InputError
from mindlayers._ir.dims import Shape, count, larger, shapes_differ
from mindlayers._ir.shapes import broadcast
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import losses as kernels
from mindlayers.ops._activations import Positive, softplus
from mindlayers.ops._logic import equal, where
from mindlayers.ops._transforms import abs, clip, exp, log, stop_gradient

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


def _divisor(shape: Shape, reduction: str) -> Any:
    counts = {"mean": count(shape), "batchmean": shape[0] if shape else 1}
    return larger(1, counts.get(reduction, 1))


def reduced(losses: Tensor, reduction: str) -> Tensor:
    """The reduction that ends the definition of a loss."""
    return losses if reduction == "none" else losses.sum() / _divisor(losses.shape, reduction)


def _compare(
    k: Context,
    name: str,
    arrays: Sequence[Array],
    reduction: str,
    weight: Array | None = None,
    settings: tuple[float, ...] = (),
) -> Array:
    """Compute the loss with the kernel formula of this name."""
    losses = kernels.pointwise_loss(k, name, settings, *arrays)
    losses = losses if weight is None else losses * weight
    if reduction == "none":
        return losses
    return kernels.divided_total(k, losses, _divisor(losses.shape, reduction))


def _slopes(
    k: Context,
    g: Array,
    needs: Sequence[bool],
    name: str,
    arrays: Sequence[Array],
    reduction: str,
    weight: Array | None = None,
    settings: tuple[float, ...] = (),
) -> list[Array]:
    """The gradients of `_compare`: one for each of `arrays`, and then one for `weight`."""
    g = g / _divisor(arrays[0].shape, reduction)
    weighted = k.xp.asarray(g if weight is None else g * weight)
    found = [
        kernels.pointwise_loss_backward(k, weighted, place, name, settings, *arrays)
        if need
        else None
        for place, need in enumerate(needs[: len(arrays)])
    ]
    learns = any(needs[len(arrays) :])
    return [*found, g * kernels.pointwise_loss(k, name, settings, *arrays) if learns else None]


@_loss
def _mse_loss(k: Context, x: Array, target: Array, *, reduction: Reduction) -> Array:
    return _compare(k, "mse", (x, target), reduction)


@backward_of(_mse_loss)
def _mse_loss_backward(
    k: Context, g: Array, x: Array, target: Array, *, needs: Any, reduction: str
) -> list[Array]:
    return _slopes(k, g, needs, "mse", (x, target), reduction)


@_mse_loss.definition
def _(x: Any, target: Any, *, reduction: str) -> Tensor:
    return reduced((x - target) ** 2, reduction)


def mse_loss(x: TensorLike, target: TensorLike, reduction: Reduction = "mean") -> Tensor:
    """The squared error, `(x - target) ** 2`."""
    return _mse_loss(x, target, reduction=reduction)


@_loss
def _l1_loss(k: Context, x: Array, target: Array, *, reduction: Reduction) -> Array:
    return _compare(k, "l1", (x, target), reduction)


@backward_of(_l1_loss)
def _l1_loss_backward(
    k: Context, g: Array, x: Array, target: Array, *, needs: Any, reduction: str
) -> list[Array]:
    return _slopes(k, g, needs, "l1", (x, target), reduction)


@_l1_loss.definition
def _(x: Any, target: Any, *, reduction: str) -> Tensor:
    return reduced(abs(x - target), reduction)


def l1_loss(x: TensorLike, target: TensorLike, reduction: Reduction = "mean") -> Tensor:
    """The absolute error, `abs(x - target)`."""
    return _l1_loss(x, target, reduction=reduction)


@_loss
def _huber_loss(
    k: Context, x: Array, target: Array, *, reduction: Reduction, delta: Positive
) -> Array:
    return _compare(k, "huber", (x, target), reduction, settings=(delta,))


@backward_of(_huber_loss)
def _huber_loss_backward(
    k: Context, g: Array, x: Array, target: Array, *, needs: Any, reduction: str, delta: float
) -> list[Array]:
    return _slopes(k, g, needs, "huber", (x, target), reduction, settings=(delta,))


@_huber_loss.definition
def _(x: Any, target: Any, *, reduction: str, delta: float) -> Tensor:
    gap = x - target
    straight = delta * (abs(gap) - delta / 2)
    return reduced(where(abs(gap) < delta, gap * gap / 2, straight), reduction)


def huber_loss(
    x: TensorLike, target: TensorLike, reduction: Reduction = "mean", delta: float = 1.0
) -> Tensor:
    """A loss that is quadratic for errors up to `delta`, and linear for larger ones.

    With `e = abs(x - target)`, it is `e**2 / 2` up to `delta`, and `delta * (e - delta / 2)`
    beyond.
    """
    return _huber_loss(x, target, reduction=reduction, delta=delta)


class _Probabilities(IndexRange):
    """Checks that values lie between 0 and 1, in a way that does not make a GPU wait."""

    def error(self, found: int) -> InputError:
        side = "above 1" if found > 0 else "below 0"
        return InputError(f"expected every {self.what} to be from 0 to 1, found one {side}")

    def check(self, values: Array, loss: Op) -> None:
        where_from = partial(locate, loss, scope.running.get())
        current_backend().check_indices(
            (values > 1).astype("int8") - (values < 0), self, where_from
        )


@_loss
def _binary_cross_entropy(
    k: Context, x: Array, target: Array, weight: Array | None, *, reduction: Reduction
) -> Array:
    _Probabilities("input (a probability, not a logit)", 0, 1).check(
        x.reshape(-1), _binary_cross_entropy
    )
    _Probabilities("target", 0, 1).check(target.reshape(-1), _binary_cross_entropy)
    return _compare(k, "binary", (x, target), reduction, weight)


@backward_of(_binary_cross_entropy)
def _binary_cross_entropy_backward(
    k: Context, g: Array, x: Array, target: Array, weight: Array, *, needs: Any, reduction: str
) -> list[Array]:
    return _slopes(k, g, needs, "binary", (x, target), reduction, weight)


@_binary_cross_entropy.definition
def _(x: Any, target: Any, weight: Any, *, reduction: str) -> Tensor:
    fixed, goal = stop_gradient(x), stop_gradient(target)
    _binary_cross_entropy(fixed, goal, None, reduction="sum")  # this checks the ranges
    # Very near 0 and 1, the slope is PyTorch's bounded one, `(x - target) / 1e-12`.
    edge = fixed * (1 - fixed) < 1e-12
    inner = where(edge, fixed, x)
    yes, no = (
        where(edge, clip(log(stop_gradient(p)), -100), log(where(edge, 1, p)))
        for p in (inner, 1 - inner)
    )
    steep = (x - fixed) * ((x + fixed) / 2 - target) * 1e12
    losses = where(edge, steep, 0) - target * yes - (1 - target) * no
    return reduced(losses if weight is None else losses * weight, reduction)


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
) -> Array:
    if weight is None and reduction != "none":  # or else the caller may be masking other values
        _Probabilities("target", 0, 1).check(target.reshape(-1), _binary_cross_entropy_with_logits)
    positive = k.xp.ones((), x.dtype) if pos_weight is None else pos_weight
    return _compare(k, "logistic", (x, target, positive), reduction, weight)


@backward_of(_binary_cross_entropy_with_logits)
def _binary_cross_entropy_with_logits_backward(
    k: Context,
    g: Array,
    x: Array,
    target: Array,
    pos_weight: Array,
    weight: Array,
    *,
    needs: Any,
    reduction: str,
) -> list[Array]:
    positive = k.xp.ones((), x.dtype) if pos_weight is None else pos_weight
    return _slopes(k, g, needs, "logistic", (x, target, positive), reduction, weight)


@_binary_cross_entropy_with_logits.definition
def _(x: Any, target: Any, pos_weight: Any, weight: Any, *, reduction: str) -> Tensor:
    constants = [v if v is None else stop_gradient(v) for v in (x, target, None, weight)]
    _binary_cross_entropy_with_logits(*constants, reduction=reduction)  # checks the range
    positive = target if pos_weight is None else target * pos_weight
    losses = (1 - target) * softplus(x, threshold=50) + positive * softplus(-x, threshold=50)
    return reduced(losses if weight is None else losses * weight, reduction)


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
) -> Array:
    return _compare(k, "kl_of_logs" if log_target else "kl", (x, target), reduction)


@backward_of(_kl_div)
def _kl_div_backward(
    k: Context, g: Array, x: Array, target: Array, *, needs: Any, reduction: str, log_target: bool
) -> list[Array]:
    return _slopes(k, g, needs, "kl_of_logs" if log_target else "kl", (x, target), reduction)


@_kl_div.definition
def _(x: Any, target: Any, *, reduction: str, log_target: bool) -> Tensor:
    absent = equal(target, -math.inf if log_target else 0)
    safe = where(absent, 1.0, target)
    share, logs = (exp(safe), safe) if log_target else (safe, log(safe))
    return reduced(where(absent, 0, share * (logs - where(absent, 0.0, x))), reduction)


def kl_div(
    x: TensorLike, target: TensorLike, reduction: BatchReduction = "mean", log_target: bool = False
) -> Tensor:
    """`target * (log(target) - x)`, for log-probabilities `x`.

    Use `reduction="batchmean"` for the Kullback-Leibler divergence as mathematics defines it. That
    divides the sum by the batch size, while `"mean"` divides by the number of elements.
    """
    return _kl_div(x, target, reduction=reduction, log_target=log_target)

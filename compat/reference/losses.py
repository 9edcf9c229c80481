"""Losses, before any reduction."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, exact_kernel, kernel, widen
from mindlayers.compat.reference import special
from mindlayers.compat.reference.formulas import elementwise, kept, zero_unless
from mindlayers.compat.reference.linear import scaled_row_sums
from mindlayers.compat.reference.softmax import log_softmax, softmax

# PyTorch's bounds, which keep binary cross-entropy finite at probabilities of 0 and 1.
_LOWEST_LOG = -100
_LOWEST_VARIANCE = 1e-12


def _huber(xp: Any, x: Array, target: Array, delta: float) -> Array:
    distance = xp.abs(x - target)
    quadratic = xp.minimum(distance, delta)
    return quadratic * (distance - 0.5 * quadratic)


def _logs(xp: Any, x: Array) -> tuple[Array, Array]:
    return xp.maximum(xp.log(x), _LOWEST_LOG), xp.maximum(xp.log1p(-x), _LOWEST_LOG)


def _binary(xp: Any, x: Array, target: Array) -> Array:
    yes, no = _logs(xp, x)
    return (target - 1) * no - target * yes


def _binary_by_target(xp: Any, x: Array, target: Array) -> Array:
    yes, no = _logs(xp, x)
    return no - yes


def _logistic(xp: Any, x: Array, target: Array, positive: Array) -> Array:
    excess, rise, fall = special.softplus_excess(xp, x), xp.maximum(x, 0), xp.minimum(x, 0)
    return (1 - target) * (excess + rise) + positive * target * (excess - fall)


def _logistic_by_input(xp: Any, x: Array, target: Array, positive: Array) -> Array:
    return special.sigmoid(xp, x) * (1 + (positive - 1) * target) - positive * target


def _logistic_by_target(xp: Any, x: Array, target: Array, positive: Array) -> Array:
    return (positive - 1) * special.softplus(xp, -x) - x


# By name, functions of (xp, input, target, *more): the loss, then its slope by each array.
FORMULAS: dict[str, tuple[Callable[..., Array], ...]] = {
    "mse": (
        lambda xp, x, t: xp.square(x - t),
        lambda xp, x, t: 2 * (x - t),
        lambda xp, x, t: 2 * (t - x),
    ),
    "l1": (
        lambda xp, x, t: xp.abs(x - t),
        lambda xp, x, t: xp.sign(x - t),
        lambda xp, x, t: xp.sign(t - x),
    ),
    "huber": (
        _huber,
        lambda xp, x, t, delta: xp.clip(x - t, -delta, delta),
        lambda xp, x, t, delta: xp.clip(t - x, -delta, delta),
    ),
    "binary": (
        _binary,
        lambda xp, x, t: (x - t) / xp.maximum(x * (1 - x), _LOWEST_VARIANCE),
        _binary_by_target,
    ),
    "logistic": (
        _logistic,
        _logistic_by_input,
        _logistic_by_target,
        lambda xp, x, t, positive: t * special.softplus(xp, -x),
    ),
    "kl": (
        lambda xp, x, t: kept(xp, t * (xp.log(t) - x), t != 0),
        lambda xp, x, t: -t,
        lambda xp, x, t: kept(xp, xp.log(t) + 1 - x, t != 0),
    ),
    "kl_of_logs": (
        lambda xp, x, t: kept(xp, xp.exp(t) * (t - x), t != -np.inf),
        lambda xp, x, t: -xp.exp(t),
        lambda xp, x, t: kept(xp, xp.exp(t) * (t - x + 1), t != -np.inf),
    ),
}


@kernel
def pointwise_loss(k: Context, name: str, settings: tuple[float, ...], *arrays: Array) -> Array:
    loss = FORMULAS[name][0]
    return elementwise(lambda *parts: loss(k.xp, *parts, *settings), *arrays)


@kernel
def pointwise_loss_backward(
    k: Context, grad: Array, position: int, name: str, settings: tuple[float, ...], *arrays: Array
) -> Array:
    """The gradient of `arrays[position]`, in the shape of the first array."""
    slope = FORMULAS[name][1 + position]

    def gradient(*parts: Array) -> Array:
        return slope(k.xp, *parts[:-1], *settings) * parts[-1]

    return elementwise(gradient, *arrays, grad)


@kernel
def label_weights(
    k: Context, labels: Array, weight: Array | None, ignore_index: int, dtype: Any
) -> Array:
    """Each label's weight in a mean: its class's, or zero if it is ignored."""
    counted = labels != ignore_index
    if weight is None:
        return counted.astype(dtype)
    return (weight[labels * counted] * counted).astype(dtype, copy=False)


@exact_kernel
def divided_total(k: Context, losses: Array, divisor: Any) -> Array:
    """The sum of all the losses over a number."""
    return losses.sum(dtype="float64") / divisor


@exact_kernel
def mean_over_labels(
    k: Context, losses: Array, labels: Array, weight: Array | None, ignore_index: int
) -> tuple[Array, Array]:
    """The sum of the losses over that of the labels' weights, and that divisor, or 1 for 0."""
    if weight is None:
        divisor = k.xp.count_nonzero(labels != ignore_index)
    else:
        divisor = label_weights(k, labels, weight, ignore_index, "float64").sum()
    divisor = divisor + (divisor == 0)
    return divided_total(k, losses, divisor), divisor


@exact_kernel
def share_of_each_label(k: Context, grad: Array, shape: tuple[int, ...], divisor: Any) -> Array:
    """The gradient of a reduced loss for each of the labels, which have this shape, as a vector."""
    each = k.xp.empty(shape, widen(grad).dtype)
    each[...] = grad / divisor
    return each.reshape(-1)


def _is_label(k: Context, labels: Array, classes: int) -> Array:
    return labels[:, None] == k.xp.arange(classes)


@kernel
def nll(k: Context, logs: Array, labels: Array, weight: Array | None, ignore_index: int) -> Array:
    """The loss of each row of (rows, classes) log-probabilities."""
    counted = labels != ignore_index
    picked = logs[k.xp.arange(len(labels)), labels * counted]
    return -kept(k.xp, picked, counted) * label_weights(k, labels, weight, ignore_index, logs.dtype)


@kernel
def nll_backward(
    k: Context, grad: Array, labels: Array, weight: Array | None, ignore_index: int, classes: int
) -> Array:
    pull = -grad * label_weights(k, labels, weight, ignore_index, grad.dtype)
    return zero_unless(k, pull[:, None], _is_label(k, labels, classes))


@exact_kernel
def class_rows(k: Context, x: Array) -> Array:
    """(batch, classes, ...) as (rows, classes)."""
    return k.xp.moveaxis(x, 1, -1).reshape(-1, x.shape[1])


@exact_kernel
def cross_entropy_with_odds(
    k: Context,
    logits: Array,
    labels: Array,
    weight: Array | None,
    ignore_index: int,
    smoothing: float,
) -> tuple[Array, tuple[Array, ...]]:
    """`cross_entropy`, and either nothing or a matrix and a vector that give its gradient at once.

    A row's gradient is then its row of the matrix, times its entry in the vector.
    """
    return cross_entropy(k, logits, labels, weight, ignore_index, smoothing), ()


@kernel
def cross_entropy(
    k: Context,
    logits: Array,
    labels: Array,
    weight: Array | None,
    ignore_index: int,
    smoothing: float,
) -> Array:
    """The loss of each row of (rows, classes) logits."""
    logs = log_softmax(k, logits, -1)
    losses = nll(k, logs, labels, weight, ignore_index)
    if not smoothing:
        return losses
    spread = scaled_row_sums(
        k, logs if weight is None else logs * weight, smoothing / logs.shape[1]
    )
    return (1 - smoothing) * losses - kept(k.xp, spread, labels != ignore_index)


@kernel
def cross_entropy_backward(
    k: Context,
    grad: Array,
    logits: Array,
    labels: Array,
    weight: Array | None,
    ignore_index: int,
    smoothing: float,
) -> Array:
    xp, classes = k.xp, logits.shape[1]
    counted = labels != ignore_index
    on_label = grad * label_weights(k, labels, weight, ignore_index, grad.dtype)
    d_logits = softmax(k, logits, -1).astype(grad.dtype, copy=False)
    if smoothing:
        on_label *= 1 - smoothing
        gains = xp.ones(classes, grad.dtype) if weight is None else weight
        on_each = kept(xp, grad, counted) * (smoothing / classes)
        d_logits *= (on_label + on_each * gains.sum())[:, None]
        d_logits -= on_each[:, None] * gains
    else:
        d_logits *= on_label[:, None]
    d_logits[xp.arange(len(labels)), labels * counted] -= on_label
    return d_logits

"""Rules for losses."""

import math
from collections.abc import Callable
from typing import Any

from mindlayers._ir.dims import Shape, count, larger
from mindlayers.interop._onnx_export.elementwise import log1p
from mindlayers.interop._onnx_export.wires import Rules, Wire, rules_for
from mindlayers.ops._axes import replaced

_LOWEST_LOG = -100


def _reduced(losses: Wire, shape: Shape, reduction: str) -> Any:
    if reduction == "none":
        return losses
    total = losses.reduce("Sum", range(len(shape)), False)
    if reduction == "sum":
        return total
    return total / larger(count(shape[:1] if reduction == "batchmean" else shape), 1)


def _pointwise(loss: Callable[..., Any]) -> Callable[..., Any]:
    def rule(x: Wire, *others: Wire | None, reduction: str, **settings: Any) -> Any:
        return _reduced(loss(x, *others, **settings), x.shape, reduction)

    return rule


def _huber(x: Wire, target: Wire, delta: float) -> Any:
    distance = abs(x - target)
    quadratic = distance.at_most(delta)
    return quadratic * (distance - 0.5 * quadratic)


def _binary(x: Wire, target: Wire, weight: Wire | None) -> Any:
    yes, no = x.op("Log").at_least(_LOWEST_LOG), log1p(-x).at_least(_LOWEST_LOG)
    losses = (target - 1) * no - target * yes
    return losses * weight if weight else losses


def _logistic(x: Wire, target: Wire, positive: Wire | None, weight: Wire | None) -> Any:
    tail = log1p((-abs(x)).op("Exp"))
    yes = target * (tail - x.at_most(0))
    losses = (1 - target) * (tail + x.at_least(0)) + (positive * yes if positive else yes)
    return losses * weight if weight else losses


def _kl(x: Wire, target: Wire, log_target: bool) -> Any:
    chances, logs = (target.op("Exp"), target) if log_target else (target, target.op("Log"))
    return target.equals(-math.inf if log_target else 0).where(0, chances * (logs - x))


def _class_axis(x: Wire) -> int:
    return min(1, x.ndim - 1)


def _logs(x: Wire) -> Wire:
    return x.op("LogSoftmax", axis=_class_axis(x)).shaped(x.shape)


def _weighted(values: Wire, x: Wire, weight: Wire | None) -> Wire:
    return values * weight.trailed(x.ndim - _class_axis(x) - 1) if weight else values


def _labelled(
    logs: Wire,
    labels: Wire,
    weight: Wire | None,
    *,
    ignore_index: int,
    reduction: str,
    label_smoothing: float = 0.0,
) -> Any:
    axis, labels = _class_axis(logs), labels.to("int64")
    counted = ~labels.equals(ignore_index)
    classes = counted.where(labels, 0)
    gains = counted.where(weight.op("Gather", classes), 0) if weight else counted.to(logs.dtype)
    losses = -logs.op("GatherElements", classes.unsqueeze(axis), axis=axis).squeeze(axis) * gains
    if label_smoothing:
        spread = _weighted(logs, logs, weight).reduce("Mean", [axis], False)
        losses = (1 - label_smoothing) * losses - label_smoothing * spread
    losses = counted.where(losses, 0)
    if reduction != "mean":
        return _reduced(losses, labels.shape, reduction)
    total, divisor = (_reduced(values, labels.shape, "sum") for values in (losses, gains))
    return total / divisor.equals(0).where(1, divisor)


def _soft(
    x: Wire, target: Wire, weight: Wire | None, *, reduction: str, label_smoothing: float
) -> Any:
    axis = _class_axis(x)
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / x.like(x.shape[axis])
    mass = _weighted(target, x, weight)
    losses = -mass.equals(0).where(0, _logs(x) * mass).reduce("Sum", [axis], False)
    return _reduced(losses, replaced(x.shape, axis), reduction)


RULES: Rules = rules_for(
    {
        "mse_loss": _pointwise(lambda x, target: (x - target) * (x - target)),
        "l1_loss": _pointwise(lambda x, target: abs(x - target)),
        "huber_loss": _pointwise(_huber),
        "binary_cross_entropy": _pointwise(_binary),
        "binary_cross_entropy_with_logits": _pointwise(_logistic),
        "kl_div": _pointwise(_kl),
        "nll_loss": _labelled,
        "cross_entropy": lambda x, *others, **settings: _labelled(_logs(x), *others, **settings),
        "soft_cross_entropy": _soft,
    }
)

"""Cross-entropy, the reduction of losses, and the optimisers."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any

import numpy as np

from mindlayers._backends.native.formulas import Formula
from mindlayers._backends.native.kernels.products import sum_over
from mindlayers._backends.native.kernels.registry import replaces
from mindlayers._backends.native.machine import Machine, need, need_floats
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.reference import losses, optimizers
from mindlayers.compat.reference.optimizers import Rule, Settings, States

_RULES: dict[Rule, int] = {
    optimizers.sgd_rule: 0,
    optimizers.adam_rule: 1,
    optimizers.rmsprop_rule: 2,
    optimizers.adagrad_rule: 3,
}
_QUOTIENT = Formula(lambda xp, a, b: a / b, 2)


@replaces(losses.cross_entropy_with_odds)
def cross_entropy_with_odds(
    m: Machine,
    k: Context,
    logits: Array,
    labels: Array,
    weight: Array | None,
    ignore_index: int,
    smoothing: float,
) -> tuple[Array, tuple[Array, ...]]:
    logits, weight = widen(logits), widen(weight)
    need_floats(logits, weight)
    need(not smoothing)
    each = m.empty(labels.shape)
    odds = (m.empty(logits.shape), m.empty(labels.shape)) if k.taped else ()
    m.run("cross_entropy", (each, *(odds or (None, None)), logits, labels, weight), (ignore_index,))
    return each, odds


@replaces(losses.divided_total)
def divided_total(m: Machine, k: Context, each: Array, divisor: Any) -> Array:
    return sum_over(m, k, each, tuple(range(each.ndim)), divisor)


@replaces(losses.mean_over_labels)
def mean_over_labels(
    m: Machine, k: Context, each: Array, labels: Array, weight: Array | None, ignore_index: int
) -> tuple[Array, Array]:
    need_floats(each, weight)
    results = m.empty(()), m.empty((), np.float64)
    m.run("count_labels", (*results, each, labels, weight), (ignore_index,))
    return results


@replaces(losses.share_of_each_label)
def share_of_each_label(
    m: Machine, k: Context, grad: Array, shape: tuple[int, ...], divisor: Any
) -> Array:
    need_floats(grad)
    divisor = divisor if getattr(divisor, "ndim", 1) == 0 else np.float32(divisor)
    return m.map(_QUOTIENT, m.empty(shape), grad, k.xp.asarray(divisor)).reshape(-1)


@lru_cache(maxsize=16)
def _reals(settings: Settings, gain: float) -> list[float]:
    return [gain, *(math.nan if term is None else term for term in settings)]


@replaces(optimizers.apply_updates)
def apply_updates(
    m: Machine,
    k: Context,
    rule: Rule,
    settings: Settings,
    weights: Sequence[Array],
    gradients: Sequence[Array],
    states: Sequence[States],
    steps: Sequence[Array],
    storage: Sequence[str],
    factor: Array | None,
    skip: Array | None,
) -> None:
    """The engine checks every array before it changes any, so it may still decline."""
    need(rule in _RULES and "bfloat16" not in storage)
    if skip is None or not skip.item():
        arrays = [*weights, *gradients, *steps, *chain.from_iterable(states)]
        m.run(
            "update",
            arrays,
            (_RULES[rule],),
            _reals(settings, 1.0 if factor is None else factor.item()),
        )


@replaces(optimizers.squared_norm)
def squared_norm(m: Machine, k: Context, gradients: Sequence[Array]) -> Array:
    squares = m.empty((1,), np.float64)
    m.run("squared_norm", (squares, *gradients))
    return squares

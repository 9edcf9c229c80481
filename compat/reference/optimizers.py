"""Optimiser updates. Unlike other kernels, `apply_updates` changes its arrays in place.

A rule is plain elementwise arithmetic from `(xp, weight, gradient, states, settings, step)` to
`(weight, states)`. The CPU runs it on pieces that stay in the cache, where its augmented
assignments work in place; a GPU runs it once on symbols and compiles the result. So a rule branches
only on settings that are flags or None, and never assigns into `gradient`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mindlayers._compact import Compact, expanded
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, exact_kernel
from mindlayers.compat.reference.rounding import convert

States: TypeAlias = tuple[Array, ...]


class Settings(NamedTuple):
    """What the rules read. None switches a term off."""

    lr: float
    clip_value: float | None = None
    maximize: bool = False
    l1: float | None = None
    l2: float | None = None
    weight_decay: float | None = None
    decoupled: bool = False
    momentum: float | None = None
    dampening: float | None = None
    nesterov: bool = False
    beta1: float = 0.0
    beta2: float = 0.0
    eps: float = 0.0
    amsgrad: bool = False
    centered: bool = False
    lr_decay: float = 0.0


Rule: TypeAlias = Callable[[Any, Array, Array, States, Settings, Any], tuple[Array, States]]


def _regularized(xp: Any, weight: Array, gradient: Array, s: Settings) -> Array:
    if s.clip_value is not None:
        gradient = xp.minimum(xp.maximum(gradient, -s.clip_value), s.clip_value)
    if s.maximize:
        gradient = gradient * -1.0
    if s.l1 is not None:
        gradient = gradient + xp.sign(weight) * s.l1
    if s.l2 is not None:
        gradient = gradient + weight * (2 * s.l2)
    if s.weight_decay is not None and not s.decoupled:
        gradient = gradient + weight * s.weight_decay
    return gradient


def _blend(average: Array, share: Array, keep: float) -> Array:
    average *= keep
    average += share
    return average


def _mix(average: Array, value: Array, keep: float) -> Array:
    """`_blend` of `value * (1 - keep)`, with no temporary array. `keep` is below 1."""
    average *= keep / (1 - keep)
    average += value
    average *= 1 - keep
    return average


def _blend_square(average: Array, gradient: Array, keep: float) -> Array:
    share = gradient * (1 - keep)
    share *= gradient
    return _blend(average, share, keep)


def sgd_rule(
    xp: Any, weight: Array, gradient: Array, states: States, s: Settings, step: Any
) -> tuple[Array, States]:
    gradient = _regularized(xp, weight, gradient, s)
    if s.momentum is not None:
        share = gradient
        if s.dampening is not None:
            first = 0.0 ** (step - 1)  # 1 at the first step, which is not dampened, and then 0
            share = gradient * (1 - s.dampening * (1 - first))
        states = (_blend(states[0], share, s.momentum),)
        gradient = gradient + states[0] * s.momentum if s.nesterov else states[0]
    weight -= gradient * s.lr
    return weight, states


def adam_rule(
    xp: Any, weight: Array, gradient: Array, states: States, s: Settings, step: Any
) -> tuple[Array, States]:
    gradient = _regularized(xp, weight, gradient, s)
    if s.weight_decay is not None and s.decoupled:
        weight *= 1 - s.lr * s.weight_decay
    mean = _mix(states[0], gradient, s.beta1)
    square = _blend_square(states[1], gradient, s.beta2)
    states = (mean, square, xp.maximum(states[2], square)) if s.amsgrad else (mean, square)
    # Both corrections of bias are folded into scalars.
    correction = (1 - s.beta2**step) ** 0.5
    spread = xp.sqrt(states[-1])
    spread += s.eps * correction
    change = xp.divide(mean, spread, out=spread)
    change *= s.lr * correction / (1 - s.beta1**step)
    weight -= change
    return weight, states


def rmsprop_rule(
    xp: Any, weight: Array, gradient: Array, states: States, s: Settings, step: Any
) -> tuple[Array, States]:
    gradient = _regularized(xp, weight, gradient, s)
    variance = _blend_square(states[0], gradient, s.beta2)
    updated = [variance]
    if s.centered:
        updated.append(_blend(states[1], gradient * (1 - s.beta2), s.beta2))
        # Rounding can take the difference below zero when the gradient is steady.
        variance = xp.maximum(variance - updated[1] * updated[1], 0.0)
    spread = xp.sqrt(variance)
    spread += s.eps
    change = xp.divide(gradient, spread, out=spread)
    if s.momentum is not None:
        change = _blend(states[-1], change, s.momentum)
        updated.append(change)
    weight -= change * s.lr
    return weight, tuple(updated)


def adagrad_rule(
    xp: Any, weight: Array, gradient: Array, states: States, s: Settings, step: Any
) -> tuple[Array, States]:
    gradient = _regularized(xp, weight, gradient, s)
    total = states[0]
    total += gradient * gradient
    spread = xp.sqrt(total)
    spread += s.eps
    change = xp.divide(gradient, spread, out=spread)
    change *= s.lr / (1 + (step - 1) * s.lr_decay)
    weight -= change
    return weight, (total,)


@exact_kernel
def apply_updates(
    k: Context,
    rule: Rule,
    settings: Settings,
    weights: Sequence[Array | Compact],
    gradients: Sequence[Array],
    states: Sequence[States],
    steps: Sequence[Array],
    storage: Sequence[str],
    factor: Array | None,
    skip: Array | None,
) -> None:
    """Step every weight, its states and its counter, all in place.

    Arrays are C-ordered, and a bfloat16 parameter comes as a `Compact`. States are float64 for
    float64 weights and otherwise float32; a gradient has its states' type. `steps` are int64 arrays
    of one element, and `storage` names each weight's type. `factor` (float64) multiplies every
    gradient, and a nonzero `skip` (int64) leaves everything as it is. Both have one element, so
    that a GPU need not read them back.
    """
    for tensor in zip(weights, gradients, states, steps, storage, strict=True):
        _update_unless_skipped(k, rule, settings, *tensor, factor, skip)


def _update_unless_skipped(
    k: Context,
    rule: Rule,
    settings: Settings,
    weight: Array | Compact,
    gradient: Array,
    state: States,
    counter: Array,
    dtype: str,
    factor: Array | None,
    skip: Array | None,
) -> None:
    weight, gradient = weight.ravel(), gradient.reshape(-1)
    state = tuple(array.reshape(-1) for array in state)
    if factor is not None:
        gradient = gradient * factor.reshape(()).astype(gradient.dtype)
    step = counter + 1
    copies = tuple(array.copy() for array in state)
    new, new_state = rule(
        k.xp,
        expanded(weight).astype(gradient.dtype),
        gradient,
        copies,
        settings,
        step.reshape(()) * 1.0,
    )
    for old, value in zip((weight, *state, counter), (convert(k, new, dtype), *new_state, step)):
        old[...] = (
            value if skip is None else k.xp.where(skip.reshape(()) != 0, expanded(old), value)
        )


@exact_kernel
def squared_norm(k: Context, gradients: Sequence[Array]) -> Array:
    """The sum of all squares as one float64, which is finite if and only if every value is."""
    total = k.xp.zeros(1, np.float64)
    for gradient in gradients:
        total += k.xp.square(gradient.astype(np.float64)).sum()
    return total

"""Gradients against finite differences, in float64."""

import copy
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mindlayers._context import scope
from mindlayers._core.custom_gradient import Custom, inspector
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS
from mindlayers._layer.layer import Layer
from mindlayers.testing._probe import Inputs, outputs_of, pattern, record, require, sources_of

_STEP = 1e-6
_TOLERANCE = 1e-5
_NUDGE = 1e-3


def check_gradients(layer: Layer, inputs: Inputs) -> None:
    """Custom gradients are checked too, except those that cannot be meant as derivatives."""
    checked: set[str] = set()
    try:
        with scope.using(inspector, partial(_as_derivative, checked)):
            _check_both_modes(layer, inputs)
    except AssertionError as error:
        if not checked:
            raise
        raise AssertionError(
            f"{error}. Check the custom gradient of {', '.join(sorted(checked))}; if it is not "
            "meant to be the derivative, pass gradients=False"
        ) from None


def _as_derivative(checked: set[str], custom: Custom, inputs: list[Tensor]) -> Custom:
    """Give a function that passes its input on, or is flat, its true derivative for the check.

    Its own gradient is then a choice, as in gradient reversal or a straight-through estimator.
    """
    with scope.using(inspector, None), scope.using(scope.tape, None):
        moved = [Tensor(x * (1 + _STEP) + _STEP) if x.dtype in FLOATS else x for x in inputs]
        here, beside = ([y.numpy() for y in custom.call(*xs)[0]] for xs in (inputs, moved))
    derivative: Any = None
    if all(map(np.array_equal, here, beside)):
        derivative = lambda *g: [None] * len(inputs)  # noqa: E731
    elif len(here) == 1 and all(
        np.array_equal(y[0], x[0].numpy()) for y, x in ((here, inputs), (beside, moved))
    ):
        derivative = lambda g: [g, *[None] * (len(inputs) - 1)]  # noqa: E731
    else:
        checked.add(custom.name)
        return custom
    return custom._replace(call=lambda *xs: (custom.call(*xs)[0], derivative))


def _check_both_modes(layer: Layer, inputs: Inputs) -> None:
    for training in False, True:
        twin, wide = copy.deepcopy(layer), inputs.astype("float64")
        twin.set_precision("float64")
        problem = _mismatch(twin, wide, training)
        if problem is not None:
            # A value on a kink, such as 0 for ReLU, has no derivative: try once more beside it.
            for seed, source in enumerate(sources_of(twin, wide).values()):
                values = source.numpy()
                _set(
                    source,
                    values + _NUDGE * np.random.RandomState(seed).random_sample(values.shape),
                )
            problem = _mismatch(twin, wide, training) and problem
        require(problem, "gradients in training" if training else "gradients")


def _mismatch(layer: Layer, inputs: Inputs, training: bool) -> str | None:
    """Compare the slope along random directions, for each input and parameter in turn."""
    sources = sources_of(layer, inputs)
    tape, _, loss = record(layer, inputs, training)
    gradients = {} if loss is None else tape.gradients(loss, sources)
    for name, source in sources.items():
        start = source.numpy().copy()
        gradient = gradients[source].numpy() if gradients else np.zeros_like(start)
        for seed in 100, 101:
            direction = pattern(start.shape, seed)
            ends = []
            for step in _STEP, -_STEP:
                _set(source, start + step * direction)
                ends.append(_weighted_outputs(layer, inputs, training))
            _set(source, start)
            finite = np.isfinite(ends[0]) & np.isfinite(ends[1])
            measured = (ends[0][finite] - ends[1][finite]).sum() / (2 * _STEP)
            terms = gradient * direction
            rounding = np.abs(ends[0][finite]).sum() * 1e-14 / _STEP
            if (
                not abs(measured - terms.sum())
                <= _TOLERANCE * np.linalg.norm(terms) + rounding + 1e-9
            ):
                return f"{name}: slope {terms.sum():.8g}, but {measured:.8g} by finite differences"
    return None


def _weighted_outputs(layer: Layer, inputs: Inputs, training: bool) -> NDArray[Any]:
    """The terms of `record`'s loss, computed apart from the tape."""
    outputs = outputs_of(record(layer, inputs, training)[1]).values()
    terms = [
        y.numpy() * pattern(y.shape, seed) for seed, y in enumerate(outputs) if y.dtype in FLOATS
    ]
    return np.concatenate([np.zeros(0), *map(np.ravel, terms)])


def _set(source: Tensor, values: NDArray[Any]) -> None:
    if isinstance(source, Parameter):
        source.assign(values)
    else:
        source._data = np.asarray(values)

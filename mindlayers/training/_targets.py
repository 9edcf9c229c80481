"""Reshapes targets from (n,) to (n, 1), or the reverse, to match the outputs that a loss gets."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError
from mindlayers._layer.layer import Layer
from mindlayers._module.side_effects import side_effects_undone
from mindlayers._tree import map_leaves
from mindlayers.training._readings import tensors_among, traced

_TRIAL_ROWS = 7919  # a prime, which no other axis is likely to equal


class TargetShapes:
    """Decides once for each loss or metric in which of the two shapes it takes its targets.

    The right shape is the one in which it neither fails nor broadcasts each row against all others.
    """

    def __init__(self) -> None:
        self._reshapes: dict[int, bool] = {}  # by each layer's id

    def fitted(self, layer: Layer, outputs: Any, targets: Any) -> Any:
        if id(layer) not in self._reshapes:
            self._reshapes[id(layer)] = self._decide(layer, outputs, targets)
        return _reshaped(outputs, targets) if self._reshapes[id(layer)] else targets

    def _decide(self, layer: Layer, outputs: Any, targets: Any) -> bool:
        outputs, given = map_leaves(_many_rows, (outputs, targets))
        other = _reshaped(outputs, given)
        if all(a is b for a, b in zip(tensors_among(given), tensors_among(other))):
            return False
        counts = [_row_axes(layer, outputs, map_leaves(_many_rows, t)) for t in (given, other)]
        if min(counts) < math.inf:  # an AUC pairs rows in either shape, and gets the outputs'
            return counts[1] < counts[0] or counts[1] == counts[0] > 1
        return any(self._reshapes.values()) and _works_reshaped(layer, outputs, given)


def _reshaped(outputs: Any, targets: Any) -> Any:
    """The targets, each with a last axis of one added or dropped if its output then matches."""
    shapes = iter([output.shape for output in tensors_among(outputs)])

    def matched(target: Any) -> Any:
        if not hasattr(target, "shape") or not (shape := next(shapes, None)):
            return target
        is_near = shape == (*target.shape, 1) or target.shape == (*shape, 1)
        return target.reshape(shape) if is_near else target

    return map_leaves(matched, targets)


def _many_rows(leaf: Any) -> Any:
    if not getattr(leaf, "shape", ()):
        return leaf
    return Tensor._symbolic((_TRIAL_ROWS, *leaf.shape[1:]), str(leaf.dtype))


def _row_axes(layer: Layer, outputs: Any, targets: Any) -> float:
    """The most axes over the rows that any of the layer's arrays has. Infinite if it fails."""
    if (found := traced(layer, outputs, targets)) is None:
        return math.inf
    return max((value.spec.shape or ()).count(_TRIAL_ROWS) for value in found.values)


def _works_reshaped(layer: Layer, outputs: Any, targets: Any) -> bool:
    """Try a metric that needs real values in both shapes, and refuse it if the answers differ."""

    def made_up(blank: Any, values: list[float]) -> Any:
        if not getattr(blank, "shape", ()):
            return blank
        return Tensor(np.resize(values, (len(values), *blank.shape[1:])), blank.dtype)

    outputs = map_leaves(lambda blank: made_up(blank, [0.1, 0.8, 0.6, 0.3, 0.9]), outputs)
    targets = map_leaves(lambda blank: made_up(blank, [0, 1, 0, 0, 1]), targets)
    scores = {}
    for reshapes, given in (False, targets), (True, _reshaped(outputs, targets)):
        # A user's layer may raise anything for a shape that it does not take.
        with suppress(Exception), side_effects_undone(layer):
            scores[reshapes] = float(layer(outputs, given))
    if len(scores) == 2 and not np.isclose(scores[False], scores[True], equal_nan=True):
        raise InputError(
            f"{layer._describe()} gives one score for targets of shape (n,) and another for "
            "(n, 1), as one of them broadcasts: flatten the outputs and the targets in its forward"
        )
    return True in scores

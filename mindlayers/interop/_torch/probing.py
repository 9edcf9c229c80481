"""Trying a draft at other sizes than the example's, and deciding which sizes it may accept."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mindlayers._ir.dims import Dim
from mindlayers._layer.layer import Layer
from mindlayers.interop._torch.checking import Checker, Refused
from mindlayers.interop._torch.conditions import Condition
from mindlayers.interop._torch.example import Example, Unsupported

# Noise on the example's floats, relative to the largest of them.
_NOISE = 0.25


def samples(example: Example, fixed: set[str]) -> Iterator[dict[str, int]]:
    """The sizes at which to make the slower checks, best first.

    A few rows are enough, and batch norm needs more than one.
    """
    if "batch" in example.sizes and not fixed & (rows := example.like("batch")):
        row = sum(math.prod(x.shape[1:]) for x in example.tensors.values())
        yield {**example.sizes, **dict.fromkeys(rows, 4 if row < 10_000 else 2)}
    yield example.sizes


class Prober:
    def __init__(self, checker: Checker, model: Layer, fixed: set[str]) -> None:
        self.checker, self.model, self.fixed = checker, model, fixed
        self.example = checker.original.example
        self.sizes, self.noise = self.example.sizes, 0.0
        # Whether the model is right, for each set of axes that it accepts at size 1.
        self.at_one: dict[frozenset[str], bool] = {}

    def sample(self, changes: dict[str, int] | None = None) -> Any:
        return self.example.variant({**self.sizes, **(changes or {})}, self.noise)

    def _usable_samples(
        self, conditions: list[Condition]
    ) -> Iterator[tuple[dict[str, int], float]]:
        """The sizes and the noise of samples that meet the conditions, and that PyTorch accepts."""
        for sizes in samples(self.example, self.fixed):
            is_resized = sizes != self.example.sizes  # training must then accept it too
            if is_resized and not all(condition.holds(sizes) for condition in conditions):
                continue
            for noise in _NOISE, 0.0:
                try:
                    sample = self.example.variant(sizes, noise)
                    result = self.checker.original.run(sample, training=is_resized)
                except Exception:  # the module's own code may raise anything
                    continue
                if not noise or not any(np.isnan(y).any() for y in result.outputs):
                    yield sizes, noise
                    break

    def wrong_axes(self, conditions: list[Condition]) -> frozenset[str]:
        """Free axes at whose other sizes the model answers wrongly, unless that is only at 1."""
        for self.sizes, self.noise in self._usable_samples(conditions):  # noqa: B020
            moved = frozenset(a for a, size in self.sizes.items() if size != self.example.sizes[a])
            if not moved:
                self.checker.check(self.model, self.sample())
                break
            if (verdict := self._is_right({})) is not None:
                if not verdict:
                    return moved
                break
        for axes in self._groups():
            size = self.sizes[min(axes)]
            for other in dict.fromkeys((size - 1, size // 2) if size > 3 else (size + 1, 2 * size)):
                if (verdict := self._is_right(dict.fromkeys(axes, other))) is not None:
                    if not verdict:
                        return axes
                    break
            if (verdict := self._is_right(dict.fromkeys(axes, 1))) is not None:
                if not verdict and self.example.sizes[min(axes)] == 1:
                    return axes
                self.at_one[axes] = verdict
        return frozenset()

    def _groups(self) -> list[frozenset[str]]:
        """Each free axis alone, then with those that may have to match it."""
        free = [axis for axis in self.example.sizes if axis not in self.fixed]
        groups = [frozenset([axis]) for axis in free]
        for anywhere in False, True:
            groups += [self.example.like(axis, anywhere=anywhere) - self.fixed for axis in free]
        return list(dict.fromkeys(groups))

    def _is_right(self, changes: dict[str, int], **mode: Any) -> bool | None:
        """Whether the model matches PyTorch at these sizes, or None if it refuses them."""
        try:
            self.checker.check(self.model, self.sample(changes), **mode)
        except Unsupported as error:
            return None if isinstance(error, Refused) else False
        return True

    def waived(self, conditions: list[Condition], verdict: Callable[[Any], Any]) -> set[str]:
        """The conditions that were seen to fail at size 1, and only where the model is right."""
        found = set()
        for condition in conditions:
            failing = [axes for axes in self.at_one if not condition.holds(self._with_ones(axes))]
            if failing and all(map(verdict, failing)):
                found.add(condition.text)
        return found

    def trains_right(self, axes: frozenset[str], resting: list[Any]) -> bool:
        changes = dict.fromkeys(axes, 1)
        return self._is_right(changes, training=True, resting=resting) is not False

    def further_conditions(self, kept: list[Condition]) -> list[Condition]:
        """Conditions that refuse the sizes of 1 at which the model is wrong, if `kept` do not."""
        further: list[Condition] = []
        for axes in (axes for axes, is_right in self.at_one.items() if not is_right):
            if all(c.holds(self._with_ones(axes)) for c in (*kept, *further)):
                condition = Condition.of(_product(axes), "!=", 1)
                for more in (more for more in self.at_one if more > axes and self.at_one[more]):
                    condition = condition.either(Condition.of(_product(more), "==", 1))
                further.append(condition)
        return further

    def _with_ones(self, axes: frozenset[str]) -> dict[str, int]:
        return {**self.sizes, **dict.fromkeys(axes, 1)}


def _product(axes: frozenset[str]) -> Any:
    return math.prod(map(Dim, sorted(axes)))

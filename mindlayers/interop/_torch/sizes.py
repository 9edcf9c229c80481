"""Free sizes, as a module's Python code sees them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from mindlayers._ir.dims import Dim, axis_names, evaluate, expression_of, known
from mindlayers._tree import leaves
from mindlayers.interop._torch.conditions import Condition, breach, opposite


class NeedsValue(TypeError):
    """The code needs a free size as a plain number. PyTorch's parsers expect a `TypeError`."""


class Sizes:
    """What one run through a module learns about the free axes of its inputs."""

    def __init__(self, examples: dict[str, int], literal: set[str], fixes_axes: bool) -> None:
        self.examples, self.fixes_axes = examples, fixes_axes
        # Code often has a shortcut for size 1. Answering as for 2 finds the general way instead.
        self.typical = {n: 2 if s == 1 and n not in literal else s for n, s in examples.items()}
        self.supposed: set[str] = set()  # the axes for which that changed an answer
        # Each free axis, a child's too, in terms of the axes of the whole model's inputs.
        self.origins: dict[str, Any] = {name: Dim(name) for name in examples}
        self.needed: set[str] = set()
        self.conditions: list[Condition] = []

    def rooted(self, size: Any) -> Any:
        return evaluate(expression_of(size), self.origins)

    def axes(self, *sizes: Any) -> set[str]:
        return set(axis_names([expression_of(self.rooted(size)) for size in sizes]))

    def example(self, size: Any) -> int:
        value: int = evaluate(expression_of(self.rooted(size)), self.typical)
        return value

    def require(self, *sizes: Any) -> None:
        """Give up this run if any of these is free, so that the next can fix it."""
        if axes := self.axes(*sizes):
            self.needed |= axes
            raise NeedsValue(f"it needs the size of {', '.join(sorted(axes))} as a plain number")

    def compare(self, first: Any, relation: str, second: Any) -> bool:
        """Answer as for the example, and note that the answer must hold for every input."""
        rooted = self.rooted(first), self.rooted(second)
        asked = Condition.of(rooted[0], relation, rooted[1])
        answer = asked.holds(self.typical)
        gap = rooted[0] - rooted[1]
        if known(gap):
            return answer
        if answer != asked.holds(self.examples):
            self.supposed |= self.axes(gap)
        relation = relation if answer else opposite(relation)
        axis = Dim(min(self.axes(gap)))
        if relation == "==" and self.fixes_axes and (known(gap - axis) or known(gap + axis)):
            self.require(gap)
        condition = Condition.of(rooted[0], relation, rooted[1])
        self.conditions.append(condition._replace(local_breach=breach(first, relation, second)))
        return answer

    def wrap(self, value: Any) -> Any:
        return FreeSize(value, self) if isinstance(value, Dim) else value


def _plain(value: Any) -> Any:
    return value.dim if isinstance(value, FreeSize) else value


def _arithmetic(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    def apply(self: FreeSize, other: Any, order: int = 1) -> Any:
        if isinstance(other, float):
            self._as_number()
        if not isinstance(other, int | FreeSize):
            if isinstance(other, list | tuple):
                self._as_number()
            return NotImplemented
        return self.sizes.wrap(function(*(self.dim, _plain(other))[::order]))

    return apply, lambda self, other: apply(self, other, -1)


def _comparison(relation: str) -> Any:
    def compare(self: FreeSize, other: Any = 0) -> Any:
        if isinstance(other, float):
            self._as_number()
        if not isinstance(other, int | FreeSize):
            return NotImplemented
        return self.sizes.compare(self.dim, relation, _plain(other))

    return compare


class FreeSize(torch.SymInt):  # type: ignore[misc]
    """Stands in for an int in `tensor.shape`. Its base makes PyTorch accept it as a number."""

    def __init__(self, dim: Dim, sizes: Sizes) -> None:
        self.dim, self.sizes = dim, sizes

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(size, int)` asks this, and must get the answer that a real size gives."""
        return int

    def _as_number(self, *others: Any) -> NoReturn:
        self.sizes.require(self.dim)
        raise NeedsValue(f"the size {self.dim} is not known")

    def _real(self, other: Any) -> Any:
        return self._as_number() if isinstance(other, int | float | FreeSize) else NotImplemented

    def __neg__(self) -> Any:
        return self.sizes.wrap(-self.dim)

    def __repr__(self) -> str:
        return str(self.dim)

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod)
    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison(">"), _comparison(">=")
    __eq__ = _comparison("==")
    __ne__ = __bool__ = _comparison("!=")
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _real
    __index__ = __int__ = __float__ = __hash__ = _as_number


def has_free_size(value: Any) -> bool:
    return any(isinstance(leaf, FreeSize) for leaf in leaves(value))

"""Free sizes, as a module's Python code sees them."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from mindlayers._core.dims import Dim, evaluate, expression_of
from mindlayers._core.program import _axis_names
from mindlayers._core.structure import leaves


class NeedsValue(TypeError):
    """The code needs a free size as a plain number. PyTorch's parsers expect a `TypeError`."""


class Guess(NamedTuple):
    """A comparison of free sizes that was answered from the example."""

    axes: set[str]
    holds_above_one: bool


class Sizes:
    """What one run through a module learns about the free axes of its inputs."""

    def __init__(self, reverse: Any = None) -> None:
        self.examples: dict[str, int] = {}
        # Each free axis, a child's too, in terms of the axes of the whole model's inputs.
        self.origins: dict[str, Any] = {}
        self.needed: set[str] = set()
        self.guesses: dict[Any, Guess] = {}  # by where they were made
        self.reverse = reverse  # one to answer the other way
        self.has_reversed = False

    def rooted(self, size: Any) -> Any:
        return evaluate(expression_of(size), self.origins)

    def axes(self, *sizes: Any) -> set[str]:
        return set(_axis_names([expression_of(self.rooted(size)) for size in sizes]))

    def require(self, *sizes: Any) -> None:
        """Give up this run if any of these is free, so that the next can fix it."""
        if axes := self.axes(*sizes):
            self.needed |= axes
            raise NeedsValue(f"the size of {', '.join(sorted(axes))} is not known")

    def compare(self, function: Callable[[Any, Any], bool], gap: Any) -> bool:
        gap = self.rooted(gap)
        answer = function(evaluate(expression_of(gap), self.examples), 0)
        if not isinstance(gap, Dim):
            return answer
        caller = sys._getframe(2)
        place = caller.f_code, caller.f_lasti, str(gap)
        axes = self.axes(gap)
        # Such as `n > 1` or `n == 1`, answered as for every size from 2 up.
        near_one = any(gap * sign - Dim(min(axes)) in (0, -1, -2) for sign in (1, -1))
        usual = (function(evaluate(gap.expression, dict.fromkeys(axes, n)), 0) for n in (2, 3))
        self.guesses[place] = Guess(axes, near_one and all(found == answer for found in usual))
        if place == self.reverse:
            self.has_reversed = True
            return not answer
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


def _comparison(function: Callable[[Any, Any], bool]) -> Any:
    def compare(self: FreeSize, other: Any = 0) -> Any:
        if isinstance(other, float):
            self._as_number()
        if not isinstance(other, int | FreeSize):
            return NotImplemented
        return self.sizes.compare(function, self.dim - _plain(other))

    return compare


class FreeSize(torch.SymInt):  # type: ignore[misc]
    """Stands in for an int in `tensor.shape`. Its base makes PyTorch accept it as a number."""

    def __init__(self, dim: Dim, sizes: Sizes) -> None:
        self.dim, self.sizes = dim, sizes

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
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__ = _comparison(operator.eq)
    __ne__ = __bool__ = _comparison(operator.ne)
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _real
    __index__ = __int__ = __float__ = __hash__ = _as_number


def has_free_size(value: Any) -> bool:
    return any(isinstance(leaf, FreeSize) for leaf in leaves(value))

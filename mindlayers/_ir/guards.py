"""Lets one trace stand for many sizes, by recording all that it has asked about them.

The trace runs on *guarded* sizes, which answer as the sizes of one example call do. It therefore
takes the branches and makes the checks of a plain call. Each answer becomes a condition, such as
`length <= 512`, and the trace holds for every call that meets the conditions. A size whose very
value is read is fixed at that value, and the other sizes stay free.
"""

import operator
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, Literal, NamedTuple, TypeAlias

from mindlayers._ir.dims import Dim, evaluate, example_of, follows, unguarded_result

Relation: TypeAlias = Literal["==", "!=", ">="]

# Each ordering as `sign * (first - second) - margin >= 0`.
_ORDERINGS = {operator.ge: (1, 0), operator.gt: (1, 1), operator.le: (-1, 0), operator.lt: (-1, 1)}


class Condition(NamedTuple):
    """A size, and how it has to compare with zero."""

    size: Dim
    relation: Relation

    def __str__(self) -> str:
        return f"{self.size} {self.relation} 0"


class Guards:
    """The free sizes of one trace, and what the trace has learnt about them."""

    def __init__(self) -> None:
        self._order: dict[str, int] = {}
        # For each name: its own `Dim`, that of an earlier name which it equals, or a number.
        self._meanings: dict[str, Any] = {}
        self._conditions: dict[tuple[str, Relation], Dim] = {}
        self._results: dict[tuple[Any, ...], Any] = {}
        self._settled: dict[str, Any] = {}
        self._first_example = 0

    def new_size(self, name: str, example: Any) -> Dim:
        if not self._order:
            self._first_example = example
        self._order[name], self._meanings[name] = len(self._order), Dim(name)
        return self._guarded(Dim(name), example)

    def _guarded(self, size: Dim, example: Any) -> Dim:
        size.guards, size.example = self, example
        return size

    def combine(self, function: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
        """The sum, difference, product or floor quotient of two sizes."""
        first, second = self._simplest(first), self._simplest(second)
        if type(first) is not Dim and type(second) is not Dim:
            return function(first, second)
        key = function, str(first), str(second)
        if key not in self._results:
            is_quotient = function is operator.floordiv
            found = (
                self._quotient(first, second) if is_quotient else self._new(function, first, second)
            )
            self._results[key] = found
        return self._results[key]

    def _new(self, function: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
        result = unguarded_result(function, first, second)
        if type(result) is Dim:
            self._guarded(result, function(example_of(first), example_of(second)))
        return result

    def _quotient(self, top: Any, bottom: Any) -> Any:
        """`top // bottom`, as a multiple of the first free size if the example allows that.

        That size is usually the batch, which `x.reshape(-1, 400)` thereby keeps in plain sight.
        """
        if not bottom:  # this test is itself a condition
            raise ZeroDivisionError("a size was divided by zero")
        quotient = self._new(operator.floordiv, top, bottom)
        name = next(iter(self._order))
        batch = self._guarded(Dim(name), self._first_example)
        if not batch.example or not follows(top, name) or follows(bottom, name):
            return quotient
        each = self._new(operator.floordiv, top, batch)
        if follows(each, name) or example_of(each) % example_of(bottom):
            return quotient
        self._require(each % bottom, "==")
        return batch * (each // bottom)

    def _simplest(self, size: Any) -> Any:
        if type(size) is not Dim:
            return operator.index(size)
        is_fixed = type(self._meanings.get(str(size))) is int
        return size.example if is_fixed else size

    def ask(self, function: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
        """Apply a comparison or another operator to the example's values, and record the answer."""
        if first is second and function is operator.eq:
            return True
        operands = first, second
        if not all(type(x) in (Dim, int) or isinstance(x, Real) for x in operands):
            return NotImplemented
        is_whole = all(type(x) in (Dim, int) or isinstance(x, Integral) for x in operands)
        if not is_whole or (function is not operator.eq and function not in _ORDERINGS):
            return function(*(self.fix(x) if type(x) is Dim else x for x in operands))
        answer = bool(function(example_of(first), example_of(second)))
        if function is operator.eq:
            if not (answer and self._identify(first, second)):
                self._require(first - second, "==" if answer else "!=")
        else:
            sign, margin = _ORDERINGS[function]
            gap = (first - second if sign > 0 else second - first) - margin
            self._require(gap if answer else -1 - gap, ">=")
        return answer

    def fix(self, size: Dim) -> int:
        """The example's value, which every call then has to share."""
        self.ask(operator.eq, size, size.example)
        value: int = size.example
        return value

    def _identify(self, first: Any, second: Any) -> bool:
        """Let a free axis mean a number or an earlier axis from now on, if they are that simple."""
        kept, replaced = sorted(map(self.settled, (first, second)), key=self._rank)
        if type(replaced) is not Dim or str(kept) == str(replaced):
            return True
        if any(type(size) is Dim and str(size) not in self._order for size in (kept, replaced)):
            return False
        for name, meaning in self._meanings.items():
            if str(meaning) == str(replaced):
                self._meanings[name] = kept
        self._settled.clear()
        return True

    def _rank(self, size: Any) -> int:
        return self._order.get(str(size), len(self._order)) if type(size) is Dim else -1

    def _require(self, size: Any, relation: Relation) -> None:
        if type(size) is Dim:
            self._conditions.setdefault((str(size), relation), size)

    def settled(self, size: Any) -> Any:
        """The size as a number, or as an unguarded expression of the axes that are still free."""
        if type(size) is not Dim:
            return int(size)
        if str(size) not in self._settled:
            self._settled[str(size)] = evaluate(size.expression, self._meanings)
        return self._settled[str(size)]

    def conditions(self) -> list[Condition]:
        """What the free axes must satisfy. `settled` tells which axes are fixed or equal."""
        found = {}
        for (_, relation), guarded in self._conditions.items():
            if type(size := self.settled(guarded)) is Dim:
                found[str(size), relation] = Condition(size, relation)
        return list(found.values())

    def forget_sizes(self) -> None:
        """Drop the guarded sizes, which refer back to this, so that both are freed at once."""
        self._conditions.clear()
        self._results.clear()

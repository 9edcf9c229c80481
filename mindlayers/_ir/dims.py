"""Sizes that are not known until a graph runs, and arithmetic on them."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import reduce
from numbers import Real
from typing import Any, NoReturn, TypeAlias

from mindlayers._context import scope
from mindlayers._errors import InputError, SettingError, TraceError
from mindlayers.serialization.fields import Referenced

# A size is an int or a Dim. It is typed Any so that shape rules can treat both alike.
Shape: TypeAlias = tuple[Any, ...]
# An int, the name of a free axis, or (operator, operand, operand, ...).
Expression: TypeAlias = Any
_Terms: TypeAlias = dict[tuple[Expression, ...], int]

_MOST_TERMS = 64
_LONGEST_TEXT = 4096


def _by_value(function: Callable[[Any, Any], Any], swapped: bool = False) -> Callable[..., Any]:
    """An operator of `Dim` that needs to know the size."""
    if swapped:
        return lambda size, other: size._needing_value(function, other, size)
    return lambda size, other: size._needing_value(function, size, other)


class Dim(Referenced):
    """A free axis, or an expression of free axes. It equals its own text: `dim == "batch"`.

    It is held as a polynomial, so that `(batch * 12) // batch` is plain 12.

    A *guarded* size also has the value that it takes in one example call. It answers every question
    as that value would, and its `guards` record the answer; see `guards.py`.
    """

    __slots__ = ("_terms", "_text", "example", "expression", "guards")

    def __init__(self, name: str) -> None:
        self._terms: _Terms = {(name,): 1}
        self._text = name
        self.expression: Expression = name
        self.guards: Any = None
        self.example: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return evaluate, (self.expression,)

    def __add__(self, other: Any) -> Any:
        return _combine(operator.add, self, other)

    def __mul__(self, other: Any) -> Any:
        return _combine(operator.mul, self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return _combine(operator.sub, self, other)

    def __rsub__(self, other: Any) -> Any:
        return _combine(operator.sub, other, self)

    def __floordiv__(self, other: Any) -> Any:
        return _combine(operator.floordiv, self, other)

    def __rfloordiv__(self, other: Any) -> Any:
        return _combine(operator.floordiv, other, self)

    def __mod__(self, other: Any) -> Any:
        return self - self // other * other

    def __rmod__(self, other: Any) -> Any:
        return other - other // self * self

    def __eq__(self, other: object) -> Any:
        if self.guards is not None and not _is_unguarded(other):
            return self.guards.ask(operator.eq, self, other)
        if isinstance(other, Dim | Real) and _asked_by_users_code():
            undecided = isinstance(self - other if isinstance(other, Dim) else self, Dim)
            if undecided:
                self._refuse()
        return self._text == str(other) if isinstance(other, Dim | str) else NotImplemented

    def __hash__(self) -> int:
        if self.guards is not None:
            return hash(int(self))
        if _asked_by_users_code():  # as in `size in {1, 2}`
            self._refuse()
        return hash(self._text)

    def __str__(self) -> str:
        return self._text

    def __repr__(self) -> str:
        return repr(self._text)

    def __bool__(self) -> bool:
        return self._refuse() if self.guards is None else self != 0

    def __index__(self) -> int:
        value: int = self._refuse() if self.guards is None else self.guards.fix(self)
        return value

    __int__ = __index__

    def __float__(self) -> float:
        return float(int(self))

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def sqrt(self) -> float:
        return math.sqrt(self)

    def _needing_value(self, function: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
        """Apply a function whose result no expression of sizes can stand for."""
        if hasattr(first, "_shape") or hasattr(second, "_shape"):
            return NotImplemented  # the tensor's own operator takes over
        if self.guards is None or _is_unguarded(first) or _is_unguarded(second):
            self._refuse()
        return self.guards.ask(function, first, second)

    def _refuse(self) -> NoReturn:
        if _asked_by_users_code():
            scope.note_unanswered_question()
        raise TraceError(f"the size {self} is free, so its value is not known yet")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(size, int)` asks this, and would get another answer for a real size."""
        if _asked_by_users_code():
            self._refuse()
        return Dim

    __lt__, __le__ = _by_value(operator.lt), _by_value(operator.le)
    __gt__, __ge__ = _by_value(operator.gt), _by_value(operator.ge)
    __truediv__, __rtruediv__ = _by_value(operator.truediv), _by_value(operator.truediv, True)
    __pow__, __rpow__ = _by_value(operator.pow), _by_value(operator.pow, True)


def _is_unguarded(value: Any) -> bool:
    return type(value) is Dim and value.guards is None


def is_guarded(value: Any) -> bool:
    return type(value) is Dim and value.guards is not None


def example_of(value: Any) -> Any:
    """A guarded size's value in the example call. Anything else passes through."""
    return value.example if is_guarded(value) else value


def _asked_by_users_code() -> bool:
    """Whether a user's `forward` is comparing a free size while it is traced.

    Shape rules compare how sizes are spelt, and run again on the real ones. A branch in a user's
    code would be taken once for all sizes, so it cannot be given an answer.
    """
    running = scope.running.get()
    if running is None or not running.custom:
        return False
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "abc"):
        frame = frame.f_back
    return not frame.f_globals.get("__name__", "").startswith("mindlayers.")


def _terms_of(size: Any) -> _Terms:
    if isinstance(size, Dim):
        return size._terms
    return {(): int(size)} if size else {}


def _combine(function: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
    size, other = (first, second) if type(first) is Dim else (second, first)
    if not hasattr(other, "__index__") or hasattr(other, "_shape"):
        return size._needing_value(function, first, second)
    if size.guards is not None and not _is_unguarded(other):
        return size.guards.combine(function, first, second)
    return unguarded_result(function, first, second)


def unguarded_result(function: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
    """The sum, difference, product or floor quotient of two sizes, as a new expression."""
    return _from_terms(_ON_TERMS[function](_terms_of(first), _terms_of(second)))


def _from_terms(terms: _Terms) -> Any:
    ordered = sorted(((f, c) for f, c in terms.items() if c), key=lambda t: (not t[0], repr(t[0])))
    if not any(factors for factors, _ in ordered):
        return terms.get((), 0)
    products = [_node("*", f if c == 1 and f else (c, *f)) for f, c in ordered]
    dim = Dim.__new__(Dim)
    dim._terms, dim.expression = dict(ordered), _node("+", tuple(products))
    dim._text, dim.guards, dim.example = _spell(dim.expression), None, None
    if len(ordered) > _MOST_TERMS or len(dim._text) > _LONGEST_TEXT:
        raise TraceError("an expression of free sizes grew too long to follow")
    return dim


def _node(symbol: str, operands: tuple[Expression, ...]) -> Expression:
    return operands[0] if len(operands) == 1 else (symbol, *operands)


def _spell(expression: Expression, nested: bool = False) -> str:
    if not isinstance(expression, tuple):
        return str(expression)
    symbol, *operands = expression
    if symbol in ("max", "min"):
        return f"{symbol}({', '.join(map(_spell, operands))})"
    text = f" {symbol} ".join(_spell(operand, symbol != "+") for operand in operands)
    return f"({text})" if nested else text.replace("+ -", "- ")


def _add(first: _Terms, second: _Terms) -> _Terms:
    return {f: first.get(f, 0) + second.get(f, 0) for f in {**first, **second}}


def _subtract(first: _Terms, second: _Terms) -> _Terms:
    return _add(first, {factors: -count for factors, count in second.items()})


def _multiply(first: _Terms, second: _Terms) -> _Terms:
    product: _Terms = {}
    for left, a in first.items():
        for right, b in second.items():
            factors = tuple(sorted(left + right, key=repr))
            product[factors] = product.get(factors, 0) + a * b
    return product


def _divide(top: _Terms, bottom: _Terms) -> _Terms:
    """Floor division: terms that divide exactly come out, and the rest stay in a quotient."""
    if not bottom:
        raise InputError("a size was divided by zero")
    if len(bottom) > 1:
        return _exact_quotient(top, bottom) or _atom("//", top, bottom)
    ((divisor, by),) = bottom.items()
    whole: _Terms = {}
    rest: _Terms = {}
    for factors, count in top.items():
        left = _without(factors, divisor)
        if left is None or count % by:
            rest[factors] = count
        else:
            whole[left] = count // by
    if not divisor and not any(rest):
        return _add(whole, {(): rest.get((), 0) // by})
    return _add(whole, _atom("//", rest, bottom)) if rest else whole


_ON_TERMS: dict[Any, Callable[[_Terms, _Terms], _Terms]] = {
    operator.add: _add,
    operator.sub: _subtract,
    operator.mul: _multiply,
    operator.floordiv: _divide,
}


def _exact_quotient(top: _Terms, bottom: _Terms) -> _Terms | None:
    """The single term that gives `top` when multiplied by `bottom`, if there is one."""
    divisor, by = next(iter(bottom.items()))
    for factors, count in top.items():
        left = _without(factors, divisor)
        if left is not None and _multiply({left: count // by}, bottom) == top:
            return {left: count // by}
    return None


def _without(factors: tuple[Any, ...], divisor: tuple[Any, ...]) -> tuple[Any, ...] | None:
    left = list(factors)
    for factor in divisor:
        if factor not in left:
            return None
        left.remove(factor)
    return tuple(left)


def _atom(symbol: str, *operands: _Terms) -> _Terms:
    return {((symbol, *(expression_of(_from_terms(terms)) for terms in operands)),): 1}


def _extreme(symbol: str, first: Any, second: Any) -> Any:
    if known(first, second):
        if type(first) is not Dim:  # in a tie a guarded size wins, as it holds for more calls
            first, second = second, first
        return first if (first >= second if symbol == "max" else first <= second) else second
    gap = first - second
    if not isinstance(gap, Dim):
        return first if (gap >= 0) == (symbol == "max") else second
    for outer, inner in (first, second), (second, first):
        # max(a, min(a, b)) is a, and max(a, max(a, b)) is max(a, b).
        match expression_of(inner):
            case ("max" | "min" as nested, *operands) if expression_of(outer) in operands:
                return inner if nested == symbol else outer
    return _from_terms(_atom(symbol, *map(_terms_of, sorted((first, second), key=str))))


def larger(first: Any, second: Any) -> Any:
    """`max` for sizes that may be free."""
    return _extreme("max", first, second)


def smaller(first: Any, second: Any) -> Any:
    """`min` for sizes that may be free."""
    return _extreme("min", first, second)


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "*": operator.mul,
    "//": lambda top, bottom: top // bottom if bottom != 0 else 0,
    "max": larger,
    "min": smaller,
}


def expression_of(size: Any) -> Expression:
    return size.expression if isinstance(size, Dim) else size


def evaluate(expression: Expression, sizes: Mapping[str, Any] | None = None) -> Any:
    """An expression's value for `sizes` of the free axes; with none, the `Dim` that it spells."""
    if type(expression) is int:
        return expression
    if isinstance(expression, str):
        if sizes is not None and expression not in sizes:
            raise TraceError(f"no input gives the size of the free axis {expression!r}")
        return Dim(expression) if sizes is None else sizes[expression]
    match expression:
        case [str(symbol), *operands] if symbol in _OPERATORS and len(operands) > 1:
            return reduce(_OPERATORS[symbol], (evaluate(part, sizes) for part in operands))
    raise SettingError(f"expected an expression of sizes, found {expression!r:.80}")


def known(*sizes: Any) -> bool:
    """Whether these sizes can be compared with numbers. A guarded size can."""
    for size in sizes:  # noqa: SIM110 (every op calls this, and a loop is quicker)
        if type(size) is Dim and size.guards is None:
            return False
    return True


def differ(first: Any, second: Any) -> bool:
    """Whether two sizes are certain to be unequal. Free ones are checked when they are known."""
    return first != second and known(first, second)


def broadcasts_to(size: Any, full: Any) -> bool:
    """Whether a size may be 1 or `full`. A guarded size is asked no more than is needed."""
    return (type(size) is int and size == 1) or not differ(size, full) or size == 1


def shapes_differ(first: Shape, second: Shape) -> bool:
    return len(first) != len(second) or any(map(differ, first, second))


def count(shape: Shape) -> Any:
    return math.prod(shape)


def axis_names(expressions: Iterable[Expression]) -> Iterator[str]:
    """The free axes that these expressions use, in order and with repeats."""
    for expression in expressions:
        if isinstance(expression, str):
            yield expression
        elif isinstance(expression, tuple):
            yield from axis_names(expression[1:])


def follows(size: Any, axis: str) -> bool:
    """Whether a size depends on the free axis of this name."""
    return type(size) is Dim and axis in axis_names([size.expression])

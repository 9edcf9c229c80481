"""Elementwise formulas, as trees of the engine's steps.

`Term` and `terms` stand in for arrays and NumPy, so the reference kernels' own formulas build them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial, partialmethod
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from mindlayers._backends.native.library import Declined
from mindlayers._ir.dims import Dim

# formulas.h has the same steps in the same order, and the same limits.
_STEP_NAMES = """copy add subtract multiply divide maximum minimum less less_equal equal not_equal
where kept negative abs sign sqrt exp log log1p tanh sigmoid silu gelu gelu_slope bfloat16"""
_CODES = {name: code for code, name in enumerate(_STEP_NAMES.split())}
_MOST_INPUTS, _MOST_CONSTANTS, _MOST_STEPS, _RUNS_HELD = 12, 24, 48, 8


class Node:
    """One step. An operand is a node, a number, or anything else, which stands for an array."""

    __slots__ = ("operands", "step")

    def __init__(self, step: str, *operands: Any) -> None:
        self.step, self.operands = step, operands

    def in_order(self, seen: set[int] | None = None) -> Iterator[Node]:
        """Each node once, after those that it reads."""
        seen = set() if seen is None else seen
        seen.add(id(self))
        for operand in self.operands:
            if type(operand) is Node and id(operand) not in seen:
                yield from operand.in_order(seen)
        yield self

    def arrays(self) -> list[Any]:
        operands = (x for node in self.in_order() for x in node.operands)
        return list(
            {id(x): x for x in operands if type(x) is not Node and not is_number(x)}.values()
        )

    def replaced(self, new: dict[int, Any]) -> Node:
        """The same formula with other operands in the place of those that have these ids."""
        new = dict(new)
        for node in self.in_order():
            new[id(node)] = Node(node.step, *[new.get(id(x), x) for x in node.operands])
        whole: Node = new[id(self)]
        return whole

    def numbers(self, arrays: list[Any]) -> tuple[list[int], list[Any]]:
        """The integers and the reals that describe the formula to the engine."""
        nodes = list(self.in_order())
        constants = {repr(x): x for node in nodes for x in node.operands if is_number(x)}
        if (
            len(arrays) > _MOST_INPUTS
            or len(constants) > _MOST_CONSTANTS
            or len(nodes) > _MOST_STEPS
        ):
            raise Declined("")
        slots: dict[Any, int] = {key: n for n, key in enumerate([*map(id, arrays), *constants])}
        free = list(range(len(slots), len(slots) + _RUNS_HELD))
        last_reader = {id(x): node for node in nodes for x in node.operands if type(x) is Node}
        words = []
        for node in nodes:
            read = [slots[repr(x) if is_number(x) else id(x)] for x in node.operands]
            free += {slots[id(x)] for x in node.operands if last_reader.get(id(x)) is node}
            if not free:
                raise Declined("")
            slots[id(node)] = free.pop()
            words += [_CODES[node.step], slots[id(node)], *(read * 3)[:3]]
        return words, list(constants.values())


def is_number(operand: Any) -> bool:
    return type(operand) is float or type(operand) is Dim


def _where(condition: Any, first: Any, second: Any) -> Node:
    if type(second) is float and second == 0 and math.copysign(1, second) > 0:
        return Node("kept", first, condition)
    return Node("where", condition, first, second)


# NumPy's functions as nodes. The first group gives NumPy's very bits, and so do the tests.
EXACT: dict[str, Callable[..., Node]] = {
    **{name: partial(Node, name) for name in _STEP_NAMES.split()[1:7]},
    **{name: partial(Node, name) for name in ("negative", "abs", "sign", "sqrt")},
    "square": lambda x: Node("multiply", x, x),
    "reciprocal": lambda x: Node("divide", 1.0, x),
    "where": _where,
}
TESTS: dict[str, Callable[..., Node]] = {
    **{name: partial(Node, name) for name in ("less", "less_equal", "equal", "not_equal")},
    "greater": lambda a, b: Node("less", b, a),
    "greater_equal": lambda a, b: Node("less_equal", b, a),
}
LOGIC: dict[str, Callable[..., Node]] = {
    **dict.fromkeys(("logical_and", "bitwise_and"), partial(Node, "minimum")),
    **dict.fromkeys(("logical_or", "bitwise_or"), partial(Node, "maximum")),
    **dict.fromkeys(("logical_not", "invert"), lambda x: Node("equal", x, 0.0)),
}
APPROXIMATE: dict[str, Callable[..., Node]] = {
    name: partial(Node, name) for name in ("exp", "log", "log1p", "tanh")
}


class Operators:
    """Python's operators, each as a call of `_apply` with the name of NumPy's function."""

    __slots__ = ()
    __array_ufunc__: ClassVar[None] = None  # so that NumPy's arrays leave an operator to this side

    def _apply(self, name: str, *operands: Any) -> Any:
        raise NotImplementedError

    def _forward(self, name: str, *others: Any) -> Any:
        return self._apply(name, self, *others)

    def _reflected(self, name: str, other: Any) -> Any:
        return self._apply(name, other, self)

    def __bool__(self) -> bool:
        raise Declined("")

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise Declined("")

    def __hash__(self) -> int:
        return id(self)


for _symbol, _name in {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "truediv": "divide",
}.items():
    setattr(Operators, f"__{_symbol}__", partialmethod(Operators._forward, _name))
    setattr(Operators, f"__r{_symbol}__", partialmethod(Operators._reflected, _name))
for _symbol, _name in {
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "eq": "equal",
    "ne": "not_equal",
    "neg": "negative",
    "abs": "abs",
    "and": "logical_and",
    "or": "logical_or",
    "invert": "logical_not",
}.items():
    setattr(Operators, f"__{_symbol}__", partialmethod(Operators._forward, _name))


class Term(Operators):
    """A float32 array in a formula that is being built."""

    __slots__ = ("node",)
    dtype = np.dtype(np.float32)

    def __init__(self, node: Any) -> None:
        self.node = node

    def _apply(self, name: str, *operands: Any) -> Term:
        return _term(_BUILDERS[name], *operands)


def _term(build: Callable[..., Node], *operands: Any, out: Term | None = None) -> Term:
    node = build(*(x.node if type(x) is Term else float(x) for x in operands))
    if out is None:
        return Term(node)
    out.node = node
    return out


_BUILDERS = {name: partial(Node, name) for name in _CODES} | EXACT | TESTS | LOGIC
_BUILDERS["clip"] = lambda x, low, high: Node("minimum", Node("maximum", x, low), high)
terms = SimpleNamespace(**{name: partial(_term, build) for name, build in _BUILDERS.items()})


class Formula:
    """`function(terms, *arrays, *settings)`, for `count` arrays."""

    def __init__(self, function: Callable[..., Term], count: int, *settings: float) -> None:
        self._inputs = [object() for _ in range(count)]
        self._node: Node = function(terms, *map(Term, self._inputs), *settings).node

    @cached_property
    def numbers(self) -> tuple[list[int], list[Any]]:
        return self._node.numbers(self._inputs)

    def of(self, arrays: list[Any]) -> Node:
        return self._node.replaced(dict(zip(map(id, self._inputs), arrays, strict=True)))

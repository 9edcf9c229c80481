"""A straight-line list of calls: what a graph holds and what tracing gives."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mindlayers._ir.dims import Shape
from mindlayers._ir.printer import Printer


@dataclass(frozen=True)
class Spec:
    """A tensor without its values."""

    shape: Shape | None
    dtype: str


UNKNOWN = Spec(None, "")
_CONTAINERS = (tuple, list, dict)


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor of a running program. The inputs come first, then each step's results in order.

    Passes may leave gaps in the numbers. Files do not store the spec, and `==` ignores it.
    """

    index: int
    spec: Spec = field(default=UNKNOWN, compare=False, repr=False)


@dataclass(frozen=True, slots=True)
class Callers:
    """The layers that were running when a step was traced. It keeps none of them alive."""

    references: tuple[weakref.ref[Any], ...] = field(default=(), compare=False, repr=False)

    @staticmethod
    def of(layers: Iterable[Any]) -> Callers:
        return Callers(tuple(map(weakref.ref, layers)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Callers, ()


class Step(NamedTuple):
    """A call of an op or a layer.

    The leaves of `args` and `kwargs` are Values, Parameters, constant Tensors, Dims and plain data.
    """

    target: Any  # an op or a layer
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any  # Values, in the containers that the call returns
    # The type in which an op computes. A graph's steps have none: they choose it at each call.
    dtype: str | None = None
    callers: Callers = Callers()

    @property
    def layers(self) -> tuple[Any, ...]:
        """The layers that made this call, outermost first."""
        found = (reference() for reference in self.callers.references)
        return tuple(layer for layer in found if layer is not None)

    @property
    def reads(self) -> list[Value]:
        """The values among the arguments and the settings, with repeats."""
        return values_in(self.args) + values_in(self.kwargs)

    @property
    def writes(self) -> list[Value]:
        return values_in(self.results)


class ProgramInput(NamedTuple):
    name: str
    shape: Shape | None
    dtype: str


class Program(NamedTuple):
    inputs: tuple[ProgramInput, ...]
    steps: tuple[Step, ...]
    outputs: Any  # leaves as in a step's arguments, in any containers

    @property
    def values(self) -> list[Value]:
        """The inputs, and then the results of each step."""
        inputs = [Value(i, Spec(x.shape, x.dtype)) for i, x in enumerate(self.inputs)]
        return inputs + [value for step in self.steps for value in step.writes]

    def as_text(self, names: Mapping[str, Any] | None = None) -> str:
        """The program as text. `names` names weights; by default the traced model does."""
        return Printer(Value, names).program(self)

    def __str__(self) -> str:
        return self.as_text()

    def with_steps(self, steps: Iterable[Step]) -> Program:
        return Program(self.inputs, tuple(steps), self.outputs)


def values_in(tree: Any) -> list[Value]:
    """The leaves that are values."""
    if type(tree) is Value:
        return [tree]
    found = []
    if isinstance(tree, _CONTAINERS):  # every pass calls this for each step, so it avoids `leaves`
        for item in tree.values() if isinstance(tree, dict) else tree:
            if type(item) is Value:
                found.append(item)
            elif isinstance(item, _CONTAINERS):
                found += values_in(item)
    return found


def value_maker(program: Program) -> Callable[[Spec], Value]:
    """A function that gives values which the program does not use yet, for a pass's new steps."""
    numbers = itertools.count(max((value.index for value in program.values), default=-1) + 1)
    return lambda spec: Value(next(numbers), spec)


def last_uses(program: Program) -> list[list[int]]:
    """For each step, the values that nothing needs after it."""
    last: dict[int, int] = {}
    for position, step in enumerate(program.steps):
        for value in (*step.reads, *step.writes):
            last[value.index] = position
    for value in values_in(program.outputs):
        last.pop(value.index, None)
    dying: list[list[int]] = [[] for _ in program.steps]
    for index, position in last.items():
        dying[position].append(index)
    return dying

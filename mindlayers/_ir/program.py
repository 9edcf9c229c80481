"""A straight-line list of calls: what a graph holds and what tracing gives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from mindlayers._ir.dims import Shape
from mindlayers._tree import leaves


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor of a running program. The inputs come first, then each step's results in order."""

    index: int


@dataclass(frozen=True)
class Spec:
    """A tensor without its values."""

    shape: Shape | None
    dtype: str


class Step(NamedTuple):
    """A call of an op or a layer.

    The leaves of `args` and `kwargs` are Values, Parameters, constant Tensors, Dims and plain data.
    """

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any  # Values, in the containers that the call returns


class ProgramInput(NamedTuple):
    name: str
    shape: Shape | None
    dtype: str


class Program(NamedTuple):
    inputs: tuple[ProgramInput, ...]
    steps: tuple[Step, ...]
    outputs: Any  # leaves as in a step's arguments, in any containers


def last_uses(program: Program) -> list[list[int]]:
    """For each step, the values that nothing needs after it."""
    last: dict[int, int] = {}
    for position, step in enumerate(program.steps):
        for leaf in leaves(step[1:]):
            if isinstance(leaf, Value):
                last[leaf.index] = position
    for leaf in leaves(program.outputs):
        if isinstance(leaf, Value):
            last.pop(leaf.index, None)
    dying: list[list[int]] = [[] for _ in program.steps]
    for index, position in last.items():
        dying[position].append(index)
    return dying

"""Reads a user's function to find out which variables it uses."""

import dis
from collections.abc import Iterator
from types import CellType, CodeType
from typing import Any


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions of a function, and of the functions that it defines."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from instructions(inner)


def contents_of(cell: CellType, unset: Any = None) -> Any:
    """The value of a variable of an enclosing function, or `unset` if it has none yet."""
    try:
        return cell.cell_contents
    except ValueError:
        return unset


def outside_values(function: Any) -> Iterator[Any]:
    """The values of the global and enclosing variables that a function reads.

    `inspect.getclosurevars` would miss those in nested functions, and take attributes for globals.
    """
    yield from map(contents_of, getattr(function, "__closure__", None) or ())
    for step in instructions(function.__code__) if hasattr(function, "__code__") else ():
        if step.opname == "LOAD_GLOBAL":
            yield function.__globals__.get(step.argval)

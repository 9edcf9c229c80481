"""Writes a Python function line by line, which then runs with no interpreter loop around it."""

from collections.abc import Callable, Mapping
from types import CodeType, FunctionType
from typing import Any

from mindlayers._errors import TraceError
from mindlayers._ir.dims import Dim, Expression

_SIZE_OPERATIONS = {
    "+": "{0} + {1}",
    "*": "{0} * {1}",
    "//": "{0} // {1} if {1} else 0",
    "max": "{0} if {0} > {1} else {1}",
    "min": "{0} if {0} < {1} else {1}",
}


class Source:
    """The text of one function, and the objects that it names.

    No text from a model ever enters the source. Every name, number and setting is an object that
    the source refers to by a numbered identifier.
    """

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.objects: dict[str, Any] = {}
        self.axes: dict[str, str] = {}  # the code that gives each free size, by the size's name
        self._identifiers: dict[int, str] = {}
        self._variables: dict[str, str] = {}

    def refer(self, item: Any) -> str:
        """The identifier of an object."""
        if id(item) not in self._identifiers:
            self._identifiers[id(item)] = identifier = f"c{len(self.objects)}"
            self.objects[identifier] = item
        return self._identifiers[id(item)]

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.refer(function)}({', '.join(arguments)})"

    def once(self, code: str) -> str:
        """A variable that holds the value of `code`, which is computed where it is first needed."""
        if code not in self._variables:
            self._variables[code] = variable = f"t{len(self._variables)}"
            self.lines.append(f"{variable} = {code}")
        return self._variables[code]

    def size(self, expression: Expression) -> str:
        """Code for the value of an expression of free sizes."""
        if isinstance(expression, str):
            if expression not in self.axes:
                raise TraceError(f"no input gives the size of the free axis {expression!r}")
            return self.once(self.axes[expression])
        if not isinstance(expression, tuple):
            return f"({int(expression)})"
        symbol, first, *others = expression
        total = self.size(first)
        for operand in others:
            total = self.once(_SIZE_OPERATIONS[symbol].format(total, self.size(operand)))
        return total

    def tree(self, tree: Any, leaf_code: Callable[[Any], str] | None = None) -> str:
        """Code that builds nested tuples, lists and dicts, with the value of each free size."""
        if isinstance(tree, dict):
            items = (f"{self.refer(key)}: {self.tree(v, leaf_code)}" for key, v in tree.items())
            return f"{{{', '.join(items)}}}"
        if isinstance(tree, tuple | list):
            listed = "".join(f"{self.tree(item, leaf_code)}, " for item in tree)
            if hasattr(tree, "_fields"):
                return self.call(type(tree), listed)
            return f"({listed})" if isinstance(tree, tuple) else f"[{listed}]"
        if type(tree) is Dim:
            return self.size(tree.expression)
        return (leaf_code or self.refer)(tree)

    def compile(self, parameters: list[str]) -> CodeType:
        body = "\n ".join(self.lines)
        module = compile(f"def run({', '.join(parameters)}):\n {body}", "<program>", "exec")
        return next(item for item in module.co_consts if isinstance(item, CodeType))


def as_function(code: CodeType, objects: Mapping[str, Any]) -> Callable[..., Any]:
    """Compiled source as a function that sees these objects and nothing else."""
    return FunctionType(code, {**objects, "__builtins__": {}})

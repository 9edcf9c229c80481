"""Writes a program as text, one line for each step.

```text
program(%0: float32[batch, 4]):
  %1: float32[batch, 8] = linear(%0, 0.weight, 0.bias)
  %2: float32[batch, 8] = relu(%1)
  return %2
```
"""

from collections.abc import Mapping
from typing import Any

from mindlayers._ir.dims import Dim
from mindlayers._tree import leaves

_INDENT = "  "


class Printer:
    """Values are numbered in the order in which they are made, whatever gaps a pass has left."""

    def __init__(self, value_type: Any, names: Mapping[str, Any] | None, margin: str = "") -> None:
        self._value_type, self._given, self._margin = value_type, names, margin
        self._names: dict[int, str] = {}  # of weights, by their id
        self._numbers: dict[int, int] = {}

    def program(self, program: Any) -> str:
        if self._given is None:
            model = next((step.layers[0] for step in program.steps if step.layers), None)
            self._given = None if model is None else model.named_parameters()
        self._names = {id(weight): name for name, weight in (self._given or {}).items()}
        values = program.values
        self._numbers = {value.index: number for number, value in enumerate(values)}
        inputs = ", ".join(map(self._declared, values[: len(program.inputs)]))
        lines = [*map(self._step, program.steps), f"return {self._item(program.outputs)}"]
        return f"\n{self._margin}{_INDENT}".join([f"program({inputs}):", *lines])

    def _step(self, step: Any) -> str:
        call = self._call(self._target(step.target), step.args, step.kwargs)
        results = ", ".join(map(self._declared, step.writes))
        is_evident = step.dtype is None or (step.writes and step.writes[0].spec.dtype == step.dtype)
        return f"{results} = " * bool(results) + call + ("" if is_evident else f" in {step.dtype}")

    def _target(self, target: Any) -> str:
        """An op's name, a layer's class and name, or the value by which a body gets its layer."""
        if hasattr(target, "_describe"):
            return str(target._describe())
        if hasattr(target, "function"):
            return str(target.function.__name__).lstrip("_")
        return self._item(target)

    def _call(self, name: str, args: Any, settings: Mapping[str, Any]) -> str:
        named = (f"{key}={self._item(value)}" for key, value in settings.items())
        return f"{name}({', '.join([*map(self._item, args), *named])})"

    def _declared(self, value: Any) -> str:
        shape, dtype = value.spec.shape, value.spec.dtype
        return self._item(value) + (f": {_type_text(shape, dtype)}" if dtype else "")

    def _item(self, item: Any) -> str:
        if type(item) is Dim:
            return str(item)
        if type(item) is self._value_type:
            return f"%{self._numbers.get(item.index, '?')}"
        if isinstance(item, dict):
            return f"{{{', '.join(f'{key!r}: {self._item(v)}' for key, v in item.items())}}}"
        if isinstance(item, tuple | list):
            listed = ", ".join(map(self._item, item))
            return (
                f"[{listed}]" if isinstance(item, list) else f"({listed}{',' * (len(item) == 1)})"
            )
        if id(item) in self._names:
            return self._names[id(item)]
        if hasattr(item, "recipe"):  # a constant that a pass has computed
            name, args = item.recipe
            return self._call(name, args, {})
        if hasattr(item, "_shape"):
            return f"<{_type_text(item._shape, item.dtype)}>"
        if hasattr(item, "program"):
            inner = Printer(self._value_type, self._given, self._margin + _INDENT)
            return f"{{{inner.program(item.program)}\n{self._margin}{_INDENT}}}"
        return repr(item)


def _type_text(shape: Any, dtype: str) -> str:
    return f"{dtype}[{'...' if shape is None else ', '.join(map(str, leaves(shape)))}]"

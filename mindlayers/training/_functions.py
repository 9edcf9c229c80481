"""A user's plain functions as losses and metrics.

A checkpoint holds no code. It holds a function's name and a checksum of its code, by which the
function that is given again is told from another.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from numbers import Number
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from mindlayers._core.tensor import Tensor
from mindlayers._errors import SettingError, printable
from mindlayers._layer.layer import Layer
from mindlayers._module.side_effects import is_library
from mindlayers._module.source_code import instructions
from mindlayers._module.walk import layers_in
from mindlayers.serialization.checksums import Hasher
from mindlayers.serialization.fields import Referenced
from mindlayers.training._configured import Record, checked_record

_RECORD = {"function": str, "code": str, "python": str}


class Function(Referenced):
    """A user's function, or its name and checksum from a checkpoint."""

    def __init__(self, record: Record, call: Callable[..., Any] | None = None) -> None:
        self.record, self.call = record, call
        self.name = printable(record["function"])

    @classmethod
    def of(cls, call: Callable[..., Any]) -> Function:
        inner = without_partial(call)
        name = getattr(inner, "__name__", type(inner).__name__)
        if isinstance(call, type):
            raise SettingError(f"expected a layer or a function, found a class: write {name}()")
        try:
            with suppress(ValueError):  # a compiled function may not show its arguments
                inspect.signature(call).bind(None, None)
        except TypeError as error:
            raise SettingError(f"expected {name} to take two arguments, found {error}") from None
        code = Hasher(repr(list(_outline(call, {}))).encode()).hexdigest()
        return cls({"function": name, "code": code, "python": sys.implementation.cache_tag}, call)

    @classmethod
    def from_record(cls, record: Any, place: str) -> Function:
        return cls(checked_record(record, _RECORD, place))

    def __call__(self, first: Any, second: Any) -> Any:
        self.check_is_given()
        assert self.call is not None
        return self.call(first, second)

    @property
    def __wrapped__(self) -> Callable[..., Any] | None:
        return self.call

    def check_is_given(self) -> None:
        if self.call is None:
            raise SettingError(
                f"this run uses the function {self.name}, and a checkpoint holds no code. Give it "
                "again, as in Trainer.load(path, loss=..., metrics=...), or run the original "
                "script with resume=True in fit()"
            )

    def argument_names(self) -> list[str]:
        """The names of the function's first two arguments, which are empty if it shows none."""
        names: list[str] = []
        if self.call is not None:
            with suppress(ValueError):
                names = list(inspect.signature(self.call).parameters)
        return [*names, "", ""][:2]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Function):
            return NotImplemented
        # Each version of Python compiles the same source to other code.
        key = "code" if self.record["python"] == other.record["python"] else "function"
        return bool(self.record[key] == other.record[key])

    def __hash__(self) -> int:
        return hash(Function)

    def __repr__(self) -> str:
        return f"<function {self.name:.28} with code {printable(self.record['code']):.8}>"


class FunctionLoss(Layer):
    """Calls `function(outputs, targets)`, or the reverse if Keras's `y_true` comes first."""

    function: Function

    def forward(self, outputs: Any, targets: Any) -> Tensor | Any:
        if "targets first" not in self._cache:
            self._cache["targets first"] = self.function.argument_names()[0] == "y_true"
        if self._cache["targets first"]:
            return self.function(targets, outputs)
        return self.function(outputs, targets)

    def _describe(self) -> str:
        return f"the function {self.function.name}"


FunctionLoss._is_custom = True  # it runs a user's code, which may read anything


def functions_in(loss: Layer) -> list[FunctionLoss]:
    return [layer for layer in layers_in(loss) if isinstance(layer, FunctionLoss)]


def without_partial(call: Any) -> Any:
    while isinstance(call, partial):
        call = call.func
    return call


def _outline(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """Plain values that stand for a function and the constants that it reads, in any process.

    Lists, dicts and weights are left out, as they may change while the function stays the same.
    """
    if value is None or isinstance(value, Number | str | bytes):
        yield value
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        yield value.shape, Hasher(value.tobytes()).hexdigest()
    elif isinstance(value, frozenset):
        yield sorted(repr(list(_outline(item, seen))) for item in value)
    elif isinstance(value, tuple):
        for item in value:
            yield from _outline(item, seen)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names
        yield from _outline(value.co_consts, seen)
    elif callable(value) and id(value) not in seen:
        seen[id(value)] = value
        yield from _outline(_parts_of(value), seen)


def _parts_of(call: Any) -> tuple[Any, ...]:
    """What decides the results of something that can be called."""
    if isinstance(call, partial):
        return call.func, call.args, tuple(sorted(call.keywords.items()))
    if isinstance(call, MethodType):
        return (call.__func__,)
    if isinstance(call, Layer):
        return (repr(call),)
    if not isinstance(call, FunctionType):
        if hasattr(call, "__name__"):
            return (call.__name__,)
        settings = sorted(getattr(call, "__dict__", {}).items())
        return type(call).__name__, type(call).__call__, tuple(settings)
    if is_library(call.__module__):
        return (call.__name__,)  # an installed function stays the same when it is upgraded
    code = call.__code__
    steps = list(instructions(code))
    assigned = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    read = {s.argval: call.__globals__.get(s.argval) for s in steps if s.opname == "LOAD_GLOBAL"}
    for name, cell in zip(code.co_freevars, call.__closure__ or ()):
        with suppress(ValueError):  # the variable has no value yet
            read[name] = cell.cell_contents
    constants = tuple(value for name, value in read.items() if name not in assigned)
    if call.__doc__ is not None and code.co_consts[:1] == (call.__doc__,):
        code = code.replace(co_consts=(None, *code.co_consts[1:]))
    return code, call.__defaults__, tuple((call.__kwdefaults__ or {}).items()), constants

"""Runs a user's `forward` for `predict`: once for each call, with its ops collected for a plan.

`forward` may read anything, so it runs at every call. Its ops give deferred tensors, which have a
shape and a type but no values yet. If the collected ops are those of an earlier call, apart from
their sizes, that call's plan computes them. As soon as anything needs a deferred tensor's values,
the ops so far are computed one by one, and the rest of `forward` runs as a plain call.
"""

from __future__ import annotations

import contextvars
import math
import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mindlayers._backends import current_backend
from mindlayers._compile.collected import CollectedOp
from mindlayers._context import scope
from mindlayers._core import eager
from mindlayers._core.op import Op
from mindlayers._core.operands import shape_of
from mindlayers._core.parameter import Parameter
from mindlayers._core.sharing import unborrowed
from mindlayers._core.symbolic import LARGE_CONSTANT, is_symbolic
from mindlayers._core.tensor import Constant, Tensor
from mindlayers._errors import MindLayersError
from mindlayers._ir.dims import Dim, Shape
from mindlayers._ir.program import Value
from mindlayers._tree import leaves

_MOST_COPIED = 1 << 16  # elements of an outside array; a larger one is used at once instead
_FEW_OPS, _FEW_ELEMENTS = 8, 4096


class Deferred(Tensor):
    """A result that has not been computed. Reading its values makes it an ordinary tensor.

    Its `_origin` holds its `Deferral` and its number there.
    """

    __slots__ = ()
    _is_deferred = True

    if not TYPE_CHECKING:

        def __getattr__(self, name):  # Python calls this only for a slot that is not set
            if name not in ("_data", "_lineage"):
                raise AttributeError(f"'Tensor' object has no attribute {name!r}")
            self._origin[0].catch_up()
            return getattr(self, name)


class Deferral:
    """The ops collected in one call. Each result, and each other tensor read, gets a number."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.steps: list[CollectedOp] = []
        self.inputs: dict[int, Tensor] = {}  # the tensors that have values, by their number
        self.caught_up = False
        self._backend, self._context = current_backend(), contextvars.copy_context()
        self._numbers: dict[int, int] = {}  # of the inputs, by their key
        self._results: dict[int, weakref.ref[Tensor]] = {}
        self._shapes: list[Shape] = []  # of the results
        self._lock = threading.RLock()
        self._failure: BaseException | None = None
        for tensor in inputs:
            self._input(tensor)

    def collect(self, op: Op, operands: list[Any], settings: dict[str, Any], dtype: str) -> Any:
        """Add an op and give its deferred results, or give None if it has to be computed now."""
        if self.caught_up or current_backend() is not self._backend:
            return None
        if any(map(self._cannot_wait, operands)):
            return None
        if op.from_shapes is not None:
            return op.from_shapes(*map(shape_of, operands))
        shapes = op.shape(*map(shape_of, operands), **settings)
        if shapes is None:
            return None
        if op.indices is not None:
            eager.check_indices(op, operands, settings, self._backend)  # `forward` may catch it
        dtypes = op.result_dtypes(dtype, settings)
        held = list(map(self._held, operands))
        first = len(self.inputs) + len(self._results)
        if isinstance(dtypes, str):
            results: Any = self._deferred(shapes, dtypes)
            count = 1
        else:
            results, count = tuple(map(self._deferred, shapes, dtypes)), len(dtypes)
        running = scope.running.get()
        layers = running.layers if running else ()
        self.steps.append(
            CollectedOp(op, held, settings, dtype, range(first, first + count), layers)
        )
        return results

    def value_of(self, leaf: Any) -> Any:
        """The number of one of this call's deferred tensors. Anything else passes through."""
        if type(leaf) is Deferred and leaf._origin[0] is self:  # type: ignore[index]
            return Value(leaf._origin[1])  # type: ignore[index]
        return leaf

    def is_trifling(self) -> bool:
        """Whether the ops are so few and small that finding their plan would save no time."""
        if len(self.steps) > _FEW_OPS or any(math.prod(s) > _FEW_ELEMENTS for s in self._shapes):
            return False
        read = [*self.inputs.values(), *(x for step in self.steps for x in step.operands)]
        return all(x.size <= _FEW_ELEMENTS for x in read if isinstance(x, Tensor))

    def has_escaped(self) -> bool:
        """Whether anything still holds a deferred tensor, which therefore needs its values."""
        return any(reference() is not None for reference in self._results.values())

    def catch_up(self, outputs: Sequence[Value] = ()) -> list[Tensor]:
        """Compute the ops one by one, fill in every deferred tensor, and give the `outputs`."""
        with self._lock:
            if self._failure is not None:
                raise self._failure
            if self.caught_up:
                return []
            self.caught_up = True
            running = scope.running.get()
            try:
                return self._context.run(self._compute, outputs, running.layers if running else ())
            except BaseException as error:
                self._failure = error
                raise

    def _compute(self, outputs: Sequence[Value], running: tuple[Any, ...]) -> list[Tensor]:
        last_use = {v.index: step for step in self.steps for v in step.operands if type(v) is Value}
        last_use.update({value.index: None for value in outputs})  # type: ignore[misc]
        values = dict(self.inputs)
        for step in self.steps:
            given = [values[v.index] if type(v) is Value else v for v in step.operands]
            try:
                found = eager.compute(step.op, given, step.settings, step.dtype)
            except MindLayersError as error:
                error._op = error._op or step.op.name
                for layer in reversed([part for part in step.layers if part not in running]):
                    error._passed_through(layer)
                raise
            for number, result in zip(step.results, leaves(found)):
                if (waiting := self._results[number]()) is not None:
                    _fill(waiting, unborrowed(result))
                if number in last_use:
                    values[number] = result
            for operand in step.operands:
                if type(operand) is Value and last_use[operand.index] is step:
                    values.pop(operand.index, None)
        return [values[value.index] for value in outputs]

    def _cannot_wait(self, operand: Any) -> bool:
        """Whether an operand is symbolic, or an array that may change and is too large to copy."""
        if isinstance(operand, Tensor) and operand._borrowed:
            return operand._key not in self._numbers and operand.size > _MOST_COPIED
        return is_symbolic(operand)

    def _held(self, operand: Any) -> Any:
        """An operand as a step keeps it. Weights and a graph's large constants join the plan."""
        operand = self.value_of(operand)
        if isinstance(operand, Parameter):
            operand._check_alive()
            return operand
        if not isinstance(operand, Tensor):
            assert not isinstance(operand, Dim)
            return operand
        if type(operand) is Constant and not operand._borrowed and operand.size >= LARGE_CONSTANT:
            return operand
        if operand._key not in self._numbers:
            self._input(unborrowed(operand))
        return Value(self._numbers[operand._key])

    def _input(self, tensor: Tensor) -> None:
        if tensor._key not in self._numbers:
            self._numbers[tensor._key] = number = len(self.inputs) + len(self._results)
            self.inputs[number] = tensor

    def _deferred(self, shape: Any, dtype: str) -> Tensor:
        tensor = Deferred.__new__(Deferred)
        tensor._fill(None, dtype)
        tensor._shape = shape
        del tensor._data, tensor._lineage
        number = len(self.inputs) + len(self._results)
        tensor._origin = (self, number)
        self._results[number] = weakref.ref(tensor)
        self._shapes.append(shape)
        return tensor


def _fill(deferred: Tensor, result: Tensor) -> None:
    deferred._data, deferred._lineage = result._data, result._lineage
    deferred._owner, deferred._lent = result._owner, True
    deferred.__class__ = Tensor
    deferred._origin = None

"""Runs a user's `forward` for a training step: once, with its ops collected for a program.

`forward` may read anything, so it runs at every step. Its ops give deferred tensors, which have a
shape and a type but no values yet. If the collected ops are those of an earlier step, that step's
program computes them. As soon as anything needs a value, the ops so far are computed and recorded
one by one, and the rest of the step is an eager one.
"""

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import copy_context
from dataclasses import replace
from typing import Any, NamedTuple

from mindlayers._backends import current_backend, pinned_backend
from mindlayers._compile.deferral import Deferred
from mindlayers._compile.step_tracing import can_capture
from mindlayers._context import scope
from mindlayers._core import eager
from mindlayers._core.lineage import has_weights
from mindlayers._core.op import Op
from mindlayers._core.operands import shape_of
from mindlayers._core.parameter import Parameter
from mindlayers._core.sharing import unborrowed
from mindlayers._core.tape import Tape
from mindlayers._core.tensor import Tensor
from mindlayers._errors import MindLayersError
from mindlayers._tree import leaves


class Number(int):
    """Stands for a tensor of a collected pass: a result, or an input if it is negative."""

    __slots__ = ()


class _Call(NamedTuple):
    op: Op
    operands: list[Any]  # a `Number`, a weight, a plain number or None each
    settings: dict[str, Any]
    dtype: str
    running: scope.Running | None


class DeferringTape(Tape):
    """A training tape that collects ops without computing them, until `catch_up` is called.

    It also has to be the `scope.deferral`, so that it catches up before any weight changes.
    """

    def __init__(self) -> None:
        super().__init__(training=True)
        self.is_deferring = True
        self.inputs: list[Tensor] = []  # every tensor with values that an op reads, but no weight
        self._input_numbers: dict[int, Number] = {}  # by key
        self._calls: list[_Call] = []
        self._outline: list[Any] = []  # all that a program takes from the calls
        self._results: list[weakref.ref[Tensor]] = []
        self._backend, self._context = current_backend(), copy_context()
        self._lock = threading.RLock()
        self._failure: BaseException | None = None

    def _apply(
        self, op: Op, operands: list[Any], settings: dict[str, Any], dtype: str, free: bool
    ) -> Any:
        if self.is_deferring and not free and self._can_defer(op, operands, settings):
            shapes = list(map(shape_of, operands))
            if op.from_shapes is not None:
                return op.from_shapes(*shapes)
            if (result_shapes := op.shape(*shapes, **settings)) is not None:
                return self._defer(op, operands, settings, dtype, result_shapes)
        self.catch_up()
        return super()._apply(op, operands, settings, dtype, free)

    def _has(self, value: object) -> bool:
        if type(value) is Deferred:
            self.catch_up()
        return super()._has(value)

    def _record(self, *args: Any, **kwargs: Any) -> None:
        self.catch_up()
        super()._record(*args, **kwargs)

    def collect(self, *_: Any) -> None:
        """Catch up before an op that runs outside the tape, which is computed at once."""
        self.catch_up()

    def _can_defer(self, op: Op, operands: list[Any], settings: dict[str, Any]) -> bool:
        for x in operands:
            if type(x) is Deferred:
                if x._origin[0] is not self:  # type: ignore[index]
                    return False
            # A tape refuses to differentiate a value that was computed from weights outside it.
            elif isinstance(x, Tensor) and (x._data is None or has_weights(x._lineage)):
                return False
        is_plain_call = scope.tracer.get() is None and scope.rule_dtype.get() is None
        is_here = is_plain_call and current_backend() is self._backend
        return is_here and can_capture(op, operands, settings)

    def _defer(
        self, op: Op, operands: list[Any], settings: dict[str, Any], dtype: str, shapes: Any
    ) -> Any:
        if op.indices is not None:
            eager.check_indices(op, operands, settings, self._backend)  # `forward` may catch it
        held, running = list(map(self.number_of, operands)), scope.running.get()
        self._calls.append(_Call(op, held, settings, dtype, running))
        self._outline += op, dtype, repr(settings), running and running.compute
        self._outline += map(_outline, held)
        if op.role == "update":
            return None
        dtypes = op.result_dtypes(dtype, settings)
        if isinstance(dtypes, str):
            return self._deferred(shapes, dtypes)
        return tuple(map(self._deferred, shapes, dtypes))

    def _deferred(self, shape: Any, dtype: str) -> Tensor:
        tensor = Deferred._symbolic(shape, dtype)
        del tensor._data, tensor._lineage
        tensor._origin = self, Number(len(self._results))
        self._results.append(weakref.ref(tensor))
        return tensor

    def number_of(self, operand: Any) -> Any:
        """The number of a tensor. A weight, or anything that is no tensor, passes through."""
        if type(operand) is Deferred:
            return operand._origin[1]  # type: ignore[index]
        if not isinstance(operand, Tensor) or isinstance(operand, Parameter):
            return operand
        if operand._key not in self._input_numbers:
            self._input_numbers[operand._key] = Number(~len(self.inputs))
            self.inputs.append(unborrowed(operand))
            self._outline += type(operand), operand._shape, operand._dtype
        return self._input_numbers[operand._key]

    def signature(self) -> Hashable | None:
        """A key that is equal for two passes only if one program can compute both.

        It is None if no program can, as when something still holds a deferred tensor.
        """
        is_held = any(reference() is not None for reference in self._results)
        return None if is_held or self._predicted or not self.is_deferring else tuple(self._outline)

    def repeat(self, tape: Tape, inputs: Sequence[Tensor]) -> Callable[[Any], Any]:
        """Make the collected calls under a tracer's tape, and give the tensor for each number."""
        results: list[Tensor] = []
        tracer = scope.tracer.get()
        for call in self._calls:
            layers = call.running.layers if call.running else ()
            with scope.using(scope.tracer, replace(tracer, layers=layers)):
                results += self._make(call, tape._apply, _resolver(inputs, results))
        return _resolver(inputs, results)

    def catch_up(self) -> Callable[[Any], Any] | None:
        """Compute and record the collected ops, and fill in every deferred tensor.

        The call that does this gives the tensor for each number.
        """
        with self._lock:
            if self._failure is not None:
                raise self._failure
            if not self.is_deferring:
                return None
            self.is_deferring = False
            running = scope.running.get()
            try:
                return self._context.copy().run(self._compute, running.layers if running else ())
            except BaseException as error:
                self._failure = error
                raise

    def _compute(self, running: tuple[Any, ...]) -> Callable[[Any], Any]:
        scope.tape.set(self)
        pinned_backend.set(self._backend)
        results: list[Tensor] = []
        resolve = _resolver(self.inputs, results)
        for call in self._calls:
            try:
                for result in self._make(call, super()._apply, resolve):
                    waiting = self._results[len(results)]()
                    results.append(result if waiting is None else _filled_in(waiting, result))
            except MindLayersError as error:
                error._op = error._op or call.op.name
                for layer in reversed(call.running.layers if call.running else ()):
                    if layer not in running:  # the others add their names as the error leaves them
                        error._passed_through(layer)
                raise
        self._calls, self.inputs = [], []
        return resolve

    @staticmethod
    def _make(call: _Call, apply: Callable[..., Any], resolve: Callable[[Any], Any]) -> list[Any]:
        with scope.using(scope.running, call.running):
            operands = list(map(resolve, call.operands))
            found = apply(call.op, operands, call.settings, call.dtype, False)
        return [] if found is None else list(leaves(found))


def _outline(operand: Any) -> Hashable:
    if type(operand) is Number:
        return operand
    if isinstance(operand, Parameter):
        return operand._key, operand._dtype, operand._frozen
    return repr(operand)  # which tells 1 from 1.0, and 0.0 from -0.0


def _resolver(inputs: Sequence[Tensor], results: list[Tensor]) -> Callable[[Any], Any]:
    def resolve(leaf: Any) -> Any:
        if type(leaf) is not Number:
            return leaf
        return results[leaf] if leaf >= 0 else inputs[~leaf]

    return resolve


def _filled_in(deferred: Tensor, result: Tensor) -> Tensor:
    """Make a deferred tensor the very result that the tape has recorded."""
    deferred._data, deferred._lineage, deferred._key = result._data, result._lineage, result._key
    deferred._owner, deferred._lent = result._owner, True
    deferred.__class__ = Tensor
    deferred._origin = None
    return deferred

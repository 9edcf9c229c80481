"""Runs each step's own kernel on a recorder's registers, to learn which instructions it makes.

Nothing here knows any op. A step is recorded if its kernel asks only for what the engine has.
"""

import logging
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from mindlayers._backends import Backend
from mindlayers._backends.native.machine import need
from mindlayers._backends.native.recorder import Instruction, Recorder
from mindlayers._backends.native.register import Register
from mindlayers._backends.native.routine import new_store
from mindlayers._compact import Compact
from mindlayers._compile.derived import Derived, derive
from mindlayers._compile.known_ops import LINEAR, MATMUL
from mindlayers._compile.matching import is_settled, spec_of_operand
from mindlayers._context import scope
from mindlayers._core import random
from mindlayers._core.facts import compact_form
from mindlayers._core.parameter import Parameter
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import IN_MEMORY, RESIDUAL, Array
from mindlayers._ir.dims import Dim, axis_names
from mindlayers._ir.program import Program, Step, Value, values_in
from mindlayers._tree import leaves
from mindlayers.compat.kernel import Context, widen
from mindlayers.compat.reference.rounding import convert

# A model whose dense weights take more than this many bytes has them laid out anew at each call.
# That costs a few percent, where a second copy would double the model's memory.
_MOST_PREPARED_DENSE = 384 << 20


class Noise(NamedTuple):
    """The source of a draw of random bits, which Python makes just before the engine runs."""

    values: Any


class Recorded(NamedTuple):
    instructions: list[Instruction]
    draws: list[Register]


class Transcript(NamedTuple):
    steps: list[Recorded | None]  # None for a step that stays in Python
    registers: dict[Value, Any]  # a residual is a tuple that holds registers


def transcribe(
    program: Program, backend: Backend, recorder: Recorder, axes: Collection[str]
) -> Transcript:
    """Record each step that the engine can run. `axes` names the free sizes that a call gives.

    A residual passes only between two recorded steps or two unrecorded ones, so a step may have to
    stay in Python because its partner does.
    """
    barred: set[int] = set()
    while True:
        scribe = _Scribe(program, backend, recorder, axes)
        steps = [None if n in barred else scribe.record(s) for n, s in enumerate(program.steps)]
        read = [step.args for step, recorded in zip(program.steps, steps) if recorded is None]
        stranded = {v for v in values_in((read, program.outputs)) if v.spec.dtype == RESIDUAL}
        stranded &= scribe.registers.keys()
        if not stranded:
            return Transcript(steps, scribe.registers)
        barred |= {
            n for n, step in enumerate(program.steps) if not stranded.isdisjoint(step.writes)
        }


class _Scribe:
    def __init__(
        self, program: Program, backend: Backend, recorder: Recorder, axes: Collection[str]
    ) -> None:
        self._backend, self._recorder, self._axes = backend, recorder, set(axes)
        self._has_fixed_weights = not recorder.is_exact
        self.registers: dict[Value, Any] = {}
        self._outside: dict[Any, Any] = {}
        products = (s for s in program.steps if s.target in (LINEAR, MATMUL))
        dense = {id(x): x.size for s in products for x in s.args if isinstance(x, Tensor)}
        self._unprepared = set(dense) if 4 * sum(dense.values()) > _MOST_PREPARED_DENSE else set()

    def record(self, step: Step) -> Recorded | None:
        op, draws = step.target, list[Register]()
        if op.is_control or op.role in ("random", "update") or not is_settled(step):
            return None

        def draw(values: Any) -> Register:
            draws.append(self._recorder.outside(Noise(values), (5,), "uint64", False))
            return draws[-1]

        try:
            with scope.using(random.postponed_draws, draw):
                self.registers.update(self._results(step))
        except MemoryError:
            raise
        except Exception as error:  # if the fault is real, the step raises it when it runs
            logging.getLogger("mindlayers").debug("%s runs outside the engine: %r", op.name, error)
            return None
        return Recorded(self._recorder.instructions, draws)

    def _results(self, step: Step) -> dict[Value, Any]:
        op, recorder, values = step.target, self._recorder, step.writes
        assert step.dtype is not None
        shapes = [None if x is None else spec_of_operand(x).shape for x in step.args]
        mentioned = leaves((shapes, step.args, step.kwargs, [y.spec.shape for y in values]))
        need(self._axes.issuperset(axis_names(n.expression for n in mentioned if type(n) is Dim)))
        k = recorder.begin_op(step.dtype, op.is_taped)
        operands = [self._operand(step, k, *item) for item in enumerate(step.args)]
        for position, allowed in (op.indices(*shapes, **step.kwargs) if op.indices else {}).items():
            recorder.check_range(operands[position], allowed)
        found = op.run(k, *operands, **step.kwargs)
        is_single = isinstance(op.result_dtypes(step.dtype, step.kwargs), str)
        results = {}
        for value, y in zip(values, [found] if is_single else found, strict=True):
            if value.spec.dtype != RESIDUAL:
                y = self._with_shape(op.finish(k, y, value.spec.dtype), value.spec.shape or ())
            results[value] = y
        written = {x.root for instruction in recorder.instructions for x in instruction.registers}
        for y in leaves(list(results.values())):
            if type(y) is Register:  # Python has to be able to reach it
                need(y.root in written or not recorder.is_own(y))
                need(not callable(getattr(y.root.origin, "source", None)))
        return results

    def _with_shape(self, y: Register, shape: Sequence[Any]) -> Register:
        """Give a register the shape from the op's shape rule, which knows more about free sizes."""
        y = self._recorder.as_register(y)
        need(y.ndim == len(shape))
        need(all(a == b or Dim in (type(a), type(b)) for a, b in zip(y.shape, shape)))
        return y if y.shape == tuple(shape) else y.viewed("same", shape)

    def _operand(self, step: Step, k: Context, position: int, x: Any) -> Any:
        """An operand in the form that `Op.prepare` gives it."""
        op = step.target
        if type(x) is Dim:
            need(op.style == "elementwise" and step.dtype == "float32")
            return x
        if not isinstance(x, Value | Tensor):
            return op.prepare(
                self._backend, self._backend.contexts[k.precision, False], position, x
            )
        if op.compact_operand(position, x, step.dtype):
            need(self._has_fixed_weights)
            return self._compact(x, partial(op.compact_operand, position, x, step.dtype))
        array = self.registers[x] if type(x) is Value and x in self.registers else self._given(x)
        dtype = spec_of_operand(x).dtype
        if dtype == RESIDUAL:
            return array
        if dtype != k.precision and position not in op.exact and isinstance(x, Tensor):
            need(IN_MEMORY[dtype] == IN_MEMORY[k.precision] or dtype == "float16")
            array = array if dtype == "float16" else convert(k, array, k.precision)
        return widen(array) if op.widens else array

    def _given(self, x: Value | Tensor) -> Any:
        """The register of an array that comes from outside the engine."""
        key = x if type(x) is Value else id(x)
        if key not in self._outside:
            self._outside[key] = self._new_register(x)
        return self._outside[key]

    def _new_register(self, x: Value | Tensor) -> Register:
        recorder, spec = self._recorder, spec_of_operand(x)
        need(spec.dtype != RESIDUAL)
        if isinstance(x, Tensor) and (self._has_fixed_weights or not isinstance(x, Parameter)):
            has_store = self._has_fixed_weights and id(x) not in self._unprepared
            store = partial(_store, recorder, x) if has_store else None
            return recorder.outside(x, x.shape, x._on(self._backend).dtype, True, store)
        # A large compact weight is widened for each call, and must not be widened a stretch ahead.
        need(spec.dtype == "float16" or compact_form(x, None) is None)
        return recorder.outside(x, spec.shape or (), IN_MEMORY[spec.dtype], False)

    def _compact(self, weight: Any, read: Callable[[], Compact]) -> Compact:
        def part(name: str) -> Register | None:
            if (array := getattr(read(), name)) is None:
                return None
            source = partial(_part_of, read, name)
            return self._recorder.outside(source, array.shape, array.dtype, True)

        if (key := ("compact", id(weight))) not in self._outside:
            self._outside[key] = Compact(part("values"), part("scales"))
        found: Compact = self._outside[key]
        return found


def _store(recorder: Recorder, weight: Tensor) -> Register:
    """The store for a weight's prepared forms. All plans share it, until the weight changes."""
    store = derive(_store_for, weight, recorder.library)
    return recorder.outside(partial(_refreshed, store), store._data.shape, "int64", True)


def _store_for(weight: Tensor, library: Any) -> Array:
    return new_store(library)


def _refreshed(store: Derived) -> Array:
    store.refresh()
    return store._data


def _part_of(read: Callable[[], Compact], name: str) -> Array:
    return getattr(read(), name)


def array_of_constant(source: Tensor | Callable[[], Array] | Array, backend: Backend) -> Array:
    """The present array of a routine's constant."""
    if isinstance(source, Tensor):
        return source._on(backend)
    return source() if callable(source) else source

"""Compiles a traced training step, and runs it.

The program runs in two stages. The first computes the loss and the gradients, and changes nothing.
The second is made of the steps whose role is "update". Between them the trainer can refuse a loss
that is not finite, or add up the gradients of several ranks.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextvars import copy_context
from functools import cached_property
from typing import Any

import numpy as np

from mindlayers._backends import Backend, IndexRange
from mindlayers._compile.executable import compile_program
from mindlayers._compile.matching import spec_of_operand
from mindlayers._compile.step_tracing import StepTrace
from mindlayers._context import scope
from mindlayers._core.backward import filled, slot_of
from mindlayers._core.eager import locate
from mindlayers._core.op import Op, op
from mindlayers._core.parameter import Parameter
from mindlayers._core.random import NoiseStream
from mindlayers._core.tape import NoGradient, Tape
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import RESIDUAL, Array
from mindlayers._errors import MindLayersError
from mindlayers._ir.program import Program, Spec, Step, Value, value_maker, values_in
from mindlayers._tree import map_leaves
from mindlayers.compat.kernel import Context


class GradientArrays(Mapping[Tensor, Tensor]):
    """A captured step's gradients, as `Tape.gradients` gives them, but possibly sharing memory.

    The built-in optimisers read `reached` and `arrays`, which need no checks.
    """

    def __init__(self, trace: StepTrace, arrays: list[Array]) -> None:
        self._sources, self.reached, self.arrays = trace.sources, trace.reached, arrays

    @cached_property
    def _tensors(self) -> dict[Tensor, Tensor]:
        found = {w: Tensor._wrap(array, w._dtype) for w, array in zip(self.reached, self.arrays)}
        return {w: found[w] if w in found else _no_gradient(w) for w in self._sources}

    def __getitem__(self, weight: Tensor) -> Tensor:
        return self._tensors[weight]

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)

    def copied(self) -> dict[Tensor, Tensor]:
        """The gradients in memory of their own, for a user's code, which may write to them."""
        return {w: type(g)._wrap(g._data.copy("K"), g._dtype) for w, g in self._tensors.items()}


def _no_gradient(weight: Tensor) -> Tensor:
    return NoGradient._wrap(filled(slot_of(weight), 0.0)._data, weight._dtype)


class _Place:
    """Where in the model a step was traced. A kernel may ask, and an error has to say."""

    __slots__ = ("op", "ranges", "running")

    def __init__(self, step: Step) -> None:
        self.op, self.running = step.target, None
        if step.layers:
            self.running = scope.Running(None, None, step.layers, scope.Narrowing())
        self.ranges: list[IndexRange] = []  # for the indices that the program computes itself

    def name_in(self, error: MindLayersError) -> None:
        locate(self.op, self.running, error)


class _Pass(Tape):
    """Stands for the open tape while a program runs. Kernels ask it for the mode and the noise."""

    def __init__(self, backend: Backend) -> None:
        super().__init__(training=True)
        self._used = True  # so it records nothing
        self.backend = backend
        self.place: _Place | None = None


@op(shape=lambda *_, **__: (), result=RESIDUAL, exact=range(64), style="kernel", is_private=True)
def _enter(k: Context, *indices: Array, place: _Place) -> None:
    """Put the next step's layers in force, as an eager call has them, and check its indices."""
    scope.running.set(place.running)
    current = scope.tape.get()
    current.place = place
    if indices:
        for values, allowed in zip(indices, place.ranges):
            current.backend.check_indices(values, allowed, place.name_in)


class CapturedStep:
    """A compiled step for one set of input shapes. One thread at a time may run it."""

    def __init__(self, trace: StepTrace, backend: Backend) -> None:
        self.program, self._trace, self._backend = trace.program, trace, backend
        self._pass = _Pass(backend)
        self._input_checks: list[tuple[int, IndexRange, _Place]] = []
        # The optimiser runs its own update, which is the one that gives no result.
        self._updates = [s for s in self.program.steps if s.target.role == "update" and s.writes]
        self._reported, gradients = self.program.outputs
        wanted = values_in((self._reported, [step.args for step in self._updates]))
        self._wanted = list(dict.fromkeys(wanted))
        steps = self._placed([s for s in self.program.steps if s.target.role != "update"])
        inputs = tuple(given for given in self.program.inputs if given.dtype != RESIDUAL)
        first_stage = Program(inputs, tuple(steps), [*self._wanted, *gradients])
        self._executable = compile_program(first_stage, backend)

    def _placed(self, steps: list[Step]) -> Iterator[Step]:
        """The steps, with an `_enter` before each that was traced in a layer or follows one."""
        new_value, was_inside = value_maker(self.program), False
        for step in steps:
            place = _Place(step)
            step, computed = self._without_index_checks(step, place)
            if was_inside or place.running or computed:
                nothing = new_value(Spec((), RESIDUAL))
                yield Step(_enter, tuple(computed), {"place": place}, nothing, "float32")
            was_inside = place.running is not None
            yield step

    def _without_index_checks(self, step: Step, place: _Place) -> tuple[Step, list[Value]]:
        """Take over a step's checks, and give the values that `_enter` has to check.

        Inputs are checked before they leave the host, where that needs no waiting.
        """
        target: Op = step.target
        if target.indices is None:
            return step, []
        shapes = [None if x is None else spec_of_operand(x).shape for x in step.args]
        computed = []
        for position, allowed in target.indices(*shapes, **step.kwargs).items():
            indices = step.args[position]
            if type(indices) is Value and indices.index < len(self.program.inputs):
                self._input_checks.append((indices.index, allowed, place))
            elif isinstance(indices, Value | Parameter):
                computed.append(indices)
                place.ranges.append(allowed)
            else:  # a constant, which stays as it is
                values = indices._host_view() if isinstance(indices, Tensor) else indices
                allowed.check(np.asarray(values))
        unchecked = dataclasses.replace(target, indices=None, is_private=True)
        return step._replace(target=unchecked), computed

    def is_current(self) -> bool:
        """Whether the program's constants still follow from the tensors that they were made of."""
        constants = self._trace.constants
        return not constants or all(tensor._version == version for tensor, version in constants)

    def __call__(
        self, inputs: Sequence[Tensor], noise: NoiseStream, moves_statistics: bool
    ) -> tuple[Any, GradientArrays]:
        """Give what the objective reports, and the gradients. Running statistics move too."""
        self._pass._noise, self._pass.place = noise, None
        try:
            arrays = copy_context().run(self._first_stage, inputs)
        except MindLayersError as error:
            if self._pass.place is not None:
                self._pass.place.name_in(error)
            raise
        found = {v.index: Tensor._wrap(a, v.spec.dtype) for v, a in zip(self._wanted, arrays)}

        def resolved(leaf: Any) -> Any:
            return found[leaf.index] if type(leaf) is Value else leaf

        for step in self._updates if moves_statistics else ():
            step.target.update(list(map(resolved, step.args)), step.kwargs, step.dtype)
        gradients = GradientArrays(self._trace, arrays[len(found) :])
        return map_leaves(resolved, self._reported), gradients

    def _first_stage(self, inputs: Sequence[Tensor]) -> list[Array]:
        backend, current = self._backend, self._pass
        scope.tape.set(current)
        for index, allowed, place in self._input_checks:
            current.place = place
            backend.check_indices(inputs[index]._data, allowed, place.name_in)
        current.place = None
        return self._executable([x._on(backend) for x in inputs])

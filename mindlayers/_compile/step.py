"""Compiles a traced training step, and runs it.

The program runs in two stages. The first computes the loss and the gradients, and changes nothing.
The second is made of the steps whose role is "update". Between them the trainer can refuse a loss
that is not finite, or add up the gradients of several ranks.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import copy_context
from functools import cached_property
from typing import Any, Literal, TypeAlias

from mindlayers._backends import Backend, IndexRange, to_host
from mindlayers._backends.base import Replays
from mindlayers._compile.ending import Ending
from mindlayers._compile.executable import compile_program
from mindlayers._compile.matching import spec_of_operand
from mindlayers._compile.replay import StepReplay
from mindlayers._compile.step_tracing import StepTrace
from mindlayers._context import scope
from mindlayers._core.backward import filled, slot_of
from mindlayers._core.eager import locate
from mindlayers._core.op import Op, op
from mindlayers._core.parameter import Parameter
from mindlayers._core.random import NoiseStream
from mindlayers._core.tape import NoGradient, Tape
from mindlayers._core.tensor import Tensor, as_tensor
from mindlayers._dtypes import IN_MEMORY, RESIDUAL, Array
from mindlayers._errors import MindLayersError
from mindlayers._ir.program import Program, Spec, Step, Value, value_maker, values_in
from mindlayers._tree import leaves, map_leaves
from mindlayers.compat.kernel import Context

_Stage: TypeAlias = Callable[[Sequence[Tensor]], list[Array]]


class GradientArrays(Mapping[Tensor, Tensor]):
    """A captured step's gradients, as `Tape.gradients` gives them, but possibly sharing memory.

    The built-in optimisers read `reached` and `arrays`, which need no checks.
    """

    def __init__(self, trace: StepTrace, arrays: list[Array]) -> None:
        self._sources, self.reached, self.arrays = trace.sources, trace.reached, arrays

    @cached_property
    def _tensors(self) -> dict[Tensor, Tensor]:
        found = {
            w: Tensor._wrap(array.astype(IN_MEMORY[w._dtype], copy=False), w._dtype)
            for w, array in zip(self.reached, self.arrays)
        }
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
    for values, allowed in zip(indices, place.ranges):
        current.backend.check_indices(values, allowed, place.name_in)


class CapturedStep:
    """A compiled step for one set of input shapes. One thread at a time may run it.

    Telling each kernel which layers it is in takes time. So a step that fails is run again with
    them, to name them in the error. With `runs_once` it always has them, and is never repeated.
    """

    def __init__(
        self, trace: StepTrace, backend: Backend, runs_once: bool, replays: Replays | None = None
    ) -> None:
        self.program, self._trace, self._backend = trace.program, trace, backend
        self._pass, self._runs_once = _Pass(backend), runs_once
        # The optimiser runs its own update, which is the one that gives no result.
        self._updates = [s for s in self.program.steps if s.target.role == "update" and s.writes]
        self._reported = self.program.outputs[0]
        wanted = values_in((self._reported, [step.args for step in self._updates]))
        self._wanted = list(dict.fromkeys(wanted))
        self._steps = [step for step in self.program.steps if step.target.role != "update"]
        self._run = self._with_layers if runs_once else self._compiled(self._steps, "always")
        self._replay: StepReplay | None = None
        if replays is not None:
            self._replay = StepReplay(replays, backend, self._run, self.program, self._wanted)

    def is_current(self) -> bool:
        """Whether the program's constants still follow from the tensors that they were made of."""
        constants = self._trace.constants
        return not constants or all(tensor._version == version for tensor, version in constants)

    def __call__(
        self, inputs: Sequence[Tensor], noise: NoiseStream, moves_statistics: bool
    ) -> tuple[Any, GradientArrays]:
        """Give what the objective reports, and the gradients. Running statistics move too."""
        self._pass._noise, drawn = noise, noise.drawn
        if self._replay is not None:
            values, rest = self._replay(inputs, noise, moves_statistics)
            return self._reported_of(values), GradientArrays(self._trace, rest)
        try:
            arrays = copy_context().run(self._run, inputs)
        except MindLayersError:
            if self._runs_once:
                raise
            arrays = None
        if arrays is None:
            noise.drawn = drawn
            arrays = copy_context().run(self._with_layers, inputs)
        gradients = GradientArrays(self._trace, arrays[len(self._wanted) :])
        if type(self._reported) is Value and not self._updates:  # the usual case, kept short
            return Tensor._wrap(arrays[0], self._reported.spec.dtype), gradients
        found = {v.index: Tensor._wrap(a, v.spec.dtype) for v, a in zip(self._wanted, arrays)}

        def resolved(leaf: Any) -> Any:
            return found[leaf.index] if type(leaf) is Value else leaf

        for step in self._updates if moves_statistics else ():
            step.target.update(list(map(resolved, step.args)), step.kwargs, step.dtype)
        return map_leaves(resolved, self._reported), gradients

    @property
    def replay(self) -> StepReplay | None:
        """The step's replay, if the device can replay it and it computes all that it reports."""
        return self._replay if all(type(y) is Value for y in leaves(self._reported)) else None

    @property
    def reached(self) -> list[Any]:
        """The weights that get a gradient."""
        return self._trace.reached

    def with_ending(
        self, inputs: Sequence[Tensor], noise: NoiseStream, ending: Ending
    ) -> list[Array] | None:
        """`StepReplay.with_ending`, for an ending that takes what the objective reports."""
        assert self._replay is not None

        def function(values: Any, gradients: list[Array], tensors: list[Tensor]) -> list[Array]:
            return ending.function(self._reported_of(values), gradients, tensors)

        self._pass._noise = noise
        return self._replay.with_ending(inputs, noise, ending._replace(function=function))

    def _reported_of(self, values: dict[Value, Array]) -> Any:
        return map_leaves(
            lambda y: Tensor._wrap(values[y], y.spec.dtype) if type(y) is Value else y,
            self._reported,
        )

    def _compiled(self, steps: Sequence[Step], stretches: Literal["always", "never"]) -> _Stage:
        """Compile these steps as the first stage, which must run in a context of its own."""
        inputs = tuple(given for given in self.program.inputs if given.dtype != RESIDUAL)
        program = Program(inputs, tuple(steps), [*self._wanted, *self.program.outputs[1]])
        with scope.using(scope.tape, current := self._pass):  # kernels ask it for the mode
            executable = compile_program(program, self._backend, stretches=stretches)

        def run(tensors: Sequence[Tensor]) -> list[Array]:
            scope.tape.set(current)
            arrays = [x._on(current.backend) for x in tensors]
            return executable.run(*arrays) if executable.is_all_native else executable(arrays)

        return run

    @cached_property
    def _with_layers(self) -> _Stage:
        """The first stage, in which each kernel finds its layers in force, and errors name them.

        Indices among the inputs are checked first, on the host, where that needs no waiting.
        """
        new_value, current = value_maker(self.program), self._pass
        steps: list[Step] = []
        input_checks: list[tuple[int, IndexRange, _Place]] = []
        for step in self._steps:
            place, computed = _Place(step), []
            for indices, allowed in _index_checks(step):
                if type(indices) is Value and indices.index < len(self.program.inputs):
                    input_checks.append((indices.index, allowed, place))
                elif isinstance(indices, Value | Parameter):
                    computed.append(indices)
                    place.ranges.append(allowed)
                else:
                    self._backend.check_indices(to_host(as_tensor(indices)._data), allowed)
            nothing = new_value(Spec((), RESIDUAL))
            steps.append(Step(_enter, tuple(computed), {"place": place}, nothing, "float32"))
            steps.append(step._replace(target=_unchecked(step.target)))
        run_steps = self._compiled(steps, "never")

        def run(tensors: Sequence[Tensor]) -> list[Array]:
            try:
                for index, allowed, place in input_checks:
                    current.place = place
                    current.backend.check_indices(tensors[index]._data, allowed, place.name_in)
                current.place = None
                return run_steps(tensors)
            except MindLayersError as error:
                if current.place is not None:
                    current.place.name_in(error)
                raise

        return run


def _index_checks(step: Step) -> list[tuple[Any, IndexRange]]:
    """Each operand of the step that holds indices, with the range allowed for them."""
    if step.target.indices is None:
        return []
    shapes = [None if x is None else spec_of_operand(x).shape for x in step.args]
    ranges = step.target.indices(*shapes, **step.kwargs)
    return [(step.args[position], allowed) for position, allowed in ranges.items()]


def _unchecked(target: Op) -> Op:
    if target.indices is None:
        return target
    return dataclasses.replace(target, indices=None, is_private=True)

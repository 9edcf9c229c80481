"""Runs plans and captured steps on a device that can repeat recorded launches."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any

import numpy as np

from mindlayers._backends import Backend
from mindlayers._backends.base import Replays, Work
from mindlayers._compact import Compact, stored_array
from mindlayers._compile.batching import BatchAxes
from mindlayers._compile.bodies import with_bodies
from mindlayers._compile.ending import Ending
from mindlayers._core.parameter import Parameter
from mindlayers._core.random import NoiseStream
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array
from mindlayers._ir.program import Program, Step, Value, values_in
from mindlayers._tree import leaves
from mindlayers.compat.kernel import widen

# With more bytes of activations than this, extra rows would cost more than the launches do.
LARGEST_PADDED = 256 << 20


def bucket_of(batch: int) -> int:
    """The size to which a batch is padded. Padding adds less than a quarter to its size."""
    step = 1 << max(batch.bit_length() - 3, 0)
    return -(-batch // step) * step


def _arrays_of(tensors: Iterable[Tensor]) -> list[Array]:
    return [stored_array(x._data) for x in tensors if x._data is not None]


def _draws(step: Step) -> bool:
    op = step.target
    return op.role in ("noise", "random") or bool(
        op.dropout_rate and step.kwargs.get(op.dropout_rate)
    )


class PlanReplay:
    """Runs a plan's program, and gives its results on the host."""

    def __init__(self, replays: Replays, program: Program) -> None:
        self._replays = replays
        # Any other constant's array belongs to the compiled function.
        self._compact = [
            x
            for step in program.steps
            for position, x in enumerate(step.args)
            if step.target.compact_operand(position, x, step.dtype)
        ]

    @classmethod
    def on(cls, backend: Backend, program: Program) -> "PlanReplay | None":
        """A replay on this back end, or None if the back end has none or the program draws noise.

        An attempt to record such a program would use up a draw.
        """
        replays = backend.replays(patience=2)
        if replays is None or any(_draws(s) for p in with_bodies(program) for s in p.steps):
            return None
        return cls(replays, program)

    def __call__(
        self, run: Callable[..., list[Array]], inputs: Sequence[Array], numbers: Sequence[Any]
    ) -> list[Array]:
        return self._replays.to_host(
            Work(
                lambda *arrays: run(*arrays, *numbers),
                inputs,
                repr(numbers),  # tells 0.0 from -0.0
                lambda: [run, *_arrays_of(self._compact)],
            )
        )

    def padded(
        self,
        run: Callable[..., list[Array]],
        inputs: Sequence[Array],
        numbers: Sequence[Any],
        axes: BatchAxes,
        batch: int,
    ) -> list[Array]:
        """Run a batch of host arrays at its bucket's size. Copies of its last sample fill it up."""
        rows = bucket_of(batch)

        def grown(x: Array, axis: int | None) -> Array:
            if axis is None:
                return x
            each, samples = x.shape[axis] // batch, np.minimum(np.arange(rows), batch - 1)
            return x.take((samples[:, None] * each + np.arange(each)).ravel(), axis)

        def cut(y: Array, axis: int) -> Array:
            return y[(*(slice(None),) * axis, slice(y.shape[axis] // rows * batch))].copy()

        outputs = self(run, list(map(grown, inputs, axes.inputs)), numbers)
        return list(map(cut, outputs, axes.outputs))


class StepReplay:
    """Runs a captured step's first stage, together with the moves of its running statistics.

    `stage` takes the step's inputs, and gives the values in `wanted` and then the gradients.
    Statistics get new arrays at each step, so they go in and out as the batch and the loss do.
    """

    def __init__(
        self,
        replays: Replays,
        backend: Backend,
        stage: Callable[[Sequence[Tensor]], list[Array]],
        program: Program,
        wanted: list[Value],
    ) -> None:
        self._replays, self._backend, self._stage, self._wanted = replays, backend, stage, wanted
        self._updates = [s for s in program.steps if s.target.role == "update" and s.writes]
        self._statistics = list({id(s.args[0]): s.args[0] for s in self._updates}.values())
        moved = set(map(id, self._statistics))
        read = [
            x
            for step in program.steps
            for x in step.args
            if isinstance(x, Parameter) or type(getattr(x, "_data", None)) is Compact
            if step.target.role != "update" or id(x) not in moved
        ]
        read += [x for x in leaves(program.outputs) if isinstance(x, Parameter)]
        self._read = list({id(x): x for x in read}.values())
        reported = values_in(program.outputs[0])
        self._reported = [n for n, value in enumerate(wanted) if value in reported]
        self._draws = 0  # how many a step makes
        # Whole steps read more arrays than the pass alone, so their graphs are kept apart.
        self.whole_steps = backend.replays(patience=1) or replays

    @property
    def statistics(self) -> list[Tensor]:
        return self._statistics

    def __call__(
        self, inputs: Sequence[Tensor], noise: NoiseStream, moves_statistics: bool
    ) -> tuple[dict[Value, Array], list[Array]]:
        """The values that are reported, and the gradients, which the next call may overwrite."""
        backend, statistics, drawn = self._backend, self._statistics, noise.drawn
        arrays = [*(x._readable() for x in inputs), *(x._on(backend) for x in statistics)]
        # A metric may want the labels on the device too, and they are to be sent only once.
        sent = [n for n in range(len(inputs)) if isinstance(arrays[n], np.ndarray)]
        frozen = tuple(x._frozen for x in statistics)
        key = noise.seed, noise.first_row, noise.rows, drawn, frozen
        function = partial(self._computed, inputs, sent, noise, drawn)
        work = Work(function, arrays, key, partial(_arrays_of, self._read), noise.step)
        kept = len(self._reported) + len(sent) + len(statistics)
        results = self._replays.on_device(work, kept)
        noise.drawn, found = drawn + self._draws, iter(results)
        reported = {self._wanted[n]: next(found) for n in self._reported}
        for n in sent:
            inputs[n]._data = next(found)
        for statistic, old, new in zip(statistics, arrays[len(inputs) :], found):
            if moves_statistics and not statistic._frozen:
                statistic._replace(backend.unless_faulted(new, old), statistic.dtype)
        return reported, results[kept:]

    def with_ending(
        self, inputs: Sequence[Tensor], noise: NoiseStream, ending: Ending
    ) -> list[Array] | None:
        """Run the pass and its ending as one, and give the ending's results. Statistics move.

        None means that nothing was done. The ending is given the reported values as a dict.
        """
        statistics, drawn, count = self._statistics, noise.drawn, len(inputs)
        given = set(map(id, inputs))
        more = list({id(x): x for x in ending.tensors if id(x) not in given}.values())
        places = {id(x): n for n, x in enumerate([*inputs, *more])}
        wanted = [places[id(x)] for x in ending.tensors]
        sent = [n for n in dict.fromkeys(wanted) if n < count]

        def function(*arrays: Array) -> list[Array]:
            own = count + len(statistics)
            found = iter(self._computed(inputs, sent, noise, drawn, *arrays[:own]))
            reported = {self._wanted[n]: next(found) for n in self._reported}
            by_place = {n: next(found) for n in sent} | dict(enumerate(arrays[own:], count))
            moved = [next(found) for _ in statistics]
            tensors = [Tensor._wrap(by_place[n], x._dtype) for n, x in zip(wanted, ending.tensors)]
            ended = ending.function(reported, list(found), tensors)
            return [*self._backend.unless(ended[0], moved, arrays[count:own]), *ended]

        def reads() -> list[Array]:
            return [*_arrays_of(self._read), *ending.changes]

        arrays = [x._readable() for x in inputs]
        arrays += [*(x._on(self._backend) for x in statistics), *(x._readable() for x in more)]
        frozen = tuple(x._frozen for x in statistics)
        key = noise.seed, noise.first_row, noise.rows, drawn, frozen, tuple(wanted), ending.key
        work = Work(function, arrays, key, reads, noise.step, ending.numbers, ending.changes)
        results = self.whole_steps.in_place(work)
        if results is None:
            noise.drawn = drawn
            return None
        noise.drawn = drawn + self._draws
        for statistic, new in zip(statistics, results):
            if not statistic._frozen:
                statistic._replace(new, statistic.dtype)
        return results[len(statistics) :]

    def _computed(
        self,
        like: Sequence[Tensor],
        sent: list[int],
        noise: NoiseStream,
        drawn: int,
        *arrays: Array,
    ) -> list[Array]:
        tensors = [Tensor._wrap(a, x._dtype) for a, x in zip(arrays, [*like, *self._statistics])]
        inputs, noise.drawn = tensors[: len(like)], drawn
        results = copy_context().run(self._stage, inputs)
        self._draws = noise.drawn - drawn
        values = {v: Tensor._wrap(a, v.spec.dtype) for v, a in zip(self._wanted, results)}
        moved = dict(zip(map(id, self._statistics), tensors[len(like) :]))
        for step in self._updates:
            if not (target := step.args[0])._frozen:
                moved[id(target)] = _updated(step, values, moved)
        return [
            *(results[n] for n in self._reported),
            *(inputs[n]._on(self._backend) for n in sent),
            *(x._data for x in moved.values()),
            *map(widen, results[len(self._wanted) :]),  # as the optimiser takes them
        ]


def _updated(step: Step, values: dict[Value, Tensor], moved: dict[int, Tensor]) -> Tensor:
    operands = [values[x] if type(x) is Value else moved.get(id(x), x) for x in step.args]
    return Tensor._wrap(step.target.updated(operands, step.kwargs, step.dtype), operands[0].dtype)

"""The pass that replaces each run of steps that the compiled engine can take by a single step.

Only memory that the engine has filled crosses between it and Python. Either side makes its own
views of that, so a slice or a transpose is never copied on the way.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from mindlayers._backends import Backend
from mindlayers._backends.native.fusion import fused
from mindlayers._backends.native.recorder import Instruction, Recorder
from mindlayers._backends.native.register import Fresh, Outside, Register, View
from mindlayers._backends.native.routine import Routine
from mindlayers._compile.matching import is_pure, prepared_op
from mindlayers._compile.transcript import Recorded, transcribe
from mindlayers._core.op import op
from mindlayers._core.random import next_noise_draw
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import INEXACT, Array
from mindlayers._ir.program import Program, Spec, Step, Value, value_maker, values_in
from mindlayers.compat.kernel import Context


@prepared_op
def stretch(k: Context, *inputs: Array, routine: Routine) -> Array:
    """Stands for a call of the engine, which `compile_program` writes out itself."""
    raise AssertionError("a stretch has no kernel")


@op(shape=lambda **_: (5,), result="uint64", domain="any", style="movement", is_private=True)
def noise_draw(k: Context, *, values: int) -> Array:
    return np.array(next_noise_draw(values), np.uint64)


@op(shape=lambda *_, **__: None, domain="any", exact=(0,), style="movement", is_private=True)
def view(k: Context, x: Array, *, steps: tuple[tuple[str, tuple[int, ...]], ...]) -> Array:
    """Take the views that the engine would take."""
    for kind, numbers in steps:
        if kind == "slice":
            axis, start, stop, step = numbers
            x = x[(*(slice(None),) * axis, slice(start, stop, step) if step else start, ...)]
        else:
            x = np.broadcast_to(x, numbers) if kind == "broadcast" else getattr(x, kind)(numbers)
    return x


class Stretched(NamedTuple):
    program: Program
    new_outputs: set[Value]  # those that share memory with nothing else


class _Run:
    """Recorded steps that follow one another."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.draws: list[Register] = []
        self.touched: set[Register] = set()  # the engine's own memory that it mentions
        self.changes_an_input = False

    def add(self, recorded: Recorded) -> None:
        self.instructions += recorded.instructions
        self.draws += recorded.draws
        for instruction in recorded.instructions:
            if (target := instruction.changes) is not None and type(target.origin) is Outside:
                self.changes_an_input = True
            self.touched.update(
                x.root for x in instruction.registers if type(x.root.origin) is Fresh
            )

    def roots(self) -> set[Register]:
        """The root registers that the run uses, and those from which they take their layout."""
        own = {x.root for instruction in self.instructions for x in instruction.registers}
        return own | {x.root for y in own if type(y.origin) is Fresh for x in y.origin.like}


def in_stretches(
    program: Program, backend: Backend, recorder: Recorder, axes: Collection[str]
) -> Stretched:
    transcript = transcribe(program, backend, recorder, axes)
    registers = transcript.registers
    parts = list(_parts(program, transcript.steps, registers))
    if not any(type(part) is _Run and part.instructions for part in parts):
        return Stretched(program, set())
    return _Assembly(program, registers, parts, recorder).result()


def _parts(
    program: Program, steps: list[Recorded | None], registers: dict[Value, Any]
) -> Iterator[Step | _Run]:
    """Split the program into runs. Steps that compute masks or indices move ahead if they can."""
    run = _Run()
    for step, recorded in zip(program.steps, steps):
        if recorded is not None:
            run.add(recorded)
            continue
        waits = any(x in registers and registers[x].root in run.touched for x in step.reads)
        is_small = all(y.spec.dtype not in INEXACT or y.spec.shape == () for y in step.writes)
        if waits or run.changes_an_input or not is_small or not is_pure(step):
            yield run
            run = _Run()
        yield step
    yield run


class _Assembly:
    def __init__(
        self,
        program: Program,
        registers: dict[Value, Any],
        parts: list[Step | _Run],
        recorder: Recorder,
    ) -> None:
        self._program, self._registers, self._parts, self._recorder = (
            program,
            registers,
            parts,
            recorder,
        )
        self._new_value = value_maker(program)
        self._steps: list[Step] = []
        self._available: set[Value] = set()
        self._returned = [y for y in values_in(program.outputs) if y in registers]
        read = [x for part in parts if type(part) is Step for x in part.reads if x in registers]
        self._wanted = [*self._returned, *dict.fromkeys(read)]  # by Python

    def result(self) -> Stretched:
        runs = [part for part in self._parts if type(part) is _Run]
        roots = {id(run): run.roots() for run in runs}
        sharers = Counter(root for found in roots.values() for root in found)
        for part in self._parts:
            if type(part) is _Run:
                self._add_run(part, [x for x in roots[id(part)] if sharers[x] > 1])
            elif type(part) is Step:
                self._provide(part.reads)
                self._steps.append(part)
        self._provide(self._returned)
        counts = Counter(self._registers[y].root for y in self._wanted)
        made = {y for step in self._steps if step.target is stretch for y in step.writes}
        new = {
            y
            for y in self._returned
            if counts[root := self._registers[y].root] == 1
            and type(root.origin.source) is Value
            and root.origin.source in made
            and {"slice", "broadcast"}.isdisjoint(self._registers[y].views)
        }
        return Stretched(self._program.with_steps(self._steps), new)

    def _add_run(self, run: _Run, shared: list[Register]) -> None:
        for draw in run.draws:
            assert type(draw.origin) is Outside
            words = self._new_value(Spec((5,), "uint64"))
            settings = {"values": draw.origin.source.values}
            self._steps.append(Step(noise_draw, (), settings, words, "float32"))
            draw.origin = Outside(words, False)
        if not run.instructions:
            return
        wanted = [self._registers[y].root for y in self._wanted]
        needed = [x for x in (*wanted, *shared) if x in run.touched and type(x.origin) is Fresh]
        instructions = fused(run.instructions, set(needed), self._recorder.is_exact)
        outputs = list(dict.fromkeys(x.root for x in needed))
        plain = [y for y in self._wanted if set(self._registers[y].views) <= {"same"}]
        names = {self._registers[y].root: y for y in reversed(plain)}
        row_major = {
            x for x in outputs if not self._recorder.is_exact and names.get(x) in self._returned
        }
        routine = Routine(self._recorder.library, instructions, outputs, row_major)
        inputs = tuple(routine.inputs)
        results = [names.get(x) or self._new_value(Spec(x.shape, x.dtype.name)) for x in outputs]
        self._steps.append(Step(stretch, inputs, {"routine": routine}, results, "float32"))
        self._available.update(results)
        for x, value in zip(outputs, results):
            x.origin = Outside(value, False)

    def _provide(self, values: list[Value]) -> None:
        """Add the steps that give Python these values, where they are views of other memory."""
        for value in values:
            if value in self._registers and value not in self._available:
                self._available.add(value)
                x, steps = self._registers[value], list[Any]()
                while type(x.origin) is View:
                    steps[:0] = [x.origin[1:]] * (x.origin.kind != "same")
                    x = x.origin.parent
                source = x.origin.source
                source = Tensor._wrap(source) if type(source) is np.ndarray else source
                self._steps.append(
                    Step(view, (source,), {"steps": tuple(steps)}, value, value.spec.dtype)
                )

"""Chooses how a training step is computed: by a program from an earlier step, or eagerly.

Both give the same numbers, so the choice changes nothing but the time.
"""

import logging
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from mindlayers._backends import current_backend
from mindlayers._compile.deferral import Deferred
from mindlayers._compile.step import CapturedStep
from mindlayers._compile.step_deferral import DeferringTape, Number
from mindlayers._compile.step_tracing import Objective, trace_step
from mindlayers._context import scope
from mindlayers._core.op import Op
from mindlayers._core.parameter import Parameter
from mindlayers._core.random import NoiseStream
from mindlayers._core.tape import Tape
from mindlayers._core.tensor import Tensor
from mindlayers._tree import leaves, map_leaves

_MOST_PROGRAMS = 32
_MOST_SIGHTINGS = 256
_MOST_MISSES = 8  # steps in a row whose ops were collected in vain
_RETRY_EVERY = 32  # steps, after that

_log = logging.getLogger("mindlayers.training")

Evaluation: TypeAlias = tuple[Any, Mapping[Tensor, Tensor]]  # what is reported, and the gradients
# Takes the whole step if it can, and says whether it has. It is given the program, its inputs, and
# None or, if the program reports a flat list, the layout of that with a `Number` for each tensor.
Finish: TypeAlias = Callable[[CapturedStep, Sequence[Tensor], Any], bool]
FINISHED: Evaluation = None, {}  # what a pass gives in that case


class Pass(NamedTuple):
    """One forward and backward pass that is to be made."""

    objective: Objective
    inputs: Sequence[Tensor]
    weights: Sequence[Parameter]
    noise: NoiseStream
    moves_statistics: bool
    update: Op | None  # the optimiser's op, if it has one
    is_shared: bool = False  # whether other ranks make it too, so that their kernels meet
    finish: Finish | None = None


def run_eagerly(wanted: Pass) -> Evaluation:
    """Make the pass op by op, under an ordinary tape."""
    with Tape(training=True) as tape:
        tape._noise = wanted.noise
        value, reported = wanted.objective(*wanted.inputs)
        if not wanted.moves_statistics:
            tape._updates.clear()
    return reported, tape.gradients(value, wanted.weights)


class StepCache:
    """The programs of one run. A step is compiled when it comes for the second time."""

    def __init__(self) -> None:
        self._steps: dict[Hashable, CapturedStep | None] = {}  # None if it cannot be captured
        self._sightings: set[int] = set()  # the hashes of keys that have come once
        self._made_for: object = None
        self._misses = 0

    @property
    def captured(self) -> list[CapturedStep]:
        return [step for step in self._steps.values() if step is not None]

    def make_room(self) -> None:
        """Forget the programs if there is no room for more. Until then, new steps run eagerly."""
        self._misses = 0
        if len(self._steps) >= _MOST_PROGRAMS:
            self._steps.clear()

    def run_built_in(self, wanted: Pass, key: Hashable) -> Evaluation:
        """Make a pass whose ops follow from `key`, the inputs' shapes and the weights' states."""
        key = key, *[(x._shape, x._dtype) for x in wanted.inputs]
        step = self._find(key, wanted, wanted.objective, wanted.inputs)
        if step is None:
            return run_eagerly(wanted)
        if wanted.finish is not None and wanted.finish(step, wanted.inputs, None):
            return FINISHED
        return step(wanted.inputs, wanted.noise, wanted.moves_statistics)

    def run_custom(self, wanted: Pass, key: Hashable) -> Evaluation:
        """Make a pass that has a user's code in it, which runs exactly once."""
        self._misses += 1
        if self._misses > _MOST_MISSES and self._misses % _RETRY_EVERY:
            return run_eagerly(wanted)
        with DeferringTape() as tape, scope.using(scope.deferral, tape):
            tape._noise = wanted.noise
            try:
                found = map_leaves(_numbered(tape), wanted.objective(*wanted.inputs))
            except Exception:
                tape.catch_up()  # an earlier op may have failed first
                raise
            step = self._find_collected(key, wanted, tape, found)
            if step is None:
                value, reported = map_leaves(tape.catch_up() or _as_it_is, found)
                if not wanted.moves_statistics:
                    tape._updates.clear()
        if step is None:
            return reported, tape.gradients(value, wanted.weights)
        self._misses = 0
        if wanted.finish is not None and wanted.finish(step, tape.inputs, found[1]):
            return FINISHED
        tensors, gradients = step(tape.inputs, wanted.noise, wanted.moves_statistics)
        results = iter(tensors)
        return map_leaves(lambda x: next(results) if type(x) is Number else x, found[1]), gradients

    def _find_collected(
        self, key: Hashable, wanted: Pass, tape: DeferringTape, found: Any
    ) -> CapturedStep | None:
        value, reported = found[0], [leaf for leaf in leaves(found[1]) if type(leaf) is Number]
        if type(value) is not Number or (signature := tape.signature()) is None:
            return None

        def objective(*inputs: Tensor) -> tuple[Tensor, Any]:
            resolve = tape.repeat(scope.tape.get(), inputs)
            return resolve(value), list(map(resolve, reported))

        return self._find((key, signature, value, *reported), wanted, objective, tape.inputs)

    def _find(
        self, key: Hashable, wanted: Pass, objective: Objective, inputs: Sequence[Tensor]
    ) -> CapturedStep | None:
        backend = current_backend()
        if (now := (backend, scope.Changes.precisions)) != self._made_for:
            self._steps, self._made_for = {}, now
        key = key, wanted.update, wanted.is_shared, *[weight._frozen for weight in wanted.weights]
        step = self._steps.get(key)
        if step is not None and step.is_current():
            return step
        if step is None and (key in self._steps or not self._is_worth_compiling(hash((key, now)))):
            return None
        try:
            trace = trace_step(objective, inputs, wanted.weights, wanted.update)
            # A GPU reports a bad index only later, and no rank can repeat a pass on its own.
            runs_once = backend.reads_wait or wanted.is_shared
            replays = None if wanted.is_shared else backend.replays(patience=1)
            step = CapturedStep(trace, backend, runs_once, replays)
        except Exception as error:  # if the fault is real, the eager step raises it
            _log.debug("the training step runs op by op: %s", error)
            step = None
        else:
            _log.debug("the training step is captured as:\n%s", step.program)
        self._steps[key] = step
        return step

    def _is_worth_compiling(self, sighting: int) -> bool:
        if sighting in self._sightings:
            return len(self._steps) < _MOST_PROGRAMS
        if len(self._sightings) >= _MOST_SIGHTINGS:
            self._sightings.clear()
        self._sightings.add(sighting)
        return False


def _numbered(tape: DeferringTape) -> Callable[[Any], Any]:
    """A function that gives a deferred tensor's number, so that the tensor can be dropped."""
    return lambda leaf: tape.number_of(leaf) if type(leaf) is Deferred else leaf


def _as_it_is(leaf: Any) -> Any:
    return leaf

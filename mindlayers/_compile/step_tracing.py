"""Traces a training step into one program: forward pass, loss, backward pass and updates."""

from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import Any, NamedTuple, TypeAlias

from mindlayers._backends import current_backend
from mindlayers._context import scope
from mindlayers._core.linearize import linearize
from mindlayers._core.op import Op
from mindlayers._core.parameter import Parameter
from mindlayers._core.random import NoiseStream
from mindlayers._core.symbolic import Tracer, is_symbolic
from mindlayers._core.tape import NoGradient, Tape
from mindlayers._core.tensor import Constant, Tensor
from mindlayers._dtypes import RESIDUAL
from mindlayers._errors import TraceError
from mindlayers._ir.program import Program, Step
from mindlayers._tree import leaves

# Takes a step's input tensors. It gives the number to differentiate, and any containers of the
# other tensors that its caller wants.
Objective: TypeAlias = Callable[..., tuple[Tensor, Any]]

_PLAIN = frozenset((type(None), type(...), bool, int, float, complex, str, slice))


class StepTrace(NamedTuple):
    """A step's program, whose outputs are what the objective reports and then the gradients."""

    program: Program
    sources: list[Tensor]  # the trainable weights
    reached: list[Tensor]  # those of them that have a gradient, in the gradients' order
    # The tensors whose values went into the program's constants, each with its version then.
    constants: list[tuple[Tensor, int]]


def can_capture(op: Op, operands: Sequence[Any], settings: dict[str, Any]) -> bool:
    """Whether a program can stand for this call.

    It cannot if a setting is more than plain data, as a loop's body is. Nor can it if the call
    gives a weight a new value that the rest of the pass may read.
    """
    if op.role == "update" and (operands[0].trainable or settings.get("momentum") == 1):
        return False
    return _PLAIN.issuperset(map(type, settings.values())) or _PLAIN.issuperset(
        map(type, leaves(settings))
    )


class _TracingTape(Tape):
    """A tape under a tracer. It refuses whatever the program would not repeat exactly."""

    def __init__(self) -> None:
        super().__init__(training=True)
        self._noise = NoiseStream(0, 0)
        self._backend = current_backend()
        self.results: list[Tensor] = []  # all are kept, as an unused op may draw noise or fail
        self.constants: dict[int, tuple[Tensor, int]] = {}

    def _apply(
        self, op: Op, operands: list[Any], settings: dict[str, Any], dtype: str, free: bool
    ) -> Any:
        if not can_capture(op, operands, settings) or current_backend() is not self._backend:
            raise TraceError(f"this call of {op.name} cannot be part of a captured step")
        for operand in operands:
            is_constant = isinstance(operand, Tensor) and not isinstance(operand, Parameter)
            if is_constant and not is_symbolic(operand):
                self.constants[operand._key] = operand, operand._version
        result = super()._apply(op, operands, settings, dtype, free)
        self.results += filter(is_symbolic, leaves(result))
        if self._noise is None or self._noise.drawn:
            raise TraceError(f"{op.name} drew random numbers that a captured step cannot repeat")
        return result

    def _record(
        self, operands: Any, result: Any, pullback: Any, dtype: Any, *args: Any, **kwargs: Any
    ) -> None:
        if dtype is None:
            raise TraceError("a user's gradient function has to run at every step")
        super()._record(operands, result, pullback, dtype, *args, **kwargs)


def trace_step(
    objective: Objective, inputs: Sequence[Tensor], weights: Sequence[Tensor], update: Op | None
) -> StepTrace:
    """Trace the objective on tensors like `inputs`, and its gradients for the trainable `weights`.

    `update` is the optimiser's op, which becomes the last step. It takes the optimiser's buffers
    and settings, which are the program's last input, and then the gradients.
    """
    blanks = [
        (Constant if type(x) is Constant else Tensor)._symbolic(x.shape, x.dtype) for x in inputs
    ]
    named = {f"input_{place}": blank for place, blank in enumerate(blanks)}
    if update is not None:
        named["optimizer"] = Tensor._symbolic((), RESIDUAL)
    tracer, tape = Tracer(training=True, inline=True), _TracingTape()

    def run() -> tuple[Any, dict[Tensor, Tensor]]:
        scope.tape.set(None)
        scope.deferral.set(None)
        scope.tracer.set(tracer)
        with tape:
            value, reported = objective(*blanks)
        return reported, tape.gradients(value, weights)

    reported, gradients = copy_context().run(run)
    reached = {w: g for w, g in gradients.items() if type(g) is not NoGradient}
    outputs = reported, list(reached.values()), tape.results
    _share_constants(outputs)
    program = linearize(named, outputs, tracer.updates)
    if any(value.spec.shape is None for value in program.values):
        raise TraceError("a shape depends on values")
    steps, outputs = program.steps, program.outputs[:2]
    if update is not None:
        state = program.values[len(blanks)]
        steps += (Step(update, (state, *outputs[1]), {}, (), "float32"),)
    program = Program(program.inputs, steps, outputs)
    return StepTrace(program, list(gradients), list(reached), list(tape.constants.values()))


def _share_constants(outputs: Any) -> None:
    """Make the recorded calls keep their constants' own memory, which `linearize` would copy.

    A copy may be laid out in another order, and a product would then be rounded in another way.
    """

    def shared(operand: Any) -> Any:
        is_plain = type(operand) is Tensor and not is_symbolic(operand)
        return Constant._wrap(operand._data, operand._dtype) if is_plain else operand

    pending, seen = list(leaves(outputs)), set()
    while pending:
        tensor = pending.pop()
        if is_symbolic(tensor) and tensor._origin and (node := tensor._origin[0]) not in seen:
            seen.add(node)
            pending += node.args
            node.args = tuple(map(shared, node.args))

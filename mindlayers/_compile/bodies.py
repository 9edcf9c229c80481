"""Applies a plan's passes to the bodies of branches and loops."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mindlayers._compile.matching import substitution
from mindlayers._core.body import Body
from mindlayers._ir.program import UNKNOWN, Program, Spec, Step, Value
from mindlayers._tree import map_leaves


def rewrite_bodies(program: Program, rewrite: Callable[[Program], Program]) -> Program:
    """Move the weights and free sizes that a body is passed into it, and then rewrite the body."""

    def rewritten(step: Step) -> Step:
        bodies = {name: x for name, x in step.kwargs.items() if isinstance(x, Body)}
        bodies.pop("backward", None)  # a plan never runs it, and its inputs are not the step's
        if not bodies:
            return step
        # A body's last inputs are the step's last operands. Its first ones change as a loop runs.
        inputs = len(next(iter(bodies.values())).program.inputs)
        first = len(step.args) - inputs
        changing = step.kwargs.get("carries", 0) + step.kwargs.get("sequences", 0)
        fixed = {
            place: x
            for place, x in enumerate(step.args[first:])
            if place >= changing and type(x) is not Value
        }
        args = tuple(0 if place - first in fixed else x for place, x in enumerate(step.args))
        bound = {name: _bound(body, fixed, rewrite) for name, body in bodies.items()}
        return step._replace(args=args, kwargs={**step.kwargs, **bound})

    return program.with_steps(map(rewritten, program.steps))


def _bound(body: Body, fixed: dict[int, Any], rewrite: Callable[[Program], Program]) -> Body:
    substitute = substitution(fixed)

    def bound(step: Step) -> Step:
        args, kwargs = map_leaves(substitute, (step.args, step.kwargs))
        return step._replace(args=args, kwargs=kwargs)

    old = body.program
    inputs = [UNKNOWN if i in fixed else Spec(x.shape, x.dtype) for i, x in enumerate(old.inputs)]
    outputs: Sequence[Any] = map_leaves(substitute, old.outputs)
    new = rewrite(Body(inputs, list(map(bound, old.steps)), outputs).program)
    return Body(inputs, new.steps, new.outputs)


def with_bodies(program: Program) -> Iterator[Program]:
    """A program, and those of all the bodies inside it."""
    yield program
    for step in program.steps:
        for setting in step.kwargs.values():
            if isinstance(setting, Body):
                yield from with_bodies(setting.program)

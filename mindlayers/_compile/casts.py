"""The passes that give every conversion and every upload a step of its own."""

from typing import Any

from mindlayers._backends import current_backend
from mindlayers._compile.matching import is_settled, spec_of_operand
from mindlayers._core.cast import _astype
from mindlayers._core.op import op
from mindlayers._dtypes import RESIDUAL, Array
from mindlayers._ir.program import Program, Spec, Step, Value, value_maker
from mindlayers._ir.shapes import same_shape
from mindlayers.compat.kernel import Context


def insert_casts(program: Program) -> Program:
    """Convert each operand to the type in which its step computes, as an eager call does."""
    new_value, steps = value_maker(program), []
    for step in program.steps:
        args = list(step.args)
        for position, operand in enumerate(args):
            spec = spec_of_operand(operand)
            fits = spec.dtype in ("", RESIDUAL, step.dtype) or position in step.target.exact
            fits = fits or step.target.compact_operand(position, operand, step.dtype) is not None
            if not fits and is_settled(step):
                assert step.dtype is not None
                args[position] = cast = new_value(Spec(spec.shape, step.dtype))
                settings = {"dtype": step.dtype}
                steps.append(Step(_astype, (operand,), settings, cast, spec.dtype, step.callers))
        steps.append(step._replace(args=tuple(args)))
    return program.with_steps(steps)


@op(shape=same_shape, domain="any", style="movement", is_private=True)
def upload(k: Context, x: Array) -> Array:
    return current_backend().adopt(x)


def upload_inputs(program: Program) -> Program:
    """Copy each input to the device once, just before its first use.

    A step that takes an input as indices keeps the host's array, which it can check at once.
    """
    new_value, steps = value_maker(program), []
    uploaded: dict[Value, Value] = {}
    for step in program.steps:
        args: list[Any] = list(step.args)
        for position, x in enumerate(args):
            is_input = type(x) is Value and x.index < len(program.inputs)
            is_checked = step.target.indices is not None and position in step.target.exact
            if is_input and not is_checked and step.target is not upload:
                if x not in uploaded and x.spec.dtype != RESIDUAL:
                    uploaded[x] = new_value(x.spec)
                    steps.append(Step(upload, (x,), {}, uploaded[x], x.spec.dtype, step.callers))
                args[position] = uploaded.get(x, x)
        steps.append(step._replace(args=tuple(args)))
    return program.with_steps(steps)

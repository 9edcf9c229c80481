"""What passes ask about a program's steps and their operands."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from mindlayers._core.op import Op
from mindlayers._core.tensor import Tensor
from mindlayers._ir.dims import Dim
from mindlayers._ir.program import Program, Spec, Step, Value, values_in
from mindlayers._tree import leaves

_NUMBER = Spec((), "")


def spec_of_operand(operand: Any) -> Spec:
    """The spec of a value or a constant tensor. A number has no axes and no dtype."""
    if type(operand) is Value:
        return operand.spec
    return Spec(operand._shape, operand._dtype) if isinstance(operand, Tensor) else _NUMBER


def is_constant(*operands: Any) -> bool:
    """Whether these operands are the same at every call, as long as no weight changes."""
    return not any(type(operand) in (Value, Dim) for operand in operands)


def is_settled(step: Step) -> bool:
    """Whether tracing has checked the step. It has not if shapes or settings depend on values."""
    if step.kwargs and any(isinstance(leaf, (Value, Tensor)) for leaf in leaves(step.kwargs)):
        return False
    return all(v.spec.shape is not None for v in (*step.args, *step.writes) if type(v) is Value)


def calls(step: Step, *ops: Op) -> bool:
    """Whether this is a settled call of one of these ops."""
    return step.target in ops and is_settled(step)


def is_pure(step: Step) -> bool:
    """Whether the step may be computed ahead or in parts, unlike random draws and loops."""
    return step.target.role == "pure" and not step.target.is_control


def sole_readers(program: Program) -> dict[Value, Step]:
    """The step that reads each value, for the values that nothing else needs."""
    reads = [(value, step) for step in program.steps for value in step.reads]
    counts = Counter(value.index for value, _ in reads)
    counts.update(value.index for value in values_in(program.outputs))
    return {value: step for value, step in reads if counts[value.index] == 1}


def substitution(replacements: dict[int, Any]) -> Callable[[Any], Any]:
    """A function that replaces a value by the entry for its number, and leaves all else alone."""
    return lambda leaf: replacements.get(leaf.index, leaf) if type(leaf) is Value else leaf


def prepared_op(kernel: Callable[..., Any], results: int = 1) -> Op:
    """Declare a private op that a pass puts in the place of settled steps.

    Its results take their specs from those steps, so it needs no shape rule.
    """
    result = None if results == 1 else lambda dtype, /, **_: [dtype] * results
    return Op(kernel, shape=lambda *_, **__: None, result=result, domain="any", is_private=True)

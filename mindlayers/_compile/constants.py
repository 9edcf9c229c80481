"""The passes that work out, once, all that depends on weights alone."""

from typing import Any

from mindlayers._compile.compact import expand_weight
from mindlayers._compile.derived import derive
from mindlayers._compile.executable import run_checked
from mindlayers._compile.matching import is_constant, is_pure, is_settled, substitution
from mindlayers._core.facts import compact_form
from mindlayers._core.op import Op
from mindlayers._core.tensor import Tensor
from mindlayers._ir.program import Program, Step
from mindlayers._tree import leaves, map_leaves
from mindlayers.compat.kernel import widen


def fold_constants(program: Program) -> Program:
    """Replace each step that reads no input and no free size by its results."""
    folded: dict[int, Tensor] = {}

    substitute = substitution(folded)
    steps = []
    for step in program.steps:
        if folded:
            args, settings = tuple(map(substitute, step.args)), map_leaves(substitute, step.kwargs)
            step = step._replace(args=args, kwargs=settings)
        may_fold = is_pure(step) and step.target is not expand_weight
        if may_fold and is_constant(*step.args) and is_constant(*leaves(step.kwargs)):
            folded.update(zip([value.index for value in step.writes], _results_of(step)))
        else:
            steps.append(step)
    return Program(program.inputs, tuple(steps), map_leaves(substitute, program.outputs))


def _results_of(step: Step) -> list[Tensor]:
    found = derive(_run_op, step.target, step.args, step.kwargs, step.dtype)
    count = len(step.writes)
    return [found] if count == 1 else [derive(_item, found, place) for place in range(count)]


def _run_op(op: Op, operands: tuple[Any, ...], settings: dict[str, Any], dtype: str) -> Any:
    results = run_checked(op, operands, settings, dtype)
    return results[0] if len(results) == 1 else results


def _shown_as_op(op: Op, operands: tuple[Any, ...], settings: dict[str, Any], dtype: str) -> Any:
    return op.name, (*operands, *settings.values())


_run_op.shown = _shown_as_op  # type: ignore[attr-defined]


def _item(results: Tensor, place: int) -> Tensor:
    item: Tensor = results._data[place]
    return item


def widen_weights(program: Program) -> Program:
    """Widen float16 constants once, for kernels that would do so at every call."""

    def rewritten(step: Step) -> Step:
        if step.dtype != "float16" or step.target.style != "kernel" or not is_settled(step):
            return step
        return step._replace(args=tuple(map(widened, step.args)))

    def widened(operand: Any) -> Any:
        is_half = isinstance(operand, Tensor) and operand._dtype == "float16"
        is_half = is_half and not compact_form(operand, "float16")
        return derive(_widened, operand) if is_half else operand

    return program.with_steps(map(rewritten, program.steps))


def _widened(constant: Tensor) -> Tensor:
    """Widen a constant. It still counts as float16, so that no cast narrows it again."""
    return Tensor._wrap(widen(constant._readable()), "float16")

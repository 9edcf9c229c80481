"""The pass that keeps a plan from holding a wide copy of a compact weight."""

from itertools import accumulate, pairwise
from typing import Any

from mindlayers._compact import Compact, expanded
from mindlayers._compile.derived import derive
from mindlayers._compile.known_ops import LINEAR, MATMUL, SLICE, SPLIT, TRANSPOSE
from mindlayers._compile.matching import calls, is_constant, substitution
from mindlayers._core.facts import compact_form
from mindlayers._core.op import op
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import FLOATS, Array
from mindlayers._ir.program import Program, Spec, Step, Value, value_maker, values_in
from mindlayers._ir.shapes import same_shape
from mindlayers._tree import leaves
from mindlayers.compat.kernel import Context


@op(shape=same_shape, style="movement", compact=(0,), is_private=True)
def expand_weight(k: Context, weight: Array) -> Array:
    """Widen a weight for one call. Unlike any other step that reads no input, it is not folded."""
    if k.bfloat16_readers and type(weight) is Compact and weight.kind == "bfloat16":
        return weight.values.view("bfloat16")  # the device has that type
    return expanded(weight)


def keep_weights_compact(program: Program) -> Program:
    """Give each large compact weight to its step as it is, or else widen it at every call."""
    if not any(compact_form(x, step.dtype) for step in program.steps for x in step.args):
        return program
    program = _with_plain_products(_with_row_views(program))
    new_value, steps = value_maker(program), []
    for step in program.steps:
        args = list(step.args)
        for position, x in enumerate(args):
            is_taken = step.target.compact_operand(position, x, step.dtype)
            if compact_form(x, step.dtype) and not is_taken:
                args[position] = wide = new_value(Spec(x.shape, x.dtype))
                steps.append(Step(expand_weight, (x,), {}, wide, x.dtype, step.callers))
        steps.append(step._replace(args=tuple(args)))
    return program.with_steps(steps)


def _with_row_views(program: Program) -> Program:
    """Replace a run of a weight's rows, such as a third of a joint projection, by a view."""
    views: dict[int, Tensor] = {}
    returned = set(values_in(program.outputs))

    substitute = substitution(views)
    steps = []
    for step in program.steps:
        step = step._replace(args=tuple(map(substitute, step.args)))
        is_cut = calls(step, SLICE, SPLIT) and _reads_own_type(step)
        if is_cut and returned.isdisjoint(step.writes) and (runs := _runs_of_rows(step)):
            for value, run in zip(step.writes, runs):
                views[value.index] = derive(_rows, step.args[0], *run)
        else:
            steps.append(step)
    return program.with_steps(steps)


def _reads_own_type(step: Step) -> bool:
    """Whether the step reads a compact weight without rounding it."""
    weight = step.args[0]
    return bool(compact_form(weight, step.dtype)) and step.dtype in (weight.dtype, "float32")


def _runs_of_rows(step: Step) -> list[tuple[int, int]] | None:
    """Where each result starts and stops, if the step cuts only between rows."""
    weight = step.args[0]
    if not is_constant(*leaves(step.kwargs)):
        return None
    if step.target is SPLIT:
        ends = [0, *accumulate(value.spec.shape[0] for value in step.writes)]  # type: ignore[index]
        is_by_rows = step.kwargs["axis"] % weight.ndim == 0 and ends[-1] == len(weight)
        return list(pairwise(ends)) if is_by_rows else None
    key = step.kwargs["key"]
    if not key or type(key[0]) is not tuple:
        return None
    start, stop, stride = slice(*key[0]).indices(len(weight))
    has_whole_rows = all(item in ("...", (None, None, None)) for item in key[1:])
    return [(start, stop)] if stride == 1 and has_whole_rows else None


def _rows(weight: Tensor, start: int, stop: int) -> Tensor:
    data: Any = compact_form(weight, "float32") or weight._data
    part = data.rows(slice(start, stop)) if type(data) is Compact else data[start:stop]
    return Tensor._wrap(part, weight.dtype)


def _with_plain_products(program: Program) -> Program:
    """Turn `x @ weight.T` into `linear`, which takes the weight as it is."""
    transposed = {
        step.results: step.args[0]
        for step in program.steps
        if calls(step, TRANSPOSE) and _reads_own_type(step) and _swaps_two_axes(step)
    }
    steps = []
    for step in program.steps:
        right = step.args[1] if calls(step, MATMUL) and step.dtype in FLOATS else None
        if type(right) is Value and right in transposed:
            step = step._replace(target=LINEAR, args=(step.args[0], transposed[right], None))
        steps.append(step)
    unread = transposed.keys() - {*values_in(program.outputs), *(v for s in steps for v in s.reads)}
    return program.with_steps(step for step in steps if unread.isdisjoint(step.writes))


def _swaps_two_axes(step: Step) -> bool:
    axes = step.kwargs["axes"]
    return step.args[0].ndim == 2 and (axes is None or [axis % 2 for axis in axes] == [1, 0])

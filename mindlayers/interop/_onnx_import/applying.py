"""Choosing whether a call is computed during the import or recorded in the graph."""

from dataclasses import replace
from typing import Any

from mindlayers.interop._onnx_import.call import OPERATORS, Call
from mindlayers.interop._onnx_import.folding import as_values, fold
from mindlayers.interop._onnx_import.model import Known
from mindlayers.interop._onnx_import.sizes import fold_sizes


def apply(call: Call) -> list[Any]:
    """The outputs of a call: values where they can be computed now, and else recorded tensors."""
    rule = OPERATORS[call.operator]
    given = [value for value in call.inputs if value is not None]
    if not rule.never_folds and all(isinstance(value, Known) for value in given):
        if any(value.is_free for value in given):
            if (folded := fold_sizes(call, rule)) is not None:
                return folded
        elif not any(value.is_weight for value in given):
            return fold(call)
        elif rule.keeps_weight and len(given[0].readers) <= 1:
            (result,) = fold(call)
            if not given[0].is_weight or not result.is_float:
                return [result]
            # A node in a loop or a branch may be converted again, and must give the same weight.
            form = f"after {call.operator} {call.node.outputs}"
            return [given[0].forms.setdefault(form, given[0].like(result.array, result.dtype))]
    return as_values(rule.convert(call))


def apply_and_remember(call: Call) -> Any:
    """Apply a made-up call, and note it as the source of its one output, for patterns to find."""
    (result,) = apply(call)
    call.workspace.remember(call, result)
    return result


def applied(call: Call, operator: str, *inputs: Any, **attributes: Any) -> Any:
    """The first output of a standard operator, as one step of the work of `call`."""
    step = replace(call.made_up(operator, *inputs, **attributes), node=call.node.step())
    result = apply(step)[0]
    call.workspace.remember(step, result)
    return result

"""The pass that works out, once, all that depends on weights alone."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from mindlayers._compile.draft import Call, Draft
from mindlayers._core import eager
from mindlayers._core.symbolic import spec_of
from mindlayers._core.tensor import Tensor
from mindlayers._ir.program import Value
from mindlayers._tree import leaves, map_leaves


@dataclass
class _Folded:
    results: list[Tensor]


def fold_constants(draft: Draft) -> None:
    folded: dict[Value, Tensor] = {}

    def substitute(leaf: Any) -> Any:
        return folded.get(leaf, leaf) if isinstance(leaf, Value) else leaf

    remaining = []
    for call in draft.calls:
        call.args = [substitute(operand) for operand in call.args]
        call.settings = map_leaves(substitute, call.settings)
        if call.reads():
            remaining.append(call)
            continue
        recipe = call.op, call.dtype, *call.args, *leaves(call.settings), _outline(call.settings)
        for value, result in zip(call.results, draft.once(partial(_fold, call), *recipe).results):
            folded[value], draft.specs[value.index] = result, spec_of(result)
    draft.calls, draft.outputs = remaining, map_leaves(substitute, draft.outputs)


def _fold(call: Call) -> _Folded:
    return _Folded(run_checked(call, call.args, call.settings))


def _outline(settings: dict[str, Any]) -> Any:
    return map_leaves(lambda _: None, settings)


def run_checked(call: Call, operands: list[Any], settings: dict[str, Any]) -> list[Tensor]:
    """Run an op on tensors with all its checks, in the type that the trace found for it."""
    checked, _ = call.op._checked(settings)
    return list(leaves(eager.compute(call.op, operands, checked, call.dtype)))

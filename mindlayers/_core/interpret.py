"""Runs a program by making each of its calls, on real or symbolic tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mindlayers._core.tensor import Tensor
from mindlayers._errors import InputError
from mindlayers._ir.dims import Dim, differ, evaluate
from mindlayers._ir.program import Program, Step, Value
from mindlayers._tree import leaves, map_leaves


def bind_axes(program: Program, inputs: Sequence[Tensor]) -> dict[str, Any]:
    """Check the inputs' shapes, and give the size of each free axis."""
    sizes: dict[str, Any] = {}
    for declared, tensor in zip(program.inputs, inputs):
        if declared.shape is None or tensor._shape is None:
            continue
        fits = len(declared.shape) == len(tensor._shape)
        note = ""
        for wanted, found in zip(declared.shape, tensor._shape):
            if isinstance(wanted, Dim) and isinstance(wanted.expression, str):
                name, wanted = wanted, sizes.setdefault(wanted.expression, found)
                note = note if wanted == found else f" with {name} = {wanted}"
            if differ(wanted, found):
                fits = False
        if not fits:
            raise InputError(
                f"expected input {declared.name!r} to have shape {declared.shape}{note}, "
                f"found {tensor._shape}"
            )
    return sizes


def run(program: Program, inputs: Sequence[Tensor], dying: list[list[int]]) -> Any:
    """Make the calls on real or symbolic tensors, dropping each value after its last use."""
    sizes = bind_axes(program, inputs)
    values = dict(enumerate(inputs))

    def resolve(leaf: Any) -> Any:
        if type(leaf) is Value:
            return values[leaf.index]
        return evaluate(leaf.expression, sizes) if type(leaf) is Dim else leaf

    for step, dead in zip(program.steps, dying):
        kwargs = map_leaves(resolve, step.kwargs) if step.kwargs else step.kwargs
        _store(step, step.target(*map_leaves(resolve, step.args), **kwargs), values)
        for index in dead:
            del values[index]
    return map_leaves(resolve, program.outputs)


def _store(step: Step, found: Any, values: dict[int, Tensor]) -> None:
    if type(step.results) is Value and (found is None or isinstance(found, Tensor)):
        values[step.results.index] = found  # type: ignore[assignment]
        return
    wanted, given = list(leaves(step.results)), list(leaves(found))
    if len(wanted) != len(given):
        raise InputError(f"expected {len(wanted)} outputs of {step.target!r}, found {len(given)}")
    values.update((slot.index, leaf) for slot, leaf in zip(wanted, given) if type(slot) is Value)

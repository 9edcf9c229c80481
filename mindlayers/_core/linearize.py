"""Turns the calls that symbolic tensors remember into a program."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from mindlayers._core.body import Body
from mindlayers._core.symbolic import UNNAMED_AXIS, Node, is_symbolic, spec_of
from mindlayers._core.tensor import Constant, Tensor
from mindlayers._errors import SettingError
from mindlayers._ir.dims import Dim, axis_names, evaluate, expression_of
from mindlayers._ir.program import Callers, Program, ProgramInput, Spec, Step, Value
from mindlayers._tree import leaves, map_leaves


def linearize(inputs: dict[str, Tensor], outputs: Any, updates: Sequence[Node] = ()) -> Program:
    """The calls that lead from symbolic `inputs` to `outputs`, in the order they were made."""
    axes = _free_axes(inputs)
    specs = [_renamed_spec(spec_of(t), axes) for t in inputs.values()]
    values: dict[Any, Value] = {id(x): Value(i, specs[i]) for i, x in enumerate(inputs.values())}
    if len(values) < len(inputs):
        raise SettingError("expected distinct inputs, found one tensor given twice")
    constants: dict[int, Tensor] = {}

    def refer(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return _renamed(leaf, axes)
        if id(leaf) in values or leaf._origin is not None:
            return values.get(id(leaf)) or values[leaf._origin]
        if is_symbolic(leaf):
            raise SettingError(f"the outputs depend on {leaf!r}, which is not among the inputs")
        if type(leaf) is Tensor and id(leaf) not in constants:
            constants[id(leaf)] = Constant(leaf)
        return constants.get(id(leaf), leaf)

    steps = []
    for node in calls_behind(outputs, updates, set(values)):
        args, kwargs = map_leaves(refer, (node.args, node.kwargs))
        if node.dtype is not None:  # an inline trace, whose bodies are compiled for its sizes
            kwargs = {name: _renamed_body(x, axes) for name, x in kwargs.items()}
        first = len(specs)

        def number(result: Any, node: Node = node, first: int = first) -> Any:
            if not isinstance(result, Spec):
                return _renamed(result, axes)
            spec = _renamed_spec(result, axes)
            values[node, len(specs) - first] = value = Value(len(specs), spec)
            specs.append(spec)
            return value

        results = map_leaves(number, node.results)
        steps.append(Step(node.target, args, kwargs, results, node.dtype, Callers.of(node.layers)))
    declared = tuple(ProgramInput(name, s.shape, s.dtype) for name, s in zip(inputs, specs))
    return Program(declared, tuple(steps), map_leaves(refer, outputs))


def calls_behind(
    outputs: Any, updates: Sequence[Node] = (), inputs: Collection[int] = ()
) -> list[Node]:
    """The calls that the outputs need, in order, back to the tensors that have these `id`s."""
    found = set(updates)
    pending = [outputs, *((node.args, node.kwargs) for node in updates)]
    while pending:
        for leaf in leaves(pending.pop()):
            if isinstance(leaf, Tensor) and leaf._origin and id(leaf) not in inputs:
                node = leaf._origin[0]
                if node not in found:
                    found.add(node)
                    pending.append((node.args, node.kwargs))
    return sorted(found, key=lambda node: node.serial)


def _free_axes(inputs: dict[str, Tensor]) -> dict[str, Dim]:
    """The free axes, with the unnamed ones numbered in order so that equal graphs are equal."""
    axes: dict[str, Dim] = {}
    for tensor in inputs.values():
        for name in axis_names([expression_of(size) for size in tensor._shape or ()]):
            unnamed = name.startswith(UNNAMED_AXIS)
            axes.setdefault(name, Dim(f"{UNNAMED_AXIS}{len(axes)}" if unnamed else name))
    return axes


def _renamed_body(setting: Any, axes: dict[str, Dim]) -> Any:
    """A body whose shapes name the free axes as the program does. Any other setting as it is."""
    if not isinstance(setting, Body):
        return setting

    def renamed(leaf: Any) -> Any:
        if type(leaf) is Value:
            return Value(leaf.index, _renamed_spec(leaf.spec, axes))
        return _renamed_body(leaf, axes)

    def renamed_step(step: Step) -> Step:
        args, kwargs, results = map_leaves(renamed, (step.args, step.kwargs, step.results))
        return step._replace(args=args, kwargs=kwargs, results=results)

    old = setting.program
    inputs = [_renamed_spec(Spec(x.shape, x.dtype), axes) for x in old.inputs]
    return Body(inputs, list(map(renamed_step, old.steps)), map_leaves(renamed, old.outputs))


def _renamed_spec(spec: Spec, axes: dict[str, Dim]) -> Spec:
    return Spec(spec.shape and tuple([_renamed(size, axes) for size in spec.shape]), spec.dtype)


def _renamed(leaf: Any, axes: dict[str, Dim]) -> Any:
    if type(leaf) is not Dim:
        return leaf
    return evaluate(leaf.expression, axes) if leaf.guards is None else leaf.guards.settled(leaf)

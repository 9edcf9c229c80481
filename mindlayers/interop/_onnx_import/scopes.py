"""Finds the steps of an imported graph that each module of the original model has become."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from mindlayers._core.linearize import calls_behind
from mindlayers._core.tensor import Tensor
from mindlayers._ir.program import Program, Step
from mindlayers._layer.graph_scopes import Span, inputs_of, outputs_of
from mindlayers._module.module import Module
from mindlayers._tree import leaves
from mindlayers.interop._onnx_import.model import Node

Origin = tuple[int, int]  # the serial number of a call, and the position among its results


class _Converted(NamedTuple):
    node: Node
    reads: set[Origin]
    gives: set[Origin]


class Scopes:
    def __init__(self, nodes: Iterable[Node]) -> None:
        self._outermost = set(nodes)
        self._converted: list[_Converted] = []

    def note(self, node: Node, inputs: Any, outputs: Any) -> None:
        """Remember what a node has become, unless it was folded or only passes a tensor on."""
        reads = _origins(inputs)
        if node in self._outermost and (gives := _origins(outputs) - reads):
            self._converted.append(_Converted(node, reads, gives))

    def spans(self, program: Program, outputs: Any) -> dict[str, Span]:
        """The steps of each module that is called once, and whose ends the import has kept.

        A module is left out if some of its work has been joined with that of its neighbours.
        """
        nodes = self._converted
        serials = [call.serial for call in calls_behind(outputs)]
        latest = accumulate((max(one.gives)[0] for one in nodes), max)
        starts = [0, *(bisect_right(serials, serial) for serial in latest)]
        origins = {
            value: (serial, place)
            for serial, step in zip(serials, program.steps, strict=True)
            for place, value in enumerate(step.writes)
        }
        last_read = {origin: i for i, one in enumerate(nodes) for origin in one.reads}
        last_read |= dict.fromkeys(_origins(outputs), len(nodes))
        spans = {}
        for name, members in _members(nodes).items():
            first, last = members[0], members[-1]
            own, span = nodes[first : last + 1], (starts[first], starts[last + 1])
            steps = program.steps[slice(*span)]
            if len(own) != len(members) or not steps or _is_repeated(own, steps):
                continue
            reads = {origin for one in own for origin in one.reads}
            gives = {o for one in own for o in one.gives if last_read.get(o, 0) > last}
            if gives == {origins[value] for value in outputs_of(program, span)} and all(
                origins[value] in reads for value in inputs_of(program, span) if value in origins
            ):
                spans[name] = span
        return spans


def _origins(values: Any) -> set[Origin]:
    found = (leaf._origin for leaf in leaves(values) if isinstance(leaf, Tensor))
    return {(origin[0].serial, origin[1]) for origin in found if origin is not None}


def _members(nodes: Sequence[_Converted]) -> dict[str, list[int]]:
    """The positions of the nodes of each module, with those of the modules inside it."""
    members = defaultdict(list)
    for position, one in enumerate(nodes):
        for name in accumulate(one.node.scope.split("."), "{}.{}".format):
            members[name].append(position)
    members.pop("", None)
    return members


def _is_repeated(nodes: Sequence[_Converted], steps: Sequence[Step]) -> bool:
    """Whether these may be several calls in a row of one module."""
    layers = (step.target for step in steps if isinstance(step.target, Module))
    calls = Counter(id(layer) for layer in layers if layer.parameters())
    work = [(one.node.scope, one.node.operator) for one in nodes]
    periods = (n for n in range(1, len(work) // 2 + 1) if len(work) % n == 0)
    return min(calls.values(), default=1) > 1 or any(work[n:] == work[:-n] for n in periods)


def of_several_layers(spans: dict[str, Span], program: Program) -> set[str]:
    """The modules that have become more than one layer, so that none of those is the module."""
    is_layer = [isinstance(step.target, Module) for step in program.steps]
    return {name for name, span in spans.items() if sum(is_layer[slice(*span)]) > 1}


def beyond_parts(
    spans: dict[str, Span], program: Program, parts: dict[str, Any]
) -> dict[str, Span]:
    """The modules that are more than the one part which has their name."""
    return {
        name: (start, stop)
        for name, (start, stop) in spans.items()
        if stop - start > 1 or program.steps[start].target is not parts.get(name)
    }

"""Limits how deeply a model nests, and how many calls it makes once shared layers are expanded."""

from collections.abc import Sequence

from mindlayers._ir.program import Program
from mindlayers._module.module import Module
from mindlayers._tree import leaves
from mindlayers.serialization import limits


class Extent:
    """Refuses a layer that exceeds the format's limits. Add children before their parents."""

    def __init__(self) -> None:
        self._depths: dict[int, int] = {}
        self._calls: dict[int, int] = {}

    def add(self, layer: Module) -> None:
        groups: list[Sequence[object]] = [layer._children(), *map(_targets, layer._held_programs())]
        depth = calls = 1
        for parts in groups:
            if parts:
                depth = max(depth, 1 + max(self._depths.get(id(part), 0) for part in parts))
                calls = max(calls, 1 + sum(self._calls.get(id(part), 1) for part in parts))
        limits.check_limit(depth, limits.LAYER_DEPTH, "levels of layers within layers")
        limits.check_limit(calls, limits.EXPANDED_CALLS, "calls once shared layers are expanded")
        self._depths[id(layer)], self._calls[id(layer)] = depth, calls


def _targets(program: Program) -> list[object]:
    """What the steps call. A branch or a loop holds the layers of its bodies as arguments."""
    arguments = leaves([(step.args, step.kwargs) for step in program.steps])
    held = (leaf for leaf in arguments if isinstance(leaf, Module))
    return [*(step.target for step in program.steps), *held]

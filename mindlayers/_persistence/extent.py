"""Limits how deeply a model nests, and how many calls it makes once shared layers are expanded."""

from collections.abc import Sequence

from mindlayers._core.body import calls_in
from mindlayers._module.module import Module
from mindlayers.serialization import limits


class Extent:
    """Refuses a layer that exceeds the format's limits. Add children before their parents."""

    def __init__(self) -> None:
        self._depths: dict[int, int] = {}
        self._calls: dict[int, int] = {}
        self._bodies: dict[int, int] = {}  # how deep its branches and loops nest

    def add(self, layer: Module) -> None:
        made = [list(calls_in(program)) for program in layer._held_programs()]
        groups: list[Sequence[object]] = [layer._children(), *([c[0] for c in m] for m in made)]
        nested = [(child, 0) for child in layer._children()] + [c for m in made for c in m]
        bodies = max((around + self._bodies.get(id(part), 0) for part, around in nested), default=0)
        limits.check_limit(bodies, limits.BODY_DEPTH, "branches and loops inside one another")
        self._bodies[id(layer)] = bodies
        depth = calls = 1
        for parts in groups:
            if parts:
                depth = max(depth, 1 + max(self._depths.get(id(part), 0) for part in parts))
                calls = max(calls, 1 + sum(self._calls.get(id(part), 1) for part in parts))
        limits.check_limit(depth, limits.LAYER_DEPTH, "levels of layers within layers")
        limits.check_limit(calls, limits.EXPANDED_CALLS, "calls once shared layers are expanded")
        self._depths[id(layer)], self._calls[id(layer)] = depth, calls

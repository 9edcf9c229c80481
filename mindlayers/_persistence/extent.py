"""How deep a model nests, and how many calls its sharing expands to."""

from collections.abc import Iterable, Sequence

from mindlayers._ir.program import Program
from mindlayers._layer.graph import Graph
from mindlayers._layer.layer import Layer
from mindlayers._persistence.portable import PortableLayer
from mindlayers.serialization import limits


class Extent:
    """Takes layers children first, and refuses one that is beyond the format's limits."""

    def __init__(self) -> None:
        self._depths: dict[int, int] = {}
        self._calls: dict[int, int] = {}

    def add(self, layer: Layer) -> None:
        groups: list[Sequence[object]] = [layer._children(), *map(_targets, _programs(layer))]
        depth = calls = 1
        for parts in groups:
            if parts:
                depth = max(depth, 1 + max(self._depths.get(id(part), 0) for part in parts))
                calls = max(calls, 1 + sum(self._calls.get(id(part), 1) for part in parts))
        limits.check_limit(depth, limits.LAYER_DEPTH, "levels of layers within layers")
        limits.check_limit(calls, limits.EXPANDED_CALLS, "calls once shared layers are expanded")
        self._depths[id(layer)], self._calls[id(layer)] = depth, calls


def _programs(layer: Layer) -> Iterable[Program]:
    if isinstance(layer, PortableLayer):
        return [program for call in layer.calls for program in (call.inference, call.training)]
    return [layer.program] if isinstance(layer, Graph) else []


def _targets(program: Program) -> list[object]:
    return [step.target for step in program.steps]

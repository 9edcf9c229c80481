"""Building layers by their rules, and wiring them into graphs."""

import re
from collections.abc import Sequence
from typing import Any

from mindlayers._context import scope
from mindlayers._core.symbolic import Input, Tracer
from mindlayers._errors import SettingError, printable
from mindlayers._layer.graph import Graph
from mindlayers._layer.layer import Layer
from mindlayers.interop._common.building import Parts, blaming
from mindlayers.interop._common.ordering import ancestors
from mindlayers.interop._common.records import brief
from mindlayers.interop._mindseye import arithmetic, images, weighted
from mindlayers.interop._mindseye.spec import Reading, Spec
from mindlayers.interop._mindseye.structure import Entry, Wiring

RULES = weighted.RULES | arithmetic.RULES | images.RULES

_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")


class Builder:
    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._by_entry: dict[Entry, Layer] = {}
        self._by_id: dict[tuple[str, str], Layer] = {}

    def model(self, root: Entry, outputs: str | Sequence[str] | None) -> Layer:
        if outputs is not None:
            labels = root.wiring.labels if root.wiring else {}
            wanted: list[Any] = list(outputs) if isinstance(outputs, list | tuple) else [outputs]
            exist = all(isinstance(label, str) and label in labels for label in wanted)
            if not root.wiring or not wanted or not exist:
                known = ", ".join(map(brief, labels)) or "it has none"
                raise SettingError(
                    f"outputs: expected the file's labels ({known}), found {outputs!r}"
                )
            ends = labels[outputs] if isinstance(outputs, str) else [labels[k] for k in wanted]
            with blaming(root.record.place):
                self._by_entry[root] = self._network(root.wiring, ends)
        model = self._layer(root, None)
        # Only now, so that a frozen copy of a layer is still equal to the others.
        for entry, layer in self._by_entry.items():
            if entry.frozen:
                layer.freeze()
        return model

    def _layer(self, entry: Entry, arity: int | None) -> Layer:
        if entry not in self._by_entry:
            with blaming(entry.record.place):
                if entry.wiring:
                    layer = self._network(entry.wiring, None)
                else:
                    spec = Spec(entry, self._reading, arity)
                    layer = RULES[entry.kind](spec)
                    layer.set_precision(spec.precision)
            layer.metadata["mindseye_class"] = printable(entry.java_class)
            self._by_entry[entry] = self._shared(entry, layer)
        return self._by_entry[entry]

    def _shared(self, entry: Entry, layer: Layer) -> Layer:
        """The first equal layer with this id. A shared layer is written out in each network."""
        if "id" not in entry.record:
            return layer
        first = self._by_id.setdefault((entry.kind, entry.record.text("id")), layer)
        # A copy keeps its id in MindsEye, and may have been trained apart since.
        return first if first is layer or first.equals(layer) else layer

    def _network(self, wiring: Wiring, labelled_ends: str | list[str] | None) -> Layer:
        ends = wiring.head if labelled_ends is None else labelled_ends
        needed = ancestors([ends] if isinstance(ends, str) else ends, wiring.links)
        labels = {node: printable(label) for label, node in sorted(wiring.labels.items())}
        inputs = {
            node: Input(None, "float64", labels.get(node))
            for node in wiring.inputs
            if labelled_ends is None or node in needed
        }
        values: dict[str, Any] = dict(inputs)
        used: dict[str, Layer] = {}
        for node, sources in wiring.links.items():
            if node in needed:
                entry = wiring.nodes[node]
                used[node] = self._layer(entry, len(sources))
                # Without a tracer, a layer that has no input would run instead of being recorded.
                with blaming(entry.record.place), scope.using(scope.tracer, Tracer(False, False)):
                    values[node] = used[node](*(values[source] for source in sources))
        outputs = values[ends] if isinstance(ends, str) else tuple(values[end] for end in ends)
        return Graph(tuple(inputs.values()), outputs, names=_named(used, wiring).by_name)


def _named(used: dict[str, Layer], wiring: Wiring) -> Parts:
    """Each layer by its labels, or else by the name that its author gave it, or by its class."""
    parts = Parts()
    for label, node in sorted(wiring.labels.items()):
        if node in used:
            parts.add(label, used[node])
    named = set(map(id, parts.by_name.values()))
    for node, layer in used.items():
        if id(layer) not in named:
            named.add(id(layer))
            parts.add(_name(wiring.nodes[node]), layer)
    return parts


def _name(entry: Entry) -> str:
    class_name = entry.java_class.rpartition(".")[2]
    given = entry.record.text("name", "")
    # The default is the class, and a few classes write a formula instead.
    if re.fullmatch(r"[\w -]+", given) and given != class_name:
        return given
    return _WORD_START.sub("_", class_name.removesuffix("Layer").replace("ReLu", "Relu")).lower()

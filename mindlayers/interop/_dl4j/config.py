"""DL4J's configuration, in the spellings of every release, as one graph of typed records."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mindlayers._errors import FormatError, printable
from mindlayers.interop._common.ordering import topological_order
from mindlayers.interop._common.records import Record, brief

_AFFIXES = re.compile(r"^activation(?!layer$|$)|(layer|preprocessor)$")
_PACKAGES = ("org.deeplearning4j.", "org.nd4j.")
_MOST_WRAPPERS = 8


class Typed(Record):
    """An object of some class: `{"@class": name, ...}`, `{name: {...}}` or just `name`."""

    def __init__(self, value: Any, place: str) -> None:
        if isinstance(value, str):
            name, value = value, {}
        elif isinstance(value, dict) and len(value) == 1 and "@class" not in value:
            ((name, value),) = value.items()
        else:
            name = Record(value, place).text("@class")
        short = name.rpartition(".")[2]
        super().__init__(value, f"{place} ({printable(short[:80])})")
        self.java_class: str = name
        # The releases differ in case and affixes: "dense" and "DenseLayer" are both "dense".
        self.kind = _AFFIXES.sub("", short.lower())
        # Someone's own class may share a name with one of DL4J's, and compute anything.
        if "." in name and not name.startswith(_PACKAGES) and self.kind != "custom":
            self.kind = name

    def typed(self, *keys: str, default: str | None = None) -> "Typed":
        key = self.spelling(*keys)
        return Typed(self.get(key, default), self.at(key))

    def inner(self) -> list["Typed"]:
        """The layers that this one wraps."""
        return [self.typed(key) for key in ("layer", "underlying", "fwd", "bwd") if key in self]

    def with_inner(self) -> list["Typed"]:
        found = [self]
        for record in found:
            found += record.inner()
            if len(found) > _MOST_WRAPPERS:
                raise self.error(f"expected at most {_MOST_WRAPPERS} layers wrapped in each other")
        return found


@dataclass
class Vertex:
    name: str
    sources: list[str]
    preprocessor: Typed | None
    layer: Typed | None  # or the vertex's own record, if it is no layer
    drops_weights: bool = False  # whether an old `dropOut` is meant for the weights


@dataclass
class Network:
    inputs: list[str]
    vertices: dict[str, Vertex]  # in the order of their coefficients
    outputs: list[str]


def read_network(document: Record) -> Network:
    return _sequence(document) if "confs" in document else _graph(document)


def _layer_vertex(name: str, sources: list[str], conf: Record, preprocessor: Any) -> Vertex:
    before = None if preprocessor is None else Typed(preprocessor, conf.at("preprocessor"))
    layer = Typed(conf.get("layer"), conf.place)
    return Vertex(name, sources, before, layer, conf.flag("useDropConnect", False))


def _sequence(document: Record) -> Network:
    preprocessors = dict(document.child("inputPreProcessors", {}).values)
    vertices = {}
    last = "input"
    for index, value in enumerate(document.items("confs")):
        conf = Record(value, document.at(f"layer {index}"))
        vertex = _layer_vertex("", [last], conf, preprocessors.pop(str(index), None))
        assert vertex.layer is not None
        vertex.name = vertex.layer.text("layerName", f"layer{index}")
        last = str(index)
        vertices[last] = vertex
    if preprocessors:
        raise document.unexpected("inputPreProcessors", f"keys below {len(vertices)}")
    return Network(["input"], vertices, [last])


def _graph(document: Record) -> Network:
    inputs, outputs = document.texts("networkInputs"), document.texts("networkOutputs")
    records, feeds = document.child("vertices"), document.child("vertexInputs")
    links = {name: feeds.texts(name) for name in records.values}
    numbers = {name: number for number, name in enumerate((*inputs, *links))}
    if not outputs or not all(name in numbers for name in outputs):
        raise document.unexpected("networkOutputs", "names of vertices")
    order = topological_order(inputs, links, document.place, lambda c: _as_java_visits(c, numbers))
    if "topologicalOrderStr" in document:
        order = _stated_order(document, inputs, links)
    vertices = {}
    for name in order:
        record = Typed(records.get(name), f"{document.place}: vertex {brief(name)}")
        if not links[name]:
            raise record.error("expected at least one input, found none")
        before = record.values.get("preProcessor")
        if record.kind == "layervertex":
            conf = Record(record.get("layerConf"), f"{document.place}: layer {brief(name)}")
            vertices[name] = _layer_vertex(name, links[name], conf, before)
        elif record.kind == "preprocessorvertex":
            vertices[name] = Vertex(name, links[name], record.typed("preProcessor"), None)
        else:
            vertices[name] = Vertex(name, links[name], None, record)
    return Network(inputs, vertices, outputs)


def _as_java_visits(names: list[str], numbers: dict[str, int]) -> Iterable[str]:
    """Order vertices as Java's `HashSet` does, on which a file with no stated order relies."""
    buckets = 16
    while len(names) > 0.75 * buckets:
        buckets *= 2
    return sorted(names, key=lambda name: numbers[name] % buckets)


def _stated_order(document: Record, inputs: list[str], links: dict[str, list[str]]) -> list[str]:
    key = "topologicalOrderStr"
    ready = set(inputs)
    order = [name for name in document.texts(key) if name not in ready]
    if sorted(order) != sorted(links):
        raise document.unexpected(key, "every vertex once")
    for name in order:
        if not ready.issuperset(links[name]):
            raise FormatError(f"{document.at(key)}: lists {brief(name)} before one of its inputs")
        ready.add(name)
    return order

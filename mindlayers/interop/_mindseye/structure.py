"""A first pass over a model: its classes, its wiring and its age. No weight is read."""

from dataclasses import dataclass, field
from typing import Any

from mindlayers._errors import printable
from mindlayers.interop._common.ordering import topological_order
from mindlayers.interop._common.records import Record, brief

MAX_DEPTH = 32
# Sharing lets a few nested networks stand for exponentially many calls.
CALL_ALLOWANCE = 50_000
CALLS_PER_NODE = 20

_PACKAGE = "com.simiacryptus.mindseye."
_SUBPACKAGES = {"cudnn.f32.": "float32", "cudnn.f64.": "float64", "cudnn.conv.": None}
_RENAMED = {
    "java.SoftmaxActivationLayer": "java.SoftmaxLayer",
    "java.MaxSubsampleLayer": "java.MaxPoolingLayer",
    "java.AvgSubsampleLayer": "java.AvgPoolingLayer",
    "java.ConstNNLayer": "ValueLayer",
    "java.ConstLayer": "ValueLayer",
    "java.ValueLayer": "ValueLayer",
    "cudnn.ProductInputsLayer": "cudnn.NProductLayer",
}
_WRAPPERS = ("MonitoringWrapperLayer", "LoggingWrapperLayer", "VariableLayer")
_NEWER_CLASSES = ("layers.cudnn.conv.", "layers.java.SoftmaxLayer", "layers.ValueLayer")
_NEED_A_GPU = {
    f"cudnn.{name}Layer"
    for name in (
        *("Convolution", "SimpleConvolution", "Pooling", "LRN", "Gramian"),
        *("BandReducer", "BandAvgReducer", "AvgReducer", "SumReducer"),
    )
}
_LARGEST_NESTED = 1024


@dataclass(eq=False)
class Wiring:
    inputs: list[str]
    links: dict[str, list[str]]  # in an order in which they can run
    nodes: dict[str, "Entry"]
    labels: dict[str, str]
    head: str


@dataclass(eq=False)
class Entry:
    """A layer of the file, with its wrappers taken off."""

    record: Record
    java_class: str
    kind: str  # the class as 2.1.0 spells it, without the packages that all share
    frozen: bool
    package_precision: str | None
    wiring: Wiring | None = None
    calls: int = 1


@dataclass
class Survey:
    place: str
    entries: list[Entry] = field(default_factory=list)
    nodes: int = 0
    # Whether the file shows that it is from before, or from after, 26 January 2018.
    is_old: bool = False
    is_new: bool = False
    # A layer's default name was "Class/id" until March 2019, and has been "Class" since.
    has_long_names: bool = False
    has_short_names: bool = False
    needs_gpu: bool = False

    def visit(self, record: Record, depth: int = 0) -> Entry:
        entry = _unwrapped(record)
        self.entries.append(entry)
        self._note_age(entry)
        if "nodes" in entry.record:
            if depth == MAX_DEPTH:
                raise record.error(f"expected at most {MAX_DEPTH} levels of nested networks")
            entry.wiring = self._wiring(entry.record, depth + 1)
            entry.calls += sum(child.calls for child in entry.wiring.nodes.values())
            if entry.calls > CALL_ALLOWANCE + CALLS_PER_NODE * self.nodes:
                raise record.error(
                    f"shared networks expand {self.nodes:,} nodes to {entry.calls:,} calls, past"
                    f" the limit of {CALL_ALLOWANCE:,} plus {CALLS_PER_NODE} for each node"
                )
        return entry

    def _wiring(self, network: Record, depth: int) -> Wiring:
        inputs, head = network.texts("inputs"), network.text("head")
        nodes, links, layers = map(network.child, ("nodes", "links", "layers"))
        sources = {node: links.texts(node) for node in nodes.values}
        order = topological_order(inputs, sources, network.place)
        self.nodes += len(order)
        labelled = network.child("labels", {})
        labels = {label: labelled.text(label) for label in labelled.values}
        known = {*inputs, *order}
        for role, node in (
            ("the head", head),
            *((f"the label {brief(k)}", v) for k, v in labels.items()),
        ):
            if node not in known:
                raise network.error(
                    f"{role} is {brief(node)}, which is neither an input nor a node"
                )
        entries: dict[str, Entry] = {}
        for node in order:
            key = nodes.text(node)
            if key not in layers:
                raise nodes.unexpected(node, "the id of one of the network's layers")
            if key not in entries:
                place = f"{self.place}: layer {printable(key[:40])}"
                entries[key] = self.visit(Record(layers.get(key), place), depth)
        return Wiring(
            inputs,
            {node: sources[node] for node in order},
            {node: entries[nodes.text(node)] for node in order},
            labels,
            head,
        )

    def _note_age(self, entry: Entry) -> None:
        name, values = entry.java_class, entry.record.values
        tensors = [value for value in values.values() if isinstance(value, dict)]
        self.is_old |= (
            name.endswith("SubsampleLayer")
            or entry.package_precision is not None
            or any("dimensions" in tensor for tensor in tensors)
            or any(_nested_size(values.get(key)) > _LARGEST_NESTED for key in ("weights", "filter"))
        )
        short_name = name.rpartition(".")[2]
        self.has_long_names |= values.get("name") == f"{short_name}/{entry.record.text('id', '')}"
        self.has_short_names |= values.get("name") == short_name
        self.needs_gpu |= entry.kind in _NEED_A_GPU
        self.is_new |= (
            self.has_short_names
            or name.removeprefix(_PACKAGE).startswith(_NEWER_CLASSES)
            or "heapCopy" in values
            or any("length" in tensor for tensor in tensors)
        )


def _unwrapped(record: Record) -> Entry:
    frozen = record.flag("isFrozen", False)
    while "nodes" not in record and record.text("class").rpartition(".")[2] in _WRAPPERS:
        record = Record(record.get(record.spelling("inner", "heapCopy")), record.place)
        frozen |= record.flag("isFrozen", False)
    java_class = record.text("class")
    kind, precision = java_class.removeprefix(_PACKAGE).removeprefix("layers."), None
    for package, implied in _SUBPACKAGES.items():
        if kind.startswith(package):
            kind, precision = "cudnn." + kind.removeprefix(package), implied
    record = Record(record.values, f"{record.place} ({printable(kind[:80])})")
    return Entry(record, java_class, _RENAMED.get(kind, kind), frozen, precision)


def _nested_size(value: Any) -> int:
    size = 1
    while isinstance(value, list) and value:
        size, value = size * len(value), value[0]
    return size

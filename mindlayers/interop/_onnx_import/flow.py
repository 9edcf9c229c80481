"""Which node makes and reads each value, for the passes that run before a model is converted."""

from collections import ChainMap, defaultdict
from collections.abc import MutableMapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mindlayers.interop._onnx_import.model import Body, Known, Node, named_twice

# These give the values of their first input in another place or type.
MOVES = {
    "Cast", "CastLike", "DequantizeLinear", "Dropout", "Expand", "Flatten", "Identity", "Pad",
    "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze",
}  # fmt: skip
NESTING = ("If", "Loop", "Scan")
RANDOM = (
    "Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike",
)  # fmt: skip


class Read(NamedTuple):
    node: Node
    position: int


class Flow:
    """A model with its branches, in which every value has its own name.

    All stored floats, from initializers and from Constant nodes, move to the outermost graph.
    """

    def __init__(self, body: Body) -> None:
        self.body = body
        self.names: set[str] = set()
        self.stored: dict[str, Known] = {}
        self.literals: set[str] = set()  # the stored tensors that were Constant nodes
        self.aliases: dict[str, str] = {}  # for each Identity of a stored tensor, its input
        self._copies: set[str] = set()
        self._homes: dict[Node, Body] = {}
        self._inputs: set[str] = set()
        self._gather(body, ChainMap())
        self.nodes = list(body.all_nodes())
        self.makers = {name: node for node in self.nodes for name in node.outputs if name}
        self.reads: dict[str, list[Read]] = defaultdict(list)
        self.data = set(self._inputs)  # the values that depend on the values of the inputs
        for node in self.nodes:
            self._index(node)

    def _gather(self, body: Body, outer: ChainMap[str, str]) -> None:
        seen = outer.new_child()

        def define(name: str, may_hide: bool = True) -> str:
            return name and self._define(name, seen.maps[0] if may_hide else seen, seen)

        body.inputs = [given._replace(name=define(given.name)) for given in body.inputs]
        self._inputs.update(given.name for given in body.inputs)
        body.faults = {define(name): fault for name, fault in body.faults.items()}
        stored = {define(name): known for name, known in body.initializers.items()}
        body.initializers = {name: known for name, known in stored.items() if not known.is_float}
        self.stored.update((name, known) for name, known in stored.items() if known.is_float)
        nodes, body.nodes = body.nodes, []
        for node in nodes:
            node.inputs = tuple(seen.get(name, name) for name in node.inputs)
            inside, after = _drop_unchanged_state(node)
            for inner in node.bodies():
                self._gather(inner, seen.new_child(inside))
            seen.update(after)
            node.outputs = tuple(define(name, may_hide=False) for name in node.outputs)
            if (node.outputs or not after) and not self._hoisted(node):
                body.nodes.append(node)
                self._homes[node] = body
        body.outputs = [seen.get(name, name) for name in body.outputs]

    def _define(self, name: str, taken: Any, seen: MutableMapping[str, str]) -> str:
        if name in taken:
            raise named_twice(name)
        seen[name] = self._unused(name)
        return seen[name]

    def _unused(self, stem: str) -> str:
        name = f"{stem} ({len(self.names)})" if stem in self.names else stem
        self.names.add(name)
        return name

    def _hoisted(self, node: Node) -> bool:
        if node.faults or node.operator not in ("Constant", "Identity") or node.stops_gradient:
            return False
        name, value = node.outputs[0], node.attributes.get("value")
        if isinstance(value, Known) and value.is_float:
            self.stored[name] = replace(value, name=name)
            self.literals.add(name)
        elif node.inputs and (source := node.inputs[0]) in self.stored:
            self.stored[name] = Known(self.stored[source].array, self.stored[source].dtype, name)
            self.aliases[name] = self.aliases.get(source, source)
            self._copies.add(name)
        return name in self.stored

    def _index(self, node: Node) -> None:
        for position, name in enumerate(node.inputs):
            self.reads[name].append(Read(node, position))
        carried = node.inputs[:1] if node.operator in MOVES else node.inputs
        if node.operator in (*NESTING, *RANDOM) or (
            node.operator not in ("Shape", "Size") and not self.data.isdisjoint(carried)
        ):
            self.data.update(filter(None, node.outputs))

    def maker(self, name: str, *operators: str) -> Node | None:
        """The node that computed a value, if it is one of these. Moves are looked through."""
        passed = set()
        while (node := self.makers.get(name)) and node.operator in MOVES and node not in passed:
            passed.add(node)
            name = node.input(0)
        return node if node and node.operator in operators else None

    def store(self, known: Known) -> str:
        """Add a tensor, which may share its array with another until the passes are done."""
        name = self._unused(known.name or "tensor")
        self.stored[name] = known
        self._copies.add(name)
        return name

    def redirect(self, read: Read, name: str) -> None:
        node, position = read
        if read in (old := self.reads[node.input(position)]):
            old.remove(read)
        node.inputs = (*node.inputs[:position], name, *node.inputs[position + 1 :])
        self.reads[name].append(read)

    def add(self, before: Node | None, operator: str, source: str, *sizes: Any, **keys: Any) -> str:
        """Put a new node before another, or at the end, and give the name of its output."""
        inputs = [source]
        for shape in sizes:
            inputs.append(self._unused("shape"))
            self.body.initializers[inputs[-1]] = Known(np.array(shape, np.int64), "int64")
        output = self._unused(f"{source}/{operator}")
        node = Node(operator, tuple(inputs), (output,), {}, repr(output), "", [], **keys)
        home = self._homes[node] = self._homes[before] if before else self.body
        home.nodes.insert(home.nodes.index(before) if before else len(home.nodes), node)
        self.makers[output] = node
        self._index(node)
        return output

    def finish(self) -> None:
        for name, known in self.stored.items():
            if name in self._copies and self.reads[name]:
                known.array = known.array.copy()  # training changes a weight's array in place
            self.body.initializers[name] = known


def _drop_unchanged_state(node: Node) -> tuple[dict[str, str], dict[str, str]]:
    """Take out of a Loop the state that no step changes, such as the weights that tf2onnx passes.

    Gives what its names stand for, inside the body and after the loop.
    """
    body = node.attributes.get("body")
    inside: dict[str, str] = {}
    after: dict[str, str] = {}
    if node.operator != "Loop" or node.faults or not isinstance(body, Body):
        return inside, after
    count = len(node.inputs) - 2
    if len(body.inputs) - 2 != count or not count <= len(node.outputs) < len(body.outputs):
        return inside, after
    for place in reversed(range(count)):
        given = body.inputs[place + 2].name
        if body.origin_of(body.outputs[place + 1]) == given:
            inside[given] = after[node.outputs[place]] = node.inputs[place + 2]
            del body.inputs[place + 2], body.outputs[place + 1]
            node.inputs = node.inputs[: place + 2] + node.inputs[place + 3 :]
            node.outputs = node.outputs[:place] + node.outputs[place + 1 :]
    after.pop("", None)
    return inside, after

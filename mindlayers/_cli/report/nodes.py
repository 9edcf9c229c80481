"""The tree that a page draws, from a document's records alone.

Records that no class has checked may hold anything, so what is not understood is left out.
"""

from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal

from mindlayers._cli.summaries import columns_of, summarized
from mindlayers._dtypes import FLOATS, promote
from mindlayers.serialization import limits
from mindlayers.serialization.errors import naming_file
from mindlayers.serialization.reader import Document
from mindlayers.serialization.values import TENSOR_TAGS, find_tags, readable, tagged

# A layer's id with a step's position, an input's name, or None for the layer's own output.
Place = tuple[str, int | str | None]


@dataclass(eq=False)
class Node:
    """A row of the drawing."""

    role: Literal["layer", "op", "input", "output", "group", "removed"]
    label: str
    kind: str = ""
    place: Place | None = None
    layer: str | None = None  # the record's id
    settings: dict[str, Any] = field(default_factory=dict)
    columns: list[tuple[str, str, str]] = field(default_factory=list)  # of a table that it reads
    precision: str = ""
    tensors: list[str] = field(default_factory=list)  # those that it holds or reads itself
    sources: list["Node"] = field(default_factory=list)
    children: list["Node"] = field(default_factory=list)
    first: "Node | None" = None  # where a shared layer is drawn in full, if not here
    exits: bool = False  # whether its result leaves the block
    uses: int = 1


def node_tree(document: Document) -> Node | None:
    """The root of the model's tree, or None if the file holds only a tensor."""
    roots = tagged(document.content["model"], "$layer")
    if not roots:
        return None
    with naming_file(document.name, "read"):
        return _Tree(document).layer(roots[0], "", None, 1)


def descendants(node: Node) -> list[Node]:
    found = [node]
    for item in found:
        found += item.children
    return found


class _Tree:
    def __init__(self, document: Document) -> None:
        self._document = document
        self._drawn: dict[str, Node] = {}

    def layer(self, name: str, parent: str, chosen: str | None, depth: int) -> Node:
        """The node of a layer. `chosen` is the precision that the layers around it set."""
        limits.check_limit(depth, limits.LAYER_DEPTH, "levels of layers within layers")
        record = self._document.layers[name]
        settings = record.get("settings", {})
        node = Node("layer", name.removeprefix(f"{parent}."), record["type"], (name, None), name)
        node.tensors = self._tensors({k: v for k, v in settings.items() if k != "program"})
        own = _plain(settings, "name", "precision", "program")
        node.settings, node.columns = (
            summarized(record["type"], own),
            columns_of(record["type"], own),
        )
        chosen = settings["precision"] if settings.get("precision") in FLOATS else chosen
        node.precision = chosen or self._implied(node.tensors)
        first = self._drawn.setdefault(name, node)
        if first is not node:
            first.uses += 1
            node.first = first
            return node
        match record["type"], settings:
            case "Graph", {"program": {"$program": {"inputs": list(), "steps": list()} as program}}:
                node.children = self._graph(name, program, chosen, depth)
            case "Sequential", {"layers": list() | dict() as chain}:
                node.children = self._chain(name, chain, chosen, depth)
        called = {child.layer for child in node.children}
        wired = bool(node.children)
        for part in tagged(settings, "$layer"):
            drawn = part in called or (wired and part in self._drawn)
            if part in self._document.layers and not drawn:
                node.children.append(self.layer(part, name, chosen, depth + 1))
        return node

    def _chain(self, name: str, chain: Any, chosen: str | None, depth: int) -> list[Node]:
        nodes: list[Node] = []
        for part in _all_tagged(readable(chain), "$layer", str):
            if part in self._document.layers:
                node = self.layer(part, name, chosen, depth + 1)
                node.place, node.sources = (name, len(nodes)), nodes[-1:]
                nodes.append(node)
        for node in nodes[-1:]:
            node.exits = True
        return nodes

    def _graph(self, name: str, program: Any, chosen: str | None, depth: int) -> list[Node]:
        nodes = []
        for declared in program["inputs"]:
            label = str(declared.get("name", "")) if type(declared) is dict else ""
            nodes.append(Node("input", label, "input", (name, label)))
        makers = dict(enumerate(nodes))

        def sources(used: Any) -> list[Node]:
            numbers = _all_tagged(used, "$value", int)
            return list(dict.fromkeys(makers[n] for n in numbers if n in makers))

        for position, step in enumerate(program["steps"]):
            match step:
                case {"layer": {"$layer": str(part)}} if part in self._document.layers:
                    node = self.layer(part, name, chosen, depth + 1)
                case {"op": str(op)}:
                    node = Node("op", op, settings=_op_settings(step), tensors=self._tensors(step))
                case _:
                    continue
            node.place = name, position
            node.sources = sources([item for key, item in step.items() if key != "results"])
            makers.update(dict.fromkeys(_all_tagged(step.get("results"), "$value", int), node))
            nodes.append(node)
        outputs = readable(program.get("outputs"))
        if depth > 1:
            for node in sources(outputs):
                node.exits = True
            return nodes
        if type(outputs) is list:
            outputs = {f"output {position}": item for position, item in enumerate(outputs)}
        elif type(outputs) is not dict or any(key.startswith("$") for key in outputs):
            outputs = {"output": outputs}
        return nodes + [Node("output", k, "output", sources=sources(v)) for k, v in outputs.items()]

    def _tensors(self, value: Any) -> list[str]:
        return [name for name in tagged(value, *TENSOR_TAGS) if name in self._document.tensors]

    def _implied(self, names: list[str]) -> str:
        floats = [r for r in map(self._document.tensors.__getitem__, names) if r.dtype in FLOATS]
        own = [r.dtype for r in floats if not r.buffer] or [r.dtype for r in floats]
        return reduce(promote, own) if own else ""


def _all_tagged(value: Any, tag: str, kind: type) -> list[Any]:
    """Every value of this type under this tag, in order and with repeats."""
    found: list[Any] = []
    find_tags(value, {tag: found})
    # A formatter may have written 3 as 3.0.
    whole = (int(x) if type(x) is float and x.is_integer() else x for x in found)
    return [item for item in whole if type(item) is kind]


def _plain(settings: dict[str, Any], *left_out: str) -> dict[str, Any]:
    return {
        key: readable(value)
        for key, value in settings.items()
        if key not in (*left_out, "$order")
        and value not in (None, {}, [])
        and not tagged([value], "$layer", *TENSOR_TAGS)
    }


def _op_settings(step: dict[str, Any]) -> dict[str, Any]:
    """An op's settings, and its operands that are plain numbers, such as the 2 of `2 * x`."""
    operands, settings = readable(step.get("args")), step.get("settings")
    listed = enumerate(operands, 1) if type(operands) is list else ()
    numbers = {f"operand {i}": item for i, item in listed if type(item) in (int, float)}
    return numbers | (_plain(settings) if type(settings) is dict else {})

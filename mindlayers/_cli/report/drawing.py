"""Draws the model as rows that wires join. The reader can unfold each block and each layer."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from mindlayers._cli.report.grouping import fold_long_blocks
from mindlayers._cli.report.lanes import wires
from mindlayers._cli.report.markup import Markup, chip, counted, definitions, join, shape_text, tag
from mindlayers._cli.report.nodes import Node, descendants
from mindlayers._cli.report.shapes import MODEL_INPUT, Shapes
from mindlayers._cli.report.weights import Weights
from mindlayers._core.symbolic import UNNAMED_AXIS
from mindlayers._dtypes import FLOATS
from mindlayers._ir.program import Spec
from mindlayers.serialization.values import by_content, readable

_OPEN_ROWS = 40  # blocks start unfolded while the whole fits in about this many rows
_LONGEST_SIZE = 20
_COLUMNS = {"name": "Layer", "shape": "Output", "count": "Parameters", "type": "Precision"}


class Drawing:
    """A model's drawing. `marks` has what a diff found to be "added", "changed" or "moved"."""

    def __init__(
        self,
        root: Node,
        shapes: Shapes,
        weights: Weights,
        parameters: set[str],
        marks: dict[tuple[str, str], str],
    ) -> None:
        self._shapes, self._weights = shapes, weights
        self._parameters, self._marks = parameters, marks
        self._top = _framed(root, bool(shapes.found))
        fold_long_blocks(self._top)
        nodes = descendants(self._top)
        self._numbers = {node: number for number, node in enumerate(nodes)}
        self._held: dict[Node, set[str]] = {}
        self._changes: dict[Node, int] = {}
        self._precisions: dict[Node, set[str]] = {}
        for node in reversed(nodes):
            self._held[node] = set(node.tensors).union(*(self._held[c] for c in node.children))
            within = (self._precisions[child] for child in node.children)
            self._precisions[node] = {node.precision}.union(*within) - {""}
            inside = sum(self._changes[child] for child in node.children)
            self._changes[node] = inside + bool(self._mark(node))
        holders = Counter(t for n in nodes if n.layer and not n.first for t in n.tensors)
        weights.tied = {name for name, count in holders.items() if count > 1}
        precisions = Counter(node.precision for node in nodes if node.precision)
        self._usual = max(precisions, key=precisions.__getitem__, default="")
        self._total = self._count(root)
        self._open = self._opened()

    def markup(self) -> Markup:
        rows: dict[Node, Markup] = {}
        for block in reversed(self._numbers):  # children first
            insides = (rows.pop(child) for child in block.children)
            rows[block] = join(map(self._row, block.children, wires(block.children), insides))
        heads = [tag(f"span.{kind}", text) for kind, text in _COLUMNS.items()]
        return tag(
            "div.scroll",
            tag(
                "div.graph",
                tag("div.head.columns", heads, tag("span.spread", "Weights")),
                rows[self._top],
            ),
        )

    def _opened(self) -> set[Node]:
        """The blocks that start unfolded: whole levels while they fit, or a diff's changed ones."""
        opened: set[Node] = set()
        level, shown = self._top.children, len(self._top.children)
        while level:
            blocks = [n for n in level if n.children and (self._changes[n] or not self._marks)]
            level = [child for block in blocks for child in block.children]
            shown += len(level)
            if shown > _OPEN_ROWS * (2 if self._marks else 1):
                # One block stands for its level, and shows what unfolding gives.
                small = [block for block in blocks if len(block.children) <= _OPEN_ROWS]
                return opened.union(sorted(small, key=lambda block: -len(block.children))[:1])
            opened.update(blocks)
        return opened

    def _row(self, node: Node, picture: Markup, children: Markup) -> Markup:
        inside = join(self._facts(node), children)
        head = self._head(node)
        body = (
            tag("details", tag("summary.head", head), inside, open=node in self._open)
            if inside
            else tag("div.head", head)
        )
        classes = f"div.row.{node.role}{'.block' * bool(node.children)}.{self._mark(node)}"
        return tag(classes, picture, body, id=self._anchor(node) if node.uses > 1 else None)

    def _anchor(self, node: Node) -> str:
        return f"layer-{self._numbers[node]}"

    def _head(self, node: Node) -> list[Markup]:
        hints = " ".join(f"{key}={setting_text(value)}" for key, value in _telling(node.settings))
        name = tag(
            "span.name",
            tag("b", node.label, title=node.layer),
            node.kind not in ("", node.label) and tag("span.kind", node.kind),
            self._chips(node),
            hints and tag("span.hints", hints[:200]),
        )
        count = self._count(node.first or node) if node.role != "op" else 0
        size = count and tag("span", f"{count:,}")
        share = count and tag("meter", value=f"{count / self._total:.3f}", aria_hidden="true")
        records = [self._weights.records[name] for name in node.tensors if name in self._parameters]
        largest = max(records, key=lambda record: (not record.buffer, record.size), default=None)
        return [
            name,
            self._shape(node),
            tag("span.count", size, not node.first and share),
            self._precision(node),
            tag("span.spread", largest and self._weights.histogram(largest.name)),
        ]

    def _precision(self, node: Node) -> Markup:
        """The precision in which a node computes, highlighted if unusual, or its output's type."""
        used = self._precisions[node.first or node] if not node.precision else {node.precision}
        if not used:
            return tag("span.type", ", ".join({spec.dtype: None for spec in self._specs(node)}))
        text = "mixed" if len(used) > 1 else min(used)
        records = [self._weights.records[name] for name in node.tensors]
        stored = sorted({r.stored for r in records if r.dtype in FLOATS and not r.buffer} - used)
        return tag(
            "span.type",
            text if text == self._usual else chip("precision", text),
            stored and tag("small", f"stored {', '.join(stored)}"),
        )

    def _count(self, node: Node) -> int:
        return sum(self._weights.records[n].size for n in self._held[node] & self._parameters)

    def _mark(self, node: Node) -> str:
        if node.role == "removed":
            return "removed"
        keys = [("layer", node.layer or ""), *(("tensor", name) for name in node.tensors)]
        return next((self._marks[key] for key in keys if key in self._marks), "")

    def _chips(self, node: Node) -> Iterator[Markup]:
        if mark := self._mark(node):
            yield chip(mark, "weights changed" if mark == "moved" else mark)
        if mark != "added" and (inside := self._changes[node] - bool(mark)):
            yield chip("inside", f"{counted(inside, 'change')} inside")
        if node.first:
            yield tag("a.chip.shared", "shared: see first use", href=f"#{self._anchor(node.first)}")
        elif node.uses > 1:
            yield chip("shared", f"shared: used {node.uses} times")
        if node.layer and self._weights.tied.intersection(node.tensors):
            yield chip("tied", "tied weights")
        held = [self._weights.records[name] for name in self._held[node] & self._parameters]
        if {record.frozen for record in held if not record.buffer} == {True}:
            yield chip("frozen", "frozen")
        yield self._weights.alarms(self._held[node])

    def _specs(self, node: Node) -> list[Spec]:
        place = node.sources[0].place if node.role == "output" and node.sources else node.place
        specs = self._shapes.found.get(place, []) if place else []
        # An output is one of its source's results, and the drawing does not know which.
        return [] if node.role == "output" and len(specs) > 1 else specs

    def _shape(self, node: Node) -> Markup:
        specs = self._specs(node)
        whole = ", ".join(_spec_text(spec, None) for spec in specs)
        short = ", ".join(_spec_text(spec, _LONGEST_SIZE) for spec in specs)
        return tag("span.shape", short, title=whole or None)

    def _facts(self, node: Node) -> Markup:
        pairs = [(key, setting_text(value)[:1000]) for key, value in node.settings.items()]
        pairs += [(name, f"{kind}: {fitted}") for name, kind, fitted in node.columns]
        if len(node.sources) > 1 and node.role != "group":
            pairs.insert(0, ("reads", ", ".join(source.label for source in node.sources)))
        facts = join(definitions(pairs), self._weights.table(node.tensors))
        return facts and tag("div.facts", facts)


def _framed(root: Node, with_input: bool) -> Node:
    """The node whose children are the outermost rows. A mere container needs no row itself."""
    bare = root.kind in ("Graph", "Sequential") and not root.tensors and root.uses == 1
    top = root if bare and root.children else Node("group", "", children=[root])
    if with_input and top.children[0].role != "input":
        top.children[0].sources = [Node("input", "input", "input", MODEL_INPUT)]
        top.children[:0] = top.children[0].sources
    return top


def setting_text(value: Any) -> str:
    """A setting as JSON, with sizes and references to layers written as plain names."""
    match value := readable(value):
        case list():
            return f"[{', '.join(map(setting_text, value))}]"
        case float():
            value = by_content(value)
        case {"$size": str(name)} | {"$float": str(name)} | {"$layer": str(name)}:
            return name
        case {"$size": [str(symbol), *operands]}:
            sizes = [setting_text(x if type(x) in (int, float) else {"$size": x}) for x in operands]
            return (
                f"{symbol}({', '.join(sizes)})" if symbol.isalpha() else f"({symbol.join(sizes)})"
            )
        case {"$value": _}:
            return "(computed)"
    return json.dumps(value, ensure_ascii=False)


def _telling(settings: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """The settings worth a hint: those that no other column shows, and that are not neutral."""
    for key, value in settings.items():
        sized = re.match(
            r"(in|out|num|normalized)_|(eps|momentum|use_bias|.*affine|track_.*)$", key
        )
        neutral = value in (
            (1,) if key in ("stride", "dilation", "groups") else (0, "zeros", "none")
        )
        if not (sized or neutral):
            yield key, value


def _spec_text(spec: Spec, longest: int | None) -> str:
    if spec.shape is None:
        return "?"
    sizes = [f"({s.replace(' ', '')})" if " " in s else s for s in map(str, spec.shape)]
    hidden = ("?" if UNNAMED_AXIS in s or (longest and len(s) > longest) else s for s in sizes)
    return shape_text(hidden)

"""Folding a long flat graph, such as one from ONNX, into blocks that a reader can take in."""

import re
from collections.abc import Iterator

from mindlayers._cli.report.markup import FOLD, counted
from mindlayers._cli.report.nodes import Node

_SHORT = 24  # steps; a block no longer than this reads better whole
_Run = tuple[int, int, str]  # start, stop and label


def fold_long_blocks(node: Node) -> None:
    for child in node.children:
        fold_long_blocks(child)
    if len(node.children) > _SHORT:
        node.children = _grouped(node.children, list(_named_runs(node.children)))
    _fold_evenly(node)


def _fold_evenly(node: Node) -> None:
    total, size = len(node.children), 1
    while (count := len(node.children)) > 2 * FOLD:
        size *= FOLD
        runs = [
            (start, min(start + FOLD, count), f"{n * size + 1:,} to {min((n + 1) * size, total):,}")
            for n, start in enumerate(range(0, count, FOLD))
        ]
        node.children = _grouped(node.children, runs)


def _family(node: Node) -> str | None:
    """A dotted name up to its first number, or else its first word: "encoder.layer.0"."""
    found = re.match(r"((?:[^.]+\.)*?[0-9]+)\.", node.label) or re.match(r"([^.]+)\.", node.label)
    return found[1] if found and node.first is None else None


def _named_runs(nodes: list[Node]) -> Iterator[_Run]:
    """Runs of one family's layers, with the ops between them and those that follow from them."""
    start = 0
    while start < len(nodes):
        family = _family(nodes[start]) if nodes[start].role == "layer" else None
        stop = start + 1
        if family is not None:
            inside = {nodes[start]}
            for position in range(stop, len(nodes)):
                node = nodes[position]
                if node.role not in ("op", "removed") and _family(node) != family:
                    break
                if node.role != "op" or (position == stop and inside.intersection(node.sources)):
                    inside.update(nodes[stop : position + 1])
                    stop = position + 1
            if 1 < stop - start < len(nodes) - 2:
                yield start, stop, family
        start = stop


def _grouped(nodes: list[Node], runs: list[_Run]) -> list[Node]:
    owners: dict[Node, Node] = {}
    for start, stop, label in runs:
        members = nodes[start:stop]
        last = next((member.place for member in reversed(members) if member.place), None)
        group = Node("group", label, counted(len(members), "step"), last)
        group.children = members
        group.exits = any(member.exits for member in members)
        owners.update(dict.fromkeys(members, group))
        for member in members:
            member.label = member.label.removeprefix(f"{label}.")
    entries: dict[Node, dict[Node, Node]] = {group: {} for group in owners.values()}
    for node in nodes:
        home = owners.get(node)
        for position, source in enumerate(node.sources):
            outer = owners.get(source, source)
            if outer is home:
                continue
            source.exits = source.exits or outer is not source
            if home is None:
                node.sources[position] = outer
                continue
            if source not in entries[home]:
                entries[home][source] = Node("input", outer.label, "input", source.place)
                home.sources.append(outer)
            node.sources[position] = entries[home][source]
    for group, inputs in entries.items():
        group.children[:0] = inputs.values()
        _fold_evenly(group)
    return list(dict.fromkeys(owners.get(node, node) for node in nodes))

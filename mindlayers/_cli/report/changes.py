"""What a diff found, as tables and as marks for the drawing."""

from collections.abc import Iterator

from mindlayers._cli.report.drawing import setting_text
from mindlayers._cli.report.markup import Markup, cells, chip, fold, join, shape_text, table, tag
from mindlayers._cli.report.nodes import Node, descendants
from mindlayers._cli.report.weights import Weights
from mindlayers.serialization.differences import ABSENT, Change

Report = dict[str, list[Change]]

_LONGEST_VALUE = 300


def marks(report: Report) -> dict[tuple[str, str], str]:
    found = {("layer", change["layer"]): "changed" for change in report["settings_changed"]}
    found |= {("layer", layer["id"]): "added" for layer in report["layers_added"]}
    for tensor in report["tensors_changed"] + report["tensors_added"]:
        moved = "values_changed" in tensor or "checksum" in tensor
        found["tensor", tensor["name"]] = "moved" if moved else "changed"
    return found


def insert_removed(old: Node, new: Node, renames: dict[str, str]) -> None:
    """Give `new` a row for each layer that is gone, after the layer that it used to follow."""
    blocks = {node.layer: node for node in descendants(new) if not node.first}
    for before in descendants(old):
        block = blocks.get(renames[before.layer]) if before.layer in renames else None
        if block is None or not before.children:
            continue
        inputs = sum(child.role == "input" for child in block.children)
        ends = {child.layer: end for end, child in enumerate(block.children, 1) if child.layer}
        position, gone = inputs, []
        for child in before.children:
            if child.layer in renames:
                position = ends.get(renames[child.layer], position)
            elif child.layer:
                gone.append((position, Node("removed", child.label, child.kind)))
        for position, node in sorted(gone, key=lambda pair: pair[0])[::-1]:
            block.children.insert(position, node)


def split(report: Report, layers: set[str], tensors: set[str]) -> tuple[Report, Report]:
    """The changes to the model's own layers and tensors, and those to the rest of the file."""

    def in_model(change: Change) -> bool:
        if "name" in change:
            return change["name"] in tensors
        return change.get("layer", change.get("id")) in layers or change.get("setting") == "model"

    return (
        {kind: [c for c in changes if in_model(c)] for kind, changes in report.items()},
        {kind: [c for c in changes if not in_model(c)] for kind, changes in report.items()},
    )


def change_tables(report: Report, weights: Weights) -> Markup:
    moved = [tensor for tensor in report["tensors_changed"] if "values_changed" in tensor]
    # What is no longer finite has no figure, and matters most.
    moved.sort(key=lambda tensor: (tensor["max_change"] is not None, -_relative(tensor)))
    largest = max(map(_relative, moved), default=0)
    headings = "Tensor", "New, with old outlined", "Changed", "Largest change", "Relative change"
    values = table(headings, (_movement(tensor, largest, weights) for tensor in moved), numbers=3)
    return join(
        fold("Added and removed", table(("Name", "What"), _comings_and_goings(report)), True),
        fold("Settings", table(("Where", "Setting", "Old", "New"), _settings(report)), True),
        fold("Values, those that moved furthest first", values, opened=True),
    )


def _comings_and_goings(report: Report) -> Iterator[Markup]:
    for verb in ("removed", "added"):
        listed = [(layer["id"], f"{layer['type']} layer") for layer in report[f"layers_{verb}"]]
        for tensor in report[f"tensors_{verb}"]:
            listed.append((tensor["name"], f"tensor, {shape_text(tensor['shape'])}"))
        for name, what in listed:
            yield tag("tr", cells((tag("code", name), chip(verb, verb)), what))


def _settings(report: Report) -> Iterator[Markup]:
    listed = [(change["layer"], change["setting"], change) for change in report["settings_changed"]]
    for tensor in report["tensors_changed"]:
        listed += [(tensor["name"], k, v) for k, v in tensor.items() if isinstance(v, dict)]
    for where, setting, change in listed:
        values = _value("del", change["old"]), _value("ins", change["new"])
        yield tag("tr", cells(tag("code", where), setting, *values))


def _value(element: str, value: object) -> Markup:
    if value == ABSENT:
        return tag("small", "absent")
    text = setting_text(value)
    return tag(element, text[:_LONGEST_VALUE], "..." * (len(text) > _LONGEST_VALUE))


def _relative(tensor: Change) -> float:
    return float(tensor["relative_change"] or 0)


def _movement(tensor: Change, largest: float, weights: Weights) -> Markup:
    name, relative = tensor["name"], _relative(tensor)
    bar = relative and tag("meter", value=f"{relative / largest:.3f}", aria_hidden="true")
    content = cells(
        (tag("code", name), weights.alarms([name])),
        weights.histogram(name),
        f"{tensor['values_changed']:,} of {tensor['values']:,}",
        "not finite" if tensor["max_change"] is None else f"{tensor['max_change']:.3g}",
        tag("span.count", f"{relative:.3g}" if relative else "-", bar),
        numbers=3,
    )
    return tag("tr", content)

"""Whole pages: one file with no script, whose own policy forbids it to fetch anything."""

import base64
import hashlib
import os
from collections.abc import Sequence
from importlib import resources
from typing import Any

from mindlayers._cli._output import brief, byte_size
from mindlayers._cli._paths import check_output, check_writable
from mindlayers._cli.report import changes
from mindlayers._cli.report.curves import charts, history
from mindlayers._cli.report.drawing import Drawing
from mindlayers._cli.report.markup import Markup, counted, definitions, fold, join, tag
from mindlayers._cli.report.nodes import Node, node_tree
from mindlayers._cli.report.shapes import GivenShape, trace_shapes
from mindlayers._cli.report.weights import Weights
from mindlayers._errors import SettingError
from mindlayers._version import __version__
from mindlayers.serialization.atomic import atomic_write
from mindlayers.serialization.differences import counterparts
from mindlayers.serialization.errors import naming_file
from mindlayers.serialization.outline import outline
from mindlayers.serialization.reader import Document
from mindlayers.serialization.values import TENSOR_TAGS, tagged

_Tile = tuple[str, str, str]  # a class, a figure and its caption
_LONGEST_LINE = 160
_LONGEST_METADATA = 100_000
_HOW_TO_READ = (
    "Histograms run from the least value to the greatest, with zero dotted. Heights go by "
    "the square root of the count, so that outliers show."
)


def check_destination(path: str, *documents: Document) -> None:
    read = [document.name for document in documents]
    check_writable(path, read)
    # `diff --html a.json b.json c.json` is an easy slip, and would destroy a file.
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in (".html", ".htm") and (suffix or not _is_free_or_a_page(path)):
        raise SettingError(f"{path}: expected a name for the page, such as report.html")
    check_output(path)


def _is_free_or_a_page(path: str) -> bool:
    if not os.path.isfile(path):
        return True
    with open(path, "rb") as file:
        return file.read(15) in (b"", b"<!DOCTYPE html>")


def write_page(path: str, page: str) -> None:
    with naming_file(path, "written"), atomic_write(path) as file:
        file.write(page.encode())


def inspect_page(
    document: Document, facts: list[tuple[str, str]], given: Sequence[GivenShape]
) -> str:
    report, weights = outline(document), Weights(document)
    layers = report["layers"]
    graph = _graph(document, node_tree(document), report, weights, given, {})
    own = _model_tensors(document, report)
    others = [name for name in document.tensors if name not in own]
    nan, infinite = weights.non_finite(document.tensors)
    scores = history(document)
    tiles = [
        ("", f"{report['parameters']:,}", f"parameters, {report['trainable']:,} trainable"),
        ("", f"{len(layers):,}", "layer" if len(layers) == 1 else "layers"),
        ("", byte_size(report["bytes"]), f"in {counted(len(document.tensors), 'tensor')}"),
    ]
    if scores:
        epochs = max(points[-1][0] for points in scores.values())
        tiles.append(("", f"{epochs:,}", f"epoch{'s' * (epochs != 1)} trained"))
    if nan or infinite:
        tiles.append(
            ("bad", f"{nan + infinite:,}", f"not finite: {nan:,} NaN, {infinite:,} infinite")
        )
    else:
        tiles.append(("", "0", "NaN or infinite values"))
    faulty = [name for name in document.tensors if any(weights.non_finite([name]))]
    tables = join(
        _note(_HOW_TO_READ),
        fold("With NaN or infinite values", weights.table(faulty), opened=True),
        fold(f"The model's {counted(len(own), 'tensor')}", weights.table(own), len(own) <= 200),
        fold(f"{counted(len(others), 'other tensor')} in the file", weights.table(others)),
    )
    sections = {
        "Training": charts(scores, {}),
        "Graph": graph,
        "Weights": tables if document.tensors else join(),
        "File": join(definitions([("path", document.name), *facts]), _metadata(report)),
    }
    kind = layers[0]["type"] if layers else "Tensor"
    return _page(os.path.basename(document.name), kind, tiles, sections)


def diff_page(
    old: Document, new: Document, found: changes.Report, given: Sequence[GivenShape]
) -> str:
    before, after = outline(old), outline(new)
    renames, tensor_renames = counterparts(old, new)
    moved = {tensor["name"] for tensor in found["tensors_changed"] if "values_changed" in tensor}
    weights = Weights(new, {now: (old, was) for was, now in tensor_renames.items() if now in moved})
    old_root, root = node_tree(old), node_tree(new)
    if old_root and root:
        changes.insert_removed(old_root, root, renames)
    layers = {layer["id"] for layer in before["layers"] + after["layers"]}
    tensors = {*_model_tensors(old, before), *_model_tensors(new, after)}
    model, rest = changes.split(found, layers, tensors)
    counts = [
        ("added", len(model["layers_added"]), "layer", "added"),
        ("removed", len(model["layers_removed"]), "layer", "removed"),
        ("changed", len(model["settings_changed"]), "setting", "changed"),
        ("moved", len(model["tensors_changed"]), "tensor", "changed"),
    ]
    tiles = [
        (kind * bool(count), f"{count:,}", f"{noun}{'s' * (count != 1)} {verb}")
        for kind, count, noun, verb in counts
    ]
    growth = after["parameters"] - before["parameters"]
    trend = f"{abs(growth):,} {'more' if growth > 0 else 'fewer'}" if growth else "as before"
    tiles.append(("", f"{after['parameters']:,}", f"parameters, {trend}"))
    sections = {
        "Changes": join(
            changes.change_tables(model, weights) or tag("p", "The models are the same."),
            fold(
                f"{counted(sum(map(len, rest.values())), 'change')} outside the model: "
                "a checkpoint's run, examples or scales",
                changes.change_tables(rest, weights),
            ),
        ),
        "Training": charts(history(new), history(old)),
        "Graph": _graph(new, root, after, weights, given, changes.marks(model)),
        "Files": definitions([("old", old.name), ("new", new.name)]),
    }
    names = [os.path.basename(document.name) for document in (old, new)]
    names = names if names[0] != names[1] else [old.name, new.name]
    return _page(" \N{RIGHTWARDS ARROW} ".join(names), "Comparison", tiles, sections)


def _model_tensors(document: Document, report: dict[str, Any]) -> dict[str, None]:
    records = [document.layers[layer["id"]] for layer in report["layers"]]
    used = set(tagged([document.content["model"], records], *TENSOR_TAGS))
    return {name: None for name in document.tensors if name in used}


def _graph(
    document: Document,
    root: Node | None,
    report: dict[str, Any],
    weights: Weights,
    given: Sequence[GivenShape],
    marks: dict[tuple[str, str], str],
) -> Markup:
    if root is None:
        return join()
    shapes = trace_shapes(document, [layer["id"] for layer in report["layers"]], given)
    parameters = {name for layer in report["layers"] for name in layer["parameters"]}
    drawing = Drawing(root, shapes, weights, parameters, marks)
    return join(
        _note(f"Data flows downwards. Click a row to unfold it. {shapes.note}"), drawing.markup()
    )


def _metadata(report: dict[str, Any]) -> Markup:
    def shown(value: Any) -> Markup:
        text = value[:_LONGEST_METADATA] if type(value) is str else brief(value, _LONGEST_METADATA)
        lines = join(tag("div", line) for line in text.split("\n"))
        return lines if len(text) <= _LONGEST_LINE else fold(f"{text[:100]}...", lines)

    metadata = report["metadata"] if type(report["metadata"]) is dict else {"": report["metadata"]}
    listed = definitions((key, shown(value)) for key, value in metadata.items())
    return listed and join(tag("h3", "Metadata"), listed)


def _note(text: str) -> Markup:
    return tag("p.note", text) if text else join()


def _page(title: str, kind: str, tiles: list[_Tile], sections: dict[str, Markup]) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    digest = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'sha256-{digest}'; base-uri 'none'; form-action 'none'"
    sections = {heading: content for heading, content in sections.items() if content}
    body = tag(
        "body",
        tag(
            "header",
            tag("div", tag("p.note", kind), tag("h1", title)),
            tag("nav", (tag("a", heading, href=f"#{heading.lower()}") for heading in sections)),
        ),
        tag("div.tiles", (tag(f"p.{c}", tag("b", figure), text) for c, figure, text in tiles)),
        tag("main", (tag("section", tag("h2", h), c, id=h.lower()) for h, c in sections.items())),
        tag("footer.note", f"Written by mindlayers {__version__}"),
    )
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"{tag('title', title)}<style>{style}</style></head>\n{body}</html>\n"
    )

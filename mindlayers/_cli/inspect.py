"""`mindlayers inspect`: what a file holds, once it is known to be whole."""

import argparse
import math
from typing import Any

from mindlayers._cli._output import brief, byte_size, say, say_json, say_table
from mindlayers._cli.summaries import columns_of, summarized
from mindlayers._errors import SettingError
from mindlayers.serialization.outline import count_non_finite, outline
from mindlayers.serialization.reader import open_document
from mindlayers.serialization.values import tagged

EXAMPLE = "mindlayers inspect model.json --html report.html"

_CHECKSUMS = {
    "present": "they match",
    "skimmed": "present; in a file this large, only `mindlayers verify` checks the weights",
    "none": "none; `mindlayers seal` adds them",
    "stale": "they do not match: it was edited or damaged; after an edit, run `mindlayers seal`",
}
_DEEPEST_INDENT = 20
_MOST_BYTES_CHECKED = 256 << 20  # more would keep the user waiting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--tensors", action="store_true", help="list every tensor")
    parser.add_argument(
        "--nan", action="store_true", help="read the weights, and count NaNs and infinities"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    add_page_arguments(parser)


def add_page_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--html", metavar="PAGE", help="also write a self-contained web page")
    parser.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="SIZES",
        help="an input's shape for the page, such as batch,3,224,224; once for each input",
    )


def given_shapes(arguments: argparse.Namespace) -> list[tuple[int | str, ...]]:
    if arguments.shape and arguments.html is None:
        raise SettingError("--shape only affects the web page; add --html, or leave --shape out")
    return list(map(_shape, arguments.shape))


def _shape(text: str) -> tuple[int | str, ...]:
    words = [word.strip() for word in text.strip("()[] ").rstrip(",").split(",")]
    if not all(word.isidentifier() or (word.isdecimal() and len(word) < 19) for word in words):
        raise SettingError(
            f"--shape: expected sizes or names, such as batch,3,224,224, found {text!r}"
        )
    return tuple(int(word) if word.isdecimal() else word for word in words)


def run(arguments: argparse.Namespace) -> int:
    shapes, paged = given_shapes(arguments), arguments.html is not None
    with open_document(arguments.file, verify=False) as document:
        size = sum(record.stored_bytes for record in document.tensors.values())
        skim = size > _MOST_BYTES_CHECKED and not (arguments.nan or paged)
        edited = document.check_whole(skim)
        report = {"file": arguments.file, **outline(document, edited), "skimmed": skim}
        if arguments.nan:
            for tensor in report["tensors"]:
                tensor.update(count_non_finite(document, tensor["name"]))
        if paged:
            from mindlayers._cli.report import page

            page.check_destination(arguments.html, document)
            page.write_page(arguments.html, page.inspect_page(document, _facts(report), shapes))
    if arguments.json:
        say_json(report)
        return int(edited)
    if report["layers"]:
        _say_layers(report)
    if arguments.tensors or not report["layers"]:
        _say_tensors(report["tensors"])
    _say_totals(report)
    if arguments.nan:
        faulty = [tensor for tensor in report["tensors"] if tensor["nan"] or tensor["inf"]]
        say()
        for tensor in faulty:
            say(f"{tensor['name']}: {tensor['nan']:,} NaN, {tensor['inf']:,} infinite")
        if not faulty:
            say("No value is NaN or infinite.")
    if paged:
        say(f"Wrote {arguments.html}")
    return int(edited)


def _stored_as(tensor: dict[str, Any]) -> str:
    return str(tensor["dtype"]) + (f" as {tensor['quantized']}" if "quantized" in tensor else "")


def _say_layers(report: dict[str, Any]) -> None:
    tensors = {tensor["name"]: tensor for tensor in report["tensors"]}
    rows = [("Layer", "Type", "Parameters", "Compute", "Storage", "Settings")]
    for layer in report["layers"]:
        own = [tensors[name] for name in layer["parameters"] if name in tensors]
        notes = [note for note in ("shared", "portable") if layer[note]]
        if own and all(tensor.get("frozen") for tensor in own):
            notes.append("frozen")
        settings = (
            f"{key}={brief(value, 30 if value is layer['settings'][key] else 80)}"
            for key, value in summarized(layer["type"], layer["settings"]).items()
            if key not in ("name", "precision", "program")
            and value not in (None, {}, [])
            and not tagged([value], "$layer", "$parameter")
        )
        rows.append(
            (
                "  " * min(layer["depth"], _DEEPEST_INDENT) + layer["id"],
                layer["type"] + (f" ({', '.join(notes)})" if notes else ""),
                f"{sum(math.prod(tensor['shape']) for tensor in own):,}" if own else "",
                str(layer["settings"].get("precision") or ""),
                ", ".join(dict.fromkeys(map(_stored_as, own))),
                " ".join(settings),
            )
        )
    say_table(rows, right_aligned=[2])
    say()
    for layer in report["layers"]:
        if columns := columns_of(layer["type"], layer["settings"]):
            say_table([(f"Column of {layer['id']}", "Kind", "Fitted"), *columns])
            say()


def _say_tensors(tensors: list[dict[str, Any]]) -> None:
    rows = [
        (t["name"], str(tuple(t["shape"])), _stored_as(t), byte_size(t["bytes"])) for t in tensors
    ]
    say_table([("Tensor", "Shape", "Type", "Size"), *rows], right_aligned=[3])
    say()


def _facts(report: dict[str, Any]) -> list[tuple[str, str]]:
    encoding = f"in {report['sidecar']}" if report["sidecar"] else f"as {report['weights']}"
    checksums = report["checksums"]
    rows = [
        ("parameters", f"{report['parameters']:,}, of which {report['trainable']:,} trainable"),
        (
            "tensors",
            f"{len(report['tensors']):,}, {byte_size(report['bytes'])}, {encoding}"
            + (", gzipped" if report["compressed"] else ""),
        ),
        (
            "checksums",
            _CHECKSUMS["skimmed" if checksums == "present" and report["skimmed"] else checksums],
        ),
    ]
    if extras := ["examples"] * report["examples"] + report["extras"]:
        rows.append(("also holds", ", ".join(extras)))
    return rows


def _say_totals(report: dict[str, Any]) -> None:
    rows = _facts(report)
    metadata = (
        report["metadata"] if isinstance(report["metadata"], dict) else {"": report["metadata"]}
    )
    rows += [("metadata", f"{key}: {brief(value, 100)}") for key, value in metadata.items()]
    say_table(rows)

"""`mindlayers diff`: layers added or removed, settings changed, and how far each tensor moved."""

import argparse
import os
import re
from contextlib import ExitStack, suppress
from typing import Any

from mindlayers._cli._output import brief, say, say_json, say_table
from mindlayers._cli.inspect import add_page_arguments, given_shapes
from mindlayers._cli.report.curves import history
from mindlayers._cli.summaries import summarized_change
from mindlayers._errors import FormatError, IntegrityError, SettingError
from mindlayers.serialization.differences import ABSENT, Change, differences
from mindlayers.serialization.errors import AFTER_AN_EDIT, MissingFileError
from mindlayers.serialization.reader import Document, open_document
from mindlayers.training._history import unpacked_json

EXAMPLE = "mindlayers diff before.json after.json"

_MOST_SETTINGS = 100
# These grow with a run or a model, and would bury what a reviewer is looking for.
_BULK_SETTINGS = re.compile(r"extras\.training\.\w+\.state\.(history|totals|tensors)\b")
_BULK_TENSORS = re.compile(r"training\.(optimizer|trainer)\.state\.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", nargs="+", metavar="FILE", help="the old file, then the new")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--git", action="store_true", help="take the arguments that git gives a diff driver"
    )
    add_page_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    files = arguments.files
    if arguments.git:
        if arguments.html is not None:
            raise SettingError("expected --git or --html, found both; git runs once for each file")
        return _run_for_git(files, arguments)
    if len(files) != 2:
        raise SettingError(f"expected two files to compare, found {len(files)}")
    return _compare(files[0], files[1], arguments)


def _run_for_git(words: list[str], arguments: argparse.Namespace) -> int:
    """Always succeeds, since git gives up on the whole diff when a driver fails."""
    if len(words) == 1:
        say(f"{words[0]} is unmerged")
        return 0
    if len(words) < 7:
        raise SettingError(f"expected git's seven arguments with --git, found {len(words)}")
    say(f"mindlayers diff {words[0]}")
    old, new = (None if path in ("/dev/null", os.devnull) else path for path in words[1:5:3])
    try:
        _compare(old, new, arguments)
    except FormatError as error:
        say(f"cannot be compared: {error}")
    return 0


def _compare(old: str | None, new: str | None, arguments: argparse.Namespace) -> int:
    shapes = given_shapes(arguments)
    with ExitStack() as stack:
        # An edit that has not been sealed yet is a difference like any other.
        before, after = [
            None if path is None else stack.enter_context(open_document(path, verify=False))
            for path in (old, new)
        ]
        edited = [d.name for d in (before, after) if d and _check_whole(d, arguments.git)]
        for document in filter(None, (before, after)):
            _unpack_history(document)
        report = differences(before, after)
        same = not any(report.values())
        if same and edited:
            raise IntegrityError(f"{edited[0]}: it does not match its checksums. {AFTER_AN_EDIT}")
        settings = [summarized_change(change, after) for change in report["settings_changed"]]
        readable = report | {"settings_changed": settings}
        scores = _last_scores(before), _last_scores(after)
        if arguments.html is not None and before and after:
            from mindlayers._cli.report import page

            page.check_destination(arguments.html, before, after)
            page.write_page(arguments.html, page.diff_page(before, after, readable, shapes))
    if arguments.json:
        say_json({"same": same, **report, "stale_checksums": edited})
    elif same:
        say("The models are the same.")
    else:
        shown = {
            kind: [c for c in changes if not _is_bulk(c)] for kind, changes in readable.items()
        }
        _say_report(shown)
        _say_run(*scores, left_out=sum(len(report[kind]) - len(shown[kind]) for kind in report))
        for name in edited:
            say(f"! {name} does not match its checksums: it was edited or damaged")
    if arguments.html is not None and not arguments.json:
        say(f"Wrote {arguments.html}")
    return 0 if same else 1


def _check_whole(document: Document, for_git: bool) -> bool:
    """Gives whether it has been edited. Git hands over an old JSON file without its sidecar."""
    try:
        return document.check_whole()
    except MissingFileError:
        if not for_git:
            raise
        return document.edited


def _unpack_history(document: Document) -> None:
    """Give each epoch its own entry, so that histories are compared epoch by epoch."""
    match document.content.get("extras"):
        case {"training": {"trainer": {"state": {"history": list(entries)}}}}:
            with suppress(FormatError):  # A damaged history is compared as it stands.
                entries[:] = unpacked_json(entries)


def _is_bulk(change: Change) -> bool:
    if "setting" in change:
        return bool(_BULK_SETTINGS.match(change["setting"]))
    return bool(_BULK_TENSORS.match(change.get("name", "")))


def _last_scores(document: Document | None) -> dict[str, str]:
    scores = history(document) if document else {}
    return {name: f"{points[-1][1]:.4g}" for name, points in scores.items()}


def _say_run(old: dict[str, str], new: dict[str, str], left_out: int) -> None:
    for name in old | new:
        if old.get(name) != new.get(name):
            say(f"~ last epoch: {name}: {old.get(name, ABSENT)} -> {new.get(name, ABSENT)}")
    if left_out:
        say(f"~ and {left_out:,} more in the run's history and state; --json lists them all")


def _say_report(report: dict[str, list[Change]]) -> None:
    for sign, verb in (("-", "removed"), ("+", "added")):
        for layer in report[f"layers_{verb}"]:
            say(f"{sign} layer {layer['id']} ({layer['type']}) {verb}")
        for tensor in report[f"tensors_{verb}"]:
            say(f"{sign} tensor {tensor['name']} {tuple(tensor['shape'])} {verb}")
    for change in report["settings_changed"][:_MOST_SETTINGS]:
        say(f"~ {change['layer']}: {change['setting']}: {_transition(change)}")
    if (more := len(report["settings_changed"]) - _MOST_SETTINGS) > 0:
        say(f"~ and {more:,} more settings; --json lists them all")
    for tensor in report["tensors_changed"]:
        for key, change in tensor.items():
            if isinstance(change, dict):
                say(f"~ tensor {tensor['name']}: {key}: {_transition(change)}")
    moved = [
        (
            tensor["name"],
            f"{tensor['values_changed']:,} of {tensor['values']:,}",
            _figure(tensor["max_change"], "not finite"),
            _figure(tensor["relative_change"], "-"),
        )
        for tensor in report["tensors_changed"]
        if "values_changed" in tensor
    ]
    if moved:
        headings = "Tensor", "Values changed", "Largest change", "Relative change"
        say_table([headings, *moved], right_aligned=[1, 2, 3])


def _transition(change: Change) -> str:
    values = change["old"], change["new"]
    return " -> ".join(ABSENT if value == ABSENT else brief(value) for value in values)


def _figure(value: Any, otherwise: str) -> str:
    return otherwise if value is None else f"{value:.3g}"

"""`mindlayers verify`: checks every checksum and record, and replays the stored examples."""

import argparse
import math
import os
from typing import Any

from mindlayers._backends import current_device, host_only
from mindlayers._cli._output import say, say_json
from mindlayers._cli.user_code import ADVICE
from mindlayers._errors import FormatError, InputError, MissingTypesError, SettingError, TraceError
from mindlayers._layer.layer import Layer
from mindlayers._persistence.decoder import build
from mindlayers._persistence.examples import replay, stored_examples
from mindlayers._persistence.loading import build_model
from mindlayers.serialization.backups import remove_old_sidecars
from mindlayers.serialization.errors import FileError, ForeignFileError
from mindlayers.serialization.reader import Document, open_document

EXAMPLE = "mindlayers verify model.json"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--clean",
        action="store_true",
        help="if the file is undamaged, delete its old sidecars, unless a nearby file uses them",
    )


def run(arguments: argparse.Namespace) -> int:
    report: dict[str, Any] = {"file": arguments.file, "ok": True, "problem": None, "notes": []}
    try:
        with open_document(arguments.file) as document:
            _check(document, report)
    except MissingTypesError as error:
        problem = f"{error}. The model was not built or run: {ADVICE}"
        report.update(ok=False, problem=problem)
    except FormatError as error:
        # A missing sidecar is damage, and has no errno.
        unreadable = isinstance(error, FileError) and error.errno is not None
        if unreadable or isinstance(error, ForeignFileError):
            raise
        report.update(ok=False, problem=str(error), notes=[])
    if arguments.clean and report["ok"]:
        removed = remove_old_sidecars(os.path.realpath(arguments.file))
        report["notes"] += [f"deleted {name}" for name in removed] or ["no sidecar was deleted"]
    if arguments.json:
        say_json(report)
    else:
        say(f"{arguments.file}: OK" if report["ok"] else f"FAILED {report['problem']}")
        for note in report["notes"]:
            say(f"  {note}")
    return 0 if report["ok"] else 1


def _check(document: Document, report: dict[str, Any]) -> None:
    for name in document.tensors:
        document.read_stored(name)
    report["sealed"], report["examples"] = document.sealed, None
    report["notes"].append(
        f"the settings and {len(document.tensors):,} tensor(s) match their checksums"
        if document.sealed
        else "it has no checksums, so damage would not show; `mindlayers seal` adds them"
    )
    with host_only():  # only examples need the device, and their weights follow them there
        built = build_model(document, examples=document.content.get("examples"))
    if "extras" in document.content:
        try:
            with host_only():
                build(document, {"extras": document.content["extras"]})
        except MissingTypesError as error:  # a run may have a loss of the user's own
            report["notes"].append(f"its training state was not built: {error}. Here, {ADVICE}")
    if built["examples"] is None or not isinstance(built["model"], Layer) or document.edited:
        report["notes"].append("it has no examples to replay")
        return
    try:
        gap, mismatch = replay(built["model"], stored_examples(built["examples"]))
    # NumPy itself refuses the sizes that an absurd setting leads to.
    except (InputError, SettingError, TraceError, ValueError, OverflowError) as error:
        gap, mismatch = math.inf, str(error)
    device = current_device().name
    report["examples"] = {"device": device, "max_difference": gap if math.isfinite(gap) else None}
    if mismatch:
        raise FormatError(f"its examples do not replay on {device}: {mismatch}")
    agreement = f"to within {gap:.3g}" if gap else "exactly"
    report["notes"].append(f"its examples replay {agreement} on {device}")

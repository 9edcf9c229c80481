"""`mindlayers demo`: train on digits, save as JSON, load in a new process, and compare."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import mindlayers as ml
from mindlayers._cli._output import say, say_json
from mindlayers._cli._paths import check_output, is_own_output, mark_output
from mindlayers.models import _digits

EXAMPLE = "mindlayers demo --output digits.json"

_LOAD_AND_PREDICT = (
    "import sys; model, images, scores, *sys.path[:] = sys.argv[1:]; import mindlayers, numpy; "
    "numpy.save(scores, mindlayers.load(model).predict(numpy.load(images)))"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="keep the trained model in this file"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    if arguments.output is not None and not is_own_output(arguments.output, "demo"):
        check_output(arguments.output)
    device = ml.current_device()
    (images, labels), (held_out, answers) = _digits.data()
    if not arguments.json:
        print(f"Device: {device.name} ({device.reason})", flush=True)
        print(f"Training on {len(images):,} handwritten digits", flush=True)
    model = _digits.train(images, labels, progress=not arguments.json)
    scores = model.predict(held_out)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(arguments.output or Path(folder, "digits.json"))
        model.save(path)
        mark_output(str(path), "demo")  # so that the demo may be run again
        size = path.stat().st_size
        identical = np.array_equal(scores, _predict_elsewhere(path, held_out, Path(folder)))
    right = int((scores.argmax(axis=1) == answers).sum())
    if arguments.json:
        report = {"device": device.name, "reason": device.reason, "accuracy": right / len(answers)}
        say_json({**report, "file_bytes": size, "identical": identical})
    else:
        say(f"Held-out accuracy: {right / len(answers):.1%} ({right} of {len(answers)})")
        place = f"in {path}" if arguments.output else "(keep it with --output FILE)"
        say(f"Saved as {size:,} bytes of JSON {place}")
        say(f"Loaded in a new process: predictions {'are identical' if identical else 'DIFFER'}")
    return 0 if identical else 1


def _predict_elsewhere(model: Path, images: NDArray[Any], folder: Path) -> NDArray[Any]:
    inputs, outputs = folder / "images.npy", folder / "scores.npy"
    np.save(inputs, images)
    command = [
        sys.executable,
        "-c",
        _LOAD_AND_PREDICT,
        *map(str, (model, inputs, outputs)),
        *sys.path,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise ml.MindLayersError(f"the new process could not run the model:\n{done.stderr}")
    scores: NDArray[Any] = np.load(outputs)
    return scores

"""`mindlayers demo`: train on digits, save as JSON, load in a new process, and compare."""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import mindlayers as ml
from mindlayers._cli._output import say, say_json
from mindlayers._cli._paths import check_output
from mindlayers.models import _digits
from mindlayers.serialization.checksums import Hasher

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
    if arguments.output is not None and not _is_earlier_demo(arguments.output):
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
        model.metadata["demo"] = _fingerprint(model)  # so that the demo may be run again
        model.save(path)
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


def _fingerprint(model: ml.Layer) -> str:
    return Hasher(model.to_json().encode()).hexdigest()


def _is_earlier_demo(path: str) -> bool:
    """Whether the file holds a model that the demo saved, and that nobody has changed since."""
    with suppress(ml.MindLayersError):
        if os.path.isfile(path):
            model = ml.load(path)
            return bool(model.metadata.pop("demo", None) == _fingerprint(model))
    return False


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

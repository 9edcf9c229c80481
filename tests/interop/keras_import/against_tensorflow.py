"""Compare the importer with Keras 2 and with Keras 3 on TensorFlow, `keras.applications` included.

    python -m tests.interop.keras_import.against_tensorflow [--keep] [MODEL...]

It installs TensorFlow into an environment of its own, which later runs use again. `--keep` also
rewrites `keras2.zip`, the few small files of Keras 2 that the ordinary tests read.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

import numpy as np

import mindlayers as ml
from tests.interop.keras_import.comparing import compare
from tests.interop.keras_import.models import MODELS
from tests.interop.keras_import.recording import APPLICATIONS, suffixes

ROOT = Path(__file__).parents[3]
KEPT_FILES = Path(__file__).with_name("keras2.zip")
KEPT = "classifier", "nested_and_shared", "masks", "masked_attention", "operations", "noise"
PACKAGES = {2: "tf_keras", 3: "keras"}


def python_with_tensorflow(folder):
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        venv.create(folder, with_pip=True)
    install = ["-m", "pip", "install", "--quiet", "--no-compile", "tensorflow-cpu", "tf-keras"]
    subprocess.run([python, *install], check=True)
    return python


def check(folder, name, release):
    """Print the largest errors, and say whether they are small enough."""
    record, is_fine = dict(np.load(folder / f"{name}.npz")), True
    for suffix in suffixes(name, release):
        try:
            errors = compare(ml.interop.from_keras(folder / f"{name}{suffix}"), record)
            outcome = ", ".join(f"{key} {error:.0e}" for key, error in errors.items())
        except (AssertionError, ml.MindLayersError) as error:
            outcome, is_fine = f"FAILED: {error}", False
        print(f"Keras {release}, {name}{suffix}: {outcome}", flush=True)
    return is_fine


def main():
    small = [name for name, make in MODELS.items() if not make.needs_torch]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*small, *APPLICATIONS])
    parser.add_argument("--environment", type=Path, default=ROOT / ".venv-tensorflow")
    parser.add_argument("--keep", action="store_true")
    arguments = parser.parse_args()
    names = arguments.models
    python, results = python_with_tensorflow(arguments.environment), []
    quiet = {**os.environ, "KERAS_BACKEND": "tensorflow", "TF_CPP_MIN_LOG_LEVEL": "3"}
    for release, package in PACKAGES.items():
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            command = [python, "-m", "tests.interop.keras_import.recording", package, folder]
            subprocess.run([*command, *names], check=True, cwd=ROOT, env=quiet)
            results += [check(folder, name, release) for name in names]
            if arguments.keep and release == 2:
                with zipfile.ZipFile(KEPT_FILES, "w", zipfile.ZIP_LZMA) as kept:
                    for name in (f"{n}{s}" for n in KEPT for s in (".keras", ".h5", ".npz")):
                        kept.write(folder / name, name)
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())

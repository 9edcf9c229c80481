"""Run the core tests in a new environment with the oldest versions that setup.cfg allows.

python scripts/check_oldest.py [pytest options]
"""

import configparser
import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
EXTRAS = ["images", "sklearn", "tables", "text"]
TOOLS = ["jsonschema", "openpyxl", "pandas<3", "polars", "pytest"]
# These need no PyTorch. The golden files run every layer and op against its recorded outputs.
TESTS = [
    "cli",
    "module/test_declaring.py",
    "layer/test_graph.py",
    "module/test_narrowing.py",
    "module/test_refcount.py",
    "module/test_unsaved_state.py",
    "persistence/test_integrity.py",
    "persistence/test_portable.py",
    "persistence/test_properties.py",
    "persistence/test_specification.py",
    "persistence/test_untrusted.py",
    "golden",
    "compile/test_custom_forward.py",
    "serialization",
    "test_scenarios.py",
    "training/test_bad_runs.py",
    "training/test_resume.py",
    "ops/vision/test_threads.py",
]


def oldest_requirements() -> list[str]:
    """The default install and the extras that need no PyTorch, each at its lower bound."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg", "utf-8")
    extras = setup["options.extras_require"]
    lists = [setup["options"]["install_requires"], *(extras[name] for name in EXTRAS)]
    pins = []
    for requirement in "\n".join(lists).split():
        bound = re.match(r"([\w.-]+)>=([\d.]+)", requirement)
        if bound is None:
            sys.exit(f"setup.cfg: expected a lower bound, found {requirement!r}")
        pins.append(f"{bound[1]}=={bound[2]}")
    return pins


def main() -> int:
    pins = oldest_requirements()
    print("Testing with", *pins, flush=True)
    clean = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder, with_pip=True)
        python = Path(folder, "Scripts" if os.name == "nt" else "bin", "python")
        install = [python, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
        if subprocess.call([*install, *pins, *TOOLS], env=clean):
            sys.exit("The install failed; pip's message is above.")
        tests = [f"tests/{name}" for name in TESTS] + [
            "--ignore=tests/cli/test_classes.py",
            "--ignore=tests/cli/test_raw_input.py",
            "--ignore=tests/cli/report",
        ]
        command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests, *sys.argv[1:]]
        return subprocess.call(command, cwd=ROOT, env=clean | {"PYTHONPATH": str(ROOT)})


if __name__ == "__main__":
    sys.exit(main())

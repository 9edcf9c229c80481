"""Run tests in a new environment with the oldest, or the newest, versions that setup.cfg allows.

python scripts/check_versions.py [--newest] [--groups GROUP ... | all] [pytest options]

The default group is `quick`, and `torch` downloads several gigabytes. The CUDA extras are left out,
as the ordinary tests already run on their oldest CuPy.
"""

import argparse
import configparser
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
EXTRAS = ["images", "sklearn", "tables", "text"]
TOOLS = ["jsonschema", "openpyxl", "pandas<3", "polars", "xlwt"]
# The golden files run every layer and op against its recorded outputs.
TESTS_WITHOUT_TORCH = [
    f"tests/{name}"
    for name in (
        "cli/test_frame.py",
        "cli/test_import_option.py",
        "cli/test_named_columns.py",
        "cli/test_pictures.py",
        "cli/test_predict.py",
        "cli/test_tables.py",
        "cli/test_workbooks.py",
        "compile/test_custom_forward.py",
        "core/test_custom_gradient.py",
        "golden",
        "layer/test_graph.py",
        "module/test_declaring.py",
        "module/test_narrowing.py",
        "module/test_refcount.py",
        "module/test_unsaved_state.py",
        "ops/vision/test_threads.py",
        "persistence/test_integrity.py",
        "persistence/test_portable.py",
        "persistence/test_properties.py",
        "persistence/test_specification.py",
        "persistence/test_untrusted.py",
        "serialization",
        "test_platforms.py",
        "test_scenarios.py",
        "training/test_bad_runs.py",
        "training/test_resume.py",
    )
]


class Group(NamedTuple):
    """Extras whose oldest versions can share an environment."""

    extras: list[str]
    tools: list[str]  # what the tests need besides
    tests: list[str]


GROUPS = {
    "quick": Group(
        EXTRAS,
        TOOLS,
        [
            "tests/golden/test_golden.py::test_a_golden_file_loads_and_gives_its_outputs",
            "tests/native/test_programs.py",
            "tests/test_platforms.py",
            "tests/serialization/test_fields.py",
            "tests/cli/test_workbooks.py",
            "tests/cli/test_pictures.py",
            "tests/cli/test_tables.py",
        ],
    ),
    "core": Group(EXTRAS, TOOLS, [*TESTS_WITHOUT_TORCH, "tests/generation/test_generate.py"]),
    "formats": Group(
        ["audio", "keras", "onnx"],
        ["onnxruntime"],
        [
            "tests/layer/test_sound.py",
            "tests/interop/keras_import/test_against_keras.py::test_files_of_keras_2",
            "tests/interop/keras_import/test_bad_files.py",
            "tests/interop/onnx_export/test_files.py",
            "tests/interop/onnx_import/test_bad_input.py",
            # These name their nodes in a notation that the oldest onnx cannot parse.
            "-k",
            "not (lists_every_operator or faulty_graph)",
        ],
    ),
    "mpi": Group(["mpi"], ["mpich"], ["tests/training/test_mpi.py"]),
    "torch": Group(
        ["pretrained", "sklearn", "torch"],
        ["pandas<3", "polars", "pyarrow", "scikit-image", "soundfile"],
        [
            "tests/interop/pytorch/test_from_torch.py",
            "tests/interop/pytorch/test_gradients.py",
            "tests/interop/pytorch/test_standard_modules.py",
            "tests/interop/pretrained/test_tiny_models.py",
            "tests/sklearn_estimators",
        ],
    ),
}


def requirements(*extras: str) -> list[str]:
    """What setup.cfg asks for in the default install and in these extras."""
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg", "utf-8")
    lists = [setup["options.extras_require"][name] for name in extras]
    return "\n".join([setup["options"]["install_requires"], *lists]).split()


def oldest(requirement: str) -> str:
    bound = re.match(r"([\w.-]+)>=([\d.]+)", requirement)
    if bound is None:
        sys.exit(f"setup.cfg: expected a lower bound, found {requirement!r}")
    return f"{bound[1]}=={bound[2]}"


def passes(group: Group, options: list[str], is_newest: bool) -> bool:
    allowed = sorted(set(requirements(*group.extras)))
    pins = allowed if is_newest else list(map(oldest, allowed))
    print("Testing with", *pins, flush=True)
    unwanted = "PYTHONPATH", "PYTHONDONTWRITEBYTECODE"
    clean = {key: value for key, value in os.environ.items() if key not in unwanted}
    uv = [sys.executable, "-m", "uv", "--quiet"]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
        python = Path(folder, "Scripts/python.exe" if os.name == "nt" else "bin/python")
        install = [*uv, "pip", "install", "--python", python, "--only-binary=:all:"]
        if subprocess.call([*install, *pins, *group.tools, "pytest"], env=clean):
            return False
        command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *group.tests, *options]
        path = os.pathsep.join([str(python.parent), clean.get("PATH", "")])
        variables = clean | {"PYTHONPATH": str(ROOT), "PATH": path}
        return subprocess.call(command, cwd=ROOT, env=variables) == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("--groups", nargs="+", choices=[*GROUPS, "all"], default=["quick"])
    parser.add_argument("--newest", action="store_true", help="what a new install gets today")
    arguments, options = parser.parse_known_args()
    names = list(GROUPS) if "all" in arguments.groups else arguments.groups
    if failed := [name for name in names if not passes(GROUPS[name], options, arguments.newest)]:
        sys.exit(f"These groups failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()

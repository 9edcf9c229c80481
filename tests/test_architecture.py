"""The shape of the package: one-way imports, what is installed, and what a start-up loads."""

import ast
import configparser
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# A part may import from earlier rows only.
LEVELS = [
    {"_errors"},
    {"_dtypes", "_tree"},
    {"_context"},
    {"_host"},
    {"compat", "serialization"},
    {"_backends"},
    {"_core", "_ir", "_module", "_layer", "init"},
    {"ops"},
    {"layers"},
    {"_persistence", "_compile"},
    {"training", "interop", "testing"},
    {"models"},
    {"_cli"},
    {"__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LEVELS) for part in parts}
# `Layer.save`, `Layer.predict` and their like look their target up when they are called.
CALLS_UPWARDS = {("_core", "_persistence"), ("_layer", "_persistence"), ("_layer", "_compile")}


def sources():
    """Each installed module's path inside the package, and its file."""
    for top in "mindlayers", "compat", "serialization", "models":
        for folder, _, names in os.walk(ROOT / top):
            inside = Path(folder).relative_to(ROOT / top if top == "mindlayers" else ROOT)
            if "recipes" not in inside.parts:
                yield from ((inside / n, Path(folder, n)) for n in names if n.endswith(".py"))


def imports(file):
    """Each imported name, and whether it is imported as the module loads."""
    tree = ast.parse(file.read_text("utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name, node in tree.body) for alias in node.names)


def test_imports_point_one_way():
    wrong = []
    for inside, file in sources():
        part = inside.parts[0].removesuffix(".py")
        for name, at_load in imports(file):
            package, target = [*name.split("."), None][:2]
            if package != "mindlayers" or target not in LEVEL or part in ("__init__", target):
                continue
            beside = {part, target} <= LEVELS[6]
            allowed = beside or (not at_load and (part, target) in CALLS_UPWARDS)
            if LEVEL[target] >= LEVEL[part] and not allowed:
                wrong.append(f"{inside} imports {name}")
    assert not wrong


def test_only_the_cuda_back_end_imports_cupy():
    importers = {i for i, file in sources() for name, _ in imports(file) if name.startswith("cupy")}
    assert importers and {inside.parts[0] for inside in importers} == {"_backends"}


def test_setup_lists_every_package():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    in_tree = {".".join(("mindlayers", *inside.parent.parts)) for inside, _ in sources()}
    assert set(config["options"]["packages"].split()) == in_tree


def test_loading_and_predicting_import_nothing_heavy():
    script = (
        "import sys, mindlayers as ml\n"
        "ml.from_json(sys.argv[1]).predict([1.0, 2.0])\n"
        "heavy = 'cupy torch onnx tqdm sklearn cloudpickle numpy.random mindlayers.training'\n"
        "print([name for name in heavy.split() if name in sys.modules])"
    )
    import mindlayers as ml

    command = [sys.executable, "-c", script, ml.layers.Linear(2, 2).to_json()]
    environment = {**os.environ, "MINDLAYERS_DEVICE": "cpu"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.stdout == "[]\n", done.stderr

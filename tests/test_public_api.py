"""Public names and signatures are promises. `public_api.txt` lists them, and only ever grows.

After adding to the interface, run `python -m tests.test_public_api`.
"""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import mindlayers as ml
from mindlayers._cli.main import COMMANDS, _parser
from scripts import reference

PINNED = Path(__file__).with_name("public_api.txt")
SPECIAL = {"__call__", "__enter__", "__getitem__", "__iter__", "__len__", "__array__", "__dlpack__"}


def describe(path, item):
    if inspect.ismodule(item):
        for name in item.__all__:
            yield from describe(f"{path}.{name}", getattr(item, name))
    elif inspect.isclass(item) and issubclass(item, BaseException):
        yield f"{path} < {', '.join(base.__name__ for base in item.__bases__)}"
    elif inspect.isclass(item):
        yield path + reference.call_of(item)
        # What a layer or a tensor inherits is listed once, under Layer or Tensor.
        base = next((b for b in (ml.Layer, ml.Tensor) if b in item.__mro__[1:]), object)
        for name in dir(item):
            public = not name.startswith("_") or name in SPECIAL
            own = name == "forward" or not hasattr(base, name)
            if public and own and name not in getattr(item, "_fields", ()):
                yield from describe(f"{path}.{name}", getattr(item, name))
    else:
        yield path + (reference.call_of(item) if inspect.isroutine(item) else "")


def options_of(command):
    commands = next(action for action in _parser(command)._actions if action.choices)
    for action in commands.choices[command]._actions:
        spelling = " ".join(action.option_strings) or action.metavar or action.dest
        yield f"$ mindlayers {command} {spelling}"


def interface():
    return sorted({*describe("ml", ml), *(line for c in COMMANDS for line in options_of(c))})


def test_the_public_interface_is_as_pinned():
    pinned, found = set(PINNED.read_text("utf-8").splitlines()), set(interface())
    assert not pinned - found, "a promise was changed or removed"
    assert not found - pinned, "new public names: pin them if they are meant"


def test_a_package_shows_only_its_public_names():
    for package, name in (ml, "load"), (ml.layers, "Linear"), (ml.ops, "sum"), (ml.init, "ones"):
        imported = {}
        exec(f"from {package.__name__} import *", imported)
        assert dir(package) == sorted(imported.keys() - {"__builtins__"})
        assert name in imported and not any(found.startswith("_") for found in dir(package))


def test_the_reference_is_current():
    assert reference.PAGE.read_text("utf-8") == reference.page(), "run python -m scripts.reference"


def test_a_users_script_passes_mypy_and_a_wrong_one_does_not(tmp_path):
    (tmp_path / "script.py").write_text(
        """
import numpy as np
import mindlayers as ml
from mindlayers import layers as L, ops

class Swish(ml.Layer, type="acme.Swish"):
    size: int
    beta: ml.Parameter = ml.param(lambda layer: (layer.size,), init=1.0)
    def forward(self, x: ml.Tensor) -> ml.Tensor:
        return x * ops.sigmoid(self.beta * x)

model = ml.Sequential([L.Linear(4, 3, precision="float16"), Swish(3, name="act")])
with ml.Tape(training=True) as tape:
    loss = ops.cross_entropy(model(np.ones((2, 4))), np.array([0, 1]))
ml.training.Adam(lr=1e-3).step(tape.gradients(loss, model.parameters()))
ml.load("model.json").predict(np.ones(4))
convolutions = [L.Conv1d(1, 1, 1, weight=np.ones((1, 1, 1)), bias=[0.0])]
ml.Sequential(convolutions)
convolutions[0].weight.numpy()
L.CrossEntropyLoss(weight=[1.0, 2.0])
convolutions[0].weight.grad  # type: ignore[union-attr]
ops.op  # type: ignore[attr-defined]
L.Linear("4", 3)  # type: ignore[arg-type]
Swish()  # type: ignore[call-arg]
Swish(3).size = 4  # type: ignore[misc]
"""
    )
    root = Path(__file__).parents[1]
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", tmp_path / "script.py"]
    environment = {**os.environ, "MYPY_CACHE_DIR": str(root / ".cache" / "mypy")}
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, (
        done.stdout
    )  # strict mode also reports an ignore that is not needed


if __name__ == "__main__":
    PINNED.write_text("\n".join([*interface(), ""]), "utf-8")

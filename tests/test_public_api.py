"""Public names and signatures are promises. `public_api.txt` lists them, and only ever grows.

After adding to the interface, run `python -m tests.test_public_api`.
"""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, get_overloads

import numpy as np
import pytest

import mindlayers as ml
from mindlayers._cli.main import COMMANDS, _parser
from scripts import reference

PINNED = Path(__file__).with_name("public_api.txt")
SPECIAL = {"__call__", "__enter__", "__getitem__", "__iter__", "__len__", "__array__", "__dlpack__"}


def public_items(path, item):
    """Each public object at or under `item`, with its dotted name."""
    if inspect.ismodule(item):
        for name in item.__all__:
            yield from public_items(f"{path}.{name}", getattr(item, name))
        return
    yield path, item
    if inspect.isclass(item) and not issubclass(item, BaseException):
        # What a layer or a tensor inherits is listed once, under Layer or Tensor.
        base = next((b for b in (ml.Layer, ml.Tensor) if b in item.__mro__[1:]), object)
        for name in dir(item):
            public = not name.startswith("_") or name in SPECIAL
            own = name == "forward" or not hasattr(base, name)
            if public and own and hasattr(item, name) and name not in getattr(item, "_fields", ()):
                yield from public_items(f"{path}.{name}", getattr(item, name))


def describe(path, item):
    if inspect.isclass(item) and issubclass(item, BaseException):
        return f"{path} < {', '.join(base.__name__ for base in item.__bases__)}"
    has_signature = inspect.isclass(item) or inspect.isroutine(item)
    return path + (reference.call_of(item) if has_signature else "")


def options_of(command):
    commands = next(action for action in _parser(command)._actions if action.choices)
    for action in commands.choices[command]._actions:
        spelling = " ".join(action.option_strings) or action.metavar or action.dest
        yield f"$ mindlayers {command} {spelling}"


def interface():
    names = (describe(path, item) for path, item in public_items("ml", ml))
    return sorted({*names, *(line for c in COMMANDS for line in options_of(c))})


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


# Public callables that may return `Any`, each with the reason.
UNTYPED_RESULTS = {
    "ml.Tensor.item": "a bool, int, float or complex, by the dtype",
    "ml.Tensor.tolist": "lists as deep as the tensor has axes",
    "ml.Tensor.__dlpack__": "a capsule, for which Python 3.11 has no type",
    "ml.param": "it stands as the default of a field of any type",
    "ml.child": "it stands as the default of a field of any type",
}
# Those that may take any arguments at all, because they pass them on to a layer's `forward`.
OPEN_ARGUMENTS = {
    *(f"ml.Layer.{name}" for name in ("classify", "forward", "predict", "summary")),
    "ml.Graph.forward",
    "ml.Sequential.forward",
}


def public_signatures():
    for path, item in public_items("ml", ml):
        function = item.fget if isinstance(item, property) else item
        if inspect.isroutine(function) and str(function.__module__).startswith("mindlayers"):
            for form in get_overloads(function) or [function]:
                yield path, inspect.signature(form)


def test_no_public_callable_returns_any():
    untyped = {
        path
        for path, signature in public_signatures()
        if signature.return_annotation in (Any, "Any", signature.empty)
    }
    assert untyped == UNTYPED_RESULTS.keys()


def test_no_public_callable_hides_its_arguments():
    def is_open(signature):
        kinds = [p.kind for p in signature.parameters.values() if p.name != "self"]
        return kinds == [inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD]

    assert {path for path, found in public_signatures() if is_open(found)} == OPEN_ARGUMENTS


TENSOR_METHODS = [
    name
    for name in ml.ops.__all__
    if inspect.isfunction(getattr(ml.Tensor, name, None)) and name not in ("reshape", "transpose")
]


@pytest.mark.parametrize("name", TENSOR_METHODS)
def test_a_tensor_method_hands_each_of_its_arguments_to_the_op(name, monkeypatch):
    method, op = getattr(ml.Tensor, name), inspect.signature(getattr(ml.ops, name))
    first, *others = op.parameters.values()
    own = inspect.signature(method).parameters
    for parameter in others:
        assert (own[parameter.name].kind, own[parameter.name].default) == (
            parameter.kind,
            parameter.default,
        )
    monkeypatch.setattr(ml.ops, name, lambda *args, **kwargs: op.bind(*args, **kwargs).arguments)
    given = {parameter.name: object() for parameter in others}
    assert method("tensor", **given) == {first.name: "tensor", **given}


@pytest.mark.parametrize(
    "name", ["sum", "prod", "mean", "var", "std", "cumsum", "max", "argmin", "any"]
)
def test_numpys_reductions_take_a_tensor(name):
    values, function = np.arange(6.0).reshape(2, 3), getattr(np, name)
    np.testing.assert_allclose(
        function(ml.Tensor(values), axis=1).numpy(), function(values, axis=1)
    )


def test_a_reduction_refuses_a_dtype_that_it_would_ignore():
    with pytest.raises(TypeError, match="astype"):
        ml.Tensor([1, 2]).mean(dtype="float64")


USERS_SCRIPT = """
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
TYPED_RESULTS = """
from typing import Any, assert_type
import numpy as np
from numpy.typing import NDArray
import mindlayers as ml
from mindlayers import Layer, Sequential, Tensor, layers as L

class Heads(Layer):
    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return {"twice": 2 * x}

x, t = np.ones((2, 4)), Tensor([1.0])
assert_type(t.sum(0, keepdims=True).astype("float64").clip(max=1).reshape(-1, 1).T, Tensor)
assert_type(1 - t @ x / 2 ** -t[..., None], Tensor)
assert_type((t > 0) & (t == 1), Tensor)
t.sum(axes=0)  # type: ignore[call-arg]
t.flatten("1")  # type: ignore[arg-type]
t + None  # type: ignore[operator]

assert_type(L.Linear(4, 3)(x), Tensor)
assert_type(L.GRU(4, 3)(x), tuple[Tensor, Tensor])
assert_type(L.LSTM(4, 3)(x), tuple[Tensor, tuple[Tensor, Tensor]])
assert_type(Heads()(x), dict[str, Tensor])
assert_type(L.Linear(4, 3).predict(x), NDArray[Any])
Heads().predict(x)["twice"].argmax(1)
outputs, state = L.GRU(4, 3).predict(x)
outputs.argmax(1)

model = Sequential([L.Linear(4, 3, name="head"), L.ReLU()])
assert_type(model.predict(x), NDArray[Any])
assert_type(ml.load("model.json").predict(x), NDArray[Any])
assert_type(model[0], Layer)
assert_type(model[1:], Sequential)
assert_type(model["head"].parameters(), list[ml.Parameter])
assert_type(model["head.weight"].numpy(), NDArray[Any])
model(x).argmax(1)
model(x).argmaximum(1)  # type: ignore[union-attr]
model["head"].predcit(x)  # type: ignore[attr-defined]
ml.from_json(model.to_json()).predict(x)
if report := model.save("model.json", quantize="int8", examples=x):
    report.no_such_thing  # type: ignore[attr-defined]
"""
LAYERS = {
    "Sequential": ml.Sequential,
    "Graph": ml.Graph,
    **{f"layers.{name}": getattr(ml.layers, name) for name in ml.layers.__all__},
}


@pytest.fixture(scope="module")
def mypy_says(tmp_path_factory):
    """The lines that one run of mypy prints about each script, by the script's name."""
    root, folder = Path(__file__).parents[1], tmp_path_factory.mktemp("scripts")
    examples = re.findall(r"```python\n(.*?)```", (root / "README.md").read_text("utf-8"), re.S)
    scripts = {
        "users_script": USERS_SCRIPT,
        "typed_results": TYPED_RESULTS,
        "readme": "".join(examples),
        "constructors": "import mindlayers as ml\n"
        + "".join(f"reveal_type(ml.{name})\n" for name in LAYERS),
    }
    for name, text in scripts.items():
        (folder / f"{name}.py").write_text(text, "utf-8")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", *folder.iterdir()]
    environment = {**os.environ, "MYPY_CACHE_DIR": str(root / ".cache" / "mypy")}
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode in (0, 1) and "4 source files" in done.stdout, done.stdout + done.stderr
    lines = done.stdout.splitlines()
    return {name: [line for line in lines if f"{name}.py:" in line] for name in scripts}


@pytest.mark.parametrize("script", ["users_script", "typed_results", "readme"])
def test_mypy_passes_right_code_and_rejects_wrong_code(mypy_says, script):
    assert mypy_says[script] == []  # Strict mode also reports an ignore that is not needed.


def revealed_arguments(line):
    """The names in a signature that mypy has printed, with "*" before the keyword-only ones."""
    text = line[line.index("def (") + len("def (") : line.rindex(") -> ")]
    while (flatter := re.sub(r"\[[^][]*\]", "", text)) != text:
        text = flatter
    return [argument.partition(":")[0] for argument in text.split(", ")]


def real_arguments(cls):
    parameters = inspect.signature(cls).parameters.values()
    by_keyword = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    return [*(p.name for p in parameters if p.kind is not p.KEYWORD_ONLY), "*", *by_keyword]


def test_a_type_checker_lists_each_layers_arguments_in_the_real_order(mypy_says):
    derived = dict(zip(LAYERS, map(revealed_arguments, mypy_says["constructors"]), strict=True))
    assert derived == {name: real_arguments(cls) for name, cls in LAYERS.items()}


if __name__ == "__main__":
    PINNED.write_text("\n".join([*interface(), ""]), "utf-8")

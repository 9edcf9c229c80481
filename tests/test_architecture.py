"""The shape of the package: one-way imports, what is installed, and what a start-up loads."""

import os
import runpy
import subprocess
import sys

import pytest

from tests.import_graph import (
    ROOT,
    circles,
    device_tests,
    import_graph,
    imported_names,
    impure_kernels,
    out_of_order,
    part_of,
    read_modules,
)


@pytest.fixture(scope="module")
def modules():
    return read_modules()


@pytest.fixture
def plant(tmp_path):
    """Write a small package of the given files, and read it as the real one is read."""

    def write(files):
        for name, source in {"__init__.py": "", **files}.items():
            path = tmp_path / "mindlayers" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source)
            (path.parent / "__init__.py").touch()
        return read_modules(tmp_path)

    return write


def test_no_module_stands_in_an_import_circle(modules):
    assert circles(import_graph(modules)) == []


def test_folders_import_only_from_earlier_rows(modules):
    assert out_of_order(import_graph(modules)) == []


def test_compat_is_pure_numpy(modules):
    assert impure_kernels(modules) == []


def test_only_the_back_ends_ask_which_device_is_in_use(modules):
    assert device_tests(modules) == []


def test_only_the_back_ends_import_cupy(modules):
    importers = {
        part_of(module.name)
        for module in modules.values()
        for name, _ in imported_names(module, modules)
        if name.startswith("cupy")
    }
    assert importers == {"_backends"}


@pytest.mark.parametrize(
    "way_back",
    [
        "import mindlayers.ops.a",
        "from mindlayers.ops import a",
        "from . import a",
        "from .a import thing",
        "def f():\n    from mindlayers.ops.a import thing",
        "if TYPE_CHECKING:\n    from mindlayers.ops.a import Thing",
        "importlib.import_module('mindlayers.ops.a')",
        "import_module('.a', __package__)",
        "import_module(f'{__package__}.{name}')",
        "import_module('mindlayers.ops.' + name)",
        "name = 'mindlayers.ops.a'\n__import__(name)",
        "sys.modules['mindlayers.ops.a']",
        "sys.modules.get('mindlayers.ops.a')",
        "'mindlayers.ops.a' in sys.modules",
    ],
)
def test_a_planted_circle_is_found(plant, way_back):
    chain = {"ops/a.py": "import mindlayers.ops.b", "ops/b.py": "import mindlayers.ops.c"}
    assert circles(import_graph(plant({**chain, "ops/c.py": ""}))) == []
    (circle,) = circles(import_graph(plant({**chain, "ops/c.py": way_back})))
    assert all(f"ops/{name}.py" in circle for name in "abc")


def test_a_circle_through_a_package_is_found(plant):
    files = {"ops/a.py": "from mindlayers.ops.inner.b import thing", "ops/inner/b.py": ""}
    assert not circles(import_graph(plant({**files, "ops/inner/__init__.py": "from . import b"})))
    assert circles(import_graph(plant({**files, "ops/inner/__init__.py": "from .. import a"})))
    own_package = {"ops/inner/__init__.py": "from . import b", "ops/inner/b.py": "from . import x"}
    assert circles(import_graph(plant(own_package)))


def test_only_the_operators_of_tensors_may_call_upwards(plant):
    files = {"ops/a.py": "", "_core/operators.py": "import mindlayers.ops.a"}
    assert out_of_order(import_graph(plant(files))) == []
    (fault,) = out_of_order(import_graph(plant({"_core/tensor.py": "import mindlayers.ops.a"})))
    assert "_core/tensor.py:1 imports ops" in fault


def test_two_folders_of_one_row_may_not_need_each_other(plant):
    files = {
        "training/a.py": "import mindlayers.interop.a",
        "interop/a.py": "",
        "training/b.py": "",
    }
    assert out_of_order(import_graph(plant(files))) == []
    assert out_of_order(import_graph(plant({"interop/b.py": "import mindlayers.training.b"})))


def test_a_planted_dependency_of_compat_is_found(plant):
    (fault,) = impure_kernels(plant({"compat/a.py": "import math, numpy.linalg, scipy"}))
    assert "scipy" in fault


@pytest.mark.parametrize(
    "question",
    ["k.on_host", "backend is not HOST", "backend.name == 'cpu'", "xp is np", "name in ['cuda']"],
)
def test_a_planted_device_test_is_found(plant, question):
    (fault,) = device_tests(plant({"_backends/a.py": question, "ops/a.py": question}))
    assert "ops/a.py" in fault


def test_a_build_finds_every_package(modules, monkeypatch):
    pytest.importorskip("setuptools")
    monkeypatch.chdir(ROOT)
    packages = runpy.run_path("setup.py")["PACKAGES"]
    assert set(packages) == {module.package for module in modules.values()}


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

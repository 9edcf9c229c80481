"""`--import` defines the user's own layers, and nothing else runs the user's code."""

import json
import sys
from pathlib import Path

import pytest

from mindlayers._cli.main import main
from mindlayers._module.registry import LAYER_TYPES
from tests.cli.predicting import in_a_new_folder  # noqa: F401

SOURCE = """
import mindlayers as ml
print("imported")
class Triple(ml.Layer, type="own_layers.Triple"):
    def forward(self, x):
        return 3 * x
"""


@pytest.fixture(autouse=True)
def a_model_whose_class_is_not_defined(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_layers.py").write_text(SOURCE)
    (tmp_path / "x.csv").write_text("1.5,2\n")
    exec(SOURCE, names := {"__name__": "scratch"})
    names["Triple"]().save(tmp_path / "model.json", examples=[[1.0]])
    del LAYER_TYPES["own_layers.Triple"]
    capsys.readouterr()
    yield
    LAYER_TYPES.pop("own_layers.Triple", None)
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


def test_without_the_option_nothing_is_imported_and_verify_fails(capsys):
    assert main(["verify", "model.json", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert not report["ok"] and "--import" in report["problem"]
    assert main(["predict", "model.json", "x.csv"]) == 2
    assert "--import" in capsys.readouterr().err
    assert "own_layers" not in sys.modules


@pytest.mark.parametrize("module", ["own_layers", "own_layers.py", "json.py", "own_kit/parts.py"])
def test_a_module_is_imported_by_name_or_by_path(module, capsys):
    Path("json.py").write_text(SOURCE)
    Path("own_kit").mkdir()
    Path("own_kit/__init__.py").write_text("THREE = 3")
    Path("own_kit/parts.py").write_text("from . import THREE\n" + SOURCE.replace("3 *", "THREE *"))
    assert main(["predict", "model.json", "x.csv", "--import", module]) == 0
    assert capsys.readouterr().out == "4.5,6.0\n"
    assert main(["verify", "model.json", "--import", module]) == 0
    assert main(["seal", "model.json", "--import", module]) == 0
    printed = capsys.readouterr().out
    assert "examples replay" in printed and "without checking" not in printed


@pytest.mark.parametrize(
    ("module", "message"),
    [("absent.py", "no such file"), ("own_absent", "No module named"), ("own_bad.py", "line 2")],
)
def test_a_module_that_fails_is_named(module, message, capsys):
    Path("own_bad.py").write_text("\n1 / 0\n")
    assert main(["verify", "model.json", "--import", module]) == 2
    errors = capsys.readouterr().err
    assert f"--import {module}" in errors and message in errors

"""Families of layers are imported when they are first needed."""

import os
import re
import subprocess
import sys
from pathlib import Path

import mindlayers as ml
from mindlayers import layers as L
from mindlayers._module.registry import FAMILIES

ROOT = Path(__file__).parents[2]


def printed(code):
    variables = {**os.environ, "PYTHONPATH": str(ROOT)}
    return subprocess.check_output([sys.executable, "-c", code], env=variables, text=True).strip()


def test_every_family_is_listed_for_programs_and_for_type_checkers():
    folder = Path(L.__file__).parent
    public = {path.stem for path in folder.glob("_[a-z]*.py") if "__all__" in path.read_text()}
    assert {name.rpartition(".")[2] for name in FAMILIES} == public | {"_lora"}
    assert set(re.findall(r"\.(_\w+) import \*", Path(L.__file__).read_text())) == public


def test_a_file_imports_only_the_families_up_to_its_own(tmp_path):
    ml.Sequential([L.Linear(2, 2), L.ReLU()]).save(path := tmp_path / "model.json")
    code = f"""
import sys, mindlayers
mindlayers.load({str(path)!r}).predict([[1.0, 2.0]])
print(*sorted(name.rpartition(".")[2] for name in sys.modules if "mindlayers.layers." in name))
"""
    assert printed(code) == "_activations _linear"


def test_many_threads_may_be_first_to_need_a_family(tmp_path):
    L.LSTM(2, 3).save(path := tmp_path / "model.json")
    code = f"""
from concurrent.futures import ThreadPoolExecutor
import numpy, mindlayers as ml
def run(n):
    model = ml.load({str(path)!r}) if n % 2 else ml.layers.LSTM(2, 3)
    return model.predict(numpy.ones((1, 4, 2), "float32"))[0].shape
print(set(ThreadPoolExecutor(8).map(run, range(8))))
"""
    assert printed(code) == "{(1, 4, 3)}"


def test_a_star_import_gives_every_layer():
    assert printed("from mindlayers.layers import *; print(Columns.__name__)") == "Columns"

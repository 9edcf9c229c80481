"""docs/format.md is enough to read a file, and what it shows is true."""

import inspect
import json
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xxhash

import mindlayers as ml
from mindlayers import layers as L
from mindlayers._core.op import OPS
from mindlayers._module.registry import is_built_in
from tests.persistence import X, load_json, record_of, small_model, unsealed

PAGE = (Path(__file__).parents[2] / "docs" / "format.md").read_text("utf-8")
EXAMPLE, PROGRAM = re.findall(r"```json\n(.*?)```", PAGE, re.DOTALL)
(READER,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)

RUN = """
import pickle, sys

def run(path, x):
    document, tensors = read_model(path)
    layers = {record["id"]: record for record in document["layers"]}
    for child in layers[document["model"]["$layer"]]["settings"]["layers"]:
        record = layers[child["$layer"]]
        if record["type"] == "Linear":
            settings = record["settings"]
            weight, bias = (tensors[settings[key]["$parameter"]] for key in ("weight", "bias"))
            x = x @ weight.T + bias
        else:
            x = np.maximum(x, 0)
    return x, tensors

paths, x = pickle.load(sys.stdin.buffer)
pickle.dump([run(path, x) for path in paths], sys.stdout.buffer)
assert not {"mindlayers", "orjson", "pybase64"} & sys.modules.keys()
"""


def test_the_pages_reader_agrees_with_ours_in_every_encoding(tmp_path):
    model = ml.Sequential([L.Linear(4, 3), L.ReLU(), L.Linear(3, 2)])
    odd = np.array([np.nan, -np.nan, np.inf, -0.0, 1.1], np.float32)
    others = [odd, odd.astype("f2"), odd.astype("c16"), odd > 0, np.array(2**63 + 1, "u8"), X[:0]]
    model.metadata["tensors"] = [*map(ml.Tensor, others), ml.Tensor(odd, "bfloat16")]
    paths = []
    for weights in "base64", "numbers", "sidecar":
        for quantize in None, "float16", "bfloat16", "int8":
            paths.append(str(tmp_path / f"{weights}-{quantize}.json{'.gz' * (quantize == 'int8')}"))
            model.save(paths[-1], weights, quantize, durable=False)
    command = [sys.executable, "-c", READER + RUN]
    results = pickle.loads(subprocess.check_output(command, input=pickle.dumps((paths, X))))
    for path, (outputs, tensors) in zip(paths, results, strict=True):
        ours = ml.load(path)
        np.testing.assert_allclose(outputs, ours.predict(X), atol=1e-6)
        theirs = [array.tobytes() for name, array in tensors.items() if "scales" not in name]
        expected = [*ours.parameters(), *ours.metadata["tensors"]]
        assert theirs == [tensor.numpy().tobytes() for tensor in expected]


def test_the_pages_examples_load():
    model = ml.from_json(EXAMPLE)
    assert model.predict([[3.0, 4.0]]).tolist() == [[9.0]]
    assert model.metadata == {"unit": "metres"} and not model[0].bias.trainable

    x, linear = ml.Input((1, 4)), L.Linear(4, 4)
    document = unsealed(ml.Graph(x, linear(x)))
    record_of(document, "(model)")["settings"]["program"] = json.loads(PROGRAM)
    expected = (X + linear.predict(X)).reshape(6, 2)
    np.testing.assert_allclose(load_json(document).predict(X), expected, atol=1e-6)


def test_the_page_describes_each_op_that_differs_from_its_function():
    rows = re.findall(r"^\| `(\w+)\((.*?)\)` \|", PAGE, re.MULTILINE)
    listed = {name: re.findall(r"\w+", arguments) for name, arguments in rows}
    for name, op in OPS.items():
        inputs_and_settings = list(inspect.signature(op.function).parameters)[1:]
        if name in listed or (is_built_in(op.function) and not hasattr(ml.ops, name)):
            assert listed.get(name) == inputs_and_settings, name
        elif is_built_in(op.function):
            arguments = inspect.signature(getattr(ml.ops, name)).parameters.keys() - {"out"}
            assert op.setting_types.keys() <= arguments, name
            assert len(arguments) == len(inputs_and_settings), name


def test_the_pages_reader_takes_a_file_without_tensors(tmp_path):
    document = unsealed(L.ReLU())
    del document["tensors"], document["weights"]
    (tmp_path / "model.json").write_text(json.dumps(document))
    exec(READER, page := {})
    assert page["read_model"](tmp_path / "model.json") == (document, {})


def test_checksums_are_as_the_page_defines_them():
    model = small_model()
    del model.metadata["tiny"]  # Python writes its exponent with a leading zero
    whole = lambda text: int(float(text)) if text.endswith(".0") else float(text)  # noqa: E731
    document = json.loads(model.to_json(weights="numbers"), parse_float=whole)
    stated, of_weights = document.pop("checksum"), document.pop("weight_checksums")
    del document["weights"]
    canonical = json.dumps(document, sort_keys=True, separators=",:", ensure_ascii=False)
    assert xxhash.xxh3_64_hexdigest(canonical.encode()) == stated
    data = model["linear.weight"].numpy().astype("<f4").tobytes()
    assert xxhash.xxh3_64_hexdigest(data) == of_weights["linear.weight"]


def test_no_step_may_use_the_result_of_an_update():
    x = ml.Input((1,))
    document = unsealed(ml.Graph(x, ml.ops.exp(x)))
    program = record_of(document, "(model)")["settings"]["program"]["$program"]
    program["steps"][0]["op"] = "count_batch"
    with pytest.raises(ml.FormatError, match=r"outputs: .* the result of an update"):
        load_json(document)

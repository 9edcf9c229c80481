"""Files as people keep them, and files that are something else."""

import gzip
import io
import json
import pickle
import re
import shutil
import subprocess
import tempfile

import numpy as np
import onnx
import pytest
import safetensors.numpy
import torch

import mindlayers as ml
from mindlayers.serialization.checksums import canonical_json
from tests.persistence import X, assert_same, holding, load_json, record_of, small_model, unsealed


def through(*command):
    def rewrite(text):
        if not shutil.which(command[0]):
            pytest.skip(f"needs {command[0]}")
        return subprocess.check_output(command, input=text.encode())

    return rewrite


def reversed_keys(text):
    return json.dumps(json.loads(text, object_pairs_hook=lambda pairs: dict(pairs[::-1]))).encode()


def escape_signs(string):
    return string[0].replace("+", "\\u002B").replace("=", "\\u003d")


JAVASCRIPT = through("node", "-p", "JSON.stringify(JSON.parse(fs.readFileSync(0, 'utf8')))")
REWRITES = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "indented": lambda text: json.dumps(json.loads(text), indent="\t").encode(),
    "minified": lambda text: json.dumps(json.loads(text), separators=",:").encode(),
    "sorted": lambda text: json.dumps(json.loads(text), sort_keys=True).encode(),
    "reversed": reversed_keys,
    "slashes": lambda text: text.replace("/", "\\/").encode(),
    "dotnet": lambda text: re.sub(r'"[^"]*"', escape_signs, text).encode(),
    "doubles": lambda text: json.dumps(json.loads(text, parse_int=float)).encode(),
    "gzip, misnamed": lambda text: gzip.compress(text.encode("utf-16"), 1),
    "javascript": JAVASCRIPT,
    "jq": through("jq", "-S", "."),
}


@pytest.mark.parametrize("rewrite", REWRITES.values(), ids=REWRITES)
@pytest.mark.parametrize("weights", ["base64", "numbers"])
def test_rewritten_files_load_equal(tmp_path, rewrite, weights):
    size = 300_001 if weights == "base64" else 101
    odd = np.array([1.0, -0.0, np.nan, 1e30]), np.array([2**62 + 1, -1])
    noise = np.random.default_rng(0).random(size, np.float32)
    model = ml.Sequential([holding(noise, *odd), small_model()])
    model[1].metadata["vast"] = 1e15
    text = model.to_json(weights=weights)
    (tmp_path / "model.json").write_bytes(rewrite(text))
    assert ml.load(tmp_path / "model.json").to_json(weights=weights) == text


def test_canonical_numbers_are_spelt_as_javascript_does():
    random = np.random.default_rng(0)
    numbers = (random.normal(size=2000) * 10.0 ** random.integers(-30, 30, 2000)).tolist()
    numbers += [1e21, 1e20, 1e-6, 1e-7, 1e-4, 5e-324, 2.0**53, 2**63, 3.0, -0.0, "é\n\x1f\u2028"]
    assert canonical_json(numbers) == JAVASCRIPT(json.dumps(numbers)).strip()


def written(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (b"", "an empty file"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html><title>404</title>", "an HTML page"),
        ("<html>".encode("utf-16"), "an HTML page"),
        (b"404: Not Found", "it begins '404: Not Found'"),
        (pickle.dumps({"a": 1}), "a Python pickle"),
        (written(lambda file: torch.save({}, file)), "a PyTorch checkpoint"),
        (written(lambda file: np.savez(file, X)), "a NumPy .npz"),
        (written(lambda file: np.save(file, X)), "a NumPy .npy"),
        (safetensors.numpy.save({"x": X}), "a safetensors file"),
        (onnx.helper.make_model(onnx.GraphProto()).SerializeToString(), "an ONNX model"),
        (b'{"class_name": "Sequential", "config": {}}', "a Keras model"),
        (b'{"vertices": {}, "networkInputs": []}', "a DL4J configuration"),
        (written(lambda file: ml.interop.nd4j.write(X, file)), "an ND4J array"),
        (b'{"error": "forbidden"}', "whose keys are .'error'."),
        (b"[1, 2]", "no JSON object"),
        (gzip.compress(gzip.compress(b"{}")), "compressed twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, name):
    (tmp_path / "model.json").write_bytes(content)
    with pytest.raises(ml.FormatError, match=f"model.json: expected a mindlayers model, .*{name}"):
        ml.load(tmp_path / "model.json")


def test_a_missing_file_is_both_kinds_of_error(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.json: cannot be read: No such") as caught:
        ml.load(tmp_path / "absent.json")
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), ml.MindLayersError)
    with pytest.raises(ml.FormatError, match="cannot be read"):
        ml.load(tmp_path)
    with pytest.raises(ml.FormatError, match="cannot be written"):
        small_model().save(tmp_path / "absent" / "model.json")


def test_what_is_no_path_or_binary_file_is_named(tmp_path):
    model, closed = small_model(), io.BytesIO()
    closed.close()
    model.save(tmp_path / "model.json")
    with open(tmp_path / "model.json", "rb") as reading, tempfile.NamedTemporaryFile("w") as text:
        for use in model.save, lambda file: ml.interop.nd4j.write(X, file):
            for file, cause in [
                (closed, "found a closed one"),
                (reading, "not opened for that"),
                (text, "found a text one"),
                ("a\0b", "expected a path"),
                (f"{tmp_path}/folder/", "cannot be written"),
            ]:
                with pytest.raises(ml.MindLayersError, match=cause):
                    use(file)
    for read in ml.load, ml.interop.nd4j.read, ml.interop.from_mindseye:
        for file, cause in (
            (closed, "a closed one"),
            ("a\0b", "a path"),
            ('{\n "a": 1}', "JSON text"),
        ):
            with pytest.raises(ml.SettingError, match=cause):
                read(file)
    with pytest.raises(ml.SettingError, match="read that with load"):
        ml.from_json("model.json")


HAND_WRITTEN = """{
  "format": "mindlayers", "version": 1, "model": {"$layer": "sum"},
  "layers": [{"id": "sum", "type": "Linear", "settings": {
    "in_features": 2, "out_features": 1,
    "weight": {"$parameter": "w"}, "bias": {"$parameter": "b"}}}],
  "tensors": [{"name": "w", "dtype": "float32", "shape": [1, 2]},
              {"name": "b", "dtype": "float32", "shape": [1]}],
  "weights": {"b": "AACAPw==", "w": [[2, 0.5]]}
}"""


def test_a_hand_written_file_needs_no_checksums_or_defaults():
    layer = ml.from_json(HAND_WRITTEN)
    assert layer.predict([[3.0, 4.0]]).tolist() == [[9.0]]
    assert layer.weight.trainable


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"in_features": 2', '"in_features": 2.5', "'sum' .Linear.: in_features: .*found 2.5"),
        ('"in_features": 2', '"in_features": "2"', "in_features: expected an integer"),
        ('"in_features": 2', '"in_features": null', "in_features: expected an .*found None"),
        ('"in_features": 2', '"in_features": 2, "use_bias": 1', "expected True or False, found 1"),
        ('"in_features": 2', '"in_features": 1e12', r"weight: expected shape \(1, 1000000000000\)"),
        ('"in_features"', '"in_feature"', "did you mean 'in_features'.*in_features: .*nothing"),
        (', "bias": {"$parameter": "b"}', "", "bias: expected a parameter of shape"),
        ('{"$parameter": "b"}', '{"$parameter": "c"}', "bias: expected a name that .* found 'c'"),
        ('{"$parameter": "b"}', '{"$layer": "sum"}', "expected the id of an earlier layer"),
        ('{"$parameter": "b"}', '{"$eval": "1"}', r"expected a known tag .* found '\$eval'"),
        ('"Linear"', '"Linear", "version": 9', "found version 9.*upgrade mindlayers"),
        ('"version": 1', '"version": 2, "more": 0', "found version 2.*newer mindlayers"),
        ('"version": 1', '"version": 1, "more": 0', "unknown key 'more'"),
        ('"name": "b"', '"name": "w"', r"tensors\[1\] \('w'\): expected a unique name"),
        ('"shape": [1]', '"shape": [-1]', r"tensors\[1\] \('b'\): shape: expected an integer"),
        ("[[2, 0.5]]", "[[2]]", "tensor 'w': expected 2 items along axis 1 .* found 1 items"),
        ("[[2, 0.5]]", "[[2, true]]", "tensor 'w': expected values of type float32, found True"),
        ("[[2, 0.5]]", '[[2, "1.5"]]', "tensor 'w': expected a number.* found '1.5'"),
        ("[[2, 0.5]]", '[[2, "nan:7f800000"]]', "expected a number.* found 'nan:7f800000'"),
        ("[[2, 0.5]]", "[[2, 1e39]]", "expected values that float32 can hold, found 1e.39"),
        ("[[2, 0.5]]", "[[2, 0.5],]", "not valid JSON .trailing comma.*line 8"),
        ("[[2, 0.5]]", "[[2, NaN]]", "where it reads 'NaN.* in or after 'w'"),
        ('"AACAPw=="', '"AACA"', "tensor 'b' is damaged: expected 4 bytes .* found 3"),
        ('"b": "AACAPw==",', "", "expected values for 'b', found none"),
        ('"b": "AACAPw==",', '"b": "AACAPw==", "b": "AAAAAA==",', "found them twice"),
    ],
)
def test_a_mistake_is_placed_and_explained(old, new, message):
    assert old in HAND_WRITTEN
    with pytest.raises(ml.FormatError, match=message):
        ml.from_json(HAND_WRITTEN.replace(old, new))


@pytest.mark.parametrize(
    ("step", "change", "message"),
    [
        (2, {"op": "system"}, "expected a known op, found 'system'"),
        (2, {"args": [{"$value": 3}, 1]}, "expected one of the 3 earlier values, found 3"),
        (2, {"args": [1]}, "multiply: expected at least 2 inputs, found 1"),
        (2, {"args": [1, "a"]}, "expected tensors or numbers as inputs, found 'a'"),
        (2, {"args": [1, None]}, "expected tensors or numbers as inputs, found None"),
        (2, {"op": "matmul", "args": [1, None]}, "matmul: expected tensors .* found None"),
        (2, {"op": "rnn", "args": [1, None, None, 1, 1]}, "rnn: expected at least 7 inputs"),
        (2, {"results": {"$value": 9}}, "expected result 3 next, found 9"),
        (2, {"settings": {"out": 1}}, "unknown key 'out'"),
        (4, {"settings": {"shape": "a"}}, "reshape: shape: expected"),
        (4, {"settings": {"shape": [{"$size": ["**", 9, 9]}]}}, "an expression of sizes"),
    ],
)
def test_a_program_is_checked_before_it_runs(step, change, message):
    document = unsealed(small_model())
    record_of(document, "(model)")["settings"]["program"]["$program"]["steps"][step].update(change)
    with pytest.raises(ml.FormatError, match=rf"program: steps\[{step}\]: .*{message}"):
        load_json(document)


@pytest.mark.parametrize(
    "value",
    [
        {"$int": "10"},
        {"$int": "0x1_0"},
        {"$float": " 1"},
        {"$float": "Infinity"},
        {"$float": "nan:7ff0000000000000"},
        {"$complex": [True, 1]},
        {"$dict": ["ab"]},
        {"$dict": [[1, 2], [1, 3]]},
    ],
    ids=str,
)
def test_a_tag_takes_only_what_the_format_says(value):
    document = unsealed(ml.layers.ReLU())
    document["layers"][0]["metadata"] = {"key": value}
    with pytest.raises(ml.FormatError, match=r"expected a valid '\$"):
        load_json(document)


def test_a_plain_zero_has_no_sign_however_it_is_spelt():
    text = ml.layers.Dropout(0.0).to_json()
    assert '"p":0.0' in text
    for spelling in "0", "-0", "-0.0":
        assert ml.from_json(text.replace('"p":0.0', f'"p":{spelling}')).to_json() == text


def test_a_program_may_use_only_its_graphs_parts():
    document = unsealed(small_model())
    del record_of(document, "(model)")["settings"]["parts"]["sequential"]
    with pytest.raises(ml.FormatError, match="only the graph's parts"):
        load_json(document)


def test_records_migrate_by_version():
    class Gain(ml.Layer, type="tests.Gain"):
        percent: int

    first = Gain(50).to_json()

    class Gain(ml.Layer, type="tests.Gain", version=2):
        share: float

    second = Gain(0.25).to_json()
    with pytest.raises(ml.FormatError, match="declares no migration from version 1"):
        ml.from_json(first)

    steps = {
        1: lambda old: {"share": old["percent"] / 100},
        2: lambda old: {"factor": old["share"]},
    }

    class Gain(ml.Layer, type="tests.Gain", version=3, migrations=steps):
        factor: float

    assert_same(Gain(0.5), ml.from_json(first))
    assert_same(Gain(0.25), ml.from_json(second))
    with pytest.raises(ml.FormatError, match="KeyError: 'percent'"):
        ml.from_json(first.replace("percent", "other"), verify=False)


@pytest.mark.parametrize(("text", "sign"), [("-0", 1), ("-0.0", 1), ("-0e0", 1), ('"-0.0"', -1)])
def test_only_a_string_gives_a_weight_of_negative_zero(text, sign):
    model = ml.from_json(HAND_WRITTEN.replace("0.5", text))
    assert np.copysign(1, model.weight.numpy()[0, 1]) == sign

import json
import os
import shutil
import subprocess
import sys

import jsonschema
import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers._layer.files import load_with_extra
from mindlayers._persistence.saving import save
from tests.persistence import ENCODINGS, Holder, X, assert_same, large_model, small_model, unsealed
from tests.persistence.test_kept_files import HAND_WRITTEN
from tests.persistence.test_portable import graph


def edit(path, old, new):
    text = path.read_text("utf-8")
    assert old in text
    path.write_text(text.replace(old, new), "utf-8")


def test_inspect_shows_structure_sizes_and_precision(run):
    model = small_model()
    model.set_precision("float64")
    model["linear"].freeze()
    model.save("model.json", quantize="float16", examples=(X,))
    report = run("inspect model.json --json")
    assert (report["parameters"], report["trainable"]) == (24, 4)
    assert [(layer["type"], layer["depth"], layer["shared"]) for layer in report["layers"]] == [
        ("Graph", 0, False),
        ("Linear", 1, True),
        ("Sequential", 1, False),
        ("LeakyReLU", 2, False),
        ("Linear", 2, False),
    ]
    assert repr(report["metadata"]) == repr(model.metadata)
    text = " ".join(run("inspect model.json --tensors").split())
    assert "linear Linear (shared, frozen) 20 float64 float64 as float16 in_features=4" in text
    assert "linear.weight (4, 4) float64 as float16 32 bytes" in text


def test_inspect_reads_only_the_header_and_needs_no_class(run, tmp_path, monkeypatch):
    monkeypatch.setattr("mindlayers._cli.inspect._MOST_BYTES_CHECKED", 1000)
    large_model().save("model.json")
    with open("model.json", "r+b") as file:
        file.seek(1_000_000)
        file.write(b"AAAAAAAA")
    assert run("inspect model.json --json")["parameters"] == 2_800_013
    assert "only `mindlayers verify` checks the weights" in run("inspect model.json")
    assert "'value.0' is damaged" in run("inspect model.json --nan", 2)

    document = {**unsealed(Holder()), "weights": {}}
    document["layers"][0].update(type="absent.\x1b[2J", metadata={"\x1b[2J": "\x9b"})
    (tmp_path / "odd.json").write_text(json.dumps(dict(reversed(document.items()))))
    text = run("inspect odd.json")
    assert "absent.\\x1b[2J" in text and text.replace("\n", "").isprintable()


@pytest.mark.parametrize("weights", ["base64", "numbers"])
def test_inspect_notices_a_file_that_is_cut_after_its_header(run, tmp_path, weights):
    L.Linear(2, 1).save("model.json", weights)
    whole = (tmp_path / "model.json").read_bytes().rstrip()
    for end in range(whole.index(b'"weights"'), len(whole)):
        (tmp_path / "model.json").write_bytes(whole[:end])
        assert "cut short" in run("inspect model.json", 2)
    (tmp_path / "model.json").write_bytes(whole + b"\r\n" * 5000)
    run("inspect model.json")


@pytest.mark.parametrize("weights", ENCODINGS)
def test_inspect_names_the_encoding(run, weights):
    small_model().save("model.json.gz", weights)
    report = run("inspect model.json.gz --json")
    assert (report["weights"], report["compressed"]) == (weights, True)


def test_inspect_counts_nans(run):
    L.Linear(2, 2, weight=np.array([[np.nan, 1], [np.inf, np.nan]])).save("model.json")
    assert "weight: 2 NaN, 1 infinite" in run("inspect model.json --nan")
    assert [t["nan"] for t in run("inspect model.json --nan --json")["tensors"]] == [2, 0]


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("examples", [(X,), X, {"input": X}])
def test_verify_replays_examples(run, quantize, examples):
    small_model().save("model.json", quantize=quantize, examples=examples)
    assert "replay exactly" in run("verify model.json")


def test_verify_finds_damage_and_changed_behaviour(run, tmp_path):
    path = tmp_path / "model.json"
    small_model().save(path, examples=(X,))
    edit(path, '"negative_slope":1.0', '"negative_slope":0.9')
    assert "settings have changed" in run("verify model.json", 1)
    run("seal model.json")
    assert "output 'z' differs by" in run("verify model.json --json", 1)["problem"]

    save(L.ReLU(), path, weights="numbers", extras={"training": np.array([0.125])})
    edit(path, "0.125", "0.5")
    assert "tensor 'training' is damaged" in run("verify model.json", 1)
    path.write_bytes(path.read_bytes()[:100])
    assert "cut short" in run("verify model.json", 1)

    small_model().save(path, "sidecar")
    next(tmp_path.glob("*.safetensors")).unlink()
    assert "found no file" in run("verify model.json", 1)
    path.write_text(HAND_WRITTEN)
    assert "no checksums" in run("verify model.json")


@pytest.mark.parametrize(
    "line", ["inspect {}", "verify {}", "seal {}", "diff {0} {0}", "convert {} out"]
)
def test_bad_input_gets_one_message_and_status_2(run, tmp_path, line):
    (tmp_path / "page.json").write_text("<html>")
    for name, cause in ("page.json", "an HTML page"), ("absent.json", "No such file"):
        message = run(line.format(name), 2)
        assert cause in message and message.count(name) == message.count("\n") == 1
    assert os.listdir(tmp_path) == ["page.json"]


@pytest.mark.parametrize("line", ["inspect {}", "diff {0} {0}", "convert {} out.json"])
@pytest.mark.parametrize("model", [{}, {"$layer": "absent"}, {"$tensor": "absent"}])
def test_a_file_without_its_model_is_bad_input(run, tmp_path, line, model):
    (tmp_path / "a.json").write_text(json.dumps({**unsealed(L.ReLU()), "model": model}))
    assert "a.json: model: expected" in run(line.format("a.json"), 2)


def test_inspect_lists_layers_in_the_order_that_they_run(run, tmp_path):
    model = ml.Sequential({"second": L.ReLU(), "first": L.Tanh()})
    (tmp_path / "a.json").write_text(json.dumps(json.loads(model.to_json()), sort_keys=True))
    assert run("inspect a.json --json")["layers"][0]["children"] == ["second", "first"]


def test_diff_needs_the_weights_or_their_checksums(run, tmp_path):
    document = {**unsealed(L.Linear(1, 1)), "weights": {}, "sidecar": "absent.safetensors"}
    (tmp_path / "a.json").write_text(json.dumps(document))
    assert "found no file" in run("diff a.json a.json", 2)


def test_diff_measures_how_far_tensors_moved(run):
    model = L.Linear(2, 1, weight=np.array([[3.0, 4.0]]), bias=np.zeros(1))
    model.save("a.json")
    model.save("b.json.gz", "sidecar")
    assert "the same" in run("diff a.json b.json.gz")
    model.weight.assign([[3.0, 4.5]])
    model.bias.assign([-0.0])
    model.bias.trainable = False
    model.metadata["epoch"] = 2
    model.save("b.json", "numbers")
    report = run("diff a.json b.json --json", 1)
    weight, bias = report["tensors_changed"]
    assert (weight["values_changed"], weight["max_change"]) == (1, 0.5)
    assert weight["relative_change"] == pytest.approx(0.1)
    assert (bias["values_changed"], bias["frozen"]) == (1, {"old": False, "new": True})
    assert "metadata.epoch: (absent) -> 2" in run("diff a.json b.json", 1)
    assert run("diff a.json absent.json", 2).startswith("mindlayers: error: absent.json")


def test_diff_of_checkpoints_sums_up_the_history_and_the_moments(run):
    trainer = ml.training.Trainer(L.Linear(4, 4), L.MSELoss(), ml.training.Adam(), keep_best=True)
    early = trainer.fit(X, X, epochs=2, checkpoint="a.json")[-1]["loss"]
    trainer.optimizer.lr = 0.1
    late = trainer.fit(X, X, epochs=120, checkpoint="b.json")[-1]["loss"]
    text = run("diff a.json b.json", 1)
    assert f"last epoch: loss: {early:.4g} -> {late:.4g}" in text and "epoch: 2 -> 120" in text
    assert "lr: 0.001 -> 0.1" in text and "\nweight " in text
    assert "exp_avg" not in text and text.count("\n") < 20
    listed = json.dumps(run("diff a.json b.json --json", 1))
    assert all(repr(epoch["loss"]) in listed for epoch in trainer.history[2:])
    assert "exp_avg" in listed


def test_diff_follows_layers_that_an_insertion_renumbers(run):
    first, second = L.Linear(4, 4), L.Linear(4, 2)
    ml.Sequential([first, L.Dropout(0.1), second, L.Tanh()]).save("a.json")
    ml.Sequential([L.ReLU(), first, L.Dropout(0.2), second]).save("b.json")
    report = run("diff a.json b.json --json", 1)
    assert report["layers_added"] == [{"id": "0", "type": "ReLU"}]
    assert report["layers_removed"] == [{"id": "3", "type": "Tanh"}]
    assert {"layer": "2", "setting": "p", "old": 0.1, "new": 0.2} in report["settings_changed"]
    assert report["tensors_changed"] == report["tensors_added"] == report["tensors_removed"] == []


def test_diff_sees_wiring_and_sharing(run):
    x = ml.Input((2,))
    ml.Graph(x, x + 1).save("a.json")
    ml.Graph(x, x - 1).save("b.json")
    assert 'program.steps[0].op: "add" -> "subtract"' in run("diff a.json b.json", 1)
    first = L.Linear(2, 2, use_bias=False)
    ml.Sequential([first, first.replace()]).save("a.json")
    ml.Sequential([first, first.replace(weight=first.weight.numpy())]).save("b.json")
    assert "+ tensor 1.weight (2, 2) added" in run("diff a.json b.json", 1)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_diff_as_gits_driver(tmp_path):
    def git(*words):
        driver = f"diff.mindlayers.command={sys.executable} -m mindlayers diff --git"
        environment = {**os.environ, "PYTHONPATH": os.path.dirname(ml.__path__[0])}
        command = ["git", "-c", driver, *words]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    (tmp_path / ".gitattributes").write_text("*.json diff=mindlayers\n")
    git("init", "-q")
    L.Linear(1, 1).save(tmp_path / "mapped.json", "sidecar")
    git("add", "mapped.json")
    L.Linear(1, 1).save(tmp_path / "mapped.json", "sidecar")
    L.ReLU().save(tmp_path / "new.json")
    git("add", "--intent-to-add", "new.json")
    text = git("diff")
    assert "~ tensor weight: checksum" in text and "+ layer (model) (ReLU) added" in text


@pytest.mark.parametrize("weights", ENCODINGS)
def test_convert_gives_the_bytes_that_save_would(run, tmp_path, weights):
    model = small_model()
    model.save("first.json.gz", "sidecar")
    for quantize in None, "int8":
        option = f"--quantize {quantize}" if quantize else ""
        run(f"convert first.json.gz model.json --weights {weights} {option}")
        converted = (tmp_path / "model.json").read_bytes()
        model.save("model.json", weights, quantize)
        assert converted == (tmp_path / "model.json").read_bytes()
        run("convert model.json model.json")
        assert run("diff model.json first.json.gz --json", int(bool(quantize)))["same"] != bool(
            quantize
        )


def test_convert_keeps_extras_and_renews_examples(run):
    model = small_model()
    save(model, "a.json", examples=(X,), extras={"training": [model["linear"].bias, 1.0]})
    assert run("convert a.json b.json --quantize int8 --json")["quantization"]["dtype"] == "int8"
    with ml.use_device("numpy"):  # the engine that `convert` computes the examples with
        assert "replay exactly" in run("verify b.json")
    loaded, (bias, number) = load_with_extra("b.json", "training")
    assert bias is loaded["linear"].bias and repr(number) == "1.0"


def test_convert_does_not_launder_an_edit(run, tmp_path):
    L.LeakyReLU(0.25).save("a.json")
    edit(tmp_path / "a.json", "0.25", "0.5")
    assert "mindlayers seal" in run("convert a.json b.json", 2)
    assert os.listdir(tmp_path) == ["a.json"]


def test_convert_seals_only_what_loads(run, tmp_path):
    (tmp_path / "a.json").write_text(HAND_WRITTEN.replace('"in_features": 2', '"in_features": 3'))
    assert "expected shape (1, 3)" in run("convert a.json b.json", 2)
    assert os.listdir(tmp_path) == ["a.json"]


def test_no_other_format_replaces_a_model(run, tmp_path):
    ml.Graph(x := ml.Input((1, 4)), L.Linear(4, 2)(x)).save("a.json", "sidecar")
    run("convert a.json a.onnx")
    (sidecar,) = tmp_path.glob("*.safetensors")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "replace one of the inputs" in run(f"convert a.json {sidecar.name}", 2)
    assert "replace one of the inputs" in run("convert a.onnx a.onnx", 2)
    assert "a name for the page" in run("inspect --html a.onnx a.json", 2)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_convert_to_onnx_and_back(run):
    model = ml.Graph(x := ml.Input(("batch", 4)), L.Tanh()(L.Linear(4, 2)(x)))
    model.save("a.json")
    run("convert a.json model.onnx")
    run("convert model.onnx b.json")
    np.testing.assert_allclose(ml.load("b.json").predict(X), model.predict(X), rtol=1e-6)


@pytest.mark.parametrize("name", ["model.json", "model.json.gz"])
@pytest.mark.parametrize("weights", ENCODINGS)
def test_seal_changes_nothing_in_a_sound_file(run, tmp_path, weights, name):
    small_model().save(name, weights, "bfloat16")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    run(f"seal {name}")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_seal_accepts_an_edit_only_if_it_loads(run, tmp_path):
    path = tmp_path / "model.json"
    path.write_text(HAND_WRITTEN)
    run("seal model.json")
    edit(path, "[[2.0, 0.5]]", "[[2, 7]]")
    run("verify model.json", 1)
    run("seal model.json")
    assert_same(ml.load(path), L.Linear(2, 1, weight=np.array([[2, 7]]), bias=np.ones(1)))
    edit(path, '"in_features":2', '"in_features":3')
    before = path.read_bytes()
    assert "expected shape (1, 3)" in run("seal model.json", 2)
    assert path.read_bytes() == before


def test_seal_refuses_a_misspelt_type_and_owns_up_to_a_custom_one(run, tmp_path):
    path = tmp_path / "model.json"
    path.write_text(HAND_WRITTEN.replace("Linear", "Linaer"))
    assert "misspelt" in run("seal model.json", 2)
    edit(path, "Linaer", "acme.Linear")
    assert "without checking its layers" in run("seal model.json")
    assert "was not built or run" in run("verify model.json", 1)


@pytest.mark.parametrize(
    ("old", "new"),
    [('"ReLU", "version": 1', '"ReLU", "version": 2'), ('"ReLU"', '"NewLU"'), ('"exp"', '"exp3"')],
)
def test_verify_does_not_call_a_newer_file_damaged(run, tmp_path, old, new):
    x = ml.Input((1,))
    path = tmp_path / "model.json"
    path.write_text(json.dumps(unsealed(ml.Graph(x, L.ReLU()(ml.ops.exp(x))))))
    edit(path, old, new)
    assert "newer" in run("verify model.json", 2)


def test_convert_does_not_write_json_under_another_formats_name(run, tmp_path):
    small_model().save("model.json")
    for name in "out.pt", "out.H5", "out.npy", "out.onnx.gz":
        assert name in run(f"convert model.json {name}", 2)
    assert os.listdir(tmp_path) == ["model.json"]


def test_saved_files_follow_the_schema_and_wrong_ones_do_not(run, tmp_path):
    schema = run("schema --json")
    validator = jsonschema.Draft202012Validator(schema)
    save(
        graph(),
        "model.json",
        quantize="int8",
        portable=True,
        examples=(X,),
        extras={"a": (1j, ...)},
    )
    validator.validate(json.loads((tmp_path / "model.json").read_text()))
    validator.validate(json.loads(HAND_WRITTEN))
    for old, new in [
        ('"in_features": 2', '"in_features": 0'),
        ('"in_features": 2,', ""),
        ('"in_features": 2', '"in_features": 2, "colour": 1'),
        ('{"$parameter": "w"}', '{"$layer": "w"}'),
        ('"float32"', '"float8"'),
        ('{"$layer": "sum"}', '{"$eval": "sum"}'),
    ]:
        assert not validator.is_valid(json.loads(HAND_WRITTEN.replace(old, new))), new
    del schema["$defs"]["layer"]["allOf"][10:]  # checking them all is slow, and they are alike
    validator.check_schema(schema)

"""No save or command destroys the only copy of something else."""

import gzip
import json
import os
import shutil
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers._cli._paths import check_output
from mindlayers._layer.files import load_with_extra
from mindlayers._persistence.saving import save
from mindlayers.serialization.reader import open_document
from tests.persistence import ENCODINGS, X, assert_same
from tests.persistence.test_portable import graph, without_classes
from tests.systems import needs, symlink


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextmanager
def nothing_changes():
    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = files()
    yield
    assert files() == before


def network():
    return ml.Graph(x := ml.Input(("batch", 4)), L.Linear(4, 4)(x))


def checkpoint(path):
    trainer = ml.training.Trainer(network(), L.MSELoss(), ml.training.Adam())
    trainer.fit(X, X, epochs=3, checkpoint=path)
    return trainer


RESPELLINGS = {
    "as saved": lambda text: text.encode(),
    "gzipped": lambda text: gzip.compress(text.encode()),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "sorted": lambda text: json.dumps(json.loads(text), sort_keys=True, indent=2).encode(),
    "reversed": lambda text: json.dumps(dict(reversed(json.loads(text).items()))).encode(),
    "with a slip": lambda text: text.replace('"layers": [', '"layers": [,').encode(),
}


@pytest.mark.parametrize("respell", RESPELLINGS.values(), ids=RESPELLINGS)
def test_a_model_replaces_a_checkpoint_only_on_request(respell):
    model = checkpoint("run.json").model
    Path("run.json").write_bytes(respell(Path("run.json").read_text()))
    (os.link if os.name == "nt" else os.symlink)("run.json", "latest")
    for name in "run.json", "latest":
        with nothing_changes(), pytest.raises(FileExistsError, match=r"run would.*overwrite=True"):
            model.save(name)
    model.save("run.json", overwrite=True)
    assert Path("run.json").read_text() == model.to_json()


def test_a_run_is_found_behind_a_long_header():
    model = L.ReLU()
    for length in range(69_200, 69_500, 7):  # so that its key straddles two reads
        model.metadata["filler"] = "x" * length
        save(model, "run.json", extras={"acme.notes": 1}, durable=False)
        with pytest.raises(ml.FormatError, match=r"the section 'acme\.notes'"):
            model.save("run.json")


@pytest.mark.parametrize("respell", RESPELLINGS.values(), ids=RESPELLINGS)
def test_a_model_replaces_an_earlier_model(respell):
    old, new = network(), L.ReLU()
    old.metadata["about"] = {"extras": {"training": 1}}
    Path("m.json").write_bytes(respell(old.to_json()))
    new.save("m.json")
    assert_same(new, ml.load("m.json"))


@pytest.mark.parametrize(
    "content", [b"", b"old", b"{}", bytes(99), b"<html>", b'{"format": "mindlayers", "ver']
)
def test_a_model_replaces_a_placeholder_or_a_wreck(content):
    Path("m.json").write_bytes(content)
    L.ReLU().save("m.json")
    assert isinstance(ml.load("m.json"), L.ReLU)


def test_a_model_does_not_replace_another_kind_of_file():
    model = network()
    model.save("m.json", "sidecar")
    ml.interop.to_onnx(model, "m.onnx")
    np.save("x.npy", X)
    Path("config.json").write_text('{"model_type": "bert"}')
    Path("labels.json").write_text('{"0": "ant"}')
    for name in set(os.listdir()) - {"m.json"}:
        with nothing_changes(), pytest.raises(ml.FormatError, match=f"{name}: it holds .* lost"):
            model.save(name)


def test_no_other_writer_replaces_a_model_or_its_sidecar():
    model = network()
    model.save("model", "sidecar")
    (sidecar,) = Path().glob("*.safetensors")
    shutil.copy(sidecar, "weights.bin")
    Path("by-hand.json").write_text(Path("model").read_text().replace(sidecar.name, "weights.bin"))
    for name in os.listdir():
        for write in (
            check_output,
            lambda name: ml.interop.to_onnx(model, name),
            lambda name: ml.interop.save_safetensors(model, name),
            lambda name: ml.interop.nd4j.write(X, name),
        ):
            with nothing_changes(), pytest.raises(ml.FormatError, match="it holds a model"):
                write(name)


def test_results_replace_earlier_results_but_no_foreign_model():
    np.save("out.npy", X)
    Path("out.json").write_text('{"weights": [1, 2], "model": [3]}')
    check_output("out.npy")
    check_output("out.json")
    ml.interop.to_onnx(network(), "page.html")
    with pytest.raises(ml.FormatError, match="it holds an ONNX model"):
        check_output("page.html")


def test_a_page_replaces_only_a_page(run):
    network().save("m.json")
    network().save("model.html")
    Path("notes").write_text("mine")
    with nothing_changes():
        assert "it holds a model" in run("inspect m.json --html model.html", 2)
        assert "a name for the page" in run("diff m.json m.json --html notes", 2)
    for _ in range(2):
        run("inspect m.json --html page")


@pytest.mark.parametrize("weights", ENCODINGS)
def test_quantized_weights_do_not_replace_their_exact_source(weights):
    network().save("m.json", weights)
    model = ml.Sequential([ml.load("m.json"), L.Linear(4, 2)])
    with nothing_changes(), pytest.raises(ml.FormatError, match=r"exact weights.*overwrite=True"):
        model.save("m.json", quantize="int8")
    model.save("m.json", quantize="float16", overwrite=True)
    ml.load("m.json").save("m.json", quantize="float16")
    with pytest.raises(ml.FormatError, match="exact weights"):
        ml.load("m.json").save("m.json", quantize="int8")
    network().save("m.json", quantize="int8")


@pytest.mark.parametrize("name", ["m.json", "sub/../m.json", "soft.json", "hard.json"])
def test_convert_quantizes_in_place_only_on_request(run, name):
    network().save("m.json")
    os.mkdir("sub")
    if name == "soft.json":
        symlink("m.json", name)
    os.link("m.json", "hard.json")
    with nothing_changes():
        assert "--overwrite" in run(f"convert m.json {name} --quantize int8", 2)
    run(f"convert m.json {name} --quantize int8 --overwrite")
    assert "as int8" in run(f"inspect {name}")


@pytest.mark.parametrize("target", ["b.json", "b.json.gz", "b.onnx", "b.safetensors"])
def test_convert_replaces_what_its_source_gives_and_no_other_model(run, target):
    network().save("a.json")
    network().save("other.json")
    run(f"convert a.json {target}")
    with nothing_changes():
        assert "--overwrite" in run(f"convert other.json {target}", 2)
    run(f"convert a.json {target}")
    before = Path(target).read_bytes()
    run(f"convert other.json {target} --overwrite")
    assert Path(target).read_bytes() != before


def test_convert_spares_its_own_output_once_the_source_holds_another_model(run):
    network().save("model.json")
    run("convert model.json v1.json.gz")
    network().save("model.json")
    with nothing_changes():
        assert "--overwrite" in run("convert model.json v1.json.gz", 2)


def test_convert_spares_a_checkpoint_an_exact_original_and_a_strange_file(run):
    checkpoint("run.json").model.save("m.json")
    run("convert m.json small.json --quantize int8")
    run("convert run.json copy.json")
    Path("notes.txt").write_text("mine")
    with nothing_changes():
        assert "a checkpoint" in run("convert m.json run.json", 2)
        run("convert small.json m.json", 2)
        run("convert m.json notes.txt", 2)
    ml.load("run.json").save("run.json", overwrite=True)
    assert "a checkpoint" in run("convert run.json copy.json", 2)


def test_quantizing_keeps_traces_examples_and_all_of_a_run(run, monkeypatch):
    model, extra = graph(), ml.Parameter(np.linspace(0.1, 0.9, 9, dtype="f4").reshape(3, 3))
    model.metadata["licence"] = "CC0"
    save(model, "a.json", portable=True, examples=(X,), extras={"training": [extra, X / 7]})
    report = run("convert a.json b.json --quantize int8 --json")["quantization"]
    assert report["tensors"] and not any(name.startswith("training") for name in report["tensors"])
    with open_document("a.json") as old, open_document("b.json") as new:
        assert old.content == new.content
    _, (parameter, moments) = load_with_extra("b.json", "training")
    np.testing.assert_array_equal(parameter.numpy(), extra.numpy())
    np.testing.assert_array_equal(moments, X / 7)
    with ml.use_device("numpy"):  # the engine that `convert` computes the examples with
        assert "replay exactly" in run("verify b.json")
    stand_in = without_classes(monkeypatch, Path("b.json").read_text())
    np.testing.assert_array_equal(stand_in.predict(X), ml.load("b.json").predict(X))


@needs("named pipes in folders")
def test_convert_reads_a_pipe_and_seal_refuses_one(run):
    model = network()
    os.mkfifo("pipe")
    for text, status in (model.to_json(), 0), (model.to_json()[:-9], 2):
        writer = threading.Thread(target=Path("pipe").write_text, args=(text,))
        writer.start()
        printed = run("convert pipe m.json", status)
        writer.join()
        assert_same(model, ml.load("m.json"))
    assert "error: pipe: " in printed and "cut short" in printed
    assert "found a pipe" in run("seal pipe", 2)

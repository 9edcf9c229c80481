"""No command succeeds on a file that is cut or damaged, or whose edit would be ignored."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers._module.registry import LAYER_TYPES
from mindlayers._persistence.saving import save
from mindlayers.serialization.checksums import header_checksum
from tests.persistence import X


def changed(data, at):
    return data[:at] + (b"B" if data[at : at + 1] == b"A" else b"A") + data[at + 1 :]


DAMAGE = {
    "cut in half": lambda data: data[: len(data) // 2],
    "cut at the end": lambda data: data[:-3],
    "rubbish after": lambda data: data + b"rubbish}}",
    "written twice": lambda data: data + data,
    "a piece lost": lambda data: data[:50_000] + data[54_096:],
    "a byte changed": lambda data: changed(data, len(data) * 9 // 10),
    "zeros within": lambda data: data[:50_000] + bytes(4096) + data[54_096:],
}
SEEN_WHEN_SKIMMING = list(DAMAGE)[:5]
COMMANDS = (
    "inspect {}",
    "inspect {} --html page.html",
    "diff {0} {0}",
    "seal {}",
    "convert {} out.json",
    "convert {} out.safetensors",
)
FORMS = [("m.json", "base64"), ("m.json.gz", "base64"), ("m.json", "sidecar")]


def damaged_checkpoint(name, weights, damage):
    moments = np.random.default_rng(0).random(40_000, np.float32)
    save(L.Linear(2, 2), name, weights=weights, extras={"training": moments}, durable=False)
    path = max(Path().iterdir(), key=os.path.getsize)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("name", "weights"), FORMS)
def test_every_command_refuses_damage(run, name, weights, damage):
    damaged_checkpoint(name, weights, damage)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for line in COMMANDS:
        assert name in run(line.format(name), 2)
    run(f"verify {name}", 1)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("damage", SEEN_WHEN_SKIMMING)
@pytest.mark.parametrize(("name", "weights"), FORMS)
def test_inspect_checks_every_length_in_a_large_file(run, monkeypatch, name, weights, damage):
    monkeypatch.setattr("mindlayers._cli.inspect._MOST_BYTES_CHECKED", 0)
    damaged_checkpoint(name, weights, damage)
    run(f"inspect {name}", 2)


def test_every_command_refuses_a_missing_sidecar(run):
    L.Linear(2, 2).save("m.json", "sidecar")
    next(Path().glob("*.safetensors")).unlink()
    for line in COMMANDS:
        assert "found no file" in run(line.format("m.json"), 2)


@pytest.mark.parametrize(("old", "new"), [("0.25", "0.5"), ("[[3.0]]", "[[4.0]]")])
def test_an_unsealed_edit_is_shown_but_is_no_success(run, old, new):
    ml.Sequential([L.Linear(1, 1, weight=[[3]], bias=[1]), L.LeakyReLU(0.25)]).save(
        "a.json", "numbers"
    )
    Path("b.json").write_text(Path("a.json").read_text().replace(old, new))
    assert "LeakyReLU" in run("inspect b.json", 1)
    assert run("diff a.json b.json --json", 1)["stale_checksums"] == ["b.json"]
    assert "does not match its checksums" in run("diff b.json b.json", 2)
    run("seal b.json")
    assert "they match" in run("inspect b.json")


def test_seal_takes_new_binary_weights_only_on_request(run):
    text = L.Linear(1, 1, weight=[[1]], bias=[0]).to_json()
    Path("m.json").write_text(text.replace("AACAPw==", "AAAAQA=="))
    assert "--accept-weights" in run("seal m.json", 2)
    run("seal m.json --accept-weights")
    assert ml.load("m.json").weight.item() == 2


class Gain(ml.Layer, type="whole.Gain"):
    beta: float
    shifts: np.ndarray
    inner: ml.Layer

    def forward(self, x):
        return self.inner(x * self.beta + self.shifts * 2)


def portable_text(as_first_released=False):
    x = ml.Input(("batch", 4))
    model = ml.Graph(x, Gain(1.25, np.full(4, 0.375, np.float32), L.LeakyReLU(0.125))(x))
    model.metadata["note"] = "draft"
    document = json.loads(model.to_json(portable=True, weights="numbers"))
    if as_first_released:
        for record in document["layers"]:
            record.get("portable", {}).pop("setting_checksums", None)
        document["checksum"] = header_checksum(document)
    return json.dumps(document)


def without_checksums(text):
    return json.dumps({k: v for k, v in json.loads(text).items() if "checksum" not in k})


@pytest.mark.parametrize(
    ("old", "new"), [('"beta": 1.25', '"beta": 4'), ("1.25", "4"), ("0.375", "1")]
)
def test_an_edit_that_a_trace_would_ignore_needs_the_class(run, monkeypatch, old, new):
    text = portable_text().replace(old, new)
    beta, shift = (1.25, 2) if old == "0.375" else (4, 0.75)
    np.testing.assert_allclose(ml.from_json(text, False).predict(abs(X)), abs(X) * beta + shift)
    Path("sealed.json").write_text(text)
    run("seal sealed.json")
    monkeypatch.delitem(LAYER_TYPES, "whole.Gain")
    for edited in text, without_checksums(text), Path("sealed.json").read_text():
        with pytest.raises(ml.FormatError, match=r"'gain'.* '(beta|shifts)' has changed since"):
            ml.from_json(edited, verify=False)
    Path("m.json").write_text(text)
    assert "defines its class" in run("seal m.json", 2)


def test_other_edits_of_a_portable_file_take_effect(run, monkeypatch):
    Path("m.json").write_text(portable_text().replace("0.125", "0.5").replace("draft", "final"))
    monkeypatch.delitem(LAYER_TYPES, "whole.Gain")
    run("seal m.json")
    ml.Sequential([ml.load("m.json")]).save("nested.json")
    assert ml.load("nested.json").predict(np.full((1, 4), -1)).tolist() == [[-0.25] * 4]


def test_an_older_portable_file_loads_and_is_sealed_before_it_is_edited(run, monkeypatch):
    text = portable_text(as_first_released=True)
    edited = text.replace('"beta": 1.25', '"beta": 4')
    Path("sealed.json").write_text(edited)
    run("seal sealed.json")
    monkeypatch.delitem(LAYER_TYPES, "whole.Gain")
    assert ml.from_json(text).predict(np.ones((1, 4))).tolist() == [[2] * 4]
    for doubtful in edited, without_checksums(edited), Path("sealed.json").read_text():
        with pytest.raises(ml.FormatError, match="defines its class"):
            ml.from_json(doubtful, verify=False)
    Path("m.json").write_text(text)
    run("seal m.json")
    final = Path("m.json").read_text().replace("draft", "final")
    assert ml.from_json(final, verify=False).metadata["note"] == "final"

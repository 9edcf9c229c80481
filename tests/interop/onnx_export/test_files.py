"""What the file holds, how it is written, and what is refused."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers._cli.main import main
from mindlayers.interop import from_onnx, to_onnx
from mindlayers.interop._onnx_export import writing
from tests.cases import floats, integers
from tests.interop.onnx_export.running import Exported, assert_same, graph_of


def weights_in(path):
    return {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}


def test_a_plain_network_is_plain_nodes_with_its_own_names(tmp_path):
    body = ml.Sequential({"conv": L.Conv2d(3, 4, 3), "norm": L.BatchNorm2d(4), "act": L.ReLU()})
    model = ml.Sequential({"body": body, "flat": L.Flatten(), "head": L.Linear(16, 2)})
    exported = Exported(model, tmp_path, floats(1, 3, 4, 4))
    assert exported.operators == ["Conv", "BatchNormalization", "Relu", "Flatten", "Gemm"]
    assert exported.proto.graph.node[0].name == "/body.conv/Conv"
    stored = weights_in(exported.path)
    assert {"body.conv.weight", "body.norm.running_var", "head.bias"} <= set(stored)
    for name, array in stored.items():
        assert_array_equal(array, model[name].numpy(), strict=True)
    assert set(stored) <= set(from_onnx(exported.path).named_parameters())


def test_tied_weights_are_stored_once(tmp_path):
    words = L.Embedding(50, 8)
    model = ml.Sequential({"words": words, "out": L.Linear(8, 50, False, weight=words.weight)})
    exported = Exported(model, tmp_path).agrees(integers(50, 2, 3))
    assert list(weights_in(exported.path)) == ["words.weight"]


def test_names_that_clash_are_told_apart(tmp_path):
    x, weight = ml.Input(("batch", 2)), ml.Parameter(floats(2))
    model = ml.Graph({"x": x}, {"x": x * weight + 1, "w": weight}, names={"w": weight})
    exported = Exported(model, tmp_path).agrees(floats(3, 2))
    assert list(exported.outputs) == ["x_1", "w"]


def test_properties_from_other_tools_stay_apart(tmp_path):
    model = L.Linear(2, 2)
    model.metadata.update(classes=["cat", "dog"], epochs=2, removed="x")
    proto = Exported(model, tmp_path).proto
    edited = {entry.key: entry.value for entry in proto.metadata_props if entry.key != "removed"}
    onnx.helper.set_model_props(proto, {**edited, "epochs": "two", "stride": "32"})
    for _ in range(2):
        imported = from_onnx(proto)
        assert imported.metadata.keys() == {"classes", "onnx"}
        assert imported.metadata["onnx"]["properties"] == {"epochs": "two", "stride": "32"}
        proto = Exported(imported, tmp_path).proto


def test_metadata_travels(tmp_path):
    model = L.Linear(2, 2)
    model.metadata.update(licence="MIT ©", labels=["cat", "dog"], scale={"mean": 0.5})
    model.metadata.update(version="2", epochs=2, note=None)
    exported = Exported(model, tmp_path)
    found = exported.session.get_modelmeta().custom_metadata_map
    assert found["licence"] == "MIT ©"
    assert json.loads(found["labels"]) == ["cat", "dog"]
    imported = from_onnx(exported.path)
    assert imported.metadata == {**model.metadata, "onnx": imported.metadata["onnx"]}
    assert "properties" not in imported.metadata["onnx"]
    again = Exported(imported, tmp_path)
    assert again.session.get_modelmeta().custom_metadata_map == found
    model.metadata["bad"] = object()
    with pytest.raises(ml.FormatError, match=r"model\.onnx: metadata.*found object"):
        to_onnx(model, exported.path)


def test_the_same_model_gives_the_same_bytes(tmp_path):
    model = L.TransformerEncoderLayer(4, 2, 6)
    to_onnx(model, tmp_path / "a.onnx")
    to_onnx(ml.from_json(model.to_json()), str(tmp_path / "b.onnx"))
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


def test_weights_are_not_copied_whole(tmp_path):
    model = L.Linear(2048, 4096)
    to_onnx(L.Linear(2, 2), tmp_path / "model.onnx")
    tracemalloc.start()
    to_onnx(model, tmp_path / "model.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < model.weight.numpy().nbytes / 4


def test_weights_beyond_the_limit_go_to_a_second_file(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "LARGEST_FILE", 5000)
    model, x = ml.Sequential([L.Linear(30, 41), L.Linear(41, 20)]), floats(2, 30)
    exported = Exported(model, tmp_path).agrees(x)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert exported.path.stat().st_size < 2000
    assert_same(from_onnx(exported.path)(x), model(x))


@pytest.mark.parametrize("limit", [writing.LARGEST_FILE, 5000])
def test_a_failed_write_leaves_the_old_files(limit, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(writing, "LARGEST_FILE", limit)
    to_onnx(L.Linear(50, 50), tmp_path / "model.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(writing, "pack", full_disk)
    with pytest.raises(ml.FormatError, match=r"model\.onnx: cannot be written: No space"):
        to_onnx(L.Linear(50, 60), tmp_path / "model.onnx")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_all_that_cannot_go_is_named_at_once(tmp_path):
    class Odd(ml.Layer, type="tests.export.Odd"):
        def forward(self, x):
            return ops.log(ops.fft(x)).real + ops.leaky_relu(x, x.max())

    x = ml.Input(("batch", 1))
    model = ml.Graph(x, {"a": Odd(name="odd")(x) * 2, "b": x.squeeze() + 1, "c": ops.fft(x)})
    with pytest.raises(ml.FormatError) as caught:
        to_onnx(model, tmp_path / "model.onnx")
    heading, *lines = str(caught.value).splitlines()
    assert heading.endswith("model.onnx: cannot be exported:")
    assert [line.split()[0] for line in lines] == ["log:", "leaky_relu:", "ONNX"]
    assert "at 'odd'" in lines[0] and "output 'c'" in lines[2]
    assert not list(tmp_path.iterdir())


def test_a_layer_that_reads_values_is_named(tmp_path):
    class Peeks(ml.Layer, type="tests.export.Peeks"):
        def forward(self, x):
            return x if x.numpy().sum() > 0 else -x

    with pytest.raises(ml.FormatError, match=r"tracing failed.*Peeks at '1'.*no values"):
        to_onnx(ml.Sequential([L.ReLU(), Peeks()]), tmp_path / "model.onnx", floats(2, 2))
    assert not list(tmp_path.iterdir())


def test_bad_arguments(tmp_path):
    with pytest.raises(ml.SettingError, match="expected a layer, found ndarray"):
        to_onnx(np.ones(2), tmp_path / "model.onnx")
    with pytest.raises(ml.SettingError, match="expected a path, found NoneType"):
        to_onnx(L.Linear(2, 2), None)
    with pytest.raises(FileNotFoundError, match=r"absent.model\.onnx: cannot be written"):
        to_onnx(L.Linear(2, 2), tmp_path / "absent" / "model.onnx")
    freed = L.Linear(2, 2)
    freed.free_ref()
    with pytest.raises(ml.FreedError):
        to_onnx(freed, tmp_path / "model.onnx")


def test_onnx_is_imported_only_when_used():
    script = (
        "import sys, mindlayers as ml\n"
        "sys.modules['onnx'] = None\n"
        "ml.interop.to_onnx(ml.layers.Linear(2, 2), 'never.onnx')"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'FormatError: writing ONNX needs the onnx package: pip install "mind' in done.stderr


def test_the_convert_command(tmp_path):
    x = floats(3, 4)
    model = graph_of(L.Linear(4, 2), x, free={3: "batch"})
    model.save(tmp_path / "model.json")
    assert main(["convert", str(tmp_path / "model.json"), str(tmp_path / "model.onnx")]) == 0
    assert_same(from_onnx(tmp_path / "model.onnx")(x), model(x))

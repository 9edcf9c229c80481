"""Damaged, oversized and odd files get a quick error. These start from files of Keras 2."""

import io
import json
import random
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import mindlayers as ml
from mindlayers.interop._common.cursor import Budget
from mindlayers.interop._keras.hdf5 import read_hdf5
from tests.interop.keras_import.against_tensorflow import KEPT_FILES, ROOT

h5py = pytest.importorskip("h5py")

from_keras = ml.interop.from_keras
KERNEL = "model_weights/head/head/kernel:0"


def kept(name):
    with zipfile.ZipFile(KEPT_FILES) as files:
        return files.read(name)


def entries(name="classifier.keras"):
    with zipfile.ZipFile(io.BytesIO(kept(name))) as archive:
        return {entry: archive.read(entry) for entry in archive.namelist()}


def zipped(files):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return data.getvalue()


def with_config(change, name="classifier.keras"):
    files = entries(name)
    model = json.loads(files["config.json"])
    change({layer["config"]["name"]: layer for layer in model["config"]["layers"]})
    return zipped({**files, "config.json": json.dumps(model)})


def with_hdf5(change, data=None):
    data = io.BytesIO(data or kept("classifier.h5"))
    with h5py.File(data, "r+") as file:
        change(file)
    return data.getvalue()


@pytest.mark.parametrize("way", ["link", "soft link", "storage", "virtual"])
def test_nothing_outside_the_file_is_read(way, tmp_path):
    other = str(tmp_path / "other.h5")
    with h5py.File(other, "w") as file:
        file["data"] = np.ones((5, 3), "float32")

    def change(file):
        del file[KERNEL]
        if way == "storage":
            file.create_dataset(KERNEL, (5, 3), "float32", external=[(other, 0, 60)])
        elif way == "virtual":
            layout = h5py.VirtualLayout((5, 3), "float32")
            layout[:] = h5py.VirtualSource(other, "data", (5, 3))
            file.create_virtual_dataset(KERNEL, layout)
        else:
            file[KERNEL] = h5py.ExternalLink(other, "data") if way == "link" else h5py.SoftLink("/")

    with pytest.raises(ml.FormatError, match="another file"):
        from_keras(with_hdf5(change))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shape": (10**6, 10**6), "dtype": "f4", "chunks": (8, 8)}, "past the limit"),
        ({"shape": (5, 3), "dtype": "f4"}, "never written"),
        ({"data": np.ones((4, 3), "f4")}, "Dense 'head'"),
        ({"data": np.full((5, 3), b"x")}, "expected numbers"),
    ],
)
def test_a_wrong_array(options, words):
    def change(file):
        del file[KERNEL]
        file.create_dataset(KERNEL, **options)

    with pytest.raises(ml.FormatError, match=words):
        from_keras(with_hdf5(change))


def test_an_archive_that_expands_too_far():
    with pytest.raises(ml.FormatError, match="max_bytes"):
        from_keras(zipped({**entries(), "model.weights.h5": bytes(2**21)}), max_bytes=2**20)


@pytest.mark.parametrize("name", ["classifier.keras", "classifier.h5"])
def test_a_file_that_is_cut_short(name):
    data = kept(name)
    for size in (0, 3, 100, len(data) // 2, len(data) - 30):
        with pytest.raises(ml.FormatError):
            from_keras(data[:size])


def test_a_changed_byte_in_an_archive():
    data = bytearray(kept("classifier.keras"))
    data[len(data) // 2] ^= 1
    with pytest.raises(ml.FormatError, match="damaged"):
        from_keras(data)


def test_damage_that_makes_the_hdf5_library_loop():
    data = bytearray(kept("classifier.h5"))
    heap = data.index(b"GCOL")
    data[heap + 16 : heap + 32] = bytes(16)  # an object of no size, which is never passed
    with pytest.raises(ml.FormatError, match="damaged"):
        from_keras(data)


def test_weights_alone_and_other_releases():
    with pytest.raises(ml.FormatError, match="save_weights"):
        from_keras(entries()["model.weights.h5"])
    with pytest.raises(ml.FormatError, match="Keras 2 or 3"):
        from_keras(zipped({**entries(), "metadata.json": '{"keras_version": "4.0.0"}'}))


def test_a_setting_from_a_later_release_is_refused():
    data = with_config(lambda layers: layers["conv"]["config"].update(tilt=2, padding="mirror"))
    with pytest.raises(ml.FormatError, match=r"(?s)padding='mirror'.*tilt=2"):
        from_keras(data)


def test_a_custom_class_with_the_name_of_a_standard_one():
    with pytest.raises(ml.FormatError, match="custom class Dense"):
        from_keras(with_config(lambda layers: layers["head"].update(module="mine")))


def test_a_layer_that_feeds_itself():
    def change(layers):
        layers["pair"]["inbound_nodes"] = [[["pair", 1, 0, {}]]]
        layers["cold"]["inbound_nodes"] = [[["shared", 2, 0, {}]]]

    with pytest.raises(ml.FormatError, match="its own output"):
        from_keras(with_config(change, "nested_and_shared.keras"))


@pytest.mark.parametrize("separator", ["/", "\\"])
def test_the_folders_of_keras_2_13(separator):
    """That release numbers each layer with weights twice, and on Windows writes backslashes."""

    def change(file):
        for name in list(file["layers"]):
            older = name[:-1] + "2" if name.endswith("_1") else name
            file.move(f"layers/{name}", f"_layer_checkpoint_dependencies{separator}{older}")

    files = {**entries(), "metadata.json": '{"keras_version": "2.13.1"}'}
    files["model.weights.h5"] = with_hdf5(change, files["model.weights.h5"])
    assert from_keras(zipped(files)).equals(from_keras(kept("classifier.keras")))


@pytest.mark.parametrize("name", ["classifier.keras", "nested_and_shared.keras"])
def test_any_wrong_value_in_the_description_gives_our_error(name, monkeypatch):
    files, chance, refused = entries(name), random.Random(0), 0
    weights = read_hdf5(files["model.weights.h5"], name, Budget(0, None))
    monkeypatch.setattr(
        "mindlayers.interop._keras.files.read_hdf5", lambda *_: weights
    )  # for speed
    for _ in range(60):
        model = value = json.loads(files["config.json"])
        while isinstance(value, dict | list) and value and chance.random() < 0.93:
            holder = value
            key = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
            value = (
                holder["config"] if "config" in holder and chance.random() < 0.7 else holder[key]
            )
        if value is not model:
            holder[key] = chance.choice([None, -1, 10**30, "x", [], {}, [[1]], 0.5])
        try:
            from_keras(zipped({**files, "config.json": json.dumps(model)}))
        except ml.FormatError:
            refused += 1
    assert refused > 10


def test_neither_keras_nor_tensorflow_is_imported(tmp_path):
    (tmp_path / "model.h5").write_bytes(kept("classifier.h5"))
    code = (
        "import sys, mindlayers as ml; ml.interop.from_keras(sys.argv[1]);"
        "assert not {'keras', 'tensorflow', 'torch'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "model.h5"], check=True, cwd=ROOT)

"""Imported models predict and train as Keras does."""

import io
import zipfile

import numpy as np
import pytest

import mindlayers as ml
from tests.interop.keras_import.against_tensorflow import KEPT, KEPT_FILES
from tests.interop.keras_import.comparing import compare, largest_error, listed
from tests.interop.keras_import.models import MODELS
from tests.interop.keras_import.recording import suffixes

pytest.importorskip("h5py")


@pytest.mark.parametrize("name", MODELS)
def test_files_of_keras_3(name, recorded):
    path, record = recorded(name)
    for suffix in suffixes(name, 3):
        model = ml.interop.from_keras(path.with_suffix(suffix))
        compare(ml.Layer.from_json(model.to_json()) if suffix == ".h5" else model, record)


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
@pytest.mark.parametrize("name", KEPT)
def test_files_of_keras_2(name, suffix):
    with zipfile.ZipFile(KEPT_FILES) as files:
        record = dict(np.load(io.BytesIO(files.read(f"{name}.npz"))))
        compare(ml.interop.from_keras(files.read(name + suffix)), record)


@pytest.mark.parametrize("name", ["classifier", "masks", "attention", "noise"])
def test_an_imported_model_exports_to_onnx(name, recorded, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    path, record = recorded(name)
    ml.interop.to_onnx(ml.interop.from_keras(path.with_suffix(".keras")), tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    inputs = {x.name: array for x, array in zip(session.get_inputs(), listed(record, "input"))}
    assert largest_error(session.run(None, inputs), record, "output")[0] < 1e-4

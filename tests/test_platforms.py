"""What differs between operating systems. `scripts/check_platforms.py` also runs this on others."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers._cli.main import main
from mindlayers._host import blas
from mindlayers._persistence.rewriting import convert
from mindlayers.serialization import atomic

ROOT = Path(__file__).parents[1]
ENCODINGS = "base64", "numbers", "sidecar"


def save_every_way(model, folder):
    for weights in ENCODINGS:
        model.save(folder / f"{weights}.json", weights=weights)
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def test_a_model_from_any_platform_loads_with_the_same_bytes(tmp_path):
    """It adds a trained model to a folder that platforms may share, and checks all there."""
    shared = Path(os.environ.get("MINDLAYERS_TEST_EXCHANGE") or tempfile.mkdtemp(dir=tmp_path))
    x = np.float32(np.arange(8 * 36).reshape(8, 1, 6, 6) * 37 % 101) / 101
    model = ml.Sequential([L.Conv2d(1, 4, 3), L.GELU(), L.Flatten(), L.Linear(64, 3)])
    model.metadata.update(note="é\r\n😀", tiny=1e-7)
    trainer = ml.training.Trainer(model, L.CrossEntropyLoss(), ml.training.Adam(lr=1e-2))
    trainer.fit(x, np.arange(8) % 3, epochs=2, batch_size=4)
    ours = Path(tempfile.mkdtemp(dir=shared))
    save_every_way(model, ours)
    np.save(ours / ".scores.npy", model.predict(x))

    for theirs in shared.iterdir():
        expected = {path.name: path.read_bytes() for path in theirs.glob("[!.]*")}
        assert len(expected) == len(ENCODINGS) + 1
        for weights in ENCODINGS:
            loaded = ml.load(theirs / f"{weights}.json")
            assert save_every_way(loaded, Path(tempfile.mkdtemp(dir=tmp_path))) == expected
        np.testing.assert_allclose(loaded.predict(x), np.load(theirs / ".scores.npy"), 1e-5, 1e-5)


def files_in_use():
    """The files that this process has open or mapped, where the system tells."""
    names = []
    with suppress(OSError):
        names = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
        names += Path("/proc/self/maps").read_text().split()
    return names


@pytest.mark.parametrize("weights", ENCODINGS)
@pytest.mark.parametrize("build", [lambda: L.Linear(300, 300), L.ReLU])
def test_no_file_is_replaced_while_it_is_open_or_mapped(tmp_path, monkeypatch, weights, build):
    """Windows refuses to do that."""
    path, replace, replaced = tmp_path / "model.json", os.replace, []

    def strict_replace(source, target):
        assert os.path.realpath(target) not in files_in_use()
        replaced.append(target)
        replace(source, target)

    monkeypatch.delattr(os, "preadv", raising=False)  # Windows has none
    build().save(path, weights=weights)
    monkeypatch.setattr(os, "replace", strict_replace)
    model = ml.load(path)
    model.metadata["note"] = "first"
    model.save(path, weights=weights)
    path.write_bytes(path.read_bytes().replace(b'"first"', b'"second"'))
    assert main(["seal", str(path)]) == 0
    convert(str(path), str(path), weights, quantize=None)
    assert ml.load(path).metadata["note"] == "second" and len(replaced) >= 2


def test_a_checkout_with_its_links_as_text_files_can_be_imported(tmp_path):
    beside = "compat", "models", "serialization"
    for name in beside:
        shutil.copytree(ROOT / name, tmp_path / name)
    package = ROOT / "mindlayers"
    shutil.copytree(
        package, tmp_path / "mindlayers", ignore=lambda at, _: beside * (Path(at) == package)
    )
    for name in beside:
        (tmp_path / "mindlayers" / name).write_text(f"../{name}")
    code = "import json, mindlayers as ml; print(json.dumps(ml.compat.__file__))"
    # Without `site`, an editable install of this checkout cannot supply what is missing.
    others = [entry for entry in sys.path if entry and Path(entry) != ROOT]
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(others)}
    printed = subprocess.check_output([sys.executable, "-Sc", code], cwd=tmp_path, env=variables)
    assert Path(json.loads(printed)).parent.samefile(tmp_path / "compat")


@pytest.mark.parametrize("is_supported", [True, False])
def test_on_macos_a_save_flushes_the_drive(monkeypatch, is_supported):
    calls = []

    def control(descriptor, request):
        calls.append(request)
        if not is_supported:
            raise OSError("not supported")

    fcntl = SimpleNamespace(fcntl=control, F_FULLFSYNC="F_FULLFSYNC")
    monkeypatch.setattr(atomic, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(atomic, "fcntl", fcntl, raising=False)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    atomic._sync(0)
    assert calls == (["F_FULLFSYNC"] if is_supported else ["F_FULLFSYNC", "fsync"])


def test_on_macos_accelerate_keeps_to_a_limit(monkeypatch):
    modes = [0]  # 1 is Apple's BLAS_THREADING_SINGLE_THREADED
    accelerate = SimpleNamespace(BLASGetThreading=lambda: modes[-1], BLASSetThreading=modes.append)
    monkeypatch.setattr(ctypes, "CDLL", lambda _: accelerate)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    monkeypatch.setattr(blas, "_libraries", lambda: blas._Libraries([], blas._accelerate()))
    with blas.ThreadLimit(2):
        assert modes[-1] == 1
    assert modes[-1] == 0
    del accelerate.BLASSetThreading  # as before macOS 15
    assert blas._accelerate() == []

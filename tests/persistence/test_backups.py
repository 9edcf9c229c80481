"""A save keeps the sidecars that a backup may need, without filling the disk."""

import gzip
import lzma
import os
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest

import mindlayers as ml
from tests.persistence import holding
from tests.persistence.test_atomic import filled, value_in

ROOT = str(Path(__file__).parents[2])
MODEL = Path("models/model.json")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("models/old/a/b")
    os.mkdir("far")


def save(*values):
    for value in values:
        filled(value).save(MODEL, "sidecar", durable=False)


def sidecars():
    return len(list(MODEL.parent.glob("*.safetensors")))


def packed(source, target):
    with tarfile.open(target, "w") as archive:
        archive.add(source, "model")


def unpacked(source, target):
    with tarfile.open(source) as archive:
        target.write_bytes(archive.extractfile("model").read())


def recoded(code):
    return lambda source, target: Path(target).write_bytes(code(Path(source).read_bytes()))


@pytest.mark.parametrize(
    ("name", "back_up", "restore"),
    [
        ("models/model.bak", os.rename, shutil.copy),
        ("models/model.json~", shutil.copy, shutil.copy),
        ("models/.tuesday", shutil.copy2, shutil.copy),
        ("models/best.gz", recoded(gzip.compress), shutil.copy),
        ("models/wide", recoded(lambda text: text.decode().encode("utf-16")), shutil.copy),
        ("models/model.json.xz", recoded(lzma.compress), recoded(lzma.decompress)),
        ("models/linked", os.link, shutil.copy),
        ("models/old/epoch1.json", shutil.copy, shutil.copy),
        ("models/old/a/b/v1.bak", shutil.copy2, shutil.copy),
        ("above.json", shutil.copy, shutil.copy),
        ("models/all.tar", packed, unpacked),
        ("far/moved", os.rename, shutil.copy),
        ("far/linked", os.link, shutil.copy),
    ],
)
def test_a_backup_can_be_restored_after_more_saves(name, back_up, restore):
    save(1)
    back_up(MODEL, name)
    time.sleep(0.02)  # files' clocks are coarse, and an archive is judged by when it was made
    save(2, 3, 4, 5, 6)
    assert sidecars() == 2
    filled(7).save(MODEL)
    restore(name, MODEL)
    assert value_in(MODEL) == 1


@pytest.mark.parametrize("back_up", [shutil.copy, os.replace])
def test_a_rotating_backup_does_not_fill_the_disk(back_up):
    save(0)
    for value in range(1, 6):
        Path("models/model.bak").unlink(missing_ok=True)
        back_up(MODEL, "models/model.bak")
        save(value)
        assert value_in("models/model.bak") == value - 1
    assert sidecars() == 2
    os.remove("models/model.bak")
    save(9)
    assert sidecars() == 1


def test_the_sidecar_of_another_process_stays_until_the_user_cleans_up(run):
    code = "from tests.persistence.test_backups import save; save(1)"
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {"PYTHONPATH": ROOT})
    shutil.copy(MODEL, "far/first.json")
    save(2, 1, 3, 4)  # writing the same weights again does not make their sidecar this process's
    assert sidecars() == 2
    shutil.copy("far/first.json", "models/first.json")
    assert "no sidecar was deleted" in run(f"verify {MODEL} --clean")
    assert value_in("models/first.json") == 1
    os.remove("models/first.json")
    assert "deleted model.json." in run(f"verify {MODEL} --clean")
    assert (sidecars(), value_in(MODEL)) == (1, 4)


def test_a_damaged_model_keeps_its_old_sidecars(run):
    save(1)
    os.rename(MODEL, "far/first.json")
    save(2)
    MODEL.write_text(MODEL.read_text()[:-9])
    run(f"verify {MODEL} --clean", 1)
    assert sidecars() == 2


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_version_in_git_can_be_checked_out_again():
    subprocess.run(["git", "init", "-q"], check=True)
    save(1)
    subprocess.run(["git", "add", MODEL], check=True)
    time.sleep(0.02)
    save(2, 3, 4)
    assert sidecars() == 2
    subprocess.run(["git", "checkout", "-q", "."], check=True)
    assert value_in(MODEL) == 1


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize("has_preadv", [True, False])
def test_a_loaded_model_does_not_follow_its_sidecar(verify, has_preadv, monkeypatch):
    if not has_preadv:
        monkeypatch.delattr(os, "preadv", raising=False)
    values = np.arange(1_200_000, dtype=np.float32)
    holding(values, -values).save(MODEL, "sidecar", durable=False)
    first, second = ml.load(MODEL, verify).parameters()
    (sidecar,) = MODEL.parent.glob("*.safetensors")
    sidecar.write_bytes(bytes(sidecar.stat().st_size))
    np.testing.assert_array_equal([first.numpy(), second.numpy()], [values, -values])

"""A save keeps every sidecar that a backup needs, and no others."""

import gzip
import lzma
import os
import shutil
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

import mindlayers as ml
from tests.files import holding
from tests.files.test_atomic import filled, value_in

MODEL = Path("models/model.json")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.makedirs("models/old")
    os.mkdir("far")


def save(*values):
    for value in values:
        filled(value).save(MODEL, "sidecar", durable=False)


def sidecars():
    return len(list(MODEL.parent.glob("*.safetensors")))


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


@pytest.mark.parametrize("back_up", [shutil.copy, os.replace, os.link])
def test_a_rotating_backup_does_not_fill_the_disk(back_up):
    save(0)
    for value in range(1, 6):
        Path("models/model.bak").unlink(missing_ok=True)
        back_up(MODEL, "models/model.bak")
        for sidecar in MODEL.parent.glob("*.safetensors"):  # as if an epoch had passed
            os.utime(sidecar, (0, sidecar.stat().st_mtime - 60))
        save(value)
        assert value_in("models/model.bak") == value - 1
    assert sidecars() == 2
    os.remove("models/model.bak")
    save(9)
    assert sidecars() == 1


def test_a_snapshot_of_hard_links_needs_nothing_kept():
    save(1)
    shutil.copytree("models", "far/snapshot", copy_function=os.link)
    save(2)
    assert (value_in("far/snapshot/model.json"), sidecars()) == (1, 1)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize(("added", "kept"), [("models/model.json", 2), ("models", 1)])
def test_a_version_in_git_can_be_checked_out_again(added, kept):
    subprocess.run(["git", "init", "-q"], check=True)
    save(1)
    subprocess.run(["git", "add", added], check=True)
    save(2, 3, 4)
    assert sidecars() == kept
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

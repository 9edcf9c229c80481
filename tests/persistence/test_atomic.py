import os
import stat
import subprocess
import sys
import threading

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from tests.persistence import ENCODINGS, assert_same, large_model
from tests.systems import needs, needs_links


def filled(value):
    return L.Linear(2, 2, weight=np.full((2, 2), value), bias=np.full(2, value))


def value_in(path):
    (value,) = {
        float(v) for parameter in ml.load(path).parameters() for v in parameter.numpy().flat
    }
    return value


# Stops a save dead at each of its calls to the file system in turn.
_KILLED_SAVES = """
import itertools, os, signal, sys
from mindlayers.serialization.backups import remove_old_sidecars
from tests.persistence.test_atomic import filled, value_in

folder, weights = sys.argv[1:]
path = os.path.join(folder, "model.json")
new, seen = filled(2), []
for moment in itertools.count():
    filled(1).save(path, weights)
    remove_old_sidecars(os.path.realpath(path))  # a save leaves those of another process
    assert len(os.listdir(folder)) == 1 + (weights == "sidecar"), os.listdir(folder)
    if (child := os.fork()) == 0:
        calls = itertools.count()
        def count(frame, event, function):
            names = "open", "write", "flush", "fsync", "replace", "unlink", "close"
            if event == "c_return" and function.__name__ in names and next(calls) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.setprofile(count)
        new.save(path, weights)
        os._exit(0)
    status = os.waitpid(child, 0)[1]
    seen.append(value_in(path))
    if status == 0:
        break
assert seen == sorted(seen) and seen.count(1) > 3 and seen.count(2) > 1, seen
"""


@pytest.mark.parametrize("weights", ["base64", "sidecar"])
@needs("fork")
def test_a_kill_at_any_moment_leaves_one_whole_model(tmp_path, weights):
    environment = {**os.environ, "MINDLAYERS_DEVICE": "cpu"}
    command = [sys.executable, "-c", _KILLED_SAVES, tmp_path, weights]
    subprocess.run(command, check=True, env=environment)


@pytest.mark.parametrize("weights", ["base64", "sidecar"])
@pytest.mark.parametrize("build", [large_model, lambda: L.Linear(100, 100)])
def test_a_full_disk_leaves_the_old_model_and_no_stray_file(tmp_path, weights, build):
    path, model = tmp_path / "model.json", build()
    filled(1).save(path, weights)
    before = sorted(os.listdir(tmp_path))
    resource = pytest.importorskip("resource", reason="needs a limit on the size of files")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(ml.FormatError, match="cannot be written: File too large") as caught:
            model.save(path, weights)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert isinstance(caught.value, OSError)
    assert (value_in(path), sorted(os.listdir(tmp_path))) == (1, before)


def test_an_interrupt_between_the_two_renames_leaves_no_stray_sidecar(tmp_path, monkeypatch):
    path, replace = tmp_path / "model.json", os.replace
    filled(1).save(path, "sidecar")
    before = sorted(os.listdir(tmp_path))

    def interrupt(source, target):
        if target.endswith(".json"):
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        filled(2).save(path, "sidecar")
    assert (value_in(path), sorted(os.listdir(tmp_path))) == (1, before)


@pytest.mark.parametrize("weights", ENCODINGS)
def test_a_model_with_a_sidecar_can_be_saved_over_its_own_file(tmp_path, weights):
    path = tmp_path / "model.json"
    L.Linear(300, 100).save(path, "sidecar")
    model = ml.load(path)
    model.bias.assign(np.ones(100))
    model.save(path, weights)
    assert_same(model, ml.load(path))
    assert len(os.listdir(tmp_path)) == 1 + (weights == "sidecar")


@pytest.mark.parametrize(
    ("name", "kept"), [("last.json", "best.json"), ("last.json.gz", "best.json"), ("a.ml", "b.ml")]
)
def test_a_renamed_model_keeps_its_sidecar(tmp_path, name, kept):
    filled(1).save(tmp_path / name, "sidecar")
    (tmp_path / name).rename(tmp_path / kept)
    filled(2).save(tmp_path / name, "sidecar")
    assert (value_in(tmp_path / kept), value_in(tmp_path / name)) == (1, 2)


@pytest.mark.parametrize("weights", ["base64", "sidecar"])
def test_saves_and_loads_at_the_same_time(tmp_path, weights):
    path, failures = tmp_path / "model.json", []
    filled(0).save(path, weights)

    def keep_saving(first):
        try:
            for value in range(first, first + 60):
                filled(value % 7).save(path, weights, durable=False)
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=keep_saving, args=(first,)) for first in (0, 3, 5)]
    for thread in threads:
        thread.start()
    try:
        while any(thread.is_alive() for thread in threads):
            assert value_in(path) in range(7)
    finally:
        for thread in threads:
            thread.join()
    assert not failures
    assert value_in(path) in range(7)


@needs("file modes")
def test_permissions_are_normal_and_then_kept(tmp_path):
    path = tmp_path / "model.json"
    umask = os.umask(0o022)
    try:
        filled(1).save(path, "sidecar")
        assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()} == {0o644}
        path.chmod(0o600)
        filled(2).save(path, "sidecar")
        assert {stat.S_IMODE(file.stat().st_mode) for file in tmp_path.iterdir()} == {0o600}
    finally:
        os.umask(umask)


def test_a_write_protected_file_is_not_replaced(tmp_path, monkeypatch):
    path = tmp_path / "model.json"
    filled(1).save(path)
    path.chmod(0o444)
    if os.access(path, os.W_OK):  # root may write to anything
        monkeypatch.setattr(os, "access", lambda path, mode: False)
    with pytest.raises(ml.FormatError, match="cannot be written: Permission denied"):
        filled(2).save(path)
    assert value_in(path) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_name_that_is_not_utf8_can_have_a_sidecar(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.json")
    for value in 1, 2:
        filled(value).save(path, "sidecar")
    assert value_in(path) == 2 and len(os.listdir(tmp_path)) == 2


@needs_links
def test_a_link_is_written_through(tmp_path):
    (tmp_path / "store").mkdir()
    link = tmp_path / "latest.json"
    link.symlink_to(tmp_path / "store" / "model.json")
    filled(1).save(link, "sidecar")
    assert link.is_symlink()
    assert value_in(link) == value_in(tmp_path / "store" / "model.json") == 1


@needs("named pipes in folders")
def test_a_pipe_is_not_replaced(tmp_path):
    pipe, model = tmp_path / "pipe", large_model()
    os.mkfifo(pipe)
    saver = threading.Thread(target=model.save, args=(pipe,))
    saver.start()
    assert_same(model, ml.load(pipe))
    saver.join()
    assert pipe.is_fifo()


def test_durable_syncs_the_file_and_its_folder(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(stat.S_ISDIR(os.fstat(fd).st_mode)))
    filled(1).save(tmp_path / "model.json", durable=False)
    assert synced == []
    filled(1).save(tmp_path / "model.json")
    assert synced == ([False] if os.name == "nt" else [False, True])  # Windows cannot open a folder

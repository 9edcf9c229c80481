"""Checkpoints of runs with many epochs, and paths that a checkpoint cannot be written to."""

import json
import os

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training as T
from mindlayers._cli.main import main
from mindlayers._cli.report.curves import history
from mindlayers.serialization.reader import open_document
from mindlayers.training._history import HistoryPacker, unpacked
from tests.layer.test_large_models import calls_made
from tests.systems import symlink

X = np.eye(2, dtype="float32")


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def new():
    ml.seed(0)
    return T.Trainer(L.Linear(2, 2), L.MSELoss(), T.SGD(0.001), seed=0)


def test_a_long_history_adds_little_work_to_a_checkpoint():
    trainer, work = new(), []
    for epochs in 10, 1010:
        trainer.fit(X, X, epochs=epochs, checkpoint="run.json", checkpoint_every=10_000)
        work.append(calls_made(lambda: trainer.save("run.json")))
    assert work[1] < 1.3 * work[0]


def test_a_long_run_resumes_with_its_whole_history():
    rarely = {"checkpoint_every": 40, "resume": True}
    whole = new().fit(X, X, epochs=130, checkpoint="whole.json", **rarely)
    new().fit(X, X, epochs=70, checkpoint="run.json", **rarely)
    earlier = T.Trainer.load("run.json")
    assert new().fit(X, X, epochs=130, checkpoint="run.json", **rarely) == whole
    assert repr(T.Trainer.load("run.json").history) == repr(whole)
    with pytest.raises(FileExistsError, match="a later state of this run, at step 130"):
        earlier.save("run.json")
    with open_document("run.json") as document:
        assert history(document)["loss"] == [(entry["epoch"], entry["loss"]) for entry in whole]


@pytest.mark.parametrize("earlier", [49, 60])
def test_diff_lists_the_new_epochs_one_by_one(earlier, capsys):
    trainer = new()
    for epochs, path in (earlier, "old.json"), (103, "new.json"):
        trainer.fit(X, X, epochs=epochs)
        trainer.save(path)
    assert main(["diff", "old.json", "new.json", "--json"]) == 1
    changes = json.loads(capsys.readouterr().out)["settings_changed"]
    found = [(c["old"], c["new"]) for c in changes if ".history" in c["setting"]]
    assert found == [("(absent)", entry) for entry in trainer.history[earlier:]]


def test_packing_keeps_every_value_and_refuses_damage():
    entries = [{"epoch": 1, "b": 1.0, "a": np.nan, "c": -np.inf, "d": 0.1 + 0.2}, {"e": -0.0}] * 60
    assert repr(unpacked(HistoryPacker().packed(entries))) == repr(entries)
    for block in "[{", "{}", "[1]", '[{"loss": "1"}]', "[" * 100_000:
        with pytest.raises(ml.FormatError, match="history: expected a list of epochs"):
            unpacked([block])


@pytest.mark.parametrize("path", ["new/", "n" * 300 + ".json", "link.json"], ids=lambda p: p[:9])
def test_a_path_that_only_looks_writable_is_refused_before_the_first_step(path):
    if path == "link.json":
        symlink("gone/run.json", path)
    trainer, files = new(), os.listdir()
    with pytest.raises(ml.FormatError, match=r"cannot be written|writable folder"):
        trainer.fit(X, X, checkpoint=path)
    assert trainer.step == 0 and os.listdir() == files

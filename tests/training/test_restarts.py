"""Scripts that call `fit(resume=True)` several times, or that start from other weights."""

import copy
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training as T
from mindlayers._core import random
from tests.training import runs

X, Y = runs.data()
OTHER = runs.data(seed=5)
HELD_OUT = runs.data(9, seed=1)
RESUME = {"checkpoint": "run.json", "resume": True}  # an epoch has two steps
VERSION_1 = Path(__file__).parent / "version_1"  # written by release 0.1.0


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Kill(T.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, trainer):
        if trainer.step == self.step:
            raise MemoryError


class StopAt(T.Callback):
    def __init__(self, epoch):
        self.epoch = epoch

    def on_epoch(self, trainer, scores):
        if trainer.epoch >= self.epoch:
            trainer.stop()


class Meddles(T.Callback):
    def on_epoch(self, trainer, scores):
        trainer.optimizer.lr *= 0.5
        trainer.model[0].freeze()


def new(model=None, **settings):
    return runs.trainer(T.Adam(0.05), model, **settings)


def content(name="run.json"):
    return Path(name).read_bytes()


def prune(trainer):
    weight = trainer.model[0].weight
    weight.assign(weight * (abs(weight.numpy()) > 0.2))


# Each script is given a trainer, and its `fit` with the checkpoint filled in.
def relative(trainer, fit):
    fit(X, Y, epochs=2)
    fit(X, Y, epochs=trainer.epoch + 2)


def bare(trainer, fit):
    for _ in range(4):
        fit(X, Y)


def shards(trainer, fit):
    for data in [(X, Y), OTHER] * 2:
        fit(*data)


def out_of_patience(trainer, fit):
    trainer.patience, trainer.min_delta = 1, 9.0
    fit(X, Y, epochs=9, validation=HELD_OUT)
    trainer.patience, trainer.optimizer.lr = None, 0.01
    fit(X, Y, epochs=4, validation=HELD_OUT)


def stopped(trainer, fit):
    fit(X, Y, epochs=9, callbacks=[StopAt(2)])
    fit(X, Y, epochs=9, callbacks=[StopAt(4)])


def meddled(trainer, fit):
    fit(X, Y, epochs=2, callbacks=[Meddles()])
    trainer.optimizer.lr *= 0.1
    fit(X, Y, epochs=4)


def pruned(trainer, fit):
    fit(X, Y, epochs=2)
    prune(trainer)
    trainer.optimizer = T.SGD(0.1, 0.9)
    fit(X, Y, epochs=4)


def broken_epochs(trainer, fit):
    fit(X, Y, max_steps=3)
    fit(*OTHER, epochs=3, batch_size=16, new_epoch=True)


def saved_after_a_change(trainer, fit):
    fit(X, Y, epochs=4)
    trainer.optimizer.lr *= 0.5
    trainer.save("run.json")


def play(script, kill=None, name="run.json", **settings):
    """Run a script, and give its trainer and all that it could see after each call."""
    trainer, seen = new(**settings), []

    def fit(*data, callbacks=(), **settings):
        settings |= {"checkpoint": name.format(len(seen)), "resume": True, "checkpoint_every": 1}
        history = trainer.fit(*data, **settings, callbacks=[*callbacks, Kill(kill)])
        adam = trainer.optimizer
        state = trainer.step, trainer.best_epoch, trainer.stopped_early, adam.steps, adam.current_lr
        seen.append((history, state))

    script(trainer, fit)
    return trainer, seen


@pytest.mark.parametrize(
    "script",
    [
        relative,
        bare,
        shards,
        out_of_patience,
        stopped,
        meddled,
        pruned,
        broken_epochs,
        saved_after_a_change,
    ],
)
def test_a_restarted_script_sees_and_makes_what_the_unbroken_one_does(script):
    whole, seen = play(script)
    file = content()
    for kill in None, 2, 5, 6, 8:
        if kill:
            os.remove("run.json")
            with pytest.raises(MemoryError):
                play(script, kill)
        trainer, again = play(script)
        assert again == seen and trainer.model.equals(whole.model) and content() == file


USES = {
    "call": lambda run: run.model(X),
    "predict": lambda run: run.model.predict(X),
    "a part": lambda run: run.model[0].predict(X),
    "a slice": lambda run: run.model[:2].predict(X),
    "a tied layer": lambda run: L.Linear(5, 8, weight=run.model[0].weight)(X),
    "in batches": lambda run: T.predict(run.model, X),
    "evaluate": lambda run: run.evaluate(X, Y),
    "best_model": lambda run: run.best_model(),
    "save": lambda run: run.model.save("made"),
    "to_json": lambda run: run.model.to_json(),
    "the run": lambda run: run.save("made"),
    "a copy": lambda run: copy.deepcopy(run.model),
    "onnx": lambda run: ml.interop.to_onnx(run.model, "made", X),
    "a part in onnx": lambda run: ml.interop.to_onnx(run.model[0], "made", X),
    "safetensors": lambda run: ml.interop.save_safetensors(run.model, "made"),
    "another trainer": lambda run: new(run.model).fit(X, Y),
}


@pytest.mark.parametrize("use", USES)
def test_the_model_is_withheld_until_the_script_has_caught_up(use):
    if use == "onnx":
        pytest.importorskip("onnx")
    whole, _ = play(relative, keep_best=True)
    trainer = new(keep_best=True)
    trainer.model.predict(X)
    trainer.fit(X, Y, epochs=2, **RESUME)
    with pytest.raises(ml.MindLayersError, match=r"run\.json.*checkpoint file of its own"):
        USES[use](trainer)
    assert os.listdir() == ["run.json"] and "Linear" in trainer.model.summary(X)
    trainer.fit(X, Y, epochs=4, **RESUME)
    np.testing.assert_array_equal(trainer.model.predict(X), whole.model.predict(X))
    USES[use](trainer)


def test_a_file_for_each_call_gives_the_model_after_each():
    def script(trainer, fit):
        for _ in range(4):
            fit(X, Y)
            models.append((trainer.model.to_json(), trainer.best_model().to_json()))
            prune(trainer)

    models = []
    play(script, name="whole{}", keep_best=True)
    with pytest.raises(MemoryError):
        play(script, 6, "part{}", keep_best=True)
    del models[4:]
    play(script, name="part{}", keep_best=True)
    assert models[:4] == models[4:] and len(set(models)) == 4


def test_a_part_that_never_trained_stays_usable():
    for _ in range(2):
        trainer = new()
        expected = trainer.model[0].freeze().predict(X)
        trainer.fit(X, Y, **RESUME)
        np.testing.assert_array_equal(trainer.model[0].predict(X), expected)
        trainer.fit(X, Y, **RESUME)


def two_stages(first=2, second=4, rate=0.01, between=lambda trainer: None):
    trainer = new()
    trainer.fit(X, Y, epochs=first, **RESUME)
    trainer.optimizer.lr = rate
    between(trainer)
    return trainer.fit(X, Y, epochs=second, **RESUME)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"first": 1}, r"end before step 4 \(epochs=2\)"),
        ({"first": 3}, r"changed optimizer\.lr by step 4"),
        ({"second": 3}, r"end before step 8 \(epochs=4\)"),
        ({"rate": 0.02}, r"lr is 0\.01 in the file"),
        ({"between": prune}, "changes the weights at step 4"),
    ],
)
def test_a_changed_stage_is_refused_but_the_last_may_grow(change, message):
    history = two_stages()
    before = content()
    with pytest.raises(ml.SettingError, match=message):
        two_stages(**change)
    assert content() == before and two_stages(second=5)[:-1] == history


def test_one_call_may_stand_for_several_that_changed_nothing():
    play(bare)
    assert new().fit(X, Y, epochs=5, **RESUME) == new().fit(X, Y, epochs=5)


def test_a_stop_stands_only_for_the_same_callback_and_totals():
    def ends_at(epochs, *callbacks):
        return len(new().fit(X, Y, epochs=epochs, callbacks=callbacks, **RESUME))

    assert [ends_at(6, StopAt(2)), ends_at(6, StopAt(2)), ends_at(6, StopAt(3))] == [2, 2, 3]
    assert [ends_at(7, StopAt(3)), ends_at(7)] == [4, 7]


def test_other_data_that_new_epoch_let_in_is_the_runs_from_then_on():
    new().fit(X, Y, max_steps=3, **RESUME)
    more = runs.data(70, seed=2)
    for epochs in 3, 3, 4:
        history = new().fit(*more, epochs=epochs, new_epoch=True, **RESUME)
    assert [entry["step"] for entry in history] == [2, 6, 9, 12]


def test_a_rate_that_was_changed_in_the_file_holds_for_the_unfinished_call():
    new().fit(X, Y, max_steps=3, **RESUME)
    loaded = T.Trainer.load("run.json")
    loaded.optimizer.lr = 0.001
    loaded.save("run.json")
    for epochs in 3, 4:
        assert new().fit(X, Y, epochs=epochs, **RESUME) == loaded.fit(X, Y, epochs=epochs)


def test_the_log_stays_short_and_still_notices_an_old_change():
    def script(calls, odd=None):
        trainer, steps = new(runs.network(False)), []
        for call in range(1, calls + 1):
            trainer.optimizer.lr = 0.5 if call == odd else 0.1 / call
            history = trainer.fit(X, Y, max_steps=call, **RESUME)
            steps.append((trainer.step, len(history)))
        assert steps == [(call, call // 2) for call in range(1, calls + 1)]
        return json.loads(content())["extras"]["training"]["trainer"]["state"]["calls"]

    assert len(str(script(40))) * 1.1 > len(str(script(60)))
    with pytest.raises(ml.SettingError, match="other settings or data before step"):
        script(60, odd=5)


def test_a_loaded_run_withholds_its_model_from_an_earlier_stage():
    two_stages()
    trainer = T.Trainer.load("run.json")
    trainer.fit(X, Y, epochs=2)
    with pytest.raises(ml.SettingError, match="file of its own"):
        trainer.model.predict(X)
    trainer.optimizer.lr *= 0.2  # for the second time in this run
    with pytest.raises(ml.SettingError, match=r"optimizer\.lr.*resume=True"):
        trainer.fit(X, Y, epochs=5)
    trainer.optimizer.lr = 0.01
    assert trainer.fit(X, Y, epochs=5) == two_stages(second=5)


def test_a_callbacks_saves_since_the_last_checkpoint_do_not_block_the_restart():
    class Saves(T.Callback):
        def on_step(self, trainer):
            trainer.save("last.json")

    def script(kill=None):
        new().fit(X, Y, epochs=3, batch_size=8, callbacks=[Saves(), Kill(kill)], **RESUME)

    for kill in 4, 10:
        with pytest.raises(MemoryError):
            script(kill)
    script()
    before = content("last.json")
    os.remove("run.json")
    with pytest.raises(FileExistsError, match="later state"):  # this one would take long to redo
        script()
    assert content("last.json") == before and T.Trainer.load("last.json").step == 18


def test_a_write_protected_checkpoint_is_refused_before_a_step(monkeypatch):
    history = new().fit(X, Y, **RESUME)
    monkeypatch.setattr(os, "access", lambda path, mode: not os.path.isfile(path))
    assert new().fit(X, Y, **RESUME) == history
    trainer = new()
    with pytest.raises(ml.FormatError, match="write-protected"):
        trainer.fit(X, Y, epochs=2, **RESUME)
    assert trainer.epoch == 1


@pytest.fixture
def never_seeded(monkeypatch):
    """The state of a process that has not called `ml.seed`."""
    monkeypatch.setattr(random.state, "seed", random._SEED_OF_CHANCE)


def drawn():
    return ml.Sequential([L.Linear(5, 8), L.BatchNorm1d(8), L.Linear(8, 3)])


def pretrained(seed):
    weight = np.random.default_rng(seed).normal(size=(8, 5))
    return L.Linear(5, 8, weight=weight, bias=np.zeros(8))


def filled(seed):
    model = drawn()
    model[0].weight.assign(pretrained(seed).weight)
    return model


def trained(epochs):
    model = drawn()
    new(model).fit(X, Y, epochs=epochs, checkpoint="first.json", resume=True)
    return model


STARTS = {
    "seeded": lambda n: runs.network(seed=n),
    "loaded": lambda n: ml.Sequential([ml.from_json(pretrained(n).to_json()), L.Linear(8, 3)]),
    "filled": filled,
    "trained": trained,
}


@pytest.mark.parametrize("start", STARTS)
def test_other_starting_weights_are_refused(start, never_seeded):
    history = new(STARTS[start](1)).fit(X, Y, **RESUME)
    assert new(STARTS[start](1)).fit(X, Y, **RESUME) == history
    model = STARTS[start](2)
    before = runs.weights(model)
    with pytest.raises(ml.SettingError, match="other weights at step 0"):
        new(model).fit(X, Y, epochs=2, **RESUME)
    np.testing.assert_array_equal(runs.weights(model), before)


def halved():
    model = drawn()
    model.set_precision("float32", storage="bfloat16")
    return model


def warmed_up():
    model = drawn()
    new(model).fit(X, Y)
    return model


def partly_frozen():
    model = drawn()
    model[:2].freeze()
    new(model).fit(X, Y, checkpoint="first.json", resume=True)
    return model.unfreeze()


@pytest.mark.parametrize(
    "make",
    [
        drawn,
        halved,
        warmed_up,
        partly_frozen,
        lambda: copy.deepcopy(drawn()),
        lambda: L.Linear(5, 3).replace(name="renamed"),
    ],
)
def test_a_script_that_never_seeds_restarts(make, never_seeded):
    history = new(make()).fit(X, Y, **RESUME)
    assert new(make()).fit(X, Y, epochs=2, **RESUME)[:1] == history


def test_a_notebook_cell_restarts_although_its_seed_was_set_earlier():
    history = new(drawn()).fit(X, Y, **RESUME)
    assert new(drawn()).fit(X, Y, epochs=2, **RESUME)[:1] == history


def test_training_that_only_memory_holds_is_not_wiped(never_seeded):
    model = drawn()
    new(model).fit(X, Y, **RESUME)
    new(model).fit(*OTHER, epochs=3)
    with pytest.raises(ml.SettingError, match="other weights"):
        new(model).fit(X, Y, **RESUME)


class Error(ml.Layer, type="tests.Error"):
    def forward(self, scores, labels):
        return ml.ops.cross_entropy(scores, labels)


@pytest.mark.parametrize("mode", ["min", "max"])
def test_a_script_may_give_the_mode_that_version_1_guessed(mode):
    shutil.copy(VERSION_1 / "own_metric.json", "run.json")
    trainer = new(metrics={"error": Error()}, monitor="val_error", mode=mode)
    history = trainer.fit(X, Y, epochs=4, validation=(HELD_OUT[0], 2 - HELD_OUT[1]), **RESUME)
    errors = [entry["val_error"] for entry in history]
    assert trainer.best_epoch == (np.argmin(errors) + 1 if mode == "min" else 4)
    assert np.argmin(errors) < 3 and T.Trainer.load("run.json").mode == mode


def test_a_best_score_of_version_1_is_not_compared_with_scores_of_other_data():
    kept = T.Trainer.load(VERSION_1 / "trainer.json")
    with pytest.raises(ml.InputError, match="other data"):
        kept.fit(X, Y, epochs=4, validation=OTHER)
    assert len(kept.fit(X, Y, epochs=4, validation=HELD_OUT)) == 4
    plain = T.Trainer.load(VERSION_1 / "own_metric.json")
    plain.mode = "min"
    history = plain.fit(X, Y, epochs=4, validation=(X, 2 - Y))
    assert plain.best_epoch == 4 and history[3]["val_error"] > history[0]["val_error"]


def test_a_run_of_version_1_goes_on_without_the_softmax_before_its_loss():
    shutil.copy(VERSION_1 / "softmax.json", "run.json")
    trainer = T.Trainer.load("run.json")
    with pytest.raises(ml.SettingError, match=r"trainer\.model = trainer\.model\[:-1\]"):
        trainer.fit(X, Y, epochs=3)
    with pytest.raises(ml.SettingError, match="model can be replaced only"):
        trainer.model = trainer.model[:1]
    trainer.model = trainer.model[:-1]
    assert len(trainer.fit(X, Y, epochs=3, checkpoint="run.json")) == 3
    assert trainer.optimizer.steps == 6 and trainer.best_epoch == 3
    assert len(new().fit(X, Y, epochs=4, **RESUME)) == 4

"""Which files a run may replace, and `fit(resume=True)`."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training as T
from tests.training import runs
from tests.training.ranks import Spread
from tests.training.test_resume import TRAINERS

X, Y = runs.data()
HELD_OUT = runs.data(9, seed=1)
FIT = {"batch_size": 8, "validation": HELD_OUT}
RESUME = {**FIT, "checkpoint": "run.json", "resume": True}
VERSION_1 = Path(__file__).parent / "version_1"  # written by release 0.1.0


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def content(name="run.json"):
    return Path(name).read_bytes()


def fitted(epochs, seed=0, **settings):
    trainer = runs.trainer(model=runs.network(seed=seed))
    trainer.fit(X, Y, epochs=epochs, **FIT, **settings)
    return trainer


def looped(steps, model=None, adam=None):
    model, adam = model or runs.network(), adam or T.Adam(0.05)
    for _ in range(steps):
        adam.minimize(lambda: ml.ops.cross_entropy(model(X), Y), model, training=True)
    return model, adam


OTHERS = {
    "a later state of this run": lambda: fitted(3).save("run.json"),
    "another run, at step 6": lambda: fitted(1, seed=1).save("run.json"),
    "another run, at step 1": lambda: T.save("run.json", *looped(1)),
    "a model": lambda: runs.network().save("run.json"),
    "no checkpoint": lambda: Path("run.json").write_text("my notes"),
    "damaged": lambda: (fitted(1).save("a"), Path("run.json").write_bytes(content("a")[:-500])),
}


@pytest.mark.parametrize("held", OTHERS)
def test_a_file_that_holds_anything_else_is_kept_until_overwrite_is_given(held):
    OTHERS[held]()
    before, trainer = content(), fitted(2)
    with pytest.raises(FileExistsError, match=rf"run\.json.*{held}.*overwrite=True"):
        trainer.fit(X, Y, epochs=4, **FIT, checkpoint="run.json")
    with pytest.raises(ml.FormatError, match=held):
        trainer.save("run.json")
    with pytest.raises(ml.FormatError, match="overwrite=True"):
        T.save("run.json", *looped(2))
    assert content() == before and trainer.epoch == 2
    trainer.fit(X, Y, epochs=4, **FIT, checkpoint="run.json", overwrite=True)
    assert T.Trainer.load("run.json").epoch == 4


def test_a_run_replaces_its_own_past_also_after_a_restart():
    Path("a.json").touch()
    trainer = fitted(1, checkpoint="a.json")
    shutil.copy("a.json", "copy.json")
    trainer.fit(X, Y, epochs=2, **FIT, checkpoint="b.json")
    trainer.save("copy.json")
    T.Trainer.load("b.json").fit(X, Y, epochs=3, **FIT, checkpoint="a.json")
    assert T.Trainer.load("a.json").epoch == 3
    fitted(3).save("a.json")  # the same state, reached again


def test_one_continuation_does_not_replace_another():
    fitted(1, checkpoint="run.json")
    first, second = T.Trainer.load("run.json"), T.Trainer.load("run.json")
    first.fit(X, Y, epochs=2, checkpoint="run.json")
    second.optimizer.lr = 0.5
    second.fit(X, Y, epochs=3)
    with pytest.raises(ml.FormatError, match="another run"):
        second.save("run.json")


def test_a_job_that_takes_the_file_meanwhile_keeps_it():
    class Rival(T.Callback):
        def on_step(self, trainer):
            if trainer.step == 1:
                fitted(2, seed=1, checkpoint="run.json")

    with pytest.raises(ml.FormatError, match="another run"):
        fitted(1, checkpoint="run.json", callbacks=[Rival()])
    assert T.Trainer.load("run.json").epoch == 2


def test_a_loop_replaces_only_its_own_past():
    model, adam = looped(1)
    T.save("a.json", model, adam)
    T.save("b.json", *looped(1, model, adam))
    T.save("other.json", *looped(1, adam=T.Adam(0.5)))
    model, adam = looped(1, *T.load("b.json"))
    T.save("a.json", model, adam)
    T.save("b.json", model, adam)
    with pytest.raises(ml.FormatError, match="another run"):
        T.save("other.json", model, adam)
    fitted(1, checkpoint="run.json")
    with pytest.raises(ml.FormatError, match="another run"):  # the history would be lost
        T.save("run.json", *T.load("run.json"))


class Momentum(T.Optimizer, type="tests.Momentum"):
    velocity: dict[ml.Tensor, ml.Tensor] = {}

    def step(self, gradients):
        for weight, gradient in gradients.items():
            self.velocity[weight] = gradient + 0.9 * self.velocity.get(weight, 0)
            weight.assign(weight - self.current_lr * self.velocity[weight])


class Meddles(T.Callback):
    def on_epoch(self, trainer, scores):
        trainer.optimizer.lr *= 0.5
        trainer.model[0].freeze()
        trainer.model.metadata["epochs seen"] = trainer.epoch


SCRIPTS = {
    **TRAINERS,
    "own optimiser": lambda: runs.trainer(Momentum(0.05)),
    "own metric": lambda: runs.trainer(metrics={"spread": Spread()}),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_one_script_starts_and_restarts_a_job_in_the_users_own_objects(name):
    whole = SCRIPTS[name]()
    whole.fit(X, Y, epochs=3, **FIT, checkpoint="whole.json", callbacks=[Meddles()])
    for stop in 1, 6, 8, None, None:
        trainer = SCRIPTS[name]()
        model, optimizer, schedule = trainer.model, trainer.optimizer, trainer.optimizer.schedule
        model.predict(X)
        history = trainer.fit(X, Y, epochs=3, max_steps=stop, **RESUME, callbacks=[Meddles()])
    assert content() == content("whole.json") and history == whole.history
    assert trainer.model is model and model.equals(whole.model)
    np.testing.assert_array_equal(model.predict(X), whole.model.predict(X))
    assert trainer.optimizer is optimizer and optimizer.schedule is schedule
    assert (optimizer.steps, optimizer.current_lr) == (whole.step, whole.optimizer.current_lr)


@pytest.mark.parametrize("killed_at", [3, 12, 15, 24, 27, 30])
def test_a_script_of_several_stages_restarts_in_any_of_them(killed_at):
    class Kill(T.Callback):
        def on_step(self, trainer):
            if trainer.step == killed_at:
                trainer.save("run.json")
                raise MemoryError

    def script(path, callbacks):
        trainer = runs.trainer(T.Adam(0.05), keep_best=True)
        settings = {**RESUME, "checkpoint": path, "callbacks": callbacks}
        trainer.model[0].freeze()
        trainer.fit(X, Y, epochs=2, **settings)
        trainer.model.unfreeze()
        trainer.optimizer.lr *= 0.1
        trainer.fit(X, Y, epochs=4, **settings)
        trainer.fit(
            *runs.data(seed=5), epochs=5, new_epoch=True, **settings | {"validation": (X, Y)}
        )

    script("whole.json", [])
    with pytest.raises(MemoryError):
        script("run.json", [Kill()])
    for _ in range(2):
        script("run.json", [])
        assert content() == content("whole.json")


@pytest.mark.parametrize(
    ("trainer", "settings", "message"),
    [
        (lambda: runs.trainer(model=runs.network(dropout=False)), {}, "model"),
        (lambda: runs.trainer(loss=L.CrossEntropyLoss(label_smoothing=0.1)), {}, "smoothing"),
        (lambda: runs.trainer(T.SGD()), {}, "optimizer is 'Adam' in the file, and 'SGD' here"),
        (lambda: runs.trainer(T.Adam(0.01)), {}, r"lr is 0\.05 in the file, and 0\.01 here"),
        (lambda: runs.trainer(seed=8), {}, "seed is 7"),
        (lambda: runs.trainer(metrics=[]), {}, "metrics"),
        (
            lambda: runs.trainer(model=runs.network().freeze()),
            {},
            r"frozen weights is \[\]",
        ),
        (runs.trainer, {"batch_size": 4}, "batch_size is 8"),
        (runs.trainer, {"validation": runs.data(9, seed=2)}, "validated on other rows"),
        (runs.trainer, {"x": X[::-1], "y": Y[::-1]}, "another order"),
    ],
)
@pytest.mark.parametrize("epochs", [2, 3])
def test_a_script_that_differs_from_its_checkpoint_is_refused(trainer, settings, message, epochs):
    fitted(2, checkpoint="run.json")
    before, refused = content(), trainer()
    with pytest.raises(ml.SettingError, match=rf"run\.json.*{message}"):
        refused.fit(**{"x": X, "y": Y, "epochs": epochs, **RESUME, **settings})
    assert content() == before and refused.step == 0 and refused.model.equals(trainer().model)


@pytest.mark.parametrize("held", ["a model", "no checkpoint", "damaged", "another run, at step 1"])
def test_resume_refuses_what_is_no_trainers_checkpoint(held):
    OTHERS[held]()
    before = content()
    with pytest.raises(ml.FormatError, match=r"run\.json"):
        runs.trainer().fit(X, Y, **RESUME)
    assert content() == before


def test_other_rows_of_the_same_number_need_new_epoch_after_a_load_or_in_mid_epoch():
    other = X.copy()
    other[40, 2] += 1
    trainer = fitted(1, checkpoint="run.json")
    trainer.fit(other, Y, max_steps=8)  # fresh data for each epoch is no resume
    for run in trainer, T.Trainer.load("run.json"):
        with pytest.raises(ml.InputError, match="new_epoch=True"):
            run.fit(X[::-1], Y, epochs=2)
    assert T.Trainer.load("run.json").fit(X.astype("float64"), Y.tolist(), epochs=2)


def test_a_data_set_that_augments_at_random_resumes():
    class Noisy:
        def __len__(self):
            return len(X)

        def __getitem__(self, row):
            return X[row] + generator.normal(size=5), Y[row]

    generator = np.random.default_rng(0)
    for steps in 2, 8:
        trainer = runs.trainer()
        trainer.fit(Noisy(), max_steps=steps, **RESUME)
    assert trainer.step == 8


def test_a_forward_that_assigns_its_own_statistics_resumes_exactly():
    class Counting(ml.Layer, type="tests.Counting"):
        calls: ml.Parameter = ml.param((), init=0.0, trainable=False)

        def forward(self, x):
            self.calls.assign(self.calls.numpy() + 1)
            return x

    trainer = runs.trainer(model=ml.Sequential([Counting(), runs.network()]))
    trainer.fit(X, Y, batch_size=8, max_steps=2)
    trainer.fit(X, Y, max_steps=5)
    assert trainer.model[0].calls.item() == 5


@pytest.mark.parametrize("by_resume", [False, True])
def test_a_trainers_checkpoint_of_version_1_goes_on_in_its_own_file(by_resume):
    def trainer():
        adam = T.Adam(0.05, schedule=T.WarmupSchedule(2, T.PlateauSchedule(0.5, 0)))
        return runs.trainer(adam, keep_best=True, patience=9)

    shutil.copy(VERSION_1 / "trainer.json", "run.json")
    old, whole = T.Trainer.load("run.json"), trainer()
    best = runs.trainer(model=old.best_model()).evaluate(*HELD_OUT)["loss"]
    assert best == pytest.approx(old.history[old.best_epoch - 1]["val_loss"], 1e-5)
    resumed = trainer() if by_resume else old
    history = resumed.fit(X, Y, epochs=4, **{**RESUME, "resume": by_resume})
    assert history == [pytest.approx(entry, 1e-3) for entry in whole.fit(X, Y, epochs=4, **FIT)]
    assert T.Trainer.load("run.json").best_epoch == whole.best_epoch


def test_a_loops_checkpoint_of_version_1_goes_on_in_its_own_file():
    shutil.copy(VERSION_1 / "loop.json", "run.json")
    for _ in range(2):
        T.save("run.json", *looped(1, *T.load("run.json")))
    found = runs.weights(ml.load("run.json"))
    np.testing.assert_allclose(found, runs.weights(looped(5)[0]), atol=1e-4)

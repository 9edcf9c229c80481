"""Calls of `fit` that would change nothing, and settings that would match nothing."""

import copy

import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training as T
from tests.training import runs

X, Y = runs.data()


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"epochs": 3}, "pass epochs=8"),
        ({"epochs": 5}, "pass epochs=10"),
        ({"epochs": 5, "new_epoch": True}, "pass epochs=10"),
        ({"max_steps": 4}, "pass max_steps=14"),
        ({"epochs": 9, "max_steps": 10}, "pass max_steps=20"),
    ],
)
def test_a_total_that_is_reached_is_refused_with_the_one_to_pass(settings, advice):
    trainer = runs.trainer()
    trainer.fit(X, Y, epochs=5)
    with pytest.raises(ml.SettingError, match=advice):
        trainer.fit(X, Y, **settings)


def test_only_the_call_that_a_loaded_run_has_finished_may_do_nothing(tmp_path):
    path = tmp_path / "run.json"
    history = runs.trainer().fit(X, Y, epochs=3, checkpoint=path)
    assert T.Trainer.load(path).fit(X, Y, epochs=3, checkpoint=tmp_path / "copy") == history
    assert (tmp_path / "copy").read_bytes() == path.read_bytes()
    with pytest.raises(ml.SettingError, match="pass epochs=5"):
        T.Trainer.load(path).fit(X, Y, epochs=2)
    changed, resumed = T.Trainer.load(path), runs.trainer()
    for _ in range(2):
        assert resumed.fit(X, Y, epochs=3, checkpoint=path, resume=True) == history
    for trainer, settings in (changed, {}), (resumed, {"checkpoint": path, "resume": True}):
        trainer.optimizer.lr = 0.5
        with pytest.raises(ml.SettingError, match="pass epochs=6"):
            trainer.fit(X, Y, epochs=3, **settings)


def test_a_loop_over_epochs_and_a_script_of_two_stages_restart(tmp_path):
    def by_epochs(last):
        trainer = runs.trainer()
        for epoch in range(1, last + 1):
            trainer.fit(X, Y, epochs=epoch, checkpoint=tmp_path / "a", resume=True)
        return trainer.history

    def by_stages(trainer, last):
        trainer.fit(X, Y, epochs=2, checkpoint=tmp_path / "b")
        trainer.optimizer.lr = 0.01
        return trainer.fit(X, Y, epochs=last, checkpoint=tmp_path / "b")

    by_epochs(3)
    assert by_epochs(5) == runs.trainer().fit(X, Y, epochs=5)
    by_stages(runs.trainer(), 3)
    assert len(by_stages(T.Trainer.load(tmp_path / "b"), 4)) == 4


def test_patience_that_has_run_out_is_named(tmp_path):
    def script():
        trainer = runs.trainer(patience=1, min_delta=9.0)
        trainer.fit(X, Y, epochs=9, checkpoint=tmp_path / "run", resume=True)
        return trainer

    trainer = script()
    assert script().epoch == 2
    with pytest.raises(ml.SettingError, match=r"trainer\.patience = 2"):
        trainer.fit(X, Y, epochs=20)


def test_a_finished_schedule_is_named():
    trainer = runs.trainer(T.SGD(0.1, schedule=T.CosineSchedule(4)))
    trainer.fit(X, Y, epochs=2)
    with pytest.raises(ml.SettingError, match="rate to zero"):
        trainer.fit(X, Y, epochs=4)


class KerasStyle(T.Callback):
    def on_epoch_end(self, epoch, logs):
        pass


class Cut(ml.Layer):
    def forward(self, x):
        return ml.ops.stop_gradient(x)


def grouped(parts):
    model = runs.network()
    return runs.trainer(T.Adam(groups=[T.Group(parts(model), lr=0.0)]), model)


@pytest.mark.parametrize(
    ("trainer", "settings", "message"),
    [
        (runs.trainer, {"epochs": 0}, "pass epochs=1"),
        (lambda: runs.trainer(model=runs.network().freeze()), {}, "no trainable parameter"),
        (lambda: runs.trainer(model=ml.Sequential([runs.network(), Cut()])), {}, "no trainable"),
        (lambda: runs.trainer(T.Adam(accumulate=7)), {"epochs": 2}, "accumulate, or pass epochs=4"),
        (lambda: grouped(lambda model: copy.deepcopy(model)[0]), {}, r"groups\[0\]"),
        (lambda: grouped(lambda model: [model[0], L.Linear(1, 1)]), {}, "not the model's"),
        (lambda: grouped(lambda model: []), {}, "no weights"),
        (lambda: grouped(lambda model: model[2]), {}, "no weights"),
        (lambda: runs.trainer(min_delta=0.1), {}, "without patience"),
        (lambda: runs.trainer(mode="max"), {}, "worst loss"),
        (lambda: runs.trainer(T.SGD(schedule=T.PlateauSchedule(monitor="acc"))), {}, "one of loss"),
        (runs.trainer, {"resume": True}, "resume: expected a path"),
        (runs.trainer, {"overwrite": True}, "overwrite: expected a path"),
        (runs.trainer, {"checkpoint": "a", "resume": True, "overwrite": True}, "found both"),
        (runs.trainer, {"callbacks": [KerasStyle()]}, "on_step or on_epoch"),
    ],
)
def test_what_would_have_no_effect_is_refused(trainer, settings, message):
    refused = trainer()
    with pytest.raises(ml.SettingError, match=message):
        refused.fit(X, Y, **settings)
    assert refused.step == 0


def test_a_group_may_be_a_model_whose_head_was_replaced(tmp_path):
    base = runs.network()
    model = ml.Sequential([*base[:-1], L.Linear(8, 3)])
    before = base[0].weight.numpy().copy()
    runs.trainer(T.Adam(groups=[T.Group(base, lr=0.0)]), model).fit(X, Y, checkpoint=tmp_path / "a")
    loaded = T.Trainer.load(tmp_path / "a")
    loaded.fit(X, Y)
    assert (loaded.model[0].weight.numpy() == before).all()


def test_a_loop_refuses_a_group_of_another_model_unless_every_part_has_one():
    first, second = L.Linear(2, 2), L.Linear(2, 2)
    gradients = {second.bias: [1.0, 1.0]}
    with pytest.raises(ml.SettingError, match=r"groups\[0\] holds none"):
        T.SGD(groups=[T.Group(first, lr=0.1)]).step(gradients)
    before = second.bias.numpy().copy()
    T.SGD(groups=[T.Group(first, lr=0.1), T.Group(second, lr=1.0)]).step(gradients)
    assert second.bias.numpy() == pytest.approx(before - 1)


def test_gradients_that_no_loss_scale_mends_end_the_run():
    class Root(ml.Layer):
        def forward(self, x):
            return ml.ops.sqrt(x * 0)

    sgd = T.SGD(loss_scale=T.LossScale(1.0, backoff_factor=1e-4))
    trainer = runs.trainer(sgd, ml.Sequential([L.Linear(5, 3), Root()]))
    with pytest.raises(T.DivergedError, match="every update is skipped"):
        trainer.fit(X, Y, epochs=3)


def test_a_converted_model_that_would_train_differently_says_so_first(tmp_path):
    row = ml.Input(("batch", 5))
    model = ml.Graph(row, runs.network()(row))
    model._add_training_difference("its noise is lost", "training")
    trainer = runs.trainer(model=model)
    with pytest.raises(ml.SettingError, match=r"noise is lost.*accept_training_differences\(\)$"):
        trainer.fit(X, Y, checkpoint=tmp_path / "run")
    assert trainer.evaluate(X, Y) and not list(tmp_path.iterdir())
    model.accept_training_differences()
    assert trainer.fit(X, Y)

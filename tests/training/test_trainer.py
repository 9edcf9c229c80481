import gc
import io
import sys
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from sklearn import metrics

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training as T
from tests.training import runs


class Rows:
    def __init__(self, item, size):
        self.item, self.size, self.seen = item, size, []

    def __len__(self):
        return self.size

    def __getitem__(self, row):
        self.seen.append(row)
        return self.item(row)


def mapped(x, y, folder):
    np.save(folder / "x.npy", x.astype(">f4"))
    return np.load(folder / "x.npy", mmap_mode="r"), y


@pytest.mark.parametrize(
    "form",
    [
        mapped,
        lambda x, y, _: (list(x), y.tolist()),
        lambda x, y, _: (ml.Tensor(x), torch.tensor(y)),
        lambda x, y, _: (Rows(x.__getitem__, len(x)), y),
        lambda x, y, _: (Rows(lambda row: (x[row], int(y[row])), len(x)),),
        lambda x, y, _: (list(zip(x, y)),),
        lambda x, y, _: (torch.utils.data.TensorDataset(torch.tensor(x), torch.tensor(y)),),
    ],
)
def test_every_form_of_data_trains_alike(form, tmp_path):
    plain, other = runs.trainer(), runs.trainer()
    history = plain.fit(*runs.data(), epochs=2, batch_size=8, validation=runs.data())
    data = form(*runs.data(), tmp_path)
    validation = data if len(data) == 2 else data[0]
    assert other.fit(*data, epochs=2, batch_size=8, validation=validation) == history
    assert other.model.equals(plain.model)


def test_a_mapped_array_is_read_a_batch_at_a_time(tmp_path):
    x = np.memmap(tmp_path / "x", np.float32, "w+", shape=(20000, 2000))
    trainer = T.Trainer(L.Linear(2000, 2), L.CrossEntropyLoss(), T.SGD())
    tracemalloc.start()
    try:
        trainer.fit(x, np.zeros(20000, int), max_steps=3)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 20


def test_several_inputs_and_targets():
    class Both(ml.Layer, type="tests.BothLosses"):
        def forward(self, outputs, targets):
            return sum(ml.ops.mse_loss(outputs[name], targets[name]) for name in outputs)

    def fit(*data):
        ml.seed(0)
        inputs = {"a": ml.Input(("n", 5)), "b": ml.Input(("n", 5))}
        outputs = {
            "sum": L.Linear(5, 5)(inputs["a"] + inputs["b"]),
            "a": L.Linear(5, 5)(inputs["a"]),
        }
        trainer = T.Trainer(ml.Graph(inputs, outputs), Both(), T.SGD(0.5))
        return trainer.fit(*data, epochs=20)[-1]["loss"]

    a, b = runs.data()[0], runs.data(seed=1)[0]
    y = {"sum": a + b, "a": a}
    items = [(a[i], b[i], {name: v[i] for name, v in y.items()}) for i in range(len(a))]
    assert fit((a, b), y) == fit({"b": b, "a": a}, y) == fit([a, b], y) == fit(items) < 1e-2


def test_an_epoch_takes_each_row_once_in_a_new_order():
    x, y = runs.data()
    rows = Rows(x.__getitem__, len(x))
    runs.trainer().fit(rows, y, epochs=2, batch_size=8)
    first, second = rows.seen[-86:-43], rows.seen[-43:]
    assert sorted(first) == sorted(second) == list(range(43)) != first != second
    # Saved runs depend on this order.
    assert first[:6] == [41, 26, 6, 32, 7, 8]
    assert runs.trainer().fit(x, y, batch_size=8, drop_last=True)[-1]["step"] == 5


def test_scores_are_those_of_the_whole_data_whatever_the_batches():
    x, y = runs.data()
    y[::5] = -100
    loss = L.CrossEntropyLoss(weight=(1.0, 3.0, 0.5))
    model = runs.network(statistics=False, dropout=False)
    trainer = runs.trainer(T.SGD(0), model, loss, metrics=["accuracy", "top2_accuracy"])
    scores, known = model.predict(x), y >= 0
    weight = torch.tensor([1.0, 3.0, 0.5])
    expected = {
        "loss": torch.nn.CrossEntropyLoss(weight)(torch.tensor(scores), torch.tensor(y)).item(),
        "accuracy": metrics.accuracy_score(y[known], scores[known].argmax(1)),
        "top2_accuracy": metrics.top_k_accuracy_score(y[known], scores[known], k=2),
    }
    assert trainer.evaluate(x, y, batch_size=7) == pytest.approx(expected, 1e-5)
    entry = trainer.fit(x, y, batch_size=8, validation=(x, y))[0]
    validated = {f"val_{name}": value for name, value in expected.items()}
    assert entry == pytest.approx({"epoch": 1, "step": 6, "lr": 0, **expected, **validated}, 1e-5)


@pytest.mark.parametrize(
    ("loss", "metric", "outputs", "targets", "expected"),
    [
        (L.BCEWithLogitsLoss(), "accuracy", [[0.2], [-1.0], [0.3]], [[1.0], [0.0], [0.0]], 2 / 3),
        (L.BCELoss(), "binary_accuracy", [[0.2, 0.7], [0.1, 0.2]], [[0.0, 1], [0.0, 1]], 3 / 4),
        (L.CrossEntropyLoss(), "accuracy", [[1.0, 2.0], [1.0, 0.0]], [[0.1, 0.9], [0.0, 1.0]], 0.5),
        (L.MSELoss(), "mae", [[1.0], [2.0], [0.0]], [[0.0], [5.0], [2.0]], 2.0),
        (L.MSELoss(), L.HuberLoss("sum"), [[1.0], [2.0], [0.0]], [[0.0], [5.0], [2.0]], 1.5),
    ],
)
def test_metrics(loss, metric, outputs, targets, expected):
    trainer = T.Trainer(L.Identity(), loss, T.SGD(), metrics={"it": metric})
    assert trainer.evaluate(outputs, targets, batch_size=2)["it"] == pytest.approx(expected)


def test_of_equal_scores_the_first_is_ahead():
    trainer = T.Trainer(L.Identity(), L.CrossEntropyLoss(), T.SGD(), metrics=["top2_accuracy"])
    found = [trainer.evaluate([[1.0, 1, 1, 0]], [label])["top2_accuracy"] for label in range(4)]
    assert found == [1, 1, 0, 0]


def test_a_run_that_names_a_metric_twice_resumes(tmp_path):
    trainer = runs.trainer(metrics=["accuracy", "accuracy"])
    history = trainer.fit(*runs.data(), checkpoint=tmp_path / "run")
    assert T.Trainer.load(tmp_path / "run").history == history


def test_accumulated_uneven_batches_equal_one_large_batch():
    large, small = (
        runs.trainer(T.Adam(0.1, accumulate=n), runs.network(False, False)) for n in (1, 3)
    )
    large.fit(*runs.data(), epochs=3, batch_size=43)
    small.fit(*runs.data(), epochs=3, batch_size=20)
    np.testing.assert_allclose(runs.weights(small.model), runs.weights(large.model), atol=1e-5)


def test_a_loss_with_weights_of_its_own_is_trained():
    class Shifted(ml.Layer, type="tests.ShiftedLoss"):
        shift: ml.Parameter = ml.param((), init=0.0)

        def forward(self, x, y):
            return ml.ops.mse_loss(x + self.shift, y)

    trainer = T.Trainer(L.Identity(), Shifted(), T.SGD(0.5))
    trainer.fit(np.zeros(4), np.full(4, 3.0))
    assert trainer.loss.shift.item() == 3


def test_early_stopping_and_the_best_model(tmp_path):
    x, y = runs.data()
    validation = x, (y + 1) % 3  # gets worse as the model learns
    trainer = runs.trainer(T.Adam(0.05), patience=2, keep_best=True)
    history = trainer.fit(x, y, epochs=30, validation=validation, checkpoint=tmp_path / "run")
    best = min(history, key=lambda entry: entry["val_loss"])
    assert trainer.stopped_early and len(history) == best["epoch"] + 2 < 30
    loaded = T.Trainer.load(tmp_path / "run")
    assert loaded.best_epoch == best["epoch"] and loaded.model.equals(trainer.model)
    judge = runs.trainer(model=loaded.best_model())
    assert judge.evaluate(*validation, batch_size=32)["loss"] == best["val_loss"]
    with pytest.raises(ml.SettingError, match="monitors 'val_loss'"):
        loaded.fit(x, y)
    loaded.patience = 3
    assert len(loaded.fit(x, y, epochs=30, validation=validation)) == len(history) + 1


def test_an_accuracy_is_monitored_upwards():
    trainer = runs.trainer(monitor="accuracy")
    history = trainer.fit(*runs.data(), epochs=6)
    assert trainer.best_epoch == max(history, key=lambda entry: entry["accuracy"])["epoch"] > 1


def test_a_plateau_schedule_hears_of_each_epoch():
    schedule = T.WarmupSchedule(0, T.PlateauSchedule(0.5, 0, threshold=0.99))
    history = runs.trainer(T.SGD(0.1, schedule=schedule)).fit(*runs.data(), epochs=4)
    assert [entry["lr"] for entry in history] == [0.1, 0.05, 0.025, 0.0125]


def test_callbacks_and_periodic_checkpoints(tmp_path):
    path, events = tmp_path / "run.json", []

    class Notes(T.Callback):
        def on_step(self, trainer):
            events.append((trainer.step, T.Trainer.load(path).step if path.exists() else None))
            if trainer.step == 5:
                trainer.stop()

        def on_epoch(self, trainer, scores):
            events.append(scores["epoch"])

    settings = {"callbacks": [Notes()], "checkpoint": path, "checkpoint_every": 2}
    runs.trainer().fit(*runs.data(), epochs=9, batch_size=15, **settings)
    assert events == [(1, None), (2, None), (3, 2), 1, (4, 2), (5, 4)]
    assert T.Trainer.load(path).step == 5


def test_a_run_saved_from_a_callback_at_an_epochs_last_step_resumes(tmp_path):
    class Saves(T.Callback):
        def on_step(self, trainer):
            if trainer.step == 2:
                trainer.save(tmp_path / "run")

    history = runs.trainer().fit(*runs.data(), epochs=2, callbacks=[Saves()])
    assert T.Trainer.load(tmp_path / "run").fit(*runs.data(), epochs=2) == history


def test_the_bar_shows_only_on_a_terminal(monkeypatch, capsys):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    runs.trainer().fit(*runs.data())
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    runs.trainer().fit(*runs.data(), progress=False)
    assert not terminal.getvalue()
    runs.trainer(metrics={"\x1b[2J": "accuracy"}).fit(*runs.data(), epochs=2)
    shown = terminal.getvalue()
    assert "epoch 2/2" in shown and "loss 0." in shown and "\x1b[2J" not in shown


def test_fit_runs_in_another_thread():
    trainer = runs.trainer()
    thread = threading.Thread(target=trainer.fit, args=runs.data())
    thread.start()
    thread.join()
    assert trainer.epoch == 1


def test_a_trainer_owns_its_model():
    model = runs.network()
    with runs.trainer(model=model) as trainer:
        model.free_ref()
        trainer.fit(*runs.data())
    for use in (lambda: model.predict(runs.data()[0]), lambda: trainer.fit(*runs.data())):
        with pytest.raises(ml.FreedError):
            use()


def test_memory_is_flat_without_the_cycle_collector():
    sizes = []

    class Gauge(T.Callback):
        def on_step(self, trainer):
            if trainer.step % 100 == 0:
                sizes.append(tracemalloc.get_traced_memory()[0])

    trainer = runs.trainer()
    gc.disable()
    tracemalloc.start()
    try:
        trainer.fit(*runs.data(2000), batch_size=2, max_steps=300, callbacks=[Gauge()])
    finally:
        tracemalloc.stop()
        gc.enable()
    assert sizes[2] - sizes[1] < 100 * 50


def test_predict_in_batches_keeps_order_and_structure():
    given = ml.Input(("n", 5))
    model, x = ml.Graph(given, {"twice": given * 2, "sum": given.sum(1)}), runs.data()[0]
    found = T.predict(model, Rows(x.__getitem__, len(x)), batch_size=8)
    np.testing.assert_array_equal(found["twice"], 2 * x)
    np.testing.assert_allclose(found["sum"], x.sum(1), atol=1e-6)
    with pytest.raises(ml.InputError, match="a row for each"):
        T.predict(ml.Graph(given, given.sum()), x)
    with pytest.raises(ml.InputError, match=r"rows of shape \(1,\) like the first, found \(2,\)"):
        T.predict(L.ReLU(), Rows(lambda row: np.ones(row + 1), 3), batch_size=1)


def test_a_later_fit_keeps_the_way_of_batching():
    x, y = runs.data()
    whole, broken = runs.trainer(), runs.trainer()
    whole.fit(x, y, epochs=2, batch_size=8, shuffle=False, drop_last=True)
    broken.fit(x, y, epochs=1, batch_size=8, shuffle=False, drop_last=True)
    broken.fit(x, y, epochs=2)
    assert broken.step == 10 and broken.model.equals(whole.model)


def test_an_optimiser_of_the_users_own_trains_and_resumes(tmp_path):
    class Plain(T.Optimizer, type="tests.Plain"):
        def step(self, gradients):
            for weight, gradient in gradients.items():
                weight.assign(weight - self.current_lr * gradient)

    x, y = runs.data()
    own, sgd = (runs.trainer(kind(0.1, schedule=T.StepSchedule(2))) for kind in (Plain, T.SGD))
    own.fit(x, y, max_steps=1, checkpoint=tmp_path / "run.json")
    own = T.Trainer.load(tmp_path / "run.json")
    for trainer in own, sgd:
        trainer.fit(x, y, epochs=2)
    np.testing.assert_allclose(runs.weights(own.model), runs.weights(sgd.model), atol=1e-6)


def test_a_step_that_a_subclass_overrides_is_the_one_taken():
    class Doubling(T.SGD):
        def step(self, gradients):
            super().step({weight: 2 * gradient for weight, gradient in gradients.items()})

    # The batches are uneven, so their weights have to reach the built-in step.
    own, sgd = runs.trainer(Doubling(0.1, accumulate=2)), runs.trainer(T.SGD(0.2, accumulate=2))
    for trainer in own, sgd:
        trainer.fit(*runs.data(), epochs=2)
    np.testing.assert_allclose(runs.weights(own.model), runs.weights(sgd.model), atol=1e-6)
    assert own.optimizer.steps == 4
    x = ml.Tensor(3.0)
    Doubling(0.125).minimize(lambda: x * x, x)
    assert x.item() == 1.5


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: runs.trainer().fit({1: runs.data()[0]}, runs.data()[1]), "names as the keys of x"),
        (lambda: T.PlateauSchedule().observe(None), "score: expected a number"),
        (lambda: T.SGD().minimize(3.0, []), "a function that gives the loss"),
        (lambda: runs.trainer(T.Optimizer()).fit(*runs.data()), r"defines step\(\)"),
    ],
)
def test_an_argument_of_the_wrong_kind_is_named(attempt, message):
    with pytest.raises(ml.MindLayersError, match=message):
        attempt()

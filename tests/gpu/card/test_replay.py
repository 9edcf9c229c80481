"""`predict` and the training step as CUDA graphs: one launch, and the numbers of plain launches."""

import threading

import cupy
import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers import training as T
from mindlayers._backends.cuda import recording, replays
from mindlayers._backends.cuda.backend import CudaBackend
from mindlayers._compile.replay import bucket_of
from tests.gpu.networks import attending, batch_for, convolutional, weights
from tests.training import runs

pytestmark = pytest.mark.filterwarnings("error::mindlayers.MindLayersWarning")
X, Y = runs.data()
POOL = cupy.get_default_memory_pool()


def dense():
    return ml.Sequential([L.Linear(5, 4), L.ReLU(), L.Linear(4, 4, use_bias=False)])


def rows(count, seed=0):
    return np.random.default_rng(seed).standard_normal((count, 5), np.float32)


def agrees(model, x, atol=1e-5):
    """Predict on the card, and check that against a copy on the CPU."""
    found = model.predict(x)
    np.testing.assert_allclose(found, model.compatibility_layer().predict(x), atol=atol)
    return found


def warmed(model, x):
    for _ in range(3):
        model.predict(x)
    return model


def others(seen):
    return seen["launches"] + seen["products"] + seen["fills"] + seen["device_copies"]


@pytest.mark.parametrize("network", [convolutional, attending])
def test_predict_is_one_launch_and_its_results_are_the_callers_own(network, traffic):
    model = network()
    batches = [batch_for(network, seed)[0] for seed in range(5)]
    results = [agrees(model, x) for x in batches]
    with traffic() as seen:
        again = model.predict(batches[0])
    assert (seen["graphs"], others(seen), seen["uploads"], seen["downloads"]) == (1, 0, 1, 1)
    np.testing.assert_array_equal(again, results[0])
    np.testing.assert_array_equal(model.predict(batches[4]), results[4])


def test_nearby_batch_sizes_share_a_graph(traffic):
    model = dense()
    with traffic() as seen:
        for count in range(33, 41):
            assert agrees(model, rows(count, count)).shape == (count, 4)
    assert (seen["captures"], seen["graphs"]) == (1, 6)
    assert all(n <= bucket_of(n) < 1.25 * n for n in range(1, 3000)) and bucket_of(0) == 0


def test_a_batch_whose_samples_meet_is_not_padded():
    model = ml.Graph(x := ml.Input(("n", 5)), x - ops.mean(x, 0))
    for seed in range(4):
        agrees(model, rows(9, seed))


def test_the_graphs_of_a_model_are_bounded_in_number_and_memory(traffic, monkeypatch):
    monkeypatch.setattr(replays, "MOST_GRAPHS", 2)
    model = dense()
    with traffic() as seen:
        for count in 1, 2, 3:
            warmed(model, rows(count))
    assert seen["captures"] == 2
    with traffic() as seen:
        for _ in range(40):
            model.predict(rows(3))
        model.predict(rows(1))
    assert (seen["captures"], seen["graphs"]) == (1, 11)
    monkeypatch.setattr(replays, "SHARE_OF_CARD", 1 << 40)
    with traffic() as seen:
        agrees(warmed(dense(), rows(2)), rows(2))
    assert seen["graphs"] == 0


@pytest.mark.parametrize("storage", ["float32", "int8"])
def test_a_graph_follows_its_weights(storage):
    model = ml.Sequential([L.Linear(5, 130), L.Linear(130, 130)])
    model.set_precision("float32", storage=storage)
    weight = warmed(model, rows(2))[1].weight
    weight.assign(weight.numpy() * 2)
    agrees(model, rows(2))
    warmed(model, rows(2))
    with ml.use_device("cpu"):
        model(rows(2))  # which takes the weights away, and leaves their blocks to others
    litter = [cupy.full(size, np.nan, np.float32) for size in (130 * 130 // 4, 130 * 130)]
    agrees(model, rows(2))
    assert all(np.isnan(array.get()).all() for array in litter)


def test_nothing_else_is_given_a_graphs_memory_until_it_goes():
    model = dense()
    model.predict(rows(8))
    level = POOL.used_bytes()
    warmed(model, rows(8))
    assert POOL.used_bytes() > level
    litter = [cupy.full(32, 7, np.float32) for _ in range(200)]
    agrees(model, rows(8, 1))
    assert all((array.get() == 7).all() for array in litter)
    del litter
    ml.trim_memory()
    assert POOL.used_bytes() <= level


def test_bad_indices_raise_as_in_plain_launches(traffic):
    ids = ml.Input(("n",), "int64")
    given, made = (ml.Graph(ids, L.Embedding(4, 2)(x)) for x in (ids, ids + 1))
    for model in given, made:
        with pytest.raises(ml.InputError) as plainly:
            model.predict(np.array([0, 5]))
        warmed(model, np.array([0, 1]))
        with pytest.raises(ml.InputError) as replayed:
            model.predict(np.array([0, 5]))
        assert str(replayed.value) == str(plainly.value)
        with traffic() as seen:
            agrees(model, np.array([2, 1]))
        assert (seen["graphs"], others(seen)) == (1, 0)


def test_what_cannot_be_recorded_goes_on_plainly(traffic):
    x = ml.Input(("n", 5))
    branching = ml.Graph(x, ops.cond(ops.sum(x) > 0, lambda x: x + 1, lambda x: x - 1, x))
    noisy = ml.Graph(x, x + ops.random_uniform((5,)))
    with traffic() as seen:
        for seed in range(5):
            agrees(branching, rows(2, seed))
        assert len({noisy.predict(rows(2)).tobytes() for _ in range(5)}) == 5
    assert seen["graphs"] == 0


def test_threads_and_a_users_own_stream_get_their_own_answers():
    model, wrong = warmed(dense(), rows(2)), []
    expected = [model.predict(rows(2, seed)) for seed in range(4)]

    def ask(seed):
        for _ in range(20):
            wrong.extend(np.flatnonzero(model.predict(rows(2, seed)) != expected[seed]))

    threads = [threading.Thread(target=ask, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    with cupy.cuda.Stream():
        ask(0)
    for thread in threads:
        thread.join()
    assert wrong == []


def trained(callbacks=(), optimizer=None):
    """A run with dropout, running statistics, a rate that changes, and a shorter last batch."""
    trainer = runs.trainer(optimizer, metrics=["accuracy"])
    history = trainer.fit(X, Y, batch_size=8, epochs=4, callbacks=list(callbacks))
    return weights(trainer.model).tolist(), history


def plainly(run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(CudaBackend, "replays", lambda self, patience: None)
        return run()


def test_a_replayed_run_equals_a_plain_one_bit_for_bit(monkeypatch, traffic):
    with traffic() as seen:
        found = trained()
    assert found == plainly(trained, monkeypatch)
    assert seen["graphs"] >= 4 * -(-len(X) // 8) - 4


class Own(ml.Layer, type="test_replay.Own"):
    inner: ml.Layer

    def forward(self, x):
        return self.inner(x) * 2


def grouped():
    model = runs.network()
    groups = [T.Group(model[0], weight_decay=0), T.Group(model[1], lr=0.2)]
    return runs.trainer(T.AdamW(0.05, groups=groups, schedule=T.CosineSchedule(9)), model)


def in_bfloat16():
    model = runs.network()
    model.set_precision("bfloat16", storage="bfloat16")
    return runs.trainer(model=model)


WHOLE_STEPS = {
    "bfloat16": in_bfloat16,
    "scheduled": runs.trainer,
    "no metric": lambda: runs.trainer(metrics=()),
    "grouped": grouped,
    "own layer": lambda: runs.trainer(model=Own(runs.network())),
    "clipped": lambda: runs.trainer(T.SGD(0.1, 0.9, 0.1, clip_norm=0.3, clip_value=0.1, l1=0.01)),
    "scaled": lambda: runs.trainer(
        T.RMSprop(centered=True, loss_scale=T.LossScale(4.0, growth_interval=2))
    ),
    "weighted": lambda: runs.trainer(loss=L.CrossEntropyLoss(weight=[1.0, 2.0, 5.0])),
}


@pytest.mark.parametrize("name", WHOLE_STEPS)
def test_a_whole_step_is_one_graph_and_two_copies(name, emulated, monkeypatch):
    counts = []

    class Counts(T.Callback):
        def on_step(self, trainer):
            counts.append(emulated.counts + emulated.launches)

    def run():
        trainer = WHOLE_STEPS[name]()
        history = trainer.fit(X, Y, batch_size=4, max_steps=9, callbacks=[Counts()])
        return weights(trainer.model).tolist(), history, trainer.optimizer.steps

    assert run() == plainly(run, monkeypatch)
    seen = counts[6] - counts[5]
    own_input = name == "own layer"  # a user's code is given a copy of the batch
    assert (seen["graphs"], others(seen) - own_input, seen["copy_each"]) == (1, 2, 2), seen
    assert (seen["uploads"], seen["downloads"], seen["syncs"]) == (3, 0, 0)


@pytest.mark.parametrize(
    "loss, metrics, targets",
    [
        (L.MSELoss, ["mae", "mse"], np.eye(3, dtype="float32")[Y]),
        (L.BCEWithLogitsLoss, ["binary_accuracy"], np.eye(3, dtype="float32")[Y]),
        (L.CrossEntropyLoss, ["top2_accuracy"], np.eye(3, dtype="float32")[Y]),
    ],
)
def test_metrics_are_replayed_also_by_a_later_fit(loss, metrics, targets, traffic, monkeypatch):
    def run():
        trainer = runs.trainer(loss=loss(), metrics=metrics)
        trainer.fit(X[:40], targets[:40], batch_size=8)
        with traffic() as seen:
            history = trainer.fit(X[:40], targets[:40], batch_size=8, epochs=2)
        counts.append(seen)
        return weights(trainer.model).tolist(), history

    counts = []
    assert run() == plainly(run, monkeypatch)
    assert counts[0]["graphs"] >= 5 and counts[0]["captures"] == counts[0]["optimizer_step"] == 0


def test_a_frozen_rate_is_found_and_changes_nothing(monkeypatch):
    expected = trained()
    monkeypatch.setattr(recording, "number_on_card", lambda value: None)
    with pytest.warns(ml.MindLayersWarning, match="graph gave other numbers"):
        assert trained() == expected
    monkeypatch.setattr(replays, "_same_bits", lambda *_: True)
    assert trained() != expected


def test_an_update_that_takes_its_rate_by_value_stays_outside_the_graph(monkeypatch, traffic):
    monkeypatch.setattr("mindlayers._backends.cuda.overrides.optimizers.MOST_STATES", 0)
    with traffic() as seen:
        found = trained()
    assert found == plainly(trained, monkeypatch) and seen["graphs"] > 12


def test_settings_that_change_between_steps_are_used(monkeypatch):
    class Changes(T.Callback):
        def on_step(self, trainer):
            changes = {4: ("lr", 0.01), 8: ("momentum", 0.5), 12: ("clip_norm", 0.1)}
            changes |= {15: ("accumulate", 2), 18: ("accumulate", 1)}
            if trainer.step in changes:
                setattr(trainer.optimizer, *changes[trainer.step])
            if trainer.step == 21:
                trainer.model[0].weight.assign(trainer.model[0].weight * 0.5)
            if trainer.step in (5, 10):
                view = trainer.model[0].weight.reshape(-1)
                given.append((view, view.numpy().copy()))

    def run():
        return trained([Changes()], T.SGD(0.1, 0.9))

    given = []
    assert run() == plainly(run, monkeypatch)
    assert all((tensor.numpy() == values).all() for tensor, values in given)


def test_labels_that_are_ignored_only_later_are_not_counted(monkeypatch):
    def run():
        y = Y.copy()
        y[[21, 30]] = -100
        return runs.trainer().fit(X, y, batch_size=4, shuffle=False)

    assert run() == plainly(run, monkeypatch)


def test_a_replay_whose_update_was_skipped_is_compared_again(monkeypatch):
    def run():
        optimizer = T.Adam(loss_scale=T.LossScale(2.0**22), schedule=T.CosineSchedule(30))
        trainer = runs.trainer(optimizer, runs.network(False))
        trainer.model.set_precision("float16", storage="float32")
        trainer.fit(X, Y, batch_size=4, epochs=2)
        return weights(trainer.model).tolist(), trainer.optimizer.loss_scale.value

    expected = plainly(run, monkeypatch)
    assert run() == expected and 2.0**8 < expected[1] <= 2.0**19
    monkeypatch.setattr(recording, "number_on_card", lambda value: None)
    with pytest.warns(ml.MindLayersWarning, match="graph gave other numbers"):
        assert run() == expected


@pytest.mark.parametrize("bad_step", [2, 3, 7])
@pytest.mark.parametrize("fault", ["nan", "index"])
def test_a_whole_step_that_fails_changes_nothing(fault, bad_step, monkeypatch):
    def start():
        network = runs.network()
        x, ids = ml.Input(("n", 5)), ml.Input(("n",), "int64")
        return runs.trainer(model=ml.Graph((x, ids), network(x + L.Embedding(4, 5)(ids + 1))))

    x, ids, settings = X.copy(), Y.copy(), {"batch_size": 4, "shuffle": False}
    (x if fault == "nan" else ids)[4 * bad_step - 1] = np.nan if fault == "nan" else 3
    failing, whole = start(), start()
    with pytest.raises(T.DivergedError if fault == "nan" else ml.InputError):
        failing.fit((x, ids), Y, **settings)
    assert failing.step == failing.optimizer.steps == bad_step - 1
    expected = plainly(lambda: whole.fit((X, Y), Y, **settings), monkeypatch)
    assert failing.fit((X, Y), Y, **settings) == expected
    assert failing.model.equals(whole.model)


@pytest.mark.parametrize("bad_step, accumulate", [(1, 1), (2, 1), (3, 1), (7, 1), (7, 2)])
def test_a_callback_never_sees_the_statistics_of_a_failed_step(bad_step, accumulate):
    x, seen = X.copy(), []
    x[4 * bad_step - 1] = np.nan

    class Saves(T.Callback):
        def on_step(self, trainer):
            seen.append(trainer.model.to_json())

    trainer = runs.trainer(T.Adam(accumulate=accumulate))
    with pytest.raises(T.DivergedError):
        trainer.fit(x, Y, batch_size=4, shuffle=False, callbacks=[Saves()])
    assert len(seen) > bad_step
    assert all(ml.from_json(saved).equals(trainer.model) for saved in seen[bad_step - 1 :])


def test_a_frozen_dropout_counter_is_found_and_changes_nothing(monkeypatch):
    expected = trained()
    monkeypatch.setattr(recording, "step_on_card", lambda step: None)
    with pytest.warns(ml.MindLayersWarning, match="graph gave other numbers"):
        assert trained() == expected
    monkeypatch.setattr(replays, "_same_bits", lambda *_: True)
    assert trained() != expected


def test_a_weight_that_is_assigned_between_steps_is_used(monkeypatch):
    class Halves(T.Callback):
        def on_step(self, trainer):
            if trainer.step % 7 == 0:
                trainer.model[0].weight.assign(trainer.model[0].weight * 0.5)

    def run():
        return trained([Halves()], T.SGD(0.1, accumulate=2))

    assert run() == plainly(run, monkeypatch)


def test_a_trainer_keeps_no_graph_of_weights_that_have_left():
    trainer = runs.trainer()
    trainer.fit(X, Y, batch_size=8)
    (step, *_) = trainer._run_state.programs.captured
    assert step.replay.whole_steps._graphs
    with ml.use_device("cpu"):
        trainer.model(X)
    assert not step.replay.whole_steps._graphs


def test_a_seed_gives_predict_the_same_dropout_masks_as_on_the_cpu():
    model = ml.Sequential([L.Linear(5, 4), L.Dropout(0.5)])

    def answers():
        ml.seed(1)
        with T.keep_dropout():
            return [model.predict(rows(9)) for _ in range(5)]

    found = answers()
    with ml.use_device("cpu"):
        np.testing.assert_allclose(found, answers(), atol=1e-5)


def test_dropout_that_is_off_does_not_stop_a_replay(traffic):
    layer = L.TransformerEncoderLayer(4, 2, 4, dropout=0.5)
    x = np.ones((2, 3, 4), np.float32)
    model = warmed(ml.Sequential([L.Dropout(0.5), layer]), x)
    with traffic() as seen:
        model.predict(x)
    assert others(seen) == 0

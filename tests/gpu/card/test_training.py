"""The trainer on the card: the CPU's results, with nothing read back between steps."""

import io
import pickle
from contextlib import ExitStack

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training as T
from tests.training import ranks, runs

X, Y = runs.data()
OPTIMIZERS = {
    "scheduled": lambda: None,
    "clipped": lambda: T.SGD(0.1, 0.9, 0.1, clip_norm=0.3, clip_value=0.1, accumulate=2, l1=0.01),
    "scaled": lambda: T.RMSprop(centered=True, loss_scale=T.LossScale(4.0, growth_interval=2)),
    "lbfgs": lambda: T.LBFGS(0.5, max_iter=2, line_search_fn=None, l2=0.01),
}


def reloaded(trainer):
    file = io.BytesIO()
    trainer.save(file)
    return T.Trainer.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_resumes_exactly_here_and_closely_across_devices(name):
    def start():
        metrics = ["accuracy", "top2_accuracy"]
        return runs.trainer(OPTIMIZERS[name](), metrics=metrics, keep_best=True)

    def fit(trainer, steps):
        trainer.fit(X, Y, batch_size=16, max_steps=steps, validation=(X, Y))
        return trainer

    whole = fit(start(), 6)
    resumed = fit(reloaded(fit(start(), 1)), 6)
    assert resumed.model.equals(whole.model) and resumed.history == whole.history
    moved = fit(start(), 1)
    with ml.use_device("cpu"):
        moved = fit(reloaded(moved), 3)
    fit(moved, 6)
    np.testing.assert_allclose(runs.weights(moved.model), runs.weights(whole.model), atol=1e-3)
    assert moved.history == [pytest.approx(entry, 1e-3) for entry in whole.history]


def test_steps_upload_only_their_batches_and_read_nothing(emulated):
    trainer, counts = runs.trainer(T.Adam(clip_norm=1.0), metrics=["accuracy"]), []
    trainer.model.set_precision("float16", storage="float32")

    class Counts(T.Callback):
        def on_step(self, trainer):
            counts.append(emulated.counts.copy())

    trainer.fit(X, Y, batch_size=4, max_steps=8, callbacks=[Counts()])
    seen = counts[5] - counts[2]
    assert (seen["downloads"], seen["syncs"]) == (0, 0)
    scalars = 3 * 8  # the step's number, its batch's weight and its rate
    assert seen["uploaded_bytes"] == 3 * (X[:4].nbytes + Y[:4].nbytes + scalars)


def test_a_batch_is_made_only_after_the_step_before_it():
    def batches():
        for start in range(0, 24, 4):
            steps.append(trainer.step)
            yield X[start : start + 4], Y[start : start + 4]

    trainer, steps = runs.trainer(), []
    trainer.fit(batches())
    assert steps == [0, 1, 2, 3, 4, 5]


def test_a_captured_step_equals_the_eager_one_across_a_change_of_device(monkeypatch):
    class Moves(T.Callback):
        def on_step(self, trainer):
            if trainer.step == 3:
                blocks.enter_context(ml.use_device("cpu"))
            elif trainer.step == 6:
                blocks.close()

    def run():
        trainer = runs.trainer()
        trainer.fit(X, Y, batch_size=4, max_steps=9, callbacks=[Moves()])
        return runs.weights(trainer.model).tolist(), len(trainer._run_state.programs.captured)

    with ExitStack() as blocks:
        weights, programs = run()
        monkeypatch.setattr("mindlayers._compile.step_cache._MOST_PROGRAMS", 0)
        assert programs == 1 and run() == (weights, 0)


def test_a_bad_target_that_a_captured_step_finds_late_names_the_loss():
    targets = np.eye(3, dtype="float32")[Y]
    targets[13] = 2
    trainer = runs.trainer(loss=L.BCEWithLogitsLoss(), metrics=())
    with pytest.raises(ml.InputError, match="BCEWithLogitsLoss"):
        trainer.fit(X, targets, batch_size=4, max_steps=6, shuffle=False, check_labels=False)
    assert trainer.step == 3 and trainer._run_state.programs.captured


def test_an_overflow_skips_the_update_and_halves_the_scale():
    trainer = runs.trainer(T.Adam(loss_scale=T.LossScale(2.0**40)), runs.network(False))
    trainer.model.set_precision("float16", storage="float32")
    before = runs.weights(trainer.model)
    trainer.fit(X, Y)
    np.testing.assert_array_equal(runs.weights(trainer.model), before)
    assert trainer.optimizer.loss_scale.value == 2.0**38


def test_a_nan_found_late_winds_the_run_back_to_its_step():
    x, settings = X.copy(), {"batch_size": 8, "shuffle": False}
    x[17] = np.nan
    failing, whole = runs.trainer(), runs.trainer()
    with pytest.raises(T.DivergedError, match=r"step 3: the loss is nan.*at '0'; row 17 of x"):
        failing.fit(x, Y, **settings)
    assert failing.step == 2
    assert failing.fit(X, Y, **settings) == whole.fit(X, Y, **settings)
    assert failing.model.equals(whole.model)


def test_a_step_of_the_users_own_is_never_given_the_gradients_of_a_nan():
    taken = []

    class Noting(T.SGD):
        def step(self, gradients):
            taken.append(self.steps)
            super().step(gradients)

    x = X.copy()
    x[17] = np.nan
    with pytest.raises(T.DivergedError, match="step 3"):
        runs.trainer(Noting()).fit(x, Y, batch_size=8, shuffle=False)
    assert taken == [0, 1]


def test_a_bad_index_made_on_the_card_winds_the_run_back_too():
    def trainer():
        ml.seed(0)
        ids = ml.Input(("n",), "int64")
        return runs.trainer(model=ml.Graph(ids, L.Embedding(4, 3)(ids + 1)))

    ids, settings = Y.copy(), {"batch_size": 8, "shuffle": False}
    ids[17] = 3
    failing, whole = trainer(), trainer()
    with pytest.raises(ml.InputError, match="from 0 to 3, found 4"):
        failing.fit(ids, Y, **settings)
    assert failing.step == 2
    assert failing.fit(Y, Y, **settings) == whole.fit(Y, Y, **settings)
    assert failing.model.equals(whole.model)


@pytest.mark.parametrize("job", ["on_cards", "on_pretended_cards"])
def test_two_ranks_equal_one(job, tmp_path, request):
    if job == "on_pretended_cards":
        request.getfixturevalue("emulated")
    expected = runs.weights(ranks.fitted("dropout").model)
    done = runs.under_mpi(["-m", "tests.training.ranks", job], tmp_path)
    assert done.returncode == 0, done.stderr
    for rank in (0, 1):
        weights, card, sums = pickle.loads((tmp_path / f"found_{rank}.pickle").read_bytes())
        np.testing.assert_allclose(weights, expected, atol=5e-5)
        if job == "on_pretended_cards":
            assert card == rank and sums >= 16


def test_a_script_of_two_stages_restarts_across_devices(tmp_path):
    def script(last, name):
        trainer, file = runs.trainer(), {"checkpoint": tmp_path / name, "resume": True}
        trainer.model.predict(X)
        trainer.fit(X, Y, **file)
        trainer.model[0].weight.assign(trainer.model[0].weight * 0.5)
        trainer.fit(X, Y, epochs=last, **file)
        return runs.weights(trainer.model)

    with ml.use_device("cpu"):
        script(2, "moved")
    np.testing.assert_allclose(script(3, "moved"), script(3, "whole"), atol=1e-3)

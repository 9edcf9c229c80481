"""Weighted batches, lists of batches, integer one-hot labels and models of one batch size."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training as T
from tests.training import runs

X, Y = runs.data()  # 43 rows
W = np.r_[np.zeros(8), np.linspace(0.5, 2, 35)]
ONE_HOT = np.eye(3, dtype=int)[Y]
IN_ORDER = {"batch_size": 8, "shuffle": False}
IDS = np.random.default_rng(0).integers(0, 7, (43, 4))


def cut(*columns, size=8):
    return [tuple(column[n : n + size] for column in columns) for n in range(0, 43, size)]


def linear():
    return L.Linear(5, 3)


def run(build, *data, loss=None, metrics=(), **settings):
    """The weights after two epochs, and then the scores."""
    ml.seed(0)
    trainer = T.Trainer(build(), loss or L.CrossEntropyLoss(), T.SGD(0.1), metrics=metrics)
    scores = trainer.fit(*data, epochs=2, **settings)[-1]
    return pytest.approx([*runs.weights(trainer.model), *scores.values()], rel=1e-4, abs=1e-6)


def same(first, second):
    assert first.expected == second


class Two(ml.Layer):
    body: ml.Layer = ml.child(lambda layer: linear())

    def forward(self, x, other):
        return self.body(x + other)


class Optional(Two):
    def forward(self, x, other=0.0):
        return self.body(x + other)


class Masked(ml.Layer):
    table: ml.Layer = ml.child(lambda layer: L.Embedding(7, 3))

    def forward(self, ids, attention_mask=None):
        steps = self.table(ids)
        return (steps if attention_mask is None else steps * attention_mask[..., None]).sum(1)


def recurrent():
    return ml.Sequential([L.LSTM(1, 4), L.LastStep(), L.Linear(4, 3)])


def normalised():
    return ml.Sequential([L.BatchNorm1d(5), linear()])


@pytest.mark.parametrize(
    ("build", "x"), [(linear, X), (normalised, X), (recurrent, X[..., None]), (Masked, IDS)]
)
def test_weights_in_batches_and_items_count_as_sample_weight_does(build, x):
    expected = run(build, x, Y, sample_weight=W, validation=(x, Y, W), **IN_ORDER)
    batches, items = cut(x, Y, W), list(zip(x, Y, W))
    same(run(build, lambda: iter(batches), validation=lambda: iter(batches)), expected)
    same(run(build, batches, validation=batches), expected)
    same(run(build, items, validation=items, **IN_ORDER), expected)
    model = build()
    for given in batches, iter(batches):
        np.testing.assert_allclose(T.predict(model, given), model.predict(x), atol=1e-5)


def test_a_data_loader_gives_weights_to_a_model_of_one_input_or_two():
    loader = pytest.importorskip("torch").utils.data.DataLoader
    for build, x, rows in (linear, X, X), (Two, (X, X), zip(X, X)):
        batches = loader(list(zip(rows, Y, W)), batch_size=8)
        expected = run(build, x, Y, sample_weight=W, **IN_ORDER)
        same(run(build, batches), expected)
        same(run(build, list(batches)), expected)


def test_three_parts_are_two_inputs_where_the_model_shows_that():
    same(run(Two, cut(X, X, Y)), run(Two, (X, X), Y, **IN_ORDER))
    mask = (IDS > 1).astype("float32")
    same(run(Masked, cut(IDS, mask, Y)), run(Masked, (IDS, mask), Y, **IN_ORDER))
    with pytest.raises(ml.InputError, match=r"Write \(\(x, other\), targets\) or \(\(x,\)"):
        run(Optional, lambda: cut(X, Y, W))
    spelt = [((x,), y, w) for x, y, w in cut(X, Y, W)]
    same(run(Optional, spelt), run(Optional, X, Y, sample_weight=W, **IN_ORDER))


def test_bad_weights_name_their_batch():
    with pytest.raises(ml.InputError, match="batch 1: weights, row 0: expected a finite"):
        run(linear, cut(X, Y, -W))
    with pytest.raises(ml.InputError, match="batch 6: expected weights in every batch"):
        run(linear, cut(X, Y, W) + cut(X, Y))


def tagger():
    return ml.Sequential([L.Embedding(7, 4), L.Linear(4, 3)])


def pooled():
    return ml.Sequential([L.Embedding(7, 4), L.MaskedMean(), L.Linear(4, 3)])


def flattening():
    return ml.Sequential([L.Flatten(), L.Linear(5, 1)])


@pytest.mark.parametrize("size", [3, 8])
@pytest.mark.parametrize(
    ("build", "x", "y", "loss"),
    [
        (linear, X, Y, None),
        (linear, X, np.array(["a", "b", "c"])[Y], None),
        (linear, X, X[:, :3], L.MSELoss()),
        (lambda: L.Linear(5, 5), X, X, L.MSELoss()),
        (flattening, X[:, None], X[:, :1], L.MSELoss()),
        (tagger, IDS, IDS % 3, None),
        (pooled, IDS, Y, None),
    ],
)
def test_a_list_may_hold_batches_or_rows(build, x, y, loss, size):
    expected = run(build, x, y, loss=loss, batch_size=size, shuffle=False, validation=(x, y))
    batches, rows = cut(x, y, size=size), list(zip(x, y))
    same(run(build, batches, loss=loss, validation=batches), expected)
    same(run(build, x, y, loss=loss, batch_size=size, shuffle=False, validation=batches), expected)
    same(run(build, rows, loss=loss), run(build, x, y, loss=loss))


def test_a_batch_size_makes_rows_of_items_that_could_be_either():
    x, settings = X[:40].reshape(10, 4, 5), {"loss": L.MSELoss(), "batch_size": 5}
    same(run(linear, list(zip(x, x[..., :3])), **settings), run(linear, x, x[..., :3], **settings))


@pytest.mark.parametrize(
    "loss",
    [
        L.CrossEntropyLoss(weight=(1, 2, 3)),
        lambda z, y: ml.ops.cross_entropy(z, y, None, 0, "none"),
    ],
)
def test_integer_one_hot_labels_train_as_floats_do(loss):
    settings = {"loss": loss, "metrics": ["accuracy"], "class_weight": "balanced"}
    floats = ONE_HOT.astype("float32")
    expected = run(linear, X, floats, validation=0.2, **settings)
    for data in (X, ONE_HOT), (X, ONE_HOT.astype("uint8")), (list(zip(X, ONE_HOT)),):
        same(run(linear, *data, validation=0.2, **settings), expected)
    same(run(linear, cut(X, ONE_HOT), **settings), run(linear, cut(X, floats), **settings))


def test_integers_that_only_look_one_hot_stay_class_numbers():
    def by_position():
        return ml.Sequential([L.Linear(5, 6), L.Unflatten(1, (2, 3))])

    model = by_position()
    found = T.Trainer(model, L.CrossEntropyLoss(), T.SGD()).evaluate(X, ONE_HOT)["loss"]
    assert found == pytest.approx(L.CrossEntropyLoss()(model(X), ONE_HOT).item(), 1e-5)
    several = ONE_HOT.copy()
    several[17] = 1
    with pytest.raises(ml.InputError, match=r"y, row 17: expected a one-hot row.*BCEWithLogits"):
        run(linear, X, several)


def fixed(size):
    x = ml.Input((size, 5))
    return ml.Graph(x, linear()(x).reshape((size, -1)))


@pytest.mark.parametrize("size", [1, 4])
def test_a_graph_of_one_batch_size_trains_as_a_free_one_does(size):
    settings = {"validation": (X, Y, W), "drop_last": size > 1, "metrics": ["accuracy", "auc"]}
    expected = run(linear, X, Y, batch_size=size, sample_weight=W, **settings)
    for build in lambda: fixed(size), lambda: ml.Sequential([fixed(size), L.Identity()]):
        same(run(build, X, Y, sample_weight=W, **settings), expected)
    ml.seed(0)
    model = fixed(size)
    ml.seed(0)
    np.testing.assert_allclose(T.predict(model, X), linear().predict(X), atol=1e-5)


def test_batches_that_a_fixed_graph_cannot_take_are_refused():
    with pytest.raises(ml.SettingError, match="exactly 4, found 8"):
        run(lambda: fixed(4), X, Y, batch_size=8)
    with pytest.raises(ml.SettingError, match="would have 3: pass drop_last=True"):
        run(lambda: fixed(4), X, Y)
    x = ml.Input((4, 5))
    with pytest.raises(ml.InputError, match="give a multiple of 4 rows"):
        T.predict(ml.Graph(x, x - x.mean(0)), X)


def test_a_forward_that_takes_one_batch_size_is_tried_with_that():
    class Eight(Two):
        def forward(self, x):
            return self.body(x.reshape((8, 5)))

    settings = {"batch_size": 8, "drop_last": True}
    same(run(Eight, X, Y, **settings), run(linear, X, Y, **settings))


def test_a_best_accuracy_of_version_1_is_not_compared_with_one_of_whole_rows(tmp_path):
    path = shutil.copy(Path(__file__).parent / "version_1" / "several_labels.json", tmp_path)
    trainer, data = T.Trainer.load(path), (np.eye(4, dtype="float32"), np.eye(4)[:, :3])
    with pytest.raises(ml.SettingError, match="counted each label"):
        trainer.fit(*data, validation=data, epochs=3)
    history = trainer.fit(*data, validation=data, epochs=3, new_epoch=True)
    assert trainer.best_epoch == 3 and history[2]["val_accuracy"] < history[1]["val_accuracy"]

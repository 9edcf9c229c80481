"""Scores are right or refused, and "best" compares like with like."""

import numpy as np
import pytest
import torch
from sklearn import metrics

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers import training as T
from tests.training import runs

X, Y = runs.data()
Z = X[:, :1]  # logits
YES = (X[:, :1] + X[:, 1:2] > 0).astype("float32")
SEVERAL = (X[:, :3] + X[:, 2:] > 0).astype("float32")


def own(function, **fields):
    """A layer of the user's own that calls `function`."""
    body = {"forward": lambda self, *inputs: function(*inputs), **fields}
    return type("Own", (ml.Layer,), {**body, "__annotations__": dict.fromkeys(fields, object)})()


def scored(loss, x, y, metric="accuracy", model=None, batch_size=8):
    trainer = T.Trainer(model or L.Identity(), loss, T.SGD(), metrics={"it": metric})
    return trainer.evaluate(x, y, batch_size=batch_size)


def focal(z, y):
    right = ops.sigmoid(z) * y + (1 - ops.sigmoid(z)) * (1 - y)
    return -((1 - right) ** 2 * ops.log(right)).mean()


def reads_values(z, y):
    assert np.isfinite(z.numpy()).all()
    return ops.binary_cross_entropy_with_logits(z, y)


def of_probabilities(p, y):
    return -(y * ops.log(p) + (1 - y) * ops.log(1 - p)).mean()


ON_LOGITS = [
    ops.binary_cross_entropy_with_logits,
    lambda z, y: ops.binary_cross_entropy_with_logits(z / 2, y),
    lambda z, y: (ops.softplus(z) - y * z).mean(),
    lambda z, y: ops.relu(1 - (2 * y - 1) * z).mean(),
    focal,
    reads_values,
]


@pytest.mark.parametrize("loss", ON_LOGITS)
@pytest.mark.parametrize(("z", "y"), [(Z, YES), (X[:, :3], SEVERAL)])
def test_accuracy_cuts_the_logits_of_a_users_loss_at_zero(loss, z, y):
    assert scored(own(loss), z, y, "binary_accuracy")["it"] == pytest.approx(((z > 0) == y).mean())


@pytest.mark.parametrize("loss", [of_probabilities, ops.binary_cross_entropy, ops.mse_loss])
def test_accuracy_cuts_probabilities_at_a_half(loss):
    expected = pytest.approx(metrics.accuracy_score(YES, Z > 0))
    assert scored(own(loss), Z, YES, model=L.Sigmoid())["it"] == expected
    assert scored(own(loss), 1 / (1 + np.exp(-Z)), YES)["it"] == expected


def test_accuracy_follows_a_users_labels_and_axes():
    hinge = own(lambda z, y: ops.relu(1 - y * z).mean())
    assert scored(hinge, Z, 2 * YES - 1)["it"] == pytest.approx(((Z > 0) == YES).mean())
    padded = own(lambda z, y: ops.cross_entropy(z, y, ignore_index=0))
    expected = metrics.accuracy_score(Y[Y > 0], X[Y > 0, :3].argmax(1))
    assert scored(padded, X[:, :3], Y)["it"] == pytest.approx(expected)
    for padding in 0, -1:

        def masked(z, y, padding=padding):
            each = ops.cross_entropy(z / 2, ops.maximum(y, 0), reduction="none")
            return (each * (y != padding)).sum() / (y != padding).sum()

        labels = np.where(Y > 0, Y, padding)
        found = scored(own(masked), X[:, :3], labels, batch_size=1)
        assert found["it"] == pytest.approx(expected)
    generator = np.random.default_rng(0)
    z, y = generator.normal(size=(9, 4, 4)), generator.integers(4, size=(9, 4))
    last = own(lambda z, y: ops.cross_entropy(z.reshape(-1, 4), y.reshape(-1)))
    assert scored(last, z, y)["it"] == pytest.approx((z.argmax(2) == y).mean())
    assert scored(own(ops.cross_entropy), z, y)["it"] == pytest.approx((z.argmax(1) == y).mean())


@pytest.mark.parametrize(
    ("loss", "z", "y", "message"),
    [
        (own(lambda z, y: ops.mse_loss(z, 2 * y - 1)), Z, YES, "logits or probabilities"),
        (L.MSELoss(), Z, 2 * YES - 1, "labels from 0 to 1"),
        (L.MSELoss(), X[:, :3], SEVERAL, "one-hot"),
        (own(lambda z, y: ops.cross_entropy(z, y - 1)), X[:, :3], Y + 1, "labels from 0 to 2"),
    ],
)
def test_an_accuracy_without_a_clear_meaning_is_refused(loss, z, y, message):
    with pytest.raises(ml.MindLayersError, match=message):
        scored(loss, z, y)


def auc(score, y):
    pairs = y * (1 - y.T)
    return (pairs * (score > score.T)).sum() / pairs.sum()


def rmse(z, y):
    return ops.sqrt(ops.mse_loss(z, y))


@pytest.mark.parametrize(
    ("metric", "reference"),
    [(auc, metrics.roc_auc_score), (rmse, metrics.root_mean_squared_error)],
)
def test_a_users_metric_is_that_of_the_whole_set(metric, reference):
    model = L.Linear(5, 1)
    trainer = T.Trainer(model, L.MSELoss(), T.SGD(0), metrics={"it": own(metric)})
    expected = pytest.approx(reference(YES, model.predict(X)), 1e-5)
    entry = trainer.fit(X, YES, batch_size=3, validation=(X, YES))[0]
    assert entry["it"] == expected and entry["val_it"] == expected
    assert trainer.evaluate(X, YES, batch_size=1)["it"] == expected


def test_a_users_loss_is_that_of_the_whole_set():
    y = np.where(np.arange(43) % 5 < 2, -100, Y)
    weighted = own(lambda z, y: ops.cross_entropy(z, y, [1.0, 9.0, 2.0]))
    theirs = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 9.0, 2.0]))
    expected = theirs(torch.tensor(X[:, :3]), torch.tensor(y)).item()
    assert scored(weighted, X[:, :3], y)["loss"] == pytest.approx(expected, 1e-5)
    model = L.Linear(5, 1)
    summed = T.Trainer(model, own(lambda z, y: ((z - y) ** 2).sum()), T.SGD(0))
    entry = summed.fit(X, YES, batch_size=8, validation=(X, YES))[0]
    mean = pytest.approx(metrics.mean_squared_error(YES, model.predict(X)), 1e-5)
    assert entry["loss"] == mean and entry["val_loss"] == mean


def test_an_output_that_is_one_number_is_averaged():
    model, loss = own(lambda x: (x, (x**2).mean())), own(lambda o, y: rmse(o[0], y) + o[1])
    expected = metrics.root_mean_squared_error(YES, Z) + (Z**2).mean()
    assert scored(loss, Z, YES, loss, model) == pytest.approx({"loss": expected, "it": expected})


def test_a_metric_that_cannot_see_all_rows_has_to_be_a_mean():
    many = np.zeros((20000, 1), "float32")
    with pytest.raises(ml.SettingError, match="too much memory"):
        scored(L.MSELoss(), many, many, own(auc))
    sideways = own(lambda x: x.T), own(lambda z, y: ops.l1_loss(z.T, y))
    with pytest.raises(ml.SettingError, match=r"a row for each input.*reduction"):
        scored(sideways[1], Z, YES, sideways[1], sideways[0])
    declared = own(lambda z, y: ops.l1_loss(z.T, y), reduction="mean")
    found = scored(sideways[1], Z, YES, declared, sideways[0])
    assert found == pytest.approx(dict.fromkeys(found, metrics.mean_absolute_error(YES, Z)))


def graph_of(*last):
    row = ml.Input(("batch", 5))
    value = L.Linear(5, 3)(row)
    for function in last:
        value = function(value)
    return ml.Graph(row, value)


def written_out(z):
    return ops.exp(z) / ops.exp(z).sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("last", "loss", "y", "message"),
    [
        ([ops.softmax], L.CrossEntropyLoss(), Y, "ends in softmax"),
        ([L.Softmax(), L.Dropout(), L.Flatten()], L.CrossEntropyLoss(), Y, "ends in softmax"),
        ([written_out], L.CrossEntropyLoss(), Y, "ends in softmax"),
        ([ops.softmax], own(lambda z, y: 2 * ops.cross_entropy(z, y)), Y, "ends in softmax"),
        ([ops.sigmoid], L.CrossEntropyLoss(), Y, "ends in sigmoid"),
        ([ops.sigmoid], L.BCEWithLogitsLoss(), SEVERAL, "use BCELoss"),
        ([lambda z: 1 / (ops.exp(-z) + 1)], L.BCEWithLogitsLoss(), SEVERAL, "use BCELoss"),
        ([ops.sigmoid], own(focal), SEVERAL, "ends in sigmoid"),
        ([L.LogSoftmax()], L.BCEWithLogitsLoss(), SEVERAL, "ends in log_softmax"),
        ([ops.softmax], L.NLLLoss(), Y, "gives probabilities"),
        ([], L.NLLLoss(), Y, "LogSoftmax"),
        ([], L.KLDivLoss(), np.eye(3)[Y], "LogSoftmax"),
        ([lambda z: z * 9], L.BCELoss(), SEVERAL, "not a logit"),
        ([], L.BCEWithLogitsLoss(), 2 * SEVERAL - 1, "target"),
        ([lambda z: z[:, :1]], L.CrossEntropyLoss(), YES, "one value for each row"),
    ],
)
def test_outputs_of_another_kind_than_the_loss_takes_are_refused(last, loss, y, message):
    ml.seed(0)
    trainer = T.Trainer(graph_of(*last), loss, T.SGD())
    for attempt in trainer.fit, trainer.evaluate:
        with pytest.raises(ml.MindLayersError, match=message):
            attempt(X, y)
    assert trainer.step == 0


@pytest.mark.parametrize(
    ("last", "loss"),
    [
        ([L.LogSoftmax()], L.CrossEntropyLoss()),
        ([L.LogSoftmax()], L.NLLLoss()),
        ([ops.softmax, ops.log], L.CrossEntropyLoss()),
        ([ops.softmax, ops.log], L.NLLLoss()),
    ],
)
def test_log_probabilities_give_the_true_loss(last, loss):
    model = graph_of(*last)
    expected = metrics.log_loss(Y, torch.tensor(model.predict(X)).double().softmax(1))
    assert T.Trainer(model, loss, T.SGD(0)).fit(X, Y)[0]["loss"] == pytest.approx(expected, 1e-5)


def test_logits_that_only_happen_to_lie_between_0_and_1_are_accepted():
    model = L.Linear(2, 2, weight=np.eye(2), use_bias=False)
    for x in np.eye(2), np.full((2, 2), 0.5), np.array([[0.2, 0.3], [0.1, 0.6]]):
        assert T.Trainer(model, L.CrossEntropyLoss(), T.SGD(0)).fit(x, [0, 1])


def with_value(array, row, value):
    array = array.copy()
    array[row] = value
    return array


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_validation_row_that_is_not_finite_is_named(value):
    bad, trainer = with_value(X, 30, value), runs.trainer(model=L.Linear(5, 3))
    with pytest.raises(ml.InputError, match="row 30 of validation x is not finite"):
        trainer.fit(X, Y, validation=(bad, Y))
    with pytest.raises(ml.InputError, match="row 30 of x is not finite"):
        trainer.evaluate(bad, Y)
    assert trainer.step == 0
    with pytest.raises(T.DivergedError, match="row 30 of validation x"):
        trainer.fit(X, Y, validation=list(zip(bad, Y)))
    assert len(trainer.fit(X, Y, epochs=1, validation=(X, Y))) == 1


def test_an_output_or_a_target_that_is_nan_is_named():
    model = ml.Sequential([own(ops.sqrt), L.Linear(5, 3)])
    with pytest.raises(T.DivergedError, match=r"val_loss is nan.* row 7 of validation x"):
        runs.trainer(model=model).fit(abs(X), Y, validation=(with_value(abs(X), 7, -1), Y))
    masked = own(lambda z, y: ops.where(ops.isnan(y), 0.0, z - y).mean())
    with pytest.raises(ml.InputError, match="it is nan: row 4 of y"):
        scored(masked, Z, with_value(YES, 4, np.nan), "mae")
    with pytest.raises(ml.InputError, match="every label in y is ignored"):
        runs.trainer().evaluate(X, np.full(43, -100))


def test_a_model_may_take_nan_for_a_missing_value():
    model = ml.Sequential([own(lambda x: ops.where(ops.isnan(x), 0.0, x)), runs.network()])
    gaps = with_value(X, 3, np.nan)
    assert np.isfinite(runs.trainer(model=model).fit(gaps, Y, validation=(gaps, Y))[0]["val_loss"])


def test_a_monitored_metric_that_is_nan_stops_the_run():
    settings = {"metrics": {"odd": own(lambda z, y: z.mean() * np.nan)}, "patience": 2}
    assert np.isnan(runs.trainer(**settings).fit(X, Y)[0]["odd"])
    with pytest.raises(T.DivergedError, match="odd is nan"):
        runs.trainer(**settings, monitor="odd", mode="max").fit(X, Y, epochs=9)


@pytest.mark.parametrize(
    ("named", "mode", "best"),
    [
        ({"it": "accuracy"}, "auto", max),
        ({"it": L.CrossEntropyLoss()}, "auto", min),
        ({"inaccuracy": L.CrossEntropyLoss()}, "auto", min),
        ({"it": own(lambda z, y: -ops.cross_entropy(z, y))}, "max", max),
    ],
)
def test_a_metrics_direction_comes_from_what_it_is(named, mode, best):
    name = f"val_{next(iter(named))}"
    trainer = runs.trainer(metrics=named, monitor=name, mode=mode)
    history = trainer.fit(X, Y, epochs=5, validation=(X, Y))
    assert trainer.best_epoch == best(history, key=lambda entry: entry[name])["epoch"] > 1


def test_an_unknown_direction_has_to_be_given():
    named = {"my_accuracy": own(ops.cross_entropy)}
    plateau = T.SGD(schedule=T.PlateauSchedule(monitor="my_accuracy"))
    for attempt in (
        lambda: runs.trainer(metrics=named, monitor="my_accuracy").fit(X, Y),
        lambda: runs.trainer(plateau, metrics=named).fit(X, Y),
        lambda: T.PlateauSchedule(monitor="val_overlap").observe(0.5),
    ):
        with pytest.raises(ml.SettingError, match='mode="max"'):
            attempt()


def test_best_patience_and_plateau_start_anew_on_other_validation_data(tmp_path):
    hard, schedule = (X, (Y + 1) % 3), T.PlateauSchedule(0.5, 0)
    trainer = runs.trainer(T.Adam(0.05, schedule=schedule), patience=3)
    trainer.fit(X, Y, epochs=4, validation=(X, Y), checkpoint=tmp_path / "run")
    for run in trainer, T.Trainer.load(tmp_path / "run"):
        history = run.fit(X, Y, epochs=5, validation=hard)
        assert history[4]["val_loss"] > history[3]["val_loss"]
        assert run.best_epoch == 5 and history[4]["lr"] == history[3]["lr"]


def test_a_kept_best_model_is_not_dropped_for_other_data_unasked():
    trainer = runs.trainer(keep_best=True)
    trainer.fit(X, Y, epochs=3, validation=(X, Y))
    with pytest.raises(ml.InputError, match=r"best_model\(\).*new_epoch=True"):
        trainer.fit(X, Y, epochs=4, validation=(X, (Y + 1) % 3))
    trainer.fit(X, Y, epochs=4, validation=(X, (Y + 1) % 3), new_epoch=True)
    assert trainer.best_epoch == 4
    trainer.monitor, trainer.mode = "val_loss", "max"
    trainer.fit(X, Y, epochs=5, validation=(X, (Y + 1) % 3))
    assert trainer.best_epoch == 5


def test_the_best_model_is_that_of_the_best_epoch_whatever_happens_later():
    trainer = runs.trainer(keep_best=True, patience=3, min_delta=9.0)
    history = trainer.fit(X, Y, epochs=9, validation=(X, Y))
    assert trainer.stopped_early and len(history) == 4
    assert trainer.best_epoch == min(history, key=lambda entry: entry["val_loss"])["epoch"] == 4
    expected = trainer.model.predict(X)
    trainer.model.set_precision("bfloat16", storage="bfloat16")
    trainer.model.metadata["classes"] = ["a", "b", "c"]
    trainer.best_model()[0].weight.assign(np.zeros((8, 5)))
    np.testing.assert_array_equal(trainer.best_model().predict(X), expected)
    assert trainer.best_model().metadata["classes"] == ["a", "b", "c"]


@pytest.mark.parametrize("flat_outputs", [False, True])
@pytest.mark.parametrize(
    ("loss", "reference"),
    [
        (L.MSELoss(), torch.nn.functional.mse_loss),
        (L.BCEWithLogitsLoss(), torch.nn.functional.binary_cross_entropy_with_logits),
        (own(lambda z, y: ((z - y) ** 2).mean()), torch.nn.functional.mse_loss),
        (own(lambda z, y: abs(z.reshape(-1) - y).mean()), torch.nn.functional.l1_loss),
    ],
)
def test_one_output_meets_its_target_whether_either_is_a_column(loss, reference, flat_outputs):
    z, y = (Z[:, 0], YES) if flat_outputs else (Z, YES[:, 0])
    expected = reference(torch.tensor(Z), torch.tensor(YES)).item()
    found = scored(loss, z, y, "mae")
    assert found == pytest.approx({"loss": expected, "it": abs(Z - YES).mean()}, 1e-5)


def pairwise_auc(z, y):
    pairs = y * (1 - y.T)
    return (pairs * (z > z.T)).sum() / ops.maximum(pairs.sum(), 1)


def test_a_flat_target_trains_as_a_column_does_with_every_kind_of_metric():
    def history(y):
        ml.seed(0)
        named = {
            "accuracy": "accuracy",
            "auc": own(pairwise_auc),
            "by numpy": own(
                lambda z, y: ml.Tensor(abs(z.numpy().ravel() - y.numpy().ravel()).max())
            ),
        }
        trainer = T.Trainer(L.Linear(5, 1), L.BCEWithLogitsLoss(), T.Adam(0.1), metrics=named)
        return trainer.fit(X, y, epochs=2, batch_size=6, validation=(X, y))

    assert history(YES[:, 0] > 0) == history(YES)
    unclear = own(lambda z, y: ml.Tensor(abs(z.numpy() - y.numpy()).mean()))
    with pytest.raises(ml.InputError, match="flatten the outputs and the targets"):
        scored(L.MSELoss(), Z, YES[:, 0], unclear)

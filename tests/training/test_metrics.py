"""Metrics over the whole set equal scikit-learn's, or say that they have no value."""

from functools import partial

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as sk

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import training as T
from tests.training import runs

RANDOM = np.random.default_rng(0)
Z = RANDOM.normal(size=(60, 4)).round(1)  # with ties
CLASSES = (Z + RANDOM.normal(size=Z.shape)).argmax(1)
SEVERAL = (Z + RANDOM.normal(size=Z.shape) > 0).astype(float)
YES = SEVERAL[:, 0]
COUNTED = {"f1": sk.f1_score, "precision": sk.precision_score, "recall": sk.recall_score}


def scored(loss, x, y, metrics, model=None):
    found = T.Trainer(model or L.Identity(), loss, T.SGD(), metrics=metrics)
    scores = found.evaluate(x, y, batch_size=7)
    del scores["loss"]
    return scores


TWO = np.stack([np.zeros(60), Z[:, 0]], 1)


@pytest.mark.parametrize(
    ("loss", "x", "y", "model"),
    [
        (L.BCEWithLogitsLoss(), Z[:, :1], YES, None),
        (L.BCEWithLogitsLoss(), Z[:, 0], YES, None),
        (L.BCELoss(), Z[:, :1], YES[:, None], L.Sigmoid()),
        (L.CrossEntropyLoss(), TWO, YES.astype(int), None),
        (L.NLLLoss(), TWO, YES.astype(int), L.LogSoftmax(1)),
        (lambda z, y: ml.ops.softplus(z) - y * z, Z[:, :1], YES, None),
    ],
)
def test_two_classes(loss, x, y, model):
    expected = {name: function(YES, Z[:, 0] > 0) for name, function in COUNTED.items()}
    expected["auc"] = sk.roc_auc_score(YES, Z[:, 0])
    expected["f1_macro"] = sk.f1_score(YES, Z[:, 0] > 0, average="macro")
    assert scored(loss, x, y, list(expected), model) == pytest.approx(expected)
    theirs = {**COUNTED, "auc": sk.roc_auc_score, "log": sk.log_loss}
    del expected["f1_macro"]
    expected["log"] = sk.log_loss(YES, expit(Z[:, 0]))
    assert scored(loss, x, y, theirs, model) == pytest.approx(expected)


@pytest.mark.parametrize("average", ["macro", "micro", "weighted", None])
@pytest.mark.parametrize("form", ["numbers", "one-hot", "ignored", "steps", "several"])
def test_more_classes_or_labels(form, average):
    loss, x, y = L.CrossEntropyLoss(), Z, CLASSES
    true, predicted, chances = CLASSES, Z.argmax(1), softmax(Z, 1)
    if form == "one-hot":
        y = np.eye(4)[CLASSES]
    elif form == "several":
        loss, y, true, predicted, chances = L.BCEWithLogitsLoss(), SEVERAL, SEVERAL, Z > 0, Z
    elif form != "numbers":
        kept = np.arange(60) % 4 > 0
        y = np.where(kept, CLASSES, -100)
        true, predicted, chances = true[kept], predicted[kept], chances[kept]
        if form == "steps":
            x, y = Z.reshape(12, 5, 4).transpose(0, 2, 1), y.reshape(12, 5)
    how, ending = average or "macro", f"_{average}" if average else ""
    expected = {name + ending: f(true, predicted, average=how) for name, f in COUNTED.items()}
    expected["auc" + ending] = sk.roc_auc_score(true, chances, average=how, multi_class="ovr")
    assert scored(loss, x, y, list(expected)) == pytest.approx(expected)
    theirs = {name + ending: partial(f, average=how) for name, f in COUNTED.items()}
    theirs["auc" + ending] = partial(sk.roc_auc_score, average=how, multi_class="ovr")
    assert scored(loss, x, y, theirs) == pytest.approx(expected)


@pytest.mark.parametrize(("x", "y"), [(Z[:, :1], YES), (Z, SEVERAL * [1, 5, 20, 3])])
def test_errors_of_one_or_several_targets(x, y):
    theirs = {"r2": sk.r2_score, "rmse": sk.root_mean_squared_error, "mae": sk.mean_absolute_error}
    expected = pytest.approx({name: function(y, x) for name, function in theirs.items()})
    assert scored(L.MSELoss(), x, y, list(theirs)) == expected
    assert scored(L.MSELoss(), x, y, theirs) == expected
    own = scored(L.MSELoss(), x, y, {"it": lambda y, s: np.abs(y - s).mean()})
    assert own["it"] == pytest.approx(sk.mean_absolute_error(y, x))


def test_a_users_function_gets_the_outputs_of_the_labels_that_count():
    y = np.where(np.arange(60) < 9, -100, CLASSES)
    own = {"top": lambda y, s: s[np.arange(len(y)), y].sum(), "p": lambda y, y_prob: y_prob.sum()}
    expected = {"top": Z[np.arange(60), CLASSES][9:].sum(), "p": 51}
    assert scored(L.CrossEntropyLoss(), Z, y, own) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "loss", "x", "y", "value"),
    [
        ("auc", L.BCEWithLogitsLoss(), Z[:, 0], np.ones(60), np.nan),
        ("auc", L.CrossEntropyLoss(), Z, CLASSES % 3, np.nan),
        ("precision", L.BCEWithLogitsLoss(), -np.ones(60), YES, 0),
        ("r2", L.MSELoss(), Z[:, 0], np.full(60, 0.1), 0),
        ("r2", L.MSELoss(), Z[:1], Z[:1], np.nan),
    ],
)
def test_an_undefined_score_warns(name, loss, x, y, value):
    with pytest.warns(ml.MindLayersWarning, match=f"{name} is undefined"):
        assert scored(loss, x, y, [name])[name] == pytest.approx(value, nan_ok=True)


@pytest.mark.parametrize(
    ("loss", "x", "y", "metrics", "message"),
    [
        (L.MSELoss(), Z[:, 0], Z[:, 1], ["auc"], "labels from 0 to 1"),
        (L.CrossEntropyLoss(), Z, CLASSES, ["r2"], "targets of the outputs' shape"),
        (L.MSELoss(), Z, Z, {"it": lambda y, s: y - s}, "one number"),
        (L.MSELoss(), Z, Z, {"it": lambda y: 0}, "two arguments"),
        (L.MSELoss(), Z, Z, [sk.r2_score, sk.r2_score], "a name for each"),
    ],
)
def test_a_metric_that_does_not_fit_is_refused(loss, x, y, metrics, message):
    with pytest.raises(ml.MindLayersError, match=message):
        scored(loss, x, y, metrics)


def test_only_built_in_metrics_know_their_direction():
    x, y = runs.data()
    run = runs.trainer(metrics=["auc"], monitor="auc")
    history = run.fit(x, y, epochs=3, progress=False)
    assert run.best_epoch == 1 + np.argmax([entry["auc"] for entry in history])
    with pytest.raises(ml.SettingError, match="pass mode"):
        runs.trainer(metrics={"auc": sk.accuracy_score}, monitor="auc").fit(x, y)


def test_an_epochs_metrics_survive_a_resume_in_its_middle(tmp_path):
    x, y = runs.data()
    metrics = {"auc": "auc", "accuracy": "accuracy", "theirs": sk.accuracy_score}
    whole = runs.trainer(metrics=metrics).fit(x, y, epochs=2, batch_size=8, progress=False)
    assert whole[0]["theirs"] == pytest.approx(whole[0]["accuracy"])
    path = tmp_path / "run.json"
    runs.trainer(metrics=metrics).fit(x, y, max_steps=9, batch_size=8, checkpoint=path)
    with pytest.raises(ml.SettingError, match="holds no code"):
        T.Trainer.load(path).fit(x, y, epochs=2)
    assert T.Trainer.load(path, metrics=metrics).fit(x, y, epochs=2) == whole


def test_the_steps_of_sequences_count_as_rows_in_training_too():
    x = [RANDOM.normal(size=(2 + row % 5, 4)).astype("float32") for row in range(20)]
    y = [steps.argmax(1) for steps in x]
    model, metrics = ml.Sequential([L.Linear(4, 4)]), ["auc", "f1_micro", "accuracy"]
    metrics = {**dict(zip(metrics, metrics)), "own": L.CrossEntropyLoss((1.0, 2.0, 1.0, 1.0))}
    run = T.Trainer(model, ml.ops.cross_entropy, T.SGD(0), metrics=metrics)
    scores = run.fit(x, y, batch_size=6, validation=(x, y))[0]
    chances = softmax(model.predict(np.concatenate(x)), 1)
    expected = sk.roc_auc_score(np.concatenate(y), chances, multi_class="ovr")
    assert scores["val_auc"] == pytest.approx(expected)
    for name in "loss", *metrics:
        assert scores[name] == pytest.approx(scores[f"val_{name}"], 1e-5)
    run = T.Trainer(ml.Sequential([model, L.Sigmoid()]), L.CrossEntropyLoss(), T.SGD())
    with pytest.raises(ml.SettingError, match="ends in sigmoid"):
        run.fit(x, y)


def test_functions_in_a_list_go_by_their_names():
    found = scored(L.BCEWithLogitsLoss(), Z, SEVERAL, ["binary_accuracy", sk.accuracy_score])
    rows, labels = sk.accuracy_score(SEVERAL, Z > 0), 1 - sk.hamming_loss(SEVERAL, Z > 0)
    assert found == pytest.approx({"binary_accuracy": labels, "accuracy_score": rows})


def test_the_accuracy_of_several_labels_is_that_of_whole_rows():
    loss, expected = L.BCEWithLogitsLoss(), sk.accuracy_score(SEVERAL, Z > 0)
    assert scored(loss, Z, SEVERAL, ["accuracy"]) == pytest.approx({"accuracy": expected})
    assert scored(loss, Z, SEVERAL, {"it": "subset_accuracy"}) == pytest.approx({"it": expected})
    pixels = scored(loss, Z.reshape(-1, 1, 2, 2), SEVERAL.reshape(-1, 1, 2, 2), ["accuracy"])
    assert pixels["accuracy"] == pytest.approx(1 - sk.hamming_loss(SEVERAL, Z > 0))
    with pytest.raises(ml.SettingError, match="exclude one another"):
        scored(L.CrossEntropyLoss(), Z, CLASSES, ["binary_accuracy"])

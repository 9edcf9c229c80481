"""The probabilities that `mindlayers predict --top` reports."""

import numpy as np
import pytest
import torch

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from tests.cli.predicting import answer, in_a_new_folder, mirror, saved  # noqa: F401

X = torch.tensor([[0.7, 0.2, 0.1], [0.25, 0.15, 0.6]], dtype=torch.float64)  # rows sum to 1


def top(forward, x=X, *options, **metadata):
    """For each sample, the entries of its classes in the order shown."""
    given = ml.Input(("n", x.shape[1]), "float64")
    saved(ml.Graph(given, forward(mirror(x.shape[1])(given))), **metadata)
    np.save("x.npy", x)
    found = answer("x.npy", "--top", "9", "--batch-size", "1", *options)
    return found if isinstance(found, str) else [sample["top"] for sample in found]


def assert_shows(found, expected, key="probability"):
    values, classes = expected.sort(descending=True, stable=True)
    assert [[entry["class"] for entry in row] for row in found] == classes.tolist()
    np.testing.assert_allclose([[entry[key] for entry in row] for row in found], values)


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda x: x, X.softmax(1)),
        (lambda x: (x + 1) / 2, (X / 2).softmax(1)),
        (lambda x: ops.mean(ops.relu(x[:, :, None]), axis=2), X.softmax(1)),
        (lambda x: mirror(3)(ops.sigmoid(x)), X.sigmoid().softmax(1)),
        (L.Softmax(), X.softmax(1)),
        (ml.Sequential([L.Softmax(), L.Dropout(0.5), L.Flatten()]), X.softmax(1)),
        (lambda x: ops.softmax(x)[:, :2], X.softmax(1)[:, :2]),
        (L.Sigmoid(), X.sigmoid()),
        (L.LogSoftmax(), X.softmax(1)),
        (lambda x: ops.exp(ops.log_softmax(x)), X.softmax(1)),
        (lambda x: ops.log(ops.sigmoid(x)), X.sigmoid()),
        (
            lambda x: (ops.softmax(x) + ops.softmax(x * 2)) / 2,
            (X.softmax(1) + (X * 2).softmax(1)) / 2,
        ),
        (
            lambda x: ops.concatenate([1 - ops.sigmoid(x[:, :1]), ops.sigmoid(x[:, :1])], axis=1),
            torch.stack([-X[:, 0], X[:, 0]], 1).sigmoid(),
        ),
        (lambda x: x[:, 0], torch.stack([-X[:, 0], X[:, 0]], 1).sigmoid()),
        (lambda x: x[:, :1], torch.stack([-X[:, 0], X[:, 0]], 1).sigmoid()),
        (lambda x: ops.sigmoid(x[:, :1]), torch.stack([-X[:, 0], X[:, 0]], 1).sigmoid()),
    ],
)
def test_the_last_ops_say_what_the_scores_are(forward, expected):
    assert_shows(top(forward), expected)


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda x: x / ops.sum(x, axis=1, keepdims=True), X / X.sum(1, keepdim=True)),
        (lambda x: ops.softmax(x) * 100, X.softmax(1) * 100),
        (lambda x: ops.softmax(x, axis=0), X.softmax(0)),
        (lambda x: ops.softmax(x) @ np.eye(3), X.softmax(1)),
        (ops.tanh, X.tanh()),
        (ops.relu, X),
    ],
)
def test_scores_of_an_unknown_kind_are_shown_as_scores(forward, expected):
    assert_shows(top(forward), expected, "score")


def test_the_user_or_the_metadata_may_say_what_the_scores_are():
    assert_shows(top(lambda x: x, X, "--scores", "multilabel-logits"), X.sigmoid())
    assert_shows(top(lambda x: x, scores="probabilities"), X)
    assert "sample 1: expected probabilities" in top(lambda x: x * 2, scores="probabilities")
    assert "say which with --scores" in top(lambda x: ops.tanh(x[:, :1]))


def test_a_wrapped_model_keeps_its_kind_of_scores_until_another_head_follows():
    inner, given = mirror(3), ml.Input(("n", 3), "float64")
    inner.metadata["scores"] = "multilabel-logits"
    assert_shows(top(ml.Sequential([inner, L.Dropout(0.5)])), X.sigmoid())
    assert_shows(top(lambda x: (inner(x) + inner(x * 3)) / 4), X.sigmoid())
    assert_shows(top(ml.Sequential([inner, mirror(3)])), X.softmax(1))
    by_hand = ml.Graph(given, given @ ops.transpose(ml.Parameter(np.eye(3))))
    by_hand.metadata["scores"] = "probabilities"
    assert_shows(top(by_hand), X)


def test_one_score_names_two_classes_or_one():
    x = np.array([[-2.0]])
    assert [entry["name"] for entry in top(L.Sigmoid(), x, classes=["no", "yes"])[0]] == [
        "no",
        "yes",
    ]
    assert [entry["name"] for entry in top(L.Sigmoid(), x, classes=["spam"])[0]] == ["spam"]


def test_a_sample_whose_scores_are_nan_gets_no_class():
    assert "sample 2" in top(lambda x: x, np.array([[1, 2], [np.nan, 1]]))


def test_training_on_independent_labels_is_recorded_until_the_loss_changes():
    model, x = L.Linear(2, 2), np.eye(2)
    ml.training.Trainer(model, L.BCEWithLogitsLoss(), ml.training.SGD()).fit(x, x)
    assert model.metadata["scores"] == "multilabel-logits"
    for retrained in ml.Sequential([model]), model:
        ml.training.Trainer(retrained, L.CrossEntropyLoss(), ml.training.SGD()).fit(x, [0, 1])
        assert retrained.metadata["scores"] == "logits"

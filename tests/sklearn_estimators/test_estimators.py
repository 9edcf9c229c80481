"""The scikit-learn estimators: their contract, their raw input, and their training loop."""

import pickle
from unittest import SkipTest

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from sklearn.datasets import load_diabetes, load_iris
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import mindlayers as ml
from mindlayers.sklearn import Classifier, Regressor
from mindlayers.sklearn._dense import Network, Plan, Samples, _Adam


@parametrize_with_checks([Classifier(), Regressor()])
def test_the_checks_of_scikit_learn(estimator, check, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # or the check of array inputs skips itself
    try:
        check(estimator)
    except SkipTest as reason:
        assert "does not have a decision_function" in str(reason)


def shops(rows=600):
    """A table with gaps, and sales that follow from a number and from 40 towns."""
    generator = np.random.default_rng(0)
    town, size = generator.integers(40, size=rows), generator.normal(size=rows)
    frame = pd.DataFrame({"town": [f"t{n}" for n in town], "size": size})
    frame["kind"] = generator.choice(np.array(["a", "b", None]), rows)
    frame.loc[::50, "size"] = None
    return frame, 1e9 + 10 * (town % 5) + 5 * frame["size"].fillna(0).to_numpy()


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas, pa.table, np.asarray])
def test_text_and_gaps_give_a_model_that_saves_and_answers_in_the_targets_units(library, tmp_path):
    frame, sales = shops()
    weights = np.arange(500) > 0
    fitted = Regressor(max_iter=40, random_state=0).fit(library(frame[:500]), sales[:500], weights)
    rows = library(frame[500:])
    assert fitted.score(rows, sales[500:]) > 0.97
    assert "embedding" in fitted.model_[0].kinds.values()
    fitted.model_.save(tmp_path / "model.json")
    np.testing.assert_array_equal(
        ml.load(tmp_path / "model.json").predict(rows), fitted.predict(rows)
    )
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(fitted)).predict(rows), fitted.predict(rows)
    )


def test_the_model_of_a_classifier_names_classes_for_plain_rows():
    iris = load_iris(as_frame=True)
    fitted = Classifier(random_state=0).fit(iris.data, iris.target_names[iris.target])
    rows = iris.data.to_dict("records")
    assert fitted.model_.classify(rows).tolist() == fitted.predict(iris.data).tolist()
    np.testing.assert_allclose(fitted.model_.predict(rows), fitted.predict_proba(iris.data))


def test_a_random_state_repeats_a_fit_and_leaves_other_seeds_alone():
    frame, sales = shops()

    def draws(between):
        ml.seed(1), np.random.seed(1)
        found = between()
        return found, [ml.layers.Linear(1, 1).weight.item(), np.random.rand()]

    def fit(seed):
        return Regressor(max_iter=2, random_state=seed).fit(frame, sales).predict(frame).tolist()

    found, after = draws(lambda: fit(3))
    assert after == draws(lambda: None)[1]
    assert found == fit(3) != fit(4)


def test_weights_decide_between_rows_that_disagree():
    x, y = np.tile([[0.0], [0.0], [1.0], [1.0]], (100, 1)), np.tile([0, 1], 200)
    fitted = Classifier(random_state=0).fit(x, y, np.tile([3, 1, 1, 9], 100))
    np.testing.assert_allclose(fitted.predict_proba([[0], [1]])[:, 1], [0.25, 0.9], atol=0.02)


def test_a_search_runs_in_several_processes():
    x, y = load_iris(return_X_y=True)
    grid = {"classifier__hidden_layer_sizes": [(8,), (8, 8)], "classifier__alpha": [0.1, 1e4]}
    search = GridSearchCV(make_pipeline(Classifier(random_state=0)), grid, cv=3, n_jobs=2).fit(x, y)
    assert search.best_params_["classifier__alpha"] == 0.1 and search.best_score_ > 0.93


def test_noisy_targets_are_not_overfitted():
    x, y = load_diabetes(return_X_y=True)
    ours, linear = (
        cross_val_score(e, x, y).mean() for e in (Regressor(random_state=0), LinearRegression())
    )
    assert ours > linear - 0.02


LOSSES = {
    "softmax": lambda z, y: -(z.log_softmax(1) * y),
    "sigmoid": lambda z, y: torch.nn.BCEWithLogitsLoss(reduction="none")(z, y),
    "identity": lambda z, y: (z - y) ** 2 / 2,
}
ACTIVATIONS = {
    "relu": torch.relu,
    "tanh": torch.tanh,
    "logistic": torch.sigmoid,
    "identity": torch.clone,
}


@pytest.mark.parametrize("link", LOSSES)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_losses_gradients_and_updates_equal_those_of_pytorch(link, activation):
    generator = np.random.default_rng(0)
    x, shares = generator.normal(size=(9, 4)).astype("f4"), generator.random(9, "f4")
    y, lookups = np.eye(3, dtype="f4")[np.arange(9) % 3], generator.integers(6, size=(9, 2))
    plan = Plan([5, 4], activation, link, 0, 0.01, 9, 1)
    network = Network(Samples(x, y, shares, lookups, 6), plan, generator)
    theirs = [torch.tensor(a, requires_grad=True) for a in (network.embeddings, *network.layers)]
    our_adam, their_adam = _Adam(network.values), torch.optim.Adam(theirs, 0.01)
    for _ in range(20):
        z = torch.hstack([torch.tensor(x[:, :2]), theirs[0][lookups]])
        for depth, layer in enumerate(theirs[1:]):
            z = (ACTIVATIONS[activation](z) if depth else z) @ layer[:, :-1].T + layer[:, -1]
        loss = LOSSES[link](z, torch.tensor(y)).sum(1) @ torch.tensor(shares)
        their_adam.zero_grad(), loss.backward(), their_adam.step()
        inputs = np.vstack([x.T, np.ones(9, "f4")])
        assert network.differentiate(inputs, y.T, shares, lookups.T) == pytest.approx(
            loss.item(), 1e-4
        )
        our_adam.step(network.gradient, 0.01)
    expected = torch.cat([values.ravel() for values in theirs]).detach()
    np.testing.assert_allclose(network.values, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("labels", "dtype"), [([2**60, 2**60 + 1], "Int64"), ([False, True], "boolean")]
)
def test_nullable_labels_keep_their_values(labels, dtype):
    fitted = Classifier(max_iter=1).fit([[0.0], [1.0]], pd.Series(labels, dtype=dtype))
    assert repr(fitted.model_.metadata["classes"]) == repr(labels)

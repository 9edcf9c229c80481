"""Functions as losses, and models that give a dict."""

import copy

import numpy as np
import pytest
from sklearn import metrics as sk

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops
from mindlayers import training as T
from tests.training import runs

X, Y = runs.data()
BOTH = {"price": X[:, 2], "kind": np.where(np.arange(43) % 5, Y, -100)}


def smoothed(amount):
    return lambda z, y: ops.cross_entropy(z, y, label_smoothing=amount, reduction="none")


class Named(ml.Layer, type="tests.Named"):
    key: str
    body: ml.Layer = ml.child(lambda layer: runs.network(statistics=False))

    def forward(self, x):
        z = self.body(x)
        return {"price": z[:, :1] * 2, self.key: z}


def fitted(**settings):
    run = runs.trainer(**settings)
    run.fit(X, Y, epochs=2, batch_size=8, validation=(X, Y), progress=False)
    return run


def assert_alike(run, other):
    np.testing.assert_allclose(runs.weights(run.model), runs.weights(other.model), atol=1e-5)
    assert run.history == [pytest.approx(entry, 1e-4) for entry in other.history]


@pytest.mark.parametrize(
    "loss", [ops.cross_entropy, smoothed(0), lambda y_true, z: ops.cross_entropy(z, y_true)]
)
def test_a_function_trains_as_its_layer_does(loss):
    assert_alike(run := fitted(loss=loss), fitted())
    assert run._run_state.programs.captured
    assert copy.deepcopy(run).evaluate(X, Y) == run.evaluate(X, Y)


def test_a_function_is_given_again_and_another_is_noticed(tmp_path):
    path, call = tmp_path / "run.json", {"batch_size": 8, "validation": (X, Y)}
    whole = fitted(loss=smoothed(0.1))
    runs.trainer(loss=smoothed(0.1)).fit(X, Y, max_steps=8, checkpoint=path, **call)
    assert ml.load(path).predict(X).shape == (43, 3)
    with pytest.raises(ml.SettingError, match="holds no code"):
        T.Trainer.load(path).evaluate(X, Y)
    for other in smoothed(0.2), lambda z, y: ops.cross_entropy(z, y):
        with pytest.raises(ml.SettingError, match="differ"):
            T.Trainer.load(path, loss=other)
        with pytest.raises(ml.SettingError, match=r"loss\.function"):
            runs.trainer(loss=other).fit(X, Y, epochs=2, checkpoint=path, resume=True, **call)
    assert T.Trainer.load(path, False, loss=smoothed(0.2)).evaluate(X, Y)
    assert T.Trainer.load(path, loss=smoothed(0.1)).fit(X, Y, epochs=2, **call) == whole.history
    code = f"""from tests.training.test_own_losses import *
run = trainer(loss=smoothed(0.1))
print(run.fit(X, Y, epochs=2, batch_size=8, validation=(X, Y), checkpoint="run.json", resume=True)
      == {whole.history!r})"""
    done = runs.in_new_process(code, tmp_path)
    assert done.stdout.endswith("True\n"), done.stderr


def test_a_weight_that_only_a_function_holds_is_refused():
    gain = ml.Parameter(np.float32(1))
    with pytest.raises(ml.SettingError, match="would not be trained"):
        fitted(loss=lambda z, y: ops.cross_entropy(z * gain, y))


@pytest.mark.parametrize(
    ("key", "loss"),
    [
        ("logits", None),
        ("logits", lambda outputs, y: ops.cross_entropy(outputs["logits"], y)),
        ("kind", {"kind": L.CrossEntropyLoss()}),
    ],
)
def test_one_output_of_a_dict_is_trained_and_scored(key, loss):
    metrics = {"accuracy": "accuracy", "auc": "auc", "theirs": sk.accuracy_score}
    plain = fitted(model=runs.network(statistics=False), metrics=metrics)
    assert_alike(fitted(model=Named(key), loss=loss, metrics=metrics), plain)


def by_hand(outputs, y):
    error = ops.mse_loss(outputs["price"][:, 0], y["price"])
    return ops.cross_entropy(outputs["kind"], y["kind"]) + error / 2


def test_a_loss_for_each_output(tmp_path):
    losses = {"kind": L.CrossEntropyLoss(), "price": (ops.mse_loss, 0.5)}
    metrics = ["kind.accuracy", "kind.auc", "price.r2", "price.mae"]
    run, other = (runs.trainer(None, Named("kind"), o, metrics=metrics) for o in (losses, by_hand))
    other.fit(X, BOTH, epochs=2, batch_size=8, validation=(X, BOTH))
    run.fit(
        X, BOTH, max_steps=8, batch_size=8, validation=(X, BOTH), checkpoint=tmp_path / "a.json"
    )
    run = T.Trainer.load(tmp_path / "a.json", loss=losses)
    scores = run.fit(X, BOTH, epochs=2, validation=(X, BOTH))[-1]
    assert_alike(run, other)
    outputs, kept = run.model.predict(X), BOTH["kind"] >= 0
    assert scores["val_price.r2"] == pytest.approx(sk.r2_score(X[:, 2], outputs["price"]), 1e-4)
    assert scores["val_kind.accuracy"] == (outputs["kind"].argmax(1) == Y)[kept].mean()


@pytest.mark.parametrize(
    ("loss", "y", "metrics", "message"),
    [
        (L.CrossEntropyLoss(), Y, (), "say which one"),
        ({"kind": L.CrossEntropyLoss()}, BOTH, (), "targets named"),
        ({"other": L.CrossEntropyLoss()}, Y, (), "to give 'other'"),
        (by_hand, BOTH, ["accuracy"], "say which one"),
    ],
)
def test_an_unclear_choice_of_outputs_is_refused(loss, y, metrics, message):
    with pytest.raises(ml.InputError, match=message):
        runs.trainer(None, Named("kind"), loss, metrics=metrics).fit(X, y)

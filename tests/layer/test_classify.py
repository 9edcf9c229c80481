"""Class names from scores, and how they follow a model that is wrapped."""

import numpy as np
import pytest

import mindlayers as ml
from mindlayers import layers as L
from mindlayers import ops

NAMES = ["a", "b", "c"]
X = np.random.default_rng(0).normal(size=(12, 4)).astype("float32")


def labelled(model, names=NAMES):
    model.metadata["classes"] = names
    return model


def classifier():
    ml.seed(0)
    return labelled(ml.Sequential({"fc": L.Linear(4, 8), "act": L.Tanh(), "head": L.Linear(8, 3)}))


def graph_around(inner, after):
    x = ml.Input(("batch", 4))
    return ml.Graph(x, after(inner(x * 2)))


class Scaled(ml.Layer, type="tests.classify.Scaled"):
    inner: ml.Layer

    def forward(self, x):
        features = ops.reshape(x, (x.shape[0], -1)) * 2
        return {"features": features, "logits": self.inner(features) / 3}


def test_the_likeliest_class_is_named_and_new_names_are_noticed():
    model = classifier()
    best = model.predict(X).argmax(1)
    assert model.classify(X).tolist() == [NAMES[i] for i in best]
    assert model.classify(X[0]) == NAMES[best[0]]
    assert model.classify(X[:0]).shape == (0,)
    model.metadata["classes"] = np.array([7, 8, 9])
    assert model.classify(X).tolist() == (best + 7).tolist()


@pytest.mark.parametrize("end", [[], [L.Sigmoid()], [L.Flatten(0)], [L.Sigmoid(), L.Flatten(0)]])
def test_one_score_is_that_of_the_second_class(end):
    model = ml.Sequential([L.Linear(1, 1, weight=[[1]], bias=[0]), *end])
    labelled(model, [False, True])
    assert model.classify([[0.2], [-0.2]]).tolist() == [True, False]


def test_each_position_gets_a_name_on_the_axis_of_the_classes():
    x = np.random.default_rng(1).normal(size=(2, 3, 3))
    for layer, axis in (L.Linear(3, 3), 2), (L.Conv1d(3, 3, 1), 1):
        expected = np.array(NAMES)[layer.predict(x).argmax(axis)]
        np.testing.assert_array_equal(labelled(layer).classify(x), expected)
    with pytest.raises(ml.SettingError, match="second axis or the last"):
        labelled(L.Identity()).classify(x)


@pytest.mark.parametrize("names, blank", [(NAMES, ""), ([7, 8, 9], None)])
def test_padding_gets_no_name(names, blank):
    table = L.Embedding(3, 3, weight=np.eye(3))
    model, (a, b, c) = labelled(ml.Sequential([table]), names), names
    ids, mask = np.array([[2, 0, 1], [1, 0, 0]]), np.array([[1, 1, 1], [1, 0, 0]])
    expected = [[c, a, b], [b, blank, blank]]
    assert model.classify([[2, 0, 1], [1]]).tolist() == expected
    assert model.classify(ids, lengths=[3, 1]).tolist() == expected
    for wrapped in ml.Sequential([model]), ml.Sequential([ml.Sequential([model])]):
        assert wrapped.classify([[2, 0, 1], [1]]).tolist() == expected
        assert wrapped.classify(ids, lengths=[3, 1]).tolist() == expected
        assert wrapped.predict([[2, 0], [1]]).tolist() == [
            [[0, 0, 1], [1, 0, 0]],
            [[0, 1, 0], [0, 0, 0]],
        ]
    inputs = (
        ml.Input(("batch", None), "int64"),
        ml.Input(("batch", None), "int64", "attention_mask"),
    )
    assert (
        labelled(ml.Graph(inputs, table(inputs[0])), names).classify(ids, mask).tolist() == expected
    )
    pooled = L.MaskedMax()(table(inputs[0]), inputs[1])
    three_heads = ml.Graph(inputs, ops.softmax(ops.stack([pooled] * 3, 1), -1))
    assert labelled(three_heads, names).classify(ids, mask)[1].tolist() == [b] * 3


def test_the_padding_of_texts_gets_no_name():
    tokenizer = L.Tokenizer.fit(["a cat sat"], vocab_size=20)
    model = labelled(ml.Sequential([tokenizer, L.Embedding(20, 3)]))
    short, long = model.classify(["cat", "a cat sat"]).tolist()
    assert short == [*model.classify("cat")[0], "", ""] and all(long)
    assert ml.Sequential([model]).classify(["cat", "a cat sat"]).tolist() == [short, long]


def test_what_has_no_one_answer_is_refused():
    model = classifier()
    with pytest.raises(ml.InputError, match="index 1"):
        model.classify([[0] * 4, [np.nan] * 4])
    with pytest.raises(ml.SettingError, match="each label separately"):
        ml.Sequential([model, L.Sigmoid()]).classify(X)
    model.metadata["scores"] = "multilabel-logits"
    for one in model, Scaled(model):
        with pytest.raises(ml.SettingError, match="each label separately"):
            one.classify(X)
    with pytest.raises(ml.SettingError, match="2 names"):
        labelled(classifier(), ["a", "b"]).classify(X)
    with pytest.raises(ml.SettingError, match="a logit or a probability"):
        labelled(ml.Sequential([L.Linear(4, 1), L.Tanh()]), ["a", "b"]).classify(X)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: ml.Sequential([L.Linear(4, 4, False, weight=2 * np.eye(4)), m, L.Softmax()]),
        lambda m: graph_around(m, ops.log_softmax),
        lambda m: graph_around(m, lambda y: ops.mean(ops.stack([y, y * 0.5 + y]), axis=0)),
        lambda m: graph_around(m, lambda y: y[:, None][:, -1]),
        Scaled,
    ],
)
def test_names_follow_a_wrapped_model(wrap, tmp_path):
    model = classifier()
    wrap(model).save(tmp_path / "model.json", durable=False)
    assert ml.load(tmp_path / "model.json").classify(X).tolist() == model.classify(X * 2).tolist()


@pytest.mark.parametrize(
    "after",
    [
        L.Linear(3, 3),
        lambda y: -y,
        lambda y: y * -2,
        lambda y: 1 - y,
        lambda y: y[:, ::-1],
        lambda y: ops.softmax(y, axis=0),
    ],
)
def test_names_stop_at_what_changes_the_meaning(after):
    with pytest.raises(ml.SettingError, match="no class names"):
        graph_around(classifier(), after).classify(X)

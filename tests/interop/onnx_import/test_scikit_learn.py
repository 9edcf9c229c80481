"""Files from scikit-learn's converter, against the estimators themselves."""

import numpy as np
import onnx
import pandas
import pytest
from skl2onnx import to_onnx
from sklearn import impute, linear_model, neural_network, preprocessing, svm, tree
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_iris
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline

import mindlayers as ml
from mindlayers._cli.main import main
from mindlayers.interop import from_onnx
from tests.interop.onnx_import.building import as_tuple, checked_both_ways, reference

pytestmark = pytest.mark.filterwarnings("ignore")

X, KINDS = load_iris(return_X_y=True)
X = X.astype(np.float32)
LABELS = {
    "numbers": np.array([10, -3, 7])[KINDS],
    "two numbers": np.array([5, 2, 5])[KINDS],
    "text": np.array(["setosa", "versicolor", "virginica"])[KINDS],
    "two texts": np.array(["yes", "yes", "no"])[KINDS],
}
CLASSIFIERS = {
    "logistic": linear_model.LogisticRegression,
    "ridge": linear_model.RidgeClassifier,
    "margin": svm.LinearSVC,
    "descent": lambda: linear_model.SGDClassifier("log_loss", random_state=0),
    "network": lambda: neural_network.MLPClassifier(5, max_iter=30, random_state=0),
}


@pytest.mark.parametrize("labels", LABELS)
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_classifiers_keep_their_labels(name, labels, tmp_path):
    fitted = CLASSIFIERS[name]()
    if name != "margin":  # the converter cannot put that one into a pipeline
        fitted = make_pipeline(preprocessing.StandardScaler(), fitted)
    proto = to_onnx(fitted.fit(X, LABELS[labels]), X[:1])
    model = ml.from_json(from_onnx(proto).to_json())
    np.testing.assert_array_equal(model.classify(X), fitted.predict(X))
    *found, scores = as_tuple(model.predict(X))
    theirs = reference(proto, X)[1]
    theirs = (
        [[row[c] for c in fitted.classes_] for row in theirs] if type(theirs) is list else theirs
    )
    np.testing.assert_allclose(scores, theirs, atol=1e-5)
    assert [y.tolist() for y in found] == [fitted.predict(X).tolist()] * ("numbers" in labels)
    ml.interop.to_onnx(model, tmp_path / "again.onnx")
    np.testing.assert_allclose(
        reference(onnx.load(tmp_path / "again.onnx"), X)[-1], scores, atol=1e-5
    )
    np.testing.assert_array_equal(from_onnx(tmp_path / "again.onnx").classify(X), fitted.predict(X))


@pytest.mark.parametrize(
    "first",
    [
        preprocessing.MinMaxScaler(clip=True),
        preprocessing.RobustScaler(),
        preprocessing.MaxAbsScaler(),
        preprocessing.Binarizer(threshold=3),
        *(preprocessing.Normalizer(norm) for norm in ("l1", "l2", "max")),
        preprocessing.PolynomialFeatures(),
        impute.SimpleImputer(),
        PCA(2),
        make_column_transformer((preprocessing.StandardScaler(), [0, 2]), remainder="passthrough"),
    ],
    ids=lambda first: type(first).__name__,
)
def test_regressors_after_each_kind_of_preparation(first, tmp_path):
    x = X - np.float32(3)
    if isinstance(first, impute.SimpleImputer):
        x[::7, 1] = np.nan
    fitted = make_pipeline(first, linear_model.Ridge()).fit(x, X[:, :2])
    model = checked_both_ways(to_onnx(fitted, x[:1]), tmp_path, x, tolerance=1e-4)
    assert [weight.ndim for weight in model.parameters() if weight.trainable][-2:] == [2, 1]


@pytest.mark.parametrize("unknown", ["ignore", "error"])
def test_categories(unknown, tmp_path):
    x = X.astype(np.int64)
    encoder = preprocessing.OneHotEncoder(handle_unknown=unknown, sparse_output=False).fit(x)
    model = checked_both_ways(to_onnx(encoder, x[:1]), tmp_path, x)
    if unknown == "ignore":
        assert not model.predict(x + 50).any()


@pytest.mark.parametrize("labels", [KINDS, KINDS // 2, LABELS["numbers"], LABELS["two numbers"]])
@pytest.mark.parametrize("name", ["logistic", "network"])
def test_the_command_prints_integer_labels(name, labels, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    fitted = CLASSIFIERS[name]().fit(X, labels)
    from_onnx(to_onnx(fitted, X[:1])).save("model.json")
    np.save("rows.npy", X)
    assert main(["predict", "model.json", "rows.npy", "--batch-size", "64", "-o", "out.csv"]) == 0
    answers = pandas.read_csv("out.csv")
    assert answers["class"].tolist() == fitted.predict(X).tolist()
    np.testing.assert_allclose(answers["probability"], fitted.predict_proba(X).max(1), atol=1e-4)
    assert main(["predict", "model.json", "rows.npy"]) == 0
    assert capsys.readouterr().out.startswith(f"class,probability\n{fitted.predict(X)[0]},")


def test_trees_are_refused():
    with pytest.raises(ml.FormatError, match="decision trees are not neural networks"):
        from_onnx(to_onnx(tree.DecisionTreeClassifier().fit(X, KINDS), X[:1]))


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_ordinal_codes_of_known_and_unknown_categories(dtype, tmp_path):
    rows = np.array([[10, 3], [-4, 3], [7, 5]], dtype)
    encoder = preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-2)
    proto = to_onnx(encoder.fit(rows), rows[:1])
    model = checked_both_ways(proto, tmp_path, rows, rows + 2)
    np.testing.assert_array_equal(model.predict(rows), encoder.transform(rows))


def test_a_network_that_gives_several_labels(tmp_path):
    network = neural_network.MLPClassifier(5, max_iter=5, random_state=0).fit(X, X.mean(0) < X)
    checked_both_ways(to_onnx(network, X[:1], options={"zipmap": False}), tmp_path, X)


def test_one_table_feeds_an_input_for_each_column(tmp_path, capsys):
    frame = pandas.DataFrame({"length": X[:, 0], "width": X[:, 1], "group": KINDS * 10})
    prepare = make_column_transformer(
        (preprocessing.StandardScaler(), ["length", "width"]),
        (preprocessing.OneHotEncoder(), ["group"]),
    )
    fitted = make_pipeline(prepare, linear_model.LogisticRegression()).fit(frame, LABELS["text"])
    model, wanted = from_onnx(to_onnx(fitted, frame[:1])), fitted.predict(frame).tolist()
    shuffled = frame.assign(other=1.5)[["group", "other", "width", "length"]]
    assert model.classify(shuffled).tolist() == wanted
    with pytest.raises(ml.InputError, match=r"lacks the columns \['width'\]"):
        model.classify(shuffled.drop(columns="width"))
    model.save(tmp_path / "model.json")
    shuffled.to_csv(tmp_path / "rows.csv", index=False)
    assert main(["predict", str(tmp_path / "model.json"), str(tmp_path / "rows.csv")]) == 0
    assert [line.split(",")[0] for line in capsys.readouterr().out.split()[1:]] == wanted

"""`Classifier` and `Regressor`: scikit-learn's conventions around a fitted model."""

import math
import warnings
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import _safe_indexing, check_array, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from mindlayers import layers as L
from mindlayers._core.frames import column_names, is_table, table_library
from mindlayers._errors import InputError, SettingError
from mindlayers._layer.sequential import Sequential
from mindlayers.serialization.fields import Size, checked_argument
from mindlayers.sklearn._dense import Link, Plan
from mindlayers.sklearn._models import ACTIVATIONS, Targets, fit_layers

# Without `max_iter`, a large table gets fewer epochs, as each has many steps.
_MOST_EPOCHS, _LEAST_EPOCHS, _ENOUGH_STEPS = 200, 10, 20_000


class _Network(BaseEstimator):  # type: ignore[misc]
    """What both estimators share. The settings are named as those of scikit-learn's MLPs."""

    _usual_alpha: ClassVar[float]

    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (100,),
        activation: str = "relu",
        *,
        alpha: float | None = None,
        batch_size: int = 200,
        learning_rate_init: float = 0.01,
        max_iter: int | None = None,
        kinds: Mapping[Any, str] | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.activation = activation
        self.alpha = alpha
        self.batch_size = batch_size
        self.learning_rate_init = learning_rate_init
        self.max_iter = max_iter
        self.kinds = kinds
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    def _plan(self, link: Link, rows: int) -> Plan:
        """The settings, checked."""
        sizes = self.hidden_layer_sizes
        hidden = list(sizes) if np.iterable(sizes) else [sizes]
        if not isinstance(self.activation, str) or self.activation not in ACTIVATIONS:
            raise SettingError(
                f"activation: expected one of {list(ACTIVATIONS)}, found {self.activation!r}"
            )
        batch_size = checked_argument("batch_size", self.batch_size, Size)
        epochs = min(max(_ENOUGH_STEPS // -(-rows // batch_size), _LEAST_EPOCHS), _MOST_EPOCHS)
        return Plan(
            [checked_argument("hidden_layer_sizes", size, Size) for size in hidden],
            self.activation,
            link,
            self._usual_alpha if self.alpha is None else _rate("alpha", self.alpha),
            _rate("learning_rate_init", self.learning_rate_init),
            batch_size,
            checked_argument("max_iter", self.max_iter, Size | None) or epochs,
        )

    def _table(self, X: Any, reset: bool) -> Any:
        """The rows as `Columns` takes them, once their names and their width are checked."""
        is_frame = is_table(X) and len(getattr(X, "shape", ())) == 2
        if is_frame and all(X.shape):
            self._check_columns(X, reset)
            if hasattr(self, "feature_names_in_") and column_names(X) is not None:
                return X
            rows = np.asarray(X)
        else:
            rules = {"accept_sparse": "csr", "dtype": None, "ensure_all_finite": False}
            rows = validate_data(self, X, reset=reset, **rules)
            rows = rows.toarray() if hasattr(rows, "toarray") else rows
        names = getattr(self, "feature_names_in_", None)
        return rows if names is None else dict(zip(names, rows.T))

    def _check_columns(self, frame: Any, reset: bool) -> None:
        """Record a data frame's column names and width, or compare them with those recorded."""
        if table_library(frame) not in ("polars", "pyarrow"):
            validate_data(self, frame, reset=reset, skip_check_array=True)
            return
        with warnings.catch_warnings():  # Older releases do not find these tables' names.
            warnings.filterwarnings("ignore", "X does not have valid feature names")
            validate_data(self, frame, reset=reset, skip_check_array=True)
        if reset:
            self.feature_names_in_ = np.array(column_names(frame), object)

    def _checked_targets(self, X: Any, y: Any, dtype: Any) -> NDArray[Any]:
        self.__dict__.pop("model_", None)  # so that a fit that fails leaves no earlier model in use
        if y is None:
            raise InputError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        y = y.toarray() if hasattr(y, "toarray") else y
        if table_library(y) == "pandas" and np.asarray(y).dtype.kind in "biu":
            y = np.asarray(y)  # scikit-learn would make floats of pandas' nullable types.
        checked: NDArray[Any] = check_array(y, ensure_2d=False, dtype=dtype, input_name="y")
        check_consistent_length(X, checked)
        return checked

    def _fit(self, table: Any, y: NDArray[Any], sample_weight: Any, link: Link) -> list[Any]:
        """The fitted layers. `y` has a column for each output."""
        weights = _checked_weights(sample_weight, len(y))
        rows = np.flatnonzero(weights)
        plan = self._plan(link, len(rows))
        if len(rows) <= plan.batch_size:
            rows, weights = _merged(table, y, rows, weights)
        else:
            weights = weights[rows]
        if not np.array_equal(rows, np.arange(len(y))):
            is_arrow = table_library(table) == "pyarrow"
            table, y = table.take(rows) if is_arrow else _safe_indexing(table, rows), y[rows]
        targets = _standardized(y, weights) if link == "identity" else Targets(y)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        layers, self.loss_curve_ = fit_layers(table, self.kinds, targets, weights, plan, seed)
        self.n_iter_ = plan.epochs
        return layers

    def _outputs(self, X: Any) -> NDArray[Any]:
        check_is_fitted(self)
        return np.asarray(self.model_.predict(self._table(X, reset=False)))


class Classifier(ClassifierMixin, _Network):  # type: ignore[misc]
    """A dense network that classifies raw rows of numbers, text, dates and missing values.

    `y` holds a class for each row, or a column of 0 and 1 for each of several labels. After `fit`,
    `model_.predict` gives the probabilities, and `model_.classify` the classes.

    `alpha`, by default 0.5, sets the L2 penalty, which is added to the loss summed over all rows.
    `max_iter` is the number of epochs. It defaults to 200, or to fewer for a table of more than 100
    batches. The learning rate falls from `learning_rate_init` to 0. `kinds` sets the kinds of
    columns, as in `Columns.fit`.

    >>> rows = [["red", 1.0], ["blue", None], ["red", 3.0], ["blue", 2.0]] * 5
    >>> Classifier(random_state=0).fit(rows, ["hot", "cold"] * 10).predict([["blue", 1.5]]).item()
    'cold'
    """

    _usual_alpha = 0.5
    _label_type: np.dtype[Any] | None  # that of a y with several labels

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model. A weight of 2 counts a row twice."""
        labels, table = self._checked_targets(X, y, None), self._table(X, reset=True)
        check_classification_targets(labels)
        if labels.ndim == 2 and labels.shape[1] > 1:
            if type_of_target(labels) != "multilabel-indicator" or not {*labels.flat} <= {0, 1}:
                raise InputError(
                    "expected 0 and 1 in a y of several columns; for several targets with classes "
                    "of their own, wrap this estimator in sklearn.multioutput.MultiOutputClassifier"
                )
            self.classes_, self._label_type = np.arange(labels.shape[1]), labels.dtype
            layers = [*self._fit(table, labels.astype(bool), sample_weight, "sigmoid"), L.Sigmoid()]
            names = column_names(y) or self.classes_.tolist()
        else:
            self.classes_, codes = np.unique(column_or_1d(labels, warn=True), return_inverse=True)
            self._label_type, one_hot = None, codes[:, None] == np.arange(len(self.classes_))
            layers = [*self._fit(table, one_hot, sample_weight, "softmax"), L.Softmax()]
            names = [
                n if isinstance(n, str | int | float) else str(n) for n in self.classes_.tolist()
            ]
        self.model_ = Sequential(layers)
        self.model_.metadata["classes"] = names
        return self

    def predict_proba(self, X: Any) -> NDArray[Any]:
        """The probability of each class or label, in the order of `classes_`."""
        return self._outputs(X)

    def predict_log_proba(self, X: Any) -> NDArray[Any]:
        """The logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(self._outputs(X)))

    def predict(self, X: Any) -> NDArray[Any]:
        """The likeliest class of each row, or for several labels whether each applies."""
        probabilities = self._outputs(X)
        if self._label_type is not None:
            return (probabilities > 0.5).astype(self._label_type)
        return np.asarray(self.classes_[probabilities.argmax(axis=1)])


class Regressor(RegressorMixin, _Network):  # type: ignore[misc]
    """A dense network that predicts one number or several from raw rows. Nothing needs scaling.

    After `fit`, `model_.predict` gives what `predict` gives, in the targets' own units. The
    settings are those of `Classifier`. `alpha` is by default 20, and is multiplied by the share of
    the targets' variance that is left unexplained, so noisy targets get a smoother fit.

    >>> x = np.linspace(0, 1, 100)[:, None]
    >>> Regressor(random_state=0).fit(x, 1000 + 500 * x[:, 0]).predict([[0.5]]).round(-1)
    array([1250.])
    """

    _usual_alpha = 20.0

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train a new model. A weight of 2 counts a row twice."""
        values, table = self._checked_targets(X, y, np.float64), self._table(X, reset=True)
        layers = self._fit(table, values.reshape(len(values), -1), sample_weight, "identity")
        self.model_ = Sequential([*layers, L.Reshape(())] if values.ndim == 1 else layers)
        if names := column_names(y):
            self.model_.metadata["target_columns"] = names
        return self

    def predict(self, X: Any) -> NDArray[Any]:
        """The targets of each row, shaped like those of `fit`."""
        return self._outputs(X)


def _rate(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise SettingError(f"{name}: expected a finite number of at least 0, found {value!r}")
    return float(value)


def _checked_weights(given: Any, count: int) -> NDArray[np.float64]:
    if given is None or isinstance(given, Real):
        given = np.full(count, 1 if given is None else given)
    weights = check_array(given, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (count,):
        raise InputError(f"sample_weight: expected the shape ({count},), found {weights.shape}")
    if weights.min() < 0 or not weights.any():
        raise InputError("sample_weight: expected no negative weight, and not all weights zero")
    return np.asarray(weights)


def _merged(
    table: Any, y: NDArray[Any], rows: NDArray[Any], weights: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The distinct ones among these rows of numbers, sorted, each with its copies' total weight.

    One batch of them has the same gradient, but also the same scaling and rounding whether a row
    comes twice or has a weight of 2.
    """
    cells = np.asarray(table)
    if cells.dtype.kind not in "biuf":
        return rows, weights[rows]
    keys = np.hstack([cells[rows], y[rows]], dtype=np.float64)
    order = np.lexsort(keys.T)
    firsts = np.flatnonzero([True, *(keys[order[1:]] != keys[order[:-1]]).any(axis=1)])
    return rows[order[firsts]], np.add.reduceat(weights[rows[order]], firsts)


def _standardized(y: NDArray[Any], weights: NDArray[Any]) -> Targets:
    """A target that never varies gets the scale 0, so the model gives its one value."""
    mean = np.average(y, 0, weights)
    scale = np.sqrt(np.average((y - mean) ** 2, 0, weights)) * (np.ptp(y, axis=0) > 0)
    return Targets((y - mean) / np.where(scale > 0, scale, 1), mean, scale)

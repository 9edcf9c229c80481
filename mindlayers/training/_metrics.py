"""Metrics by name, and those that are computed on the host from all the rows of a set."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from mindlayers import layers
from mindlayers._core.tensor import Tensor
from mindlayers._dtypes import Array
from mindlayers._errors import InputError, SettingError
from mindlayers._layer.layer import Layer
from mindlayers._tree import leaves, map_leaves
from mindlayers.training import _formulas
from mindlayers.training._accuracy import Counting
from mindlayers.training._classes import Classes, Evidence
from mindlayers.training._functions import Function, without_partial
from mindlayers.training._weighting import is_own

Metrics: TypeAlias = Sequence[str] | Mapping[str, str | Layer | Function]
Batches: TypeAlias = Sequence[tuple[Any, Any]]  # the outputs and the targets of each

_OF_VALUES = {"r2": _formulas.r2, "rmse": _formulas.rmse}
_PROBABILITIES = ("y_prob", "y_proba")


class Formula(NamedTuple):
    """A built-in metric that is no mean over rows."""

    name: str
    average: str | None


class Metric(NamedTuple):
    """What is computed, and for which output."""

    kind: Layer | Counting | Formula | Function
    output: str | None = None

    @classmethod
    def of(cls, metric: str | Layer | Function) -> "Metric":
        if not isinstance(metric, str):
            return cls(metric)
        output, _, name = metric.rpartition(".")
        return cls(_built_in(name), output or None)

    @property
    def rises(self) -> bool | None:
        """Whether more is better. None for a user's layer or function."""
        if isinstance(self.kind, Layer):
            return None if is_own(self.kind) else False
        if isinstance(self.kind, Formula):
            return self.kind.name != "rmse"
        return None if isinstance(self.kind, Function) else True


def _built_in(name: str) -> Layer | Counting | Formula:
    if name in ("mae", "mse"):
        return layers.L1Loss() if name == "mae" else layers.MSELoss()
    if name in _OF_VALUES:
        return Formula(name, None)
    if found := re.fullmatch(r"(auc|f1|precision|recall)(?:_(macro|micro|weighted))?", name):
        return Formula(found[1], found[2])
    if top := re.fullmatch(r"(?:top([1-9][0-9]{0,5})_)?accuracy", name):
        return Counting(int(top[1] or 1))
    if name in ("binary_accuracy", "subset_accuracy"):
        return Counting(1, whole_rows=name == "subset_accuracy")
    raise SettingError(
        "metrics: expected 'accuracy', 'top5_accuracy' (or any other number), 'binary_accuracy', "
        "'subset_accuracy', 'mae', 'mse', 'rmse', 'r2', or 'auc', 'f1', 'precision' or 'recall', "
        "which may end in '_macro', '_micro' or '_weighted'; or a function or a layer; "
        f"found {name!r:.60}"
    )


def built_in_metric_rises(name: str) -> bool | None:
    """Whether more is better, for the name of a built-in metric. None for any other name."""
    with suppress(SettingError):
        return Metric.of(name).rises
    return None


class WholeSet:
    """A formula or a user's function, which has learnt from one batch what the outputs mean.

    `evidence` is asked only if the metric needs to know how the outputs stand for classes.
    """

    def __init__(
        self,
        name: str,
        kind: Formula | Function,
        trial: tuple[Any, Any],
        evidence: Callable[[], Evidence],
    ) -> None:
        self._name, self._kind = name, kind
        self._takes = _taken_by(kind)
        self._classes: Classes | None = None
        if isinstance(kind, Function):
            kind.check_is_given()
        outputs, targets = trial
        is_pair = isinstance(outputs, Tensor) and isinstance(targets, Tensor)
        if self._takes == "outputs":
            if is_pair and "int" in targets.dtype and outputs.size > targets.size:
                with suppress(InputError, SettingError):  # only to leave out the ignored labels
                    self._classes = Classes(name, evidence())
        elif not is_pair:
            raise InputError(
                f"{name}: expected one output and one target. Of a dict, choose one by the "
                "metric's name, as in 'price.error'"
            )
        elif self._takes != "values":
            self._classes = Classes(name, evidence())
            self._classes.check_labels_are_clear()
        elif _without_last_one(outputs.shape) != _without_last_one(targets.shape):
            raise InputError(
                f"{name}: expected targets of the outputs' shape {outputs.shape}, "
                f"found {targets.shape}"
            )

    def __call__(self, batches: Batches) -> float:
        pairs = [map_leaves(_on_host, batch) for batch in batches]
        if self._classes is not None:
            pairs = [self._classes.counted_rows(*pair) for pair in pairs]
        outputs, targets = self._joined(pairs)
        if self._classes is not None and not len(targets):
            return _formulas.undefined(self._name, "where every label is ignored")
        if self._takes == "outputs":
            return self._by_function(targets, _shaped_like(targets, outputs))
        if np.isnan(outputs).any():
            return _formulas.undefined(self._name, "for outputs that are NaN")
        with np.errstate(all="ignore"):
            if self._classes is None:
                return self._of_values(targets, outputs)
            answers = self._classes.answers(outputs, targets)
        if isinstance(self._kind, Function):
            return self._by_function(answers.labels, getattr(answers, self._takes))
        formula = _formulas.auc if self._kind.name == "auc" else _formulas.counted
        return formula(*self._kind, answers)

    def _of_values(self, targets: Array, outputs: Array) -> float:
        columns = (v.reshape(len(v), -1).astype(np.float64) for v in (targets, outputs))
        if isinstance(self._kind, Function):
            return self._by_function(*(v[:, 0] if v.shape[1] == 1 else v for v in columns))
        return _OF_VALUES[self._kind.name](*columns)

    def _by_function(self, targets: Any, outputs: Any) -> float:
        assert isinstance(self._kind, Function)
        value = np.asarray(self._kind(targets, outputs))
        if value.size != 1 or value.dtype.kind not in "biuf":
            raise InputError(
                f"metrics: expected {self._name!r} to give one number, found {value.tolist()!r:.60}"
            )
        return float(value.item())

    def _joined(self, pairs: Batches) -> Any:
        def joined(parts: Sequence[Any]) -> Any:
            if not isinstance(parts[0], np.ndarray):
                return parts[0]
            if len({part.shape[1:] for part in parts}) > 1:
                raise InputError(
                    f"metrics: {self._name!r} is given all rows at once, but the batches' outputs "
                    "differ in shape"
                )
            return np.concatenate(parts) if parts[0].ndim else np.mean(parts)

        columns = map(joined, zip(*map(leaves, pairs)))
        return map_leaves(lambda _: next(columns), pairs[0])


def _taken_by(kind: Formula | Function) -> str:
    """What a metric takes: the "outputs" as they are, columns of "values", or a field of `Answers`.

    Each of scikit-learn's functions says by the name of its second argument what it takes.
    """
    if isinstance(kind, Formula):
        return "values" if kind.name in _OF_VALUES else "predicted"
    module = getattr(without_partial(kind.call), "__module__", None) or ""
    second = kind.argument_names()[1]
    if not module.startswith("sklearn.metrics"):
        return "probabilities" if second in _PROBABILITIES else "outputs"
    if module.endswith("_regression"):
        return "values"
    if second in (*_PROBABILITIES, "y_score") or kind.name.endswith(("log_loss", "log_loss_score")):
        return "probabilities"
    return "predicted" if second in ("y_pred", "y2", "labels_pred") else "outputs"


def _without_last_one(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[:-1] if len(shape) > 1 and shape[-1] == 1 else shape


def _shaped_like(targets: Any, outputs: Any) -> Any:
    """Outputs of shape (n, 1) as (n,), or the reverse, so that they do not broadcast."""
    if isinstance(outputs, dict) and isinstance(targets, dict):
        return {name: _shaped_like(targets.get(name), one) for name, one in outputs.items()}
    are_arrays = isinstance(outputs, np.ndarray) and isinstance(targets, np.ndarray)
    if are_arrays and _without_last_one(outputs.shape) == _without_last_one(targets.shape):
        return outputs.reshape(targets.shape)
    return outputs


def _on_host(leaf: Any) -> Any:
    return leaf._host_view() if isinstance(leaf, Tensor) else leaf

"""The metrics that need a whole set at once. Each gives what scikit-learn's function gives."""

import math
import warnings
from typing import NamedTuple

import numpy as np

from mindlayers._dtypes import Array
from mindlayers._errors import MindLayersWarning


class Answers(NamedTuple):
    """A classifier's answers, in the forms that scikit-learn takes.

    `labels` and `predicted` are class numbers, or a column of 0 and 1 for each of several labels.
    With two classes, `probabilities` and `ranked` are those of the second class alone.
    """

    labels: Array
    predicted: Array
    probabilities: Array
    ranked: Array  # in the order of the probabilities, but without the ties of their rounding


def undefined(name: str, reason: str, value: float = math.nan) -> float:
    """Warn that a score has no value, and give the one that stands in for it."""
    message = f"{name} is undefined {reason}, and counts as {value:g}"
    warnings.warn(message, MindLayersWarning, stacklevel=2)
    return value


def counted(name: str, average: str | None, answers: Answers) -> float:
    """Precision, recall or F1. Without an `average`: the second of two classes, or else "macro"."""
    labels, predicted = answers.labels, answers.predicted
    if labels.ndim == 2:
        counts = np.array([(labels & predicted).sum(0), predicted.sum(0), labels.sum(0)])
    else:
        size = max(2, labels.max() + 1, predicted.max() + 1)
        hits = labels[labels == predicted]
        counts = np.array([np.bincount(v, minlength=size) for v in (hits, predicted, labels)])
        is_binary = average is None and answers.ranked.ndim == 1
        counts = counts[:, 1:] if is_binary else counts[:, counts.any(0)]
    right, given, true = counts.sum(1, keepdims=True) if average == "micro" else counts
    divisors = {"precision": given, "recall": true, "f1": (given + true) / 2}[name]
    shares = true if average == "weighted" and true.any() else np.ones(len(true))
    if (shares[divisors == 0] > 0).any():
        lack = {"precision": "is never predicted", "recall": "never occurs"}
        undefined(name, f"for a class that {lack.get(name, 'is neither predicted nor found')}", 0)
    return float(np.average(right / np.where(divisors, divisors, 1), weights=shares))


def auc(name: str, average: str | None, answers: Answers) -> float:
    """The area under the ROC curve. Each of several classes is set against the rest."""
    labels, scores = answers.labels, answers.ranked
    if scores.ndim == 1:
        labels, scores = labels[:, None], scores[:, None]
    elif labels.ndim == 1:
        labels = labels[:, None] == np.arange(scores.shape[1])
    if average == "micro":
        labels, scores = labels.reshape(-1, 1), scores.reshape(-1, 1)
    positives = labels.sum(0)
    shares = positives if average == "weighted" and positives.any() else np.ones(len(positives))
    columns = np.flatnonzero(shares)
    if np.isin(positives[columns], (0, len(labels))).any():
        return undefined(name, "for a class that every row has, or that no row has")
    areas = [_area(labels[:, column], scores[:, column]) for column in columns]
    return float(np.average(areas, weights=shares[columns]))


def _area(is_positive: Array, scores: Array) -> float:
    """The share of pairs in which the positive row has the higher score. A tie counts half."""
    places = np.unique(scores, return_inverse=True)[1]
    positives = np.bincount(places, is_positive)
    negatives = np.bincount(places) - positives
    beaten = negatives.cumsum() - negatives / 2
    return float((positives * beaten).sum() / (positives.sum() * negatives.sum()))


def rmse(targets: Array, outputs: Array) -> float:
    """The root of the mean squared error of each column, averaged over the columns."""
    return float(np.sqrt(((targets - outputs) ** 2).mean(0)).mean())


def r2(targets: Array, outputs: Array) -> float:
    """The share of each column's variance that the outputs explain, averaged over the columns."""
    if len(targets) < 2:
        return undefined("r2", "for a single row")
    errors = ((targets - outputs) ** 2).sum(0)
    spreads = ((targets - targets.mean(0)) ** 2).sum(0)
    varies = (targets != targets[0]).any(0)
    scores = np.where(varies, 1 - errors / np.where(varies, spreads, 1), errors == 0)
    if not varies.all():
        undefined("r2", "for a target that never varies", scores[~varies][0])
    return float(scores.mean())

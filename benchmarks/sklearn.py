"""The scikit-learn estimators against scikit-learn's own MLPs, on its bundled data sets.

python -m benchmarks.sklearn [scores] [speed] [--seeds N]
"""

import argparse
import time
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn import datasets
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from benchmarks.harness import duration, print_table
from mindlayers.sklearn import Classifier, Regressor

CLASSIFICATION = "iris", "wine", "breast_cancer", "digits"
REGRESSION = "diabetes", "linnerud"


def data_sets() -> Iterator[tuple[str, Any, Any]]:
    for name in CLASSIFICATION + REGRESSION:
        yield name, *getattr(datasets, f"load_{name}")(return_X_y=True)


def rivals(name: str, seed: int, **settings: Any) -> tuple[Any, Any]:
    """Our estimator on raw data, and scikit-learn's with its inputs and targets scaled."""
    ours, theirs = (Regressor, MLPRegressor) if name in REGRESSION else (Classifier, MLPClassifier)
    every_epoch = {"n_iter_no_change": settings["max_iter"]} if settings else {}
    scaled = make_pipeline(StandardScaler(), theirs(random_state=seed, **settings, **every_epoch))
    if name in REGRESSION:
        scaled = TransformedTargetRegressor(scaled, transformer=StandardScaler())
    return ours(random_state=seed, **settings), scaled


def scores(seeds: int) -> Iterator[list[str]]:
    """Accuracy or R² with no arguments, over five folds that are shuffled anew for each seed."""
    for name, x, y in data_sets():
        found = []
        for seed in range(seeds):
            folds = (KFold if name in REGRESSION else StratifiedKFold)(
                shuffle=True, random_state=seed
            )
            found.append([cross_val_score(e, x, y, cv=folds).mean() for e in rivals(name, seed)])
        yield [name, *(f"{score:.3f}" for score in np.mean(found, axis=0))]


def speed(rounds: int) -> Iterator[list[str]]:
    """The best processor time of a whole `fit` of one network, batch size and number of epochs."""
    for name, x, y in data_sets():
        settings = {"hidden_layer_sizes": (100,), "batch_size": min(200, len(x)), "max_iter": 200}
        best = [np.inf, np.inf]
        for seed in range(rounds):
            for side, estimator in enumerate(rivals(name, seed, **settings)):
                start = time.process_time()
                estimator.fit(x, y)
                best[side] = min(best[side], time.process_time() - start)
        yield [name, *map(duration, best), f"{best[0] / best[1]:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="scores or speed; by default both")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    header = ["Data", "mindlayers", "scikit-learn"]
    with threadpool_limits(1):
        if "scores" in (arguments.parts or ["scores"]):
            print_table(header, scores(arguments.seeds))
        if "speed" in (arguments.parts or ["speed"]):
            print_table([*header, "Share of the time"], speed(arguments.seeds))


if __name__ == "__main__":
    main()

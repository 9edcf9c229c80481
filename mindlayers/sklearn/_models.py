"""Fits a `Columns` layer and dense layers to a table, and makes one model of them."""

from collections.abc import Mapping
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mindlayers import layers as L
from mindlayers._core.cells import CellError
from mindlayers._core.random import unspent_weights
from mindlayers._layer.layer import Layer
from mindlayers.sklearn._dense import Plan, Samples, train

ACTIVATIONS = {"relu": L.ReLU, "tanh": L.Tanh, "logistic": L.Sigmoid, "identity": L.Identity}
# Training is in float32. The model computes in float64, so that targets keep their own digits.
_PRECISION: Final = "float64"


class Targets(NamedTuple):
    """What the network learns to give. The model gives `values * scale + mean`."""

    values: NDArray[Any]
    mean: Any = 0.0
    scale: Any = 1.0


def fit_layers(
    table: Any,
    kinds: Mapping[Any, Any] | None,
    targets: Targets,
    weights: NDArray[Any],
    plan: Plan,
    seed: int,
) -> tuple[list[Layer], list[float]]:
    """The layers from raw rows to the last scores, and the loss of each epoch."""
    columns = _fit_columns(table, kinds)
    encoded = columns._encode(table)
    shapes = {name: vectors.shape for name, vectors in columns.embeddings.items()}
    lookups, ends = _lookups(encoded[:, 0], list(shapes.values()))
    samples = Samples(columns(encoded).numpy(), targets.values, weights, lookups, ends[-1])
    network, curve = train(samples, plan, seed)

    parts = np.split(network.embeddings, ends[1:])
    learned = {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts)}
    by_position, matrices = columns.by_position, [m.astype(_PRECISION) for m in network.layers]
    matrices[-1] *= np.reshape(targets.scale, (-1, 1))
    matrices[-1][:, -1] += targets.mean
    layers: list[Layer] = [
        L.Columns(
            columns.columns, by_position=by_position, embeddings=learned, precision=_PRECISION
        )
    ]
    for matrix in matrices:
        weight, bias = matrix[:, :-1], matrix[:, -1]
        dense = L.Linear(*weight.shape[::-1], weight=weight, bias=bias, precision=_PRECISION)
        layers += [dense, ACTIVATIONS[plan.activation]()]
    return layers[:-1], curve


def _fit_columns(table: Any, kinds: Mapping[Any, Any] | None) -> L.Columns:
    try:
        with unspent_weights():
            return L.Columns.fit(table, kinds=kinds)
    except CellError as error:
        if not error.problem.startswith("expected a number, a boolean, text or a date"):
            raise
        # scikit-learn's estimators raise this type, with these words.
        raise TypeError(f"each argument must be a string or a number, but in {error}") from None


def _lookups(encoded: NDArray[Any], shapes: list[Any]) -> tuple[NDArray[np.intp], list[int]]:
    """Where each row's embedded features lie among all embeddings, and where each table starts.

    The last start is the end of them all. An encoded row ends with a code for each table.
    """
    parts, starts = [np.empty((len(encoded), 0), np.intp)], [0]
    for position, (count, size) in enumerate(shapes, -len(shapes)):
        codes = encoded[:, position, None].astype(np.intp)
        parts.append(starts[-1] + codes * size + np.arange(size))
        starts.append(starts[-1] + count * size)
    return np.hstack(parts), starts

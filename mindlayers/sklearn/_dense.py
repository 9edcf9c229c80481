"""Trains the estimators' one kind of network, a stack of dense layers, with few calls to NumPy.

On a table of a few hundred rows, most of a `Trainer`'s time goes into what lets it train, check and
resume any model. Here all weights lie in one vector, so Adam updates them together. Samples lie in
columns above a row of ones, so a layer with its bias is one product, and softmax runs along rows.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mindlayers._errors import SettingError

Floats: TypeAlias = NDArray[np.float32]
Link: TypeAlias = Literal["softmax", "sigmoid", "identity"]  # from the last layer to the answer

_BETA1, _BETA2, _EPS = 0.9, 0.999, 1e-8
_LEAST_LOGIT = -40.0  # lower ones would give subnormal probabilities, at which a CPU is slow
_FLUSH_EVERY = 16  # steps
_NEGLIGIBLE = 1e-12


class Plan(NamedTuple):
    """What to train, and how."""

    hidden: Sequence[int]
    activation: str
    link: Link
    alpha: float
    learning_rate: float
    batch_size: int
    epochs: int


class Samples(NamedTuple):
    """The training data, with a sample to a row."""

    x: NDArray[Any]
    y: NDArray[Any]
    weights: NDArray[Any]
    # The last features may be learned values, the embeddings of categories. This has their numbers.
    lookups: NDArray[np.intp]
    learned: int  # how many such values there are


def _sigmoid(x: Floats) -> None:
    x *= 0.5
    np.tanh(x, out=x)
    x *= 0.5
    x += 0.5


# Each activation in place, and its slope as a function of its result.
_ACTIVATIONS: dict[str, tuple[Callable[[Floats, Floats], Any], Callable[[Floats], Any]]] = {
    "relu": (lambda x, zeros: np.maximum(x, zeros, out=x), lambda y: y > 0),
    "tanh": (lambda x, _: np.tanh(x, out=x), lambda y: 1 - y * y),
    "logistic": (lambda x, _: _sigmoid(x), lambda y: y - y * y),
    "identity": (lambda x, _: x, lambda y: 1),
}


class Network:
    """The embeddings and then the layers, each a matrix whose last column is its bias."""

    def __init__(self, samples: Samples, plan: Plan, generator: np.random.Generator) -> None:
        sizes = [samples.x.shape[1], *plan.hidden, samples.y.shape[1]]
        self._plan, self._learned = plan, samples.learned
        self._shapes = [(outputs, inputs + 1) for inputs, outputs in pairwise(sizes)]
        self.values = np.zeros(self._learned + sum(map(math.prod, self._shapes)), np.float32)
        self.embeddings = self.values[: self._learned]  # These start at 0, as an unseen one stays.
        self.gradient, self.is_weight = np.empty_like(self.values), np.ones_like(self.values)
        self.layers, self._gradients = self._matrices(self.values), self._matrices(self.gradient)
        for layer, is_weight in zip(self.layers, self._matrices(self.is_weight)):
            bound = math.sqrt(6 / sum(layer.shape))  # Glorot's
            layer[...], is_weight[:, -1] = generator.uniform(-bound, bound, layer.shape), 0
        self._buffers: dict[int, list[tuple[Floats, Floats]]] = {}  # by the size of the batch

    def _matrices(self, vector: Floats) -> list[Floats]:
        starts = np.cumsum([self._learned, *map(math.prod, self._shapes[:-1])])
        parts = np.split(vector, starts)[1:]
        return [part.reshape(shape) for part, shape in zip(parts, self._shapes)]

    def _hidden_buffers(self, rows: int) -> list[tuple[Floats, Floats]]:
        """For each hidden layer, room for its results above a row of ones, and as many zeros."""
        if rows not in self._buffers:
            self._buffers[rows] = [
                (np.ones((size + 1, rows), np.float32), np.zeros((size, rows), np.float32))
                for size in self._plan.hidden
            ]
        return self._buffers[rows]

    def differentiate(
        self, x: Floats, y: Floats, shares: Floats, lookups: NDArray[np.intp]
    ) -> float:
        """Give the sum of the samples' losses times their `shares`, and fill in its gradient."""
        activate, slope = _ACTIVATIONS[self._plan.activation]
        given, embedded = [x], slice(-1 - len(lookups), -1)
        if self._learned:
            x[embedded] = self.embeddings.take(lookups)
        for layer, (buffer, zeros) in zip(self.layers, self._hidden_buffers(len(shares))):
            activate(np.dot(layer, given[-1], out=buffer[:-1]), zeros)
            given.append(buffer)
        errors, losses = _errors(self.layers[-1].dot(given[-1]), y, self._plan.link)
        errors *= shares
        for depth in reversed(range(len(given))):
            np.dot(errors, given[depth].T, out=self._gradients[depth])
            if depth:
                errors = self.layers[depth].T.dot(errors)[:-1]
                errors *= slope(given[depth][:-1])
        if self._learned:
            errors = self.layers[0][:, embedded].T.dot(errors).ravel()
            self.gradient[: self._learned] = np.bincount(lookups.ravel(), errors, self._learned)
        return float(sum(losses.dot(shares).tolist()))


def _errors(scores: Floats, y: Floats, link: Link) -> tuple[Floats, Floats]:
    """The answers less the targets, which is the gradient under each link, and the losses."""
    if link == "identity":
        scores -= y
        return scores, 0.5 * scores * scores
    if link == "sigmoid":
        losses = np.maximum(scores, 0) - scores * y + np.log1p(np.exp(-np.abs(scores)))
        _sigmoid(scores)
        return scores - y, losses
    scores -= np.maximum.reduce(scores)
    odds = np.exp(np.maximum(scores, _LEAST_LOGIT))
    total = np.add.reduce(odds)
    odds /= total
    odds -= y
    return odds, (np.log(total) - scores) * y


class _Adam:
    """Adam on one vector. The moments are kept as sums, which spares two passes."""

    def __init__(self, values: Floats) -> None:
        self._values, self._steps = values, 0
        self._sum, self._squares = np.zeros_like(values), np.zeros_like(values)

    def step(self, gradient: Floats, rate: float) -> None:
        """Update the values. `gradient` is overwritten."""
        self._steps += 1
        to_mean = (1 - _BETA1) / (1 - _BETA1**self._steps)
        to_root = math.sqrt((1 - _BETA2) / (1 - _BETA2**self._steps))
        self._sum *= _BETA1
        self._sum += gradient
        gradient *= gradient
        self._squares *= _BETA2
        self._squares += gradient
        change = np.sqrt(self._squares, out=gradient)
        change += _EPS / to_root
        np.divide(self._sum, change, out=change)
        change *= rate * to_mean / to_root
        self._values -= change
        if self._steps % _FLUSH_EVERY == 0:  # a dead unit's numbers would decay to subnormals
            self._values *= np.abs(self._values) > _NEGLIGIBLE
            self._sum *= np.abs(self._sum) > _NEGLIGIBLE
            self._squares *= self._squares > _NEGLIGIBLE**2


@np.errstate(all="ignore")
def train(samples: Samples, plan: Plan, seed: int) -> tuple[Network, list[float]]:
    """The trained network, and the mean loss of each epoch. The rate falls along a cosine.

    The penalty is `alpha / 2` times the squared weights, against the loss summed over all samples,
    so it matters less as the data grow. In regression it is also scaled by the mean squared error,
    which estimates the noise: exact targets are then fitted closely, and noisy ones smoothly.
    """
    x, y, weights, lookups, _ = samples
    generator, count, width = np.random.default_rng(seed), len(x), x.shape[1] + 1
    network, size = Network(samples, plan, generator), min(plan.batch_size, count)
    total, starts = float(weights.sum()), range(0, count, size)
    shares = weights * (count / size / total)
    table = np.hstack([x, np.ones((count, 1)), y, shares[:, None]], dtype=np.float32)
    optimizer, steps, curve = _Adam(network.values), plan.epochs * len(starts), list[float]()
    for epoch in range(plan.epochs):
        noise = min(2 * curve[-1] / y.shape[1], 1) if curve and plan.link == "identity" else 1
        penalty = network.is_weight * (plan.alpha * noise / total * count / size / len(starts))
        order, loss = generator.permutation(count) if size < count else np.arange(count), 0.0
        for step, start in enumerate(starts, epoch * len(starts)):
            rows = order[start : start + size]
            batch = table.take(rows, 0).T
            inputs, rest = batch[:width], batch[width:].copy()
            loss += network.differentiate(inputs, rest[:-1], rest[-1], lookups.take(rows, 0).T)
            network.gradient += penalty * network.values
            rate = plan.learning_rate * (1 + math.cos(math.pi * step / steps)) / 2
            optimizer.step(network.gradient, rate)
        curve.append(loss * size / count)
        if not math.isfinite(loss):
            break
    if not (math.isfinite(curve[-1]) and np.isfinite(network.values).all()):
        raise SettingError(f"training diverged in epoch {len(curve)}; lower learning_rate_init")
    return network, curve

"""The normalizer that `ModelSerializer` can store beside a network."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mindlayers._core.tensor import Tensor
from mindlayers.interop._common.cursor import Cursor
from mindlayers.interop._common.records import brief
from mindlayers.interop.nd4j._stream import read_stream

_SMALLEST_SPREAD = 1e-5  # ND4J's EPS_THRESHOLD, which keeps a constant feature finite
_BY_HAND = "pass normalize=False (--normalize no) and normalise the inputs yourself"


class Scaling(NamedTuple):
    """`(x - origin) / spread + low`, with one origin and spread for each feature or for all."""

    origin: NDArray[Any]
    spread: NDArray[Any]
    low: float

    def apply(self, x: Tensor) -> Tensor:
        return (x - _along_features(self.origin, x)) / _along_features(self.spread, x) + self.low

    def revert(self, y: Tensor) -> Tensor:
        return (y - self.low) * _along_features(self.spread, y) + _along_features(self.origin, y)


class Normalizer(NamedTuple):
    features: Scaling
    labels: Scaling | None


def read_normalizer(cursor: Cursor) -> Normalizer:
    header = b"\x00\x0aNORMALIZER\x00\x00\x00\x01"
    if cursor.take(min(len(header), cursor.left), "the header") != header:
        raise cursor.error(f"expected a normalizer of DL4J 0.8 or later; {_BY_HAND}")
    kind = cursor.text("the kind of normalizer")
    if kind == "IMAGE_MIN_MAX":
        low, high, brightest = cursor.elements(">f8", 3, "the range").tolist()
        return Normalizer(_onto(cursor, np.zeros(1), np.array([brightest]), low, high), None)
    if kind not in ("STANDARDIZE", "MIN_MAX"):
        raise cursor.error(f"the normalizer {brief(kind)} is not supported; {_BY_HAND}")
    fits_labels = cursor.integer("u1", "whether the labels are normalised")
    target = cursor.elements(">f8", 2 * (kind == "MIN_MAX"), "the range").tolist()

    def scaling() -> Scaling:
        first, second = (read_stream(cursor).ravel().astype(np.float64) for _ in range(2))
        if first.size != second.size:
            raise cursor.error(f"expected statistics of one size, found {first.size, second.size}")
        if target:
            return _onto(cursor, first, np.maximum(second - first, _SMALLEST_SPREAD), *target)
        return Scaling(first, np.maximum(second, _SMALLEST_SPREAD), 0.0)

    return Normalizer(scaling(), scaling() if fits_labels else None)


def _onto(
    cursor: Cursor, origin: NDArray[Any], spread: NDArray[Any], low: float, high: float
) -> Scaling:
    if not low < high:
        raise cursor.error(f"expected a range from low to high, found {low} to {high}")
    return Scaling(origin, spread / (high - low), low)


def _along_features(values: NDArray[Any], x: Tensor) -> Tensor:
    return Tensor(values.reshape(-1, *(1,) * (x.ndim - 2)), x.dtype)

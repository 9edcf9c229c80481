"""How a tensor's values are spread, measured a chunk at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mindlayers.serialization.tensors import HostArray, host_chunks

BINS = 40


@dataclass
class Distribution:
    """Statistics of a tensor's finite values. A complex value counts by its magnitude."""

    nan: int = 0
    infinite: int = 0
    finite: int = 0
    zeros: int = 0
    least: float = math.inf
    most: float = -math.inf
    mean: float = 0.0
    deviation: float = 0.0
    counts: tuple[int, ...] = ()  # in equal bins from `span[0]` to `span[1]`
    span: tuple[float, float] = (0.0, 0.0)


def distributions(*arrays: HostArray) -> list[Distribution]:
    """Measure each array with the same bins, so that they can be drawn over each other."""
    with np.errstate(all="ignore"):
        found = list(map(_extent, arrays))
        span = min(one.least for one in found), max(one.most for one in found)
        for array, one in zip(arrays, found):
            if one.finite:
                _spread(array, one, span)
    return found


def _finite_chunks(array: HostArray) -> Iterator[tuple[HostArray, HostArray]]:
    for chunk in host_chunks(array):
        values = np.abs(chunk.astype(complex)) if chunk.dtype.kind == "c" else chunk.astype(float)
        finite = np.isfinite(values)
        yield chunk, values if finite.all() else values[finite]


def _extent(array: HostArray) -> Distribution:
    found = Distribution()
    for chunk, values in _finite_chunks(array):
        found.finite += len(values)
        found.zeros += len(values) - int(np.count_nonzero(values))
        found.least = float(values.min(initial=found.least))
        found.most = float(values.max(initial=found.most))
        if len(values) < len(chunk):
            found.nan += int(np.count_nonzero(np.isnan(chunk)))
    found.infinite = array.size - found.finite - found.nan
    return found


def _spread(array: HostArray, found: Distribution, span: tuple[float, float]) -> None:
    # In units of the largest value, so that neither sums nor differences overflow.
    unit = max(map(abs, span)) or 1.0
    low, high = span[0] / unit, span[1] / unit
    centre = (found.least / unit + found.most / unit) / 2
    counts = np.zeros(BINS, np.int64)
    total = squares = 0.0
    for _, values in _finite_chunks(array):
        values /= unit
        bins = (values - low) / (high - low) * BINS if high > low else values * 0 + BINS // 2
        counts += np.bincount(np.minimum(bins.astype(np.intp), BINS - 1), minlength=BINS)
        values -= centre
        total += float(values.sum())
        squares += float(np.square(values, out=values).sum())
    offset = total / found.finite
    found.mean = (centre + offset) * unit
    found.deviation = math.sqrt(max(squares / found.finite - offset**2, 0)) * unit
    found.counts, found.span = tuple(counts.tolist()), span

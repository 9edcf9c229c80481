"""Choosing among overlapping boxes, and pooling the features inside boxes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, host_kernel


@host_kernel
def suppress_overlaps(
    k: Context, boxes: Array, scores: Array, limit: Array, most_overlap: Array, least_score: Array
) -> Array:
    """A row (sample, class, box) for each box that no better box of its class overlaps too much."""
    rows = []
    for sample, corners in enumerate(boxes):
        low, high = (
            np.minimum(corners[:, :2], corners[:, 2:]),
            np.maximum(corners[:, :2], corners[:, 2:]),
        )
        areas = (high - low).prod(1)
        for kind, own in enumerate(scores[sample]):
            left = np.flatnonzero((own > least_score) | (least_score == -np.inf))
            left = left[np.argsort(-own[left], kind="stable")]
            for _ in range(min(int(limit), len(left))):
                best, left = left[0], left[1:]
                rows.append((sample, kind, best))
                sides = np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])
                shared = np.maximum(sides, 0).prod(1)
                left = left[~(shared / (areas[left] + areas[best] - shared) > most_overlap)]
                if not len(left):
                    break
    return np.array(rows, np.int64).reshape(-1, 3)


class Grid(NamedTuple):
    """How a box is divided into bins and sampled."""

    size: tuple[int, int]
    scale: float
    samples: int  # along each side of a bin, or 0 for about one for each pixel
    aligned: bool


class _Samples(NamedTuple):
    """Along one axis, the two pixels around each sample and their weights: (2, bins, samples)."""

    pixels: Array
    weights: Array

    def averaging(self) -> tuple[slice, Array]:
        """The pixels that are read, and the matrix that takes those to the mean of each bin."""
        first, stop = int(self.pixels.min()), int(self.pixels.max()) + 1
        _, bins, samples = self.pixels.shape
        matrix = np.zeros((bins, stop - first), self.weights.dtype)
        np.add.at(matrix, (np.arange(bins)[:, None], self.pixels - first), self.weights / samples)
        return slice(first, stop), matrix


_MOST_SAMPLES = 1 << 16


def _along(start: Array, stop: Array, bins: int, pixels: int, grid: Grid) -> _Samples | None:
    start, stop = (end * grid.scale - 0.5 * grid.aligned for end in (start, stop))
    width = (stop - start if grid.aligned else max(stop - start, 1)) / bins
    if not abs(width) <= _MOST_SAMPLES or (count := grid.samples or math.ceil(width)) < 1:
        return None
    steps = np.arange(bins)[:, None] + (np.arange(count) + 0.5) / count
    places = start + steps.astype(start.dtype) * width
    inside, places = (places >= -1) & (places <= pixels), np.clip(places, 0, pixels - 1)
    below = np.floor(places)
    around = np.stack([below, np.minimum(below + 1, pixels - 1)]).astype(np.int64)
    return _Samples(around, np.stack([1 - (places - below), places - below]) * inside)


def _regions(
    boxes: Array, size: tuple[int, ...], grid: Grid
) -> Iterator[tuple[int, _Samples, _Samples]]:
    """The samples down and across each box that has any."""
    for number, (left, top, right, bottom) in enumerate(boxes if all(size) else ()):
        down = _along(top, bottom, grid.size[0], size[0], grid)
        across = _along(left, right, grid.size[1], size[1], grid)
        if down is not None and across is not None:
            yield number, down, across


@host_kernel
def pool_regions(
    k: Context, x: Array, boxes: Array, samples: Array, grid: Grid, largest: bool
) -> Array:
    """The mean of the bilinear samples in each bin, or the largest of their weighted pixels."""
    y = np.zeros((len(boxes), x.shape[1], *grid.size), x.dtype)
    for number, down, across in _regions(boxes, x.shape[2:], grid):
        image = x[samples[number]]
        if largest:
            weights = np.multiply.outer(down.weights, across.weights)
            y[number] = (image[:, down.pixels][..., across.pixels] * weights).max((1, 3, 4, 6))
        else:
            (rows, left), (columns, right) = down.averaging(), across.averaging()
            y[number] = left @ image[:, rows, columns] @ right.T
    return y


@host_kernel
def pool_regions_backward(
    k: Context, g: Array, boxes: Array, samples: Array, shape: tuple[int, ...], grid: Grid
) -> Array:
    d_x = np.zeros(shape, g.dtype)
    for number, down, across in _regions(boxes, shape[2:], grid):
        (rows, left), (columns, right) = down.averaging(), across.averaging()
        d_x[samples[number], :, rows, columns] += left.T @ g[number] @ right
    return d_x

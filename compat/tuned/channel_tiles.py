"""Cutting (batch, channels, ...) arrays of either memory layout for work on each channel."""

import math
from collections.abc import Callable

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.reference.channel_norms import Pool
from mindlayers.compat.reference.pieces import runs
from mindlayers.compat.tuned.chunks import CHUNK, TILE, each
from mindlayers.compat.tuned.tiles import channels_first, channels_last, is_channels_last

Tile = tuple[slice, slice, slice]
_SHORT_RUN, _LONG_RUN = 64, 512  # values


class Tiling:
    """Views arrays shaped like `x` as (samples, lanes, positions), cut into tiles.

    A lane is a channel. NumPy is slow on short runs of memory, so where those would result,
    neighbouring positions get lanes of their own, and a channel has several.
    """

    def __init__(self, x: Array, pool_samples: bool, pool: Pool | None = None) -> None:
        self.shape, self.dtype, self.pool_samples = x.shape, x.dtype, pool_samples
        samples, channels, positions = x.shape[0], x.shape[1], math.prod(x.shape[2:])
        # How many values each statistic covers, and what adds other processes' sums to ours.
        self.count, self._add = pool or Pool(positions * (samples if pool_samples else 1), list)
        self.channels_last = is_channels_last(x)
        short = positions == 1 or (pool_samples and 0 < positions < _SHORT_RUN)
        self.lanes_last = self.channels_last or short
        outer = inner = 1
        if self.lanes_last and not self.channels_last:
            inner, positions = positions, 1
        if self.lanes_last and pool_samples:
            samples, positions = 1, samples * positions
        if self.channels_last and x.size > CHUNK:
            outer = next(n for n in range(1 + _LONG_RUN // channels, 0, -1) if positions % n == 0)
        self.lanes = (outer, channels, inner)
        self.sizes = (samples, outer * channels * inner, positions // outer)
        self.tiles = self._cut()

    def _cut(self) -> list[Tile]:
        """Cut into tiles that are runs of memory. Cutting long rows keeps float32 sums accurate."""
        (samples, lanes, positions), budget = self.sizes, TILE
        across = runs(positions, lanes if self.lanes_last else 1, budget)
        bands = [slice(None)] if self.lanes_last else runs(lanes, positions, budget)
        groups = runs(samples, lanes * positions, budget)
        return [(n, c, s) for n in groups for c in bands for s in across]

    def view(self, array: Array) -> Array:
        samples, lanes, positions = self.sizes
        if not self.lanes_last:
            return array.reshape(self.sizes)
        in_order = channels_last(array) if self.channels_last else array
        return in_order.reshape(samples, positions, lanes).transpose(0, 2, 1)

    def empty(self) -> Array:
        if not self.channels_last:
            return np.empty(self.shape, self.dtype)
        samples, channels, *positions = self.shape
        return channels_first(np.empty((samples, *positions, channels), self.dtype))

    def per_tile(self, statistic: Array) -> Callable[[Tile], Array]:
        """A function giving the part of `statistic` that broadcasts against a tile."""
        rows = len(statistic)
        column = np.empty((rows, *self.lanes), self.dtype)
        column[...] = statistic[:, None, :, None]
        column = column.reshape(rows, self.sizes[1], 1)
        if rows == 1:
            return lambda tile: column[:, tile[1]]
        return lambda tile: column[tile[:2]]

    def each(self, work: Callable[[Tile], Array]) -> list[Array]:
        with np.errstate():  # this also restores the buffer size
            if self.sizes[2] >= _LONG_RUN and not self.lanes_last:
                np.setbufsize(_LONG_RUN)  # or NumPy would copy out what is broadcast along a row
            return each(work, self.tiles)

    def totals(self, sums_of: Callable[[Tile], list[Array]], count: int) -> list[Array]:
        """`count` statistics, from each tile's sums over its positions."""
        totals = [np.zeros(self.sizes[:2]) for _ in range(count)]
        for tile, found in zip(self.tiles, self.each(sums_of)):
            for total, sums in zip(totals, found):
                total[tile[:2]] += sums
        by_lane = [total.reshape(len(total), *self.lanes) for total in totals]
        if self.pool_samples:
            return self._add([total.sum(axis=(0, 1, 3))[None] for total in by_lane])
        return [total.sum(axis=(1, 3)) for total in by_lane]

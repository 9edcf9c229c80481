"""Winograd's F(4x4, 3x3): a 3x3 convolution with a quarter of the multiplications.

Each 6x6 patch of the input and each filter are transformed to 36 values, whose 36 products over
the channels transform back to 4x4 outputs. A 2-D transform is the Kronecker square of a 1-D one.
That takes more arithmetic than two 1-D passes, but it is one large matrix product, and no slower.
"""

import math
from functools import cache
from typing import Any

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.products import product
from mindlayers.compat.routes import Route
from mindlayers.compat.tiles import CACHE, gather, scratch
from mindlayers.compat.windows import Sizes

_TRANSFORMS: dict[str, list[list[float]]] = {
    "input": [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    "filter": [
        [1 / 4, 0, 0],
        [-1 / 6, -1 / 6, -1 / 6],
        [-1 / 6, 1 / 6, -1 / 6],
        [1 / 24, 1 / 12, 1 / 6],
        [1 / 24, -1 / 12, 1 / 6],
        [0, 0, 1],
    ],
    "output": [
        [1, 1, 1, 1, 1, 0],
        [0, 1, -1, 2, -2, 0],
        [0, 1, 1, 4, 4, 0],
        [0, 1, -1, 8, -8, 1],
    ],
}


@cache
def _transform(name: str, dtype: np.dtype[Any]) -> Array:
    return np.kron(_TRANSFORMS[name], _TRANSFORMS[name]).astype(dtype)


def saves_time(shape: Sizes, batch: int, size: Sizes, reused: bool) -> bool:
    """Whether to prefer this to im2col, by the cost of each in multiplications' worth of time."""
    out, channels = shape[:2]
    pixels, patches = batch * math.prod(size), batch * math.prod(-(-n // 4) for n in size)
    filters = 20 if reused else 50  # moving a filter value costs as much as this many products
    winograd = 36 * (patches + filters) * channels * out + patches * (1700 * channels + 900 * out)
    return winograd < 9 * (pixels + filters) * channels * out + pixels * 80 * channels


class Winograd(Route):
    multiple = 4

    def pixels_per_tile(self) -> int:
        out, channels = self.shape[:2]
        return 16 * max(CACHE // (18 * (channels + out)), min(channels, out, 256))

    def fewest_pixels(self) -> int:
        return 16 * min(self.shape[:2]) // 3

    def pack(self, weight: Array) -> Array:
        packed = product(_transform("filter", weight.dtype), weight.swapaxes(0, 1).reshape(-1, 9).T)
        return packed.reshape(36, self.shape[1], self.shape[0])

    def apply(self, block: Array, packed: Array, out: Array) -> None:
        patches, grid = self._patches(block)
        products = scratch("columns", (36, patches.shape[1], self.shape[0]), out.dtype)
        product(patches, packed, out=products)
        squares = scratch("patches", (4, 4, *grid, self.shape[0]), out.dtype)
        transform = _transform("output", out.dtype)
        product(transform, products.reshape(36, -1), out=squares.reshape(16, -1))
        whole = self._rounded_up(out, grid)
        self._squares(whole)[...] = squares
        if whole is not out:
            out[...] = whole[:, : out.shape[1], : out.shape[2]]

    def correlate(self, block: Array, gradient: Array) -> Array:
        patches, grid = self._patches(block)
        return product(self._products_gradient(gradient, grid).swapaxes(1, 2), patches)

    def spread(self, gradient: Array, packed: Array) -> Array:
        """The transpose of `apply`: the block's gradient, with spare rows and columns."""
        samples, rows, columns = grid = (len(gradient), *(-(-n // 4) for n in gradient.shape[1:3]))
        channels, dtype = self.shape[1], gradient.dtype
        transformed = scratch("patches", (36, math.prod(grid), channels), dtype)
        product(self._products_gradient(gradient, grid), packed.swapaxes(1, 2), out=transformed)
        patches = scratch("columns", (6, 6, *grid, channels), dtype)
        product(
            _transform("input", dtype).T, transformed.reshape(36, -1), out=patches.reshape(36, -1)
        )
        block = scratch("block", (samples, 4 * rows + 4, 4 * columns + 4, channels), dtype)
        block[:, -4:] = block[:, :, -4:] = 0
        # Each patch covers its own square, and two rows and columns of the next ones.
        squares = self._squares(block)
        squares[:, :, :, :-1, :-1] = patches[:4, :4]
        squares[:, :2, :, :-1, 1:] += patches[:4, 4:]
        squares[:2, :, :, 1:, :-1] += patches[4:, :4]
        squares[:2, :2, :, 1:, 1:] += patches[4:, 4:]
        return block

    def unpack(self, total: Array) -> Array:
        return product(total.reshape(36, -1).T, _transform("filter", total.dtype)).reshape(
            self.shape
        )

    def _patches(self, block: Array) -> tuple[Array, Sizes]:
        """The transformed (36, patches, channels), and the patches' (samples, rows, columns)."""
        samples, height, width, channels = block.shape
        grid = (samples, height // 4, width // 4)
        sample, row, pixel, item = block.strides
        steps = (row, pixel, sample, 4 * row, 4 * pixel, item)
        gathered = gather("columns", block, (6, 6, *grid, channels), steps)
        patches = scratch("patches", (36, math.prod(grid), channels), block.dtype)
        transform = _transform("input", block.dtype)
        product(transform, gathered.reshape(36, -1), out=patches.reshape(36, -1))
        return patches, grid

    def _products_gradient(self, gradient: Array, grid: Sizes) -> Array:
        """A tile's gradient, taken back through the output transform to (36, patches, out)."""
        whole = self._rounded_up(gradient, grid)
        if whole is not gradient:
            whole.fill(0)
            whole[:, : gradient.shape[1], : gradient.shape[2]] = gradient
        view = self._squares(whole)
        squares = gather("squares", whole, view.shape, view.strides)
        products = scratch("columns", (36, math.prod(grid), self.shape[0]), whole.dtype)
        transform = _transform("output", whole.dtype).T
        product(transform, squares.reshape(16, -1), out=products.reshape(36, -1))
        return products

    @staticmethod
    def _rounded_up(tile: Array, grid: Sizes) -> Array:
        """The tile if it is made of whole squares, or else scratch that is."""
        shape = (grid[0], 4 * grid[1], 4 * grid[2], tile.shape[3])
        return tile if tile.shape == shape else scratch("columns", shape, tile.dtype)

    @staticmethod
    def _squares(tile: Array) -> Array:
        """A view as (4, 4, samples, rows, columns, channels)."""
        samples, height, width, channels = tile.shape
        split = tile.reshape(samples, height // 4, 4, width // 4, 4, channels)
        return split.transpose(2, 4, 0, 1, 3, 5)

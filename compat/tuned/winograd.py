"""Winograd's F(4x4, 3x3) and F(4x4, 5x5): convolution with a quarter or a sixth of the products.

For a 3x3 filter, each 6x6 patch of the input and each filter are transformed to 36 values, whose 36
products over the channels transform back to 4x4 outputs. A 5x5 filter takes 8x8 patches. A 2-D
transform is the Kronecker square of a 1-D one. That takes more arithmetic than two 1-D passes, but
it is one large matrix product, and no slower.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.reference.windows import Sizes, Window
from mindlayers.compat.tuned.products import product
from mindlayers.compat.tuned.routes import Route
from mindlayers.compat.tuned.tiles import CACHE, gather, scratch

_POINTS = 0, 1, -1, 2, -2, 0.5, -0.5  # at which polynomials are multiplied, besides infinity


class _Transforms(NamedTuple):
    input: Array
    filter: Array
    output: Array


@cache
def _transforms(taps: int, dtype: np.dtype[Any]) -> _Transforms:
    """The transforms, by Toom and Cook's method.

    In one dimension, `y = output @ (filter @ w * (input @ x))`.
    """
    points = np.array(_POINTS[: taps + 2], np.float64)
    others = [np.delete(points, index) for index in range(len(points))]
    divisors = [np.prod(point - rest) for point, rest in zip(points, others)]

    def powers(count: int) -> Array:
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    inputs = [*(np.append(np.poly(rest)[::-1], 0) for rest in others), np.poly(points)[::-1]]
    matrices = np.array(inputs), powers(taps) / np.array([*divisors, 1])[:, None], powers(4).T
    return _Transforms(*(np.kron(m, m).astype(dtype, order="C") for m in matrices))


def applies(window: Window, groups: int) -> bool:
    plain = groups == 1 and window.stride == window.dilation == (1, 1)
    return plain and window.kernel in ((3, 3), (5, 5))


def saves_time(shape: Sizes, batch: int, size: Sizes, reused: bool) -> bool:
    """Whether to prefer this to im2col, for an output of `size`."""
    return _cost(shape, batch, size, reused) < _unrolled_cost(shape, batch, size, reused)


def spreading_saves_time(shape: Sizes, batch: int, size: Sizes, input_size: Sizes) -> bool:
    """The same for the input's gradient, for which im2col unrolls the output's channels."""
    swapped = shape[1], shape[0], *shape[2:]
    return _cost(shape, batch, size, False) < _unrolled_cost(swapped, batch, input_size, False)


def _cost(shape: Sizes, batch: int, size: Sizes, reused: bool) -> int:
    """Time, counted in multiplications."""
    out, channels, taps, _ = shape
    patches, values = batch * math.prod(-(-n // 4) for n in size), (taps + 3) ** 2
    transforms = patches * ((values + 11) * channels + 25 * out)
    return values * ((patches + _filter_cost(reused)) * channels * out + transforms)


def _unrolled_cost(shape: Sizes, batch: int, size: Sizes, reused: bool) -> int:
    pixels = batch * math.prod(size)
    return math.prod(shape[1:]) * ((pixels + _filter_cost(reused)) * shape[0] + 9 * pixels)


def _filter_cost(reused: bool) -> int:
    """The cost of moving one value of a filter."""
    return 20 if reused else 50


class Winograd(Route):
    multiple = 4
    reads_beyond_window = True

    def __init__(self, shape: Sizes, window: Window, groups: int) -> None:
        super().__init__(shape, window, groups)
        self.taps = shape[2]
        self.side = self.taps + 3  # of a patch
        self.values = self.side**2

    def pixels_per_tile(self) -> int:
        out, channels = self.shape[:2]
        return 16 * max(CACHE // (self.values // 2 * (channels + out)), min(channels, out, 256))

    def fewest_pixels(self) -> int:
        return 16 * min(self.shape[:2]) // 3

    def pack(self, weight: Array) -> Array:
        filters = weight.swapaxes(0, 1).reshape(-1, self.taps**2)
        packed = product(_transforms(self.taps, weight.dtype).filter, filters.T)
        return packed.reshape(self.values, self.shape[1], self.shape[0])

    def apply(self, block: Array, packed: Array, out: Array) -> None:
        patches, grid = self._patches(block)
        products = scratch("columns", (self.values, patches.shape[1], self.shape[0]), out.dtype)
        product(patches, packed, out=products)
        squares = scratch("patches", (4, 4, *grid, self.shape[0]), out.dtype)
        transform = _transforms(self.taps, out.dtype).output
        product(transform, products.reshape(self.values, -1), out=squares.reshape(16, -1))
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
        transformed = scratch("patches", (self.values, math.prod(grid), channels), dtype)
        product(self._products_gradient(gradient, grid), packed.swapaxes(1, 2), out=transformed)
        patches = scratch("columns", (self.side, self.side, *grid, channels), dtype)
        product(
            _transforms(self.taps, dtype).input.T,
            transformed.reshape(self.values, -1),
            out=patches.reshape(self.values, -1),
        )
        block = scratch("block", (samples, 4 * rows + 4, 4 * columns + 4, channels), dtype)
        block[:, -4:] = block[:, :, -4:] = 0
        # Each patch covers its own square, and the first rows and columns of the next ones.
        squares, overlap = self._squares(block), self.side - 4
        squares[:, :, :, :-1, :-1] = patches[:4, :4]
        squares[:, :overlap, :, :-1, 1:] += patches[:4, 4:]
        squares[:overlap, :, :, 1:, :-1] += patches[4:, :4]
        squares[:overlap, :overlap, :, 1:, 1:] += patches[4:, 4:]
        return block

    def unpack(self, total: Array) -> Array:
        return product(
            total.reshape(self.values, -1).T, _transforms(self.taps, total.dtype).filter
        ).reshape(self.shape)

    def _patches(self, block: Array) -> tuple[Array, Sizes]:
        """The transformed (values, patches, channels), and their (samples, rows, columns)."""
        samples, height, width, channels = block.shape
        grid = (samples, (height - self.taps + 1) // 4, (width - self.taps + 1) // 4)
        sample, row, pixel, item = block.strides
        steps = (row, pixel, sample, 4 * row, 4 * pixel, item)
        gathered = gather("columns", block, (self.side, self.side, *grid, channels), steps)
        patches = scratch("patches", (self.values, math.prod(grid), channels), block.dtype)
        transform = _transforms(self.taps, block.dtype).input
        product(transform, gathered.reshape(self.values, -1), out=patches.reshape(self.values, -1))
        return patches, grid

    def _products_gradient(self, gradient: Array, grid: Sizes) -> Array:
        """A tile's gradient, taken back through the output transform to (values, patches, out)."""
        whole = self._rounded_up(gradient, grid)
        if whole is not gradient:
            whole.fill(0)
            whole[:, : gradient.shape[1], : gradient.shape[2]] = gradient
        view = self._squares(whole)
        squares = gather("squares", whole, view.shape, view.strides)
        products = scratch("columns", (self.values, math.prod(grid), self.shape[0]), whole.dtype)
        transform = _transforms(self.taps, whole.dtype).output.T
        product(transform, squares.reshape(16, -1), out=products.reshape(self.values, -1))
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

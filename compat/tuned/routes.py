"""Ways for the host to convolve one tile. All arrays here are channels-last.

A route's `block` is the padded input that a tile reads, and its `out` or `gradient` the tile.
"""

import math
from abc import ABC, abstractmethod

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.reference.windows import Sizes, Window
from mindlayers.compat.tuned.products import product
from mindlayers.compat.tuned.tiles import (
    CACHE,
    channels_first,
    channels_last,
    gather,
    scratch,
    strided,
)


class Route(ABC):
    """One method of convolving with filters of `shape`, which is (out, in / groups, *kernel)."""

    multiple = 1  # blocks are made for output sizes rounded up to a multiple of this
    # Whether outputs are also multiplied with pixels outside their window. Those products cancel,
    # unless the pixel is NaN or infinite.
    reads_beyond_window = False

    def __init__(self, shape: Sizes, window: Window, groups: int) -> None:
        self.shape, self.window, self.groups = shape, window, groups

    @abstractmethod
    def pixels_per_tile(self) -> int: ...

    def fewest_pixels(self) -> int:
        """Below this, threads should share one tile's filters rather than each read them all."""
        return min(self.shape[0], math.prod(self.shape[1:]))

    @abstractmethod
    def pack(self, weight: Array) -> Array:
        """The weight as `apply` wants it."""

    @abstractmethod
    def apply(self, block: Array, packed: Array, out: Array) -> None:
        """Fill `out`, which is contiguous."""

    @abstractmethod
    def correlate(self, block: Array, gradient: Array) -> Array:
        """One tile's share of the weight's gradient, in a new array that `unpack` understands."""

    @abstractmethod
    def unpack(self, total: Array) -> Array:
        """A sum of shares, in the weight's shape."""


class Unrolled(Route):
    """im2col and a matrix product for each group. A 1x1 convolution needs no unrolling."""

    def pixels_per_tile(self) -> int:
        # BLAS repacks the filters for each product, so wide layers want tall tiles.
        depth, out = math.prod(self.shape[1:]), self.shape[0]
        return max(CACHE // (depth * self.groups + out), min(4 * min(depth, out), 1024))

    def pack(self, weight: Array) -> Array:
        filters = np.ascontiguousarray(channels_last(weight))
        return filters.reshape(self.groups, len(weight) // self.groups, -1).swapaxes(1, 2)

    def apply(self, block: Array, packed: Array, out: Array) -> None:
        product(self._columns(block, out.shape[:-1]), packed, out=self._by_group(out))

    def correlate(self, block: Array, gradient: Array) -> Array:
        columns = self._columns(block, gradient.shape[:-1])
        return product(self._by_group(gradient).swapaxes(1, 2), columns)

    def unpack(self, total: Array) -> Array:
        filters = total.reshape(self.shape[0], *self.shape[2:], self.shape[1])
        return np.ascontiguousarray(channels_first(filters))

    def _by_group(self, tile: Array) -> Array:
        return tile.reshape(-1, self.groups, tile.shape[-1] // self.groups).swapaxes(0, 1)

    def _columns(self, block: Array, pixels: Sizes) -> Array:
        """(groups, pixels, taps * channels of a group)."""
        if block.shape[:-1] == pixels:
            return self._by_group(block)
        outputs = [step * n for step, n in zip(block.strides[1:], self.window.stride)]
        taps = [step * n for step, n in zip(block.strides[1:], self.window.dilation)]
        channels, kernel, item = self.shape[1], self.window.kernel, block.strides[-1]
        count, pixel_steps = math.prod(pixels), (block.strides[0], *outputs)
        run = channels * (kernel[-1] if self.groups == 1 else 1)
        if run < 4:  # rows of pixels are then the longer runs to copy
            shape = (self.groups, *kernel, channels, *pixels)
            columns = gather("columns", block, shape, (channels * item, *taps, item, *pixel_steps))
            return columns.reshape(self.groups, -1, count).swapaxes(1, 2)
        shape = (self.groups, *pixels, *kernel, channels)
        columns = gather("columns", block, shape, (channels * item, *pixel_steps, *taps, item))
        return columns.reshape(self.groups, count, -1)


class Abreast(Route):
    """im2col for a few filters: neighbouring pixels of a row pass for the channels of one pixel.

    They share most of their inputs, so there is less to unroll, and the product is not so thin.
    """

    PIXELS = 4
    reads_beyond_window = True

    def __init__(self, shape: Sizes, window: Window, groups: int) -> None:
        super().__init__(shape, window, groups)
        kernel = (*window.kernel[:-1], window.kernel[-1] + self.PIXELS - 1)
        wide = window._replace(kernel=kernel, stride=(*window.stride[:-1], self.PIXELS))
        self.wide = Unrolled((self.PIXELS * shape[0], shape[1], *kernel), wide, groups)
        self.shifts = [slice(first, first + shape[-1]) for first in range(self.PIXELS)]

    @classmethod
    def applies(cls, window: Window, groups: int, size: Sizes) -> bool:
        plain = groups == window.stride[-1] == window.dilation[-1] == 1
        return plain and len(size) > 1 and size[-1] % cls.PIXELS == 0

    def pixels_per_tile(self) -> int:
        return self.PIXELS * self.wide.pixels_per_tile()

    def pack(self, weight: Array) -> Array:
        shifted = np.zeros(self.wide.shape, weight.dtype)
        for filters, taps in zip(np.split(shifted, self.PIXELS), self.shifts):
            filters[..., taps] = weight
        return self.wide.pack(shifted)

    def apply(self, block: Array, packed: Array, out: Array) -> None:
        self.wide.apply(block, packed, self._joined(out))

    def correlate(self, block: Array, gradient: Array) -> Array:
        return self.wide.correlate(block, self._joined(gradient))

    def unpack(self, total: Array) -> Array:
        shifted = np.split(self.wide.unpack(total), self.PIXELS)
        return np.sum([filters[..., taps] for filters, taps in zip(shifted, self.shifts)], axis=0)

    def _joined(self, tile: Array) -> Array:
        return tile.reshape(*tile.shape[:-2], -1, self.wide.shape[0])


class Depthwise(Route):
    """One 1-D or 2-D filter for each channel: multiply and add along whole rows of pixels."""

    def pixels_per_tile(self) -> int:
        return CACHE // (self.groups * math.prod(self.window.stride))

    def pack(self, weight: Array) -> Array:
        return np.ascontiguousarray(
            weight.reshape(self.groups, self.shape[2], 1, -1).transpose(1, 3, 2, 0)
        )

    def apply(self, block: Array, packed: Array, out: Array) -> None:
        rows = self._rows(block, out.shape)
        filters = scratch("filters", rows.shape[2:], out.dtype)
        filters.reshape(*packed.shape[:2], -1, self.groups)[...] = packed
        np.einsum("nhijr,ijr->nhr", rows, filters, out=out.reshape(*out.shape[:2], -1))

    def correlate(self, block: Array, gradient: Array) -> Array:
        flat = gradient.reshape(*gradient.shape[:2], -1)
        sums = np.einsum("nhijr,nhr->ijr", self._rows(block, gradient.shape), flat)
        return sums.reshape(math.prod(self.window.kernel), -1, self.groups).sum(1)

    def unpack(self, total: Array) -> Array:
        return np.ascontiguousarray(total.T).reshape(self.shape)

    def _rows(self, block: Array, shape: Sizes) -> Array:
        """(samples, rows, *kernel, width * channels): what each tap reads for each output row.

        A sequence is an image one pixel wide.
        """
        kernel, stride, dilation = ((*sizes, 1)[:2] for sizes in self.window[:3])
        samples, height, width, channels = *shape[:2], math.prod(shape[2:-1]), shape[-1]
        (sample, row), item = block.strides[:2], block.itemsize
        tap = dilation[1] * channels * item
        if stride[1] > 1:
            spread = (samples, block.shape[1], kernel[1], width, channels)
            across = stride[1] * channels * item
            block = gather("columns", block, spread, (sample, row, tap, across, item))
            sample, row, tap = block.strides[:3]
        steps = (sample, row * stride[0], row * dilation[0], tap, item)
        return strided(block, (samples, height, *kernel, width * channels), steps)

"""Convolution on the host: channels-last, a cache-sized tile at a time, over all cores.

Arguments and results have their axes in (batch, channels, ...) order, with any strides.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from mindlayers._dtypes import Array
from mindlayers._host.allocator import keep_freed_memory
from mindlayers._host.threads import available_threads, run_parallel, split_evenly
from mindlayers.compat.reference.windows import Sizes, Window
from mindlayers.compat.tuned import winograd
from mindlayers.compat.tuned.products import WORTH_A_THREAD
from mindlayers.compat.tuned.routes import Abreast, Depthwise, Route, Unrolled
from mindlayers.compat.tuned.tiles import Tile, channels_first, channels_last, cut, scratch

_FEW_FILTERS, _MANY_PIXELS = 8, 4096


class PreparedConvolution:
    """A convolution that packs its weight once. Any number of threads may call it at once.

    `weight` and `bias` have the dtype of the inputs to come, float32 or float64, and must not
    change afterwards. `reused=False` says that there will be one call only.
    """

    def __init__(
        self, weight: Array, bias: Array | None, window: Window, groups: int, reused: bool = True
    ) -> None:
        self.weight, self.bias, self.window, self.groups = weight, bias, window, groups
        self.reused = reused
        self.packed: dict[type[Route], Array] = {}

    def __call__(
        self, x: Array, residual: Array | None = None, clamp: tuple[float, float] | None = None
    ) -> Array:
        """`clip(convolution + bias + residual, *clamp)` in a new array; all shapes are exact."""
        size = self.window.output_size(x.shape[2:])
        y = np.empty((len(x), *size, len(self.weight)), self.weight.dtype)
        if y.size:
            self.fill(
                y, channels_last(x), None if residual is None else channels_last(residual), clamp
            )
        return channels_first(y)

    def fill(
        self,
        y: Array,
        x: Array,
        residual: Array | None = None,
        clamp: tuple[float, float] | None = None,
    ) -> None:
        """The same into `y`, whose size decides the trailing pads. All three are channels-last."""
        keep_freed_memory()
        route = _choose(self.weight.shape, self.window, self.groups, y.shape, self.reused)
        packed = self._packed_for(route)
        bias = None
        if self.bias is not None:
            bias = np.empty(y.shape[2:], y.dtype)  # a row of pixels makes NumPy's loop long
            bias[...] = self.bias

        def convolve(tile: Tile) -> None:
            target = y[tile]
            out = target if target.flags.c_contiguous else scratch("out", target.shape, y.dtype)
            route.apply(_block(route, x, tile, out), packed, out)
            if route.reads_beyond_window and _is_spoilt(out):
                exact = Unrolled(self.weight.shape, self.window, self.groups)
                again = np.empty_like(out)
                exact.apply(_block(exact, x, tile, out), self._packed_for(exact), again)
                np.copyto(out, again, where=~np.isfinite(out))
            if bias is not None:
                out += bias
            if residual is not None:
                out += residual[tile]
            if clamp is not None:
                out.clip(*clamp, out=out)
            if out is not target:
                target[...] = out

        with np.errstate(invalid="ignore", over="ignore"):
            run_parallel(convolve, _tiles(route, y.shape))

    def _packed_for(self, route: Route) -> Array:
        packed = self.packed.get(type(route))
        if packed is None:
            packed = self.packed[type(route)] = route.pack(self.weight)
        return packed


def _is_spoilt(tile: Array) -> bool:
    """Whether a NaN or an infinity was read. It reaches every channel, so one channel tells."""
    return not math.isfinite(tile[..., 0].sum())


def input_gradient(
    gradient: Array, weight: Array, size: Sizes, window: Window, groups: int
) -> Array:
    """The transposed convolution, as one plain convolution for each phase of the stride."""
    out, channels = len(weight) // groups, weight.shape[1]
    shrinks = math.prod(gradient.shape[2:]) < math.prod(size)
    if shrinks and (spread := _spread(gradient, weight, size, window, groups)) is not None:
        return spread
    by_group = weight.reshape(groups, out, channels, *window.kernel)
    swapped = by_group.swapaxes(1, 2).reshape(groups * channels, out, *window.kernel)
    phases = list(itertools.product(*(_phases(window, *item) for item in enumerate(size))))
    allocate = np.empty if len(phases) == math.prod(window.stride) else np.zeros
    result = allocate((len(gradient), *size, len(swapped)), weight.dtype)
    source = channels_last(gradient)
    if len(phases) > 1:
        source = np.ascontiguousarray(source)
    for phase in phases:
        places, taps, dilation, pads = zip(*phase)
        filters = swapped[(..., *taps)]
        part = Window(filters.shape[2:], (1,) * len(size), dilation, pads)
        convolution = PreparedConvolution(filters, None, part, groups, reused=False)
        convolution.fill(result[(slice(None), *places)], source)
    return channels_first(result)


def _spread(
    gradient: Array, weight: Array, size: Sizes, window: Window, groups: int
) -> Array | None:
    """The input's gradient by Winograd's own transpose, or None where that does not apply.

    It transforms as many patches as the output has, so it suits a layer that shrinks its input.
    """
    if not winograd.applies(window, groups) or min(map(min, window.pads)) < 0:
        return None
    if not winograd.spreading_saves_time(weight.shape, len(gradient), gradient.shape[2:], size):
        return None
    gradient, route = channels_last(gradient), winograd.Winograd(weight.shape, window, groups)
    tiles = _tiles(route, gradient.shape)
    if len(tiles) > len(gradient):  # they are bands of samples, whose blocks would overlap
        return None
    packed = route.pack(weight)
    inside = [slice(before, before + n) for (before, _), n in zip(window.pads, size)]
    result = np.empty((len(gradient), *size, weight.shape[1]), weight.dtype)

    def spread(tile: Tile) -> None:
        block = route.spread(_contiguous(gradient[tile]), packed)
        result[tile.samples] = block[(slice(None), *inside)]

    with np.errstate(invalid="ignore", over="ignore"):
        run_parallel(spread, tiles)
        return None if _is_spoilt(result) else channels_first(result)


def weight_gradient(gradient: Array, x: Array, window: Window, groups: int) -> Array:
    """Each thread sums a run of tiles, and the runs are added in order."""
    shape = (gradient.shape[1], x.shape[1] // groups, *window.kernel)
    gradient, x = channels_last(gradient), channels_last(x)
    route = _choose(shape, window, groups, gradient.shape, reused=False)
    tiles = _tiles(route, gradient.shape)

    def share(tile: Tile) -> Array:
        part = _contiguous(gradient[tile])
        return route.correlate(_block(route, x, tile, part), part)

    with np.errstate(invalid="ignore", over="ignore"):
        runs = split_evenly(len(tiles), available_threads())
        totals = run_parallel(lambda run: _add_up(map(share, tiles[run])), runs)
        return route.unpack(_add_up(iter(totals)))


def _contiguous(tile: Array) -> Array:
    if tile.flags.c_contiguous:
        return tile
    copy = scratch("out", tile.shape, tile.dtype)
    copy[...] = tile
    return copy


def _add_up(terms: Iterator[Array]) -> Array:
    total = next(terms)
    for term in terms:
        total += term
    return total


def _choose(shape: Sizes, window: Window, groups: int, output: Sizes, reused: bool) -> Route:
    if groups > 1 and shape[:2] == (groups, 1) and len(shape) <= 4:
        return Depthwise(shape, window, groups)
    batch, size = output[0], output[1:-1]
    if winograd.applies(window, groups) and winograd.saves_time(shape, batch, size, reused):
        return winograd.Winograd(shape, window, groups)
    thin = shape[0] <= _FEW_FILTERS and shape[-1] > 2 and batch * math.prod(size) >= _MANY_PIXELS
    if thin and Abreast.applies(window, groups, size):
        return Abreast(shape, window, groups)
    return Unrolled(shape, window, groups)


def _tiles(route: Route, output: Sizes) -> list[Tile]:
    batch, height, width = output[0], output[1], math.prod(output[2:-1])
    pixels = batch * height * width
    rows = route.pixels_per_tile() // width
    worthwhile = pixels * max(math.prod(route.shape), 64 * route.shape[0]) // WORTH_A_THREAD
    threads = min(available_threads(), worthwhile, pixels // route.fewest_pixels())
    tiles = cut(batch, height, rows, route.multiple)
    if threads > 1 and len(tiles) % threads:  # give each thread as much as the others
        count = len(tiles) + -len(tiles) % threads
        unit = height if count <= batch else route.multiple
        rows = math.ceil(batch * height / (count * unit)) * unit
        tiles = cut(batch, height, rows, route.multiple)
    return tiles


def _block(route: Route, x: Array, tile: Tile, out: Array) -> Array:
    """The contiguous, padded part of `x` that a tile of outputs reads."""
    window, firsts = route.window, (tile.rows.start, *(0,) * (x.ndim - 3))
    source, target, shape = [tile.samples], [slice(None)], [len(out)]
    for axis, first in enumerate(firsts):
        count = -(-out.shape[1 + axis] // route.multiple) * route.multiple
        start = first * window.stride[axis] - window.pads[axis][0]
        extent = (count - 1) * window.stride[axis] + window.span(axis)
        low = max(start, 0)
        high = max(min(start + extent, x.shape[1 + axis]), low)
        source.append(slice(low, high))
        target.append(slice(low - start, high - start))
        shape.append(extent)
    inside = x[tuple(source)]
    if inside.shape[:-1] == tuple(shape) and inside.flags.c_contiguous:
        return inside
    block = scratch("block", (*shape, x.shape[-1]), out.dtype)
    for axis in range(1, x.ndim - 1):
        leading = (slice(None),) * axis
        if target[axis].start:
            block[(*leading, slice(target[axis].start))] = 0
        if target[axis].stop < shape[axis]:
            block[(*leading, slice(target[axis].stop, None))] = 0
    if x.shape[-1] <= 4 and x.strides[-1] != x.itemsize:  # or NumPy's inner loop is that short
        for channel in range(x.shape[-1]):
            block[(*target, channel)] = inside[..., channel]
    else:
        block[tuple(target)] = inside
    return block


def _phases(window: Window, axis: int, length: int) -> list[tuple[Any, ...]]:
    """For each class of input positions modulo the stride that any tap reaches: the positions,
    those taps backwards, and the dilation and pads with which they read the output."""
    stride, dilation, before = window.stride[axis], window.dilation[axis], window.pads[axis][0]
    common = math.gcd(stride, dilation)
    phases = []
    for phase in range(min(stride, length)):
        taps = [
            t for t in range(window.kernel[axis]) if (phase + before - t * dilation) % stride == 0
        ]
        if taps:
            backwards = slice(taps[-1], None, -stride // common)
            pads = ((taps[-1] * dilation - phase - before) // stride, 0)
            phases.append((slice(phase, None, stride), backwards, dilation // common, pads))
    return phases

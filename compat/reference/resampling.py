"""Resizing: along one axis at a time, each output is a weighted sum of a few inputs.

The tables that say which are small, so they are worked out on the host in float64.
"""

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, exact_kernel, widen

Coordinates: TypeAlias = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_crop_and_resize",
    "pytorch_linear",
    "pytorch_nearest",
    "pytorch_nearest_exact",
]
Rounding: TypeAlias = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


class Sampling(NamedTuple):
    """How an axis of `length` becomes one of `outputs`. The terms are those of ONNX's Resize.

    Two more methods serve adaptive pooling: "area" averages the inputs that an output overlaps,
    and "windows" lays them side by side, `widest_window` for each output, repeating the last.
    """

    length: int
    outputs: int
    method: str  # nearest, linear, cubic, area or windows
    scale: float | None = None  # outputs / length unless given
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    cubic_coefficient: float = -0.75
    exclude_outside: bool = False
    antialias: bool = False
    region: tuple[float, float] = (0.0, 1.0)


class Table(NamedTuple):
    """Output `j` is the sum over `t` of `weights[t, j] * x[sources[t, j]]`."""

    sources: Array
    weights: Array | None  # None for a plain gather


@exact_kernel
def resample(k: Context, x: Array, samplings: Mapping[int, Sampling], fill: float = 0) -> Array:
    """Resize some axes. Outputs that a crop region puts outside the input are `fill`."""
    y = apply_tables(k, x, {axis: _table(sampling) for axis, sampling in samplings.items()})
    for axis, sampling in samplings.items():
        for part in _outside(sampling):
            y[(*(slice(None),) * axis, part)] = fill
    return y


@exact_kernel
def resample_backward(k: Context, gradient: Array, samplings: Mapping[int, Sampling]) -> Array:
    """The transpose of `resample`, as another gather, so that sums have a fixed order."""
    return apply_tables(
        k, gradient, {axis: _transposed_table(one) for axis, one in samplings.items()}
    )


@exact_kernel
def resident(k: Context, table: Array) -> Array:
    """A small host table on the device, to be read only. A GPU keeps it for the next call."""
    return k.upload(table)


def widest_window(length: int, count: int) -> int:
    """The most inputs that one output of adaptive pooling overlaps."""
    starts, stops = _overlaps(length, count)
    return int((stops - starts).max())


def as_ratio(scale: float) -> tuple[float, float]:
    """The simple fraction that a scale stands for, such as 11 over 10, or else itself over 1."""
    from fractions import Fraction

    simple = Fraction(scale).limit_denominator(1000)
    return simple.as_integer_ratio() if float(simple) == scale else (scale, 1)


@exact_kernel
def apply_tables(k: Context, x: Array, tables: Mapping[int, Table]) -> Array:
    """Resize each axis by its table. With any table, the result is a new array."""
    if any(table.weights is not None for table in tables.values()):
        x = widen(x)
    shape = resized_shape(x, tables)
    if not x.size or 0 in shape:
        return k.xp.zeros(shape, x.dtype)
    for axis, table in tables.items():
        x = apply_table(k, x, axis, table)
    return x


def resized_shape(x: Array, tables: Mapping[int, Table]) -> tuple[int, ...]:
    return tuple(tables[a].sources.shape[1] if a in tables else n for a, n in enumerate(x.shape))


def apply_table(k: Context, x: Array, axis: int, table: Table) -> Array:
    sources = resident(k, table.sources)
    if table.weights is None:
        return x.take(sources[0], axis)
    weights = table.weights.astype(x.dtype).reshape(*sources.shape, *(1,) * (x.ndim - 1 - axis))
    total = None
    for source, weight in zip(sources, resident(k, weights)):
        term = x.take(source, axis)
        term *= weight
        total = term if total is None else k.xp.add(total, term, out=total)
    return total


def _overlaps(length: int, count: int) -> tuple[Array, Array]:
    outputs = np.arange(count)
    return outputs * length // count, -(-(outputs + 1) * length // count)


def _positions(sampling: Sampling) -> Array:
    """Where in the input each output lies."""
    length, count, scale = sampling.length, sampling.outputs, sampling.scale
    outputs = np.arange(count, dtype=np.float64)
    top, bottom = (max(count, 1), length) if scale is None else as_ratio(scale)

    def unscaled(values: Array) -> Array:
        # Multiplying first keeps whole results whole, which decides how they round.
        return values * bottom / top

    match sampling.coordinates:
        case "asymmetric":
            return unscaled(outputs)
        case "align_corners":
            return outputs * (length - 1) / max(count - 1, 1)
        case "tf_crop_and_resize":
            start, stop = sampling.region
            along = (
                outputs * (length - 1) / (count - 1) if count > 1 else (outputs + length - 1) / 2
            )
            return start * (length - 1) + along * (stop - start)
        case "pytorch_nearest" | "pytorch_nearest_exact":
            step = np.float32(bottom / top if scale is None else 1 / scale)
            half = 0.5 if sampling.coordinates == "pytorch_nearest_exact" else 0
            return ((outputs + half).astype(np.float32) * step).astype(np.float64) - half
        case "pytorch_linear" if count == length:
            return outputs
        case "pytorch_half_pixel" if count == 1:
            return outputs
        case "half_pixel_symmetric":
            return unscaled(outputs + 0.5) - 0.5 + (length - unscaled(count)) / 2
    return unscaled(outputs + 0.5) - 0.5


def _outside(sampling: Sampling) -> list[slice]:
    if sampling.coordinates != "tf_crop_and_resize":
        return []
    positions = _positions(sampling)
    sides = np.flatnonzero(positions < 0), np.flatnonzero(positions > sampling.length - 1)
    return [slice(int(side[0]), int(side[-1]) + 1) for side in sides if side.size]


@lru_cache(maxsize=64)
def _table(sampling: Sampling) -> Table:
    length, count, method = sampling[:3]
    if method in ("area", "windows"):
        starts, stops = _overlaps(length, count)
        places = starts + np.arange(widest_window(length, count))[:, None]
        sources = np.minimum(places, stops - 1)
        if method == "windows":
            return Table(sources.T.reshape(1, -1), None)
        return Table(sources, (places < stops) / (stops - starts))

    positions = _positions(sampling)
    if method == "nearest":
        shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(sampling.rounding, 0)
        up = sampling.rounding in ("ceil", "round_prefer_floor")
        nearest = (np.ceil if up else np.floor)(positions + shift)
        return Table(nearest.clip(0, length - 1).astype(np.int64)[None], None)

    stretch = min(sampling.scale or max(count, 1) / length, 1.0) if sampling.antialias else 1.0
    radius = math.ceil((1 if method == "linear" else 2) / stretch)
    places = np.floor(positions) + np.arange(1 - radius, radius + 1)[:, None]
    distances = abs(places - positions) * stretch
    if method == "linear":
        weights = np.maximum(1 - distances, 0)
    else:
        weights = _cubic(distances, sampling.cubic_coefficient)
    if sampling.exclude_outside:
        weights *= (places >= 0) & (places < length)
    if sampling.exclude_outside or sampling.antialias:
        sums = weights.sum(0)
        weights /= np.where(sums == 0, 1, sums)
    return Table(places.clip(0, length - 1).astype(np.int64), weights)


def _cubic(d: Array, a: float) -> Array:
    """Keys' cubic convolution filter at distances `d`."""
    near = ((a + 2) * d - (a + 3)) * d * d + 1
    far = ((a * d - 5 * a) * d + 8 * a) * d - 4 * a
    return np.where(d <= 1, near, np.where(d < 2, far, 0))


@lru_cache(maxsize=64)
def _transposed_table(sampling: Sampling) -> Table:
    sources, weights = _table(sampling)
    weights = np.ones(sources.shape) if weights is None else weights.copy()
    for part in _outside(sampling):
        weights[:, part] = 0
    count = sources.shape[1]
    # One entry for each pair of input and output, ordered by input.
    pairs, inverse = np.unique((sources * count + np.arange(count)).ravel(), return_inverse=True)
    inputs, outputs = np.divmod(pairs, max(count, 1))
    firsts = np.searchsorted(inputs, np.arange(sampling.length))
    ranks = np.arange(len(pairs)) - firsts[inputs]
    shape = (int(ranks.max(initial=0)) + 1, sampling.length)
    readers, shares = np.zeros(shape, np.int64), np.zeros(shape)
    if len(pairs):
        readers[...] = outputs[np.minimum(firsts, len(pairs) - 1)]  # spare entries weigh nothing
    readers[ranks, inputs] = outputs
    shares[ranks, inputs] = np.bincount(inverse, weights.ravel())
    return Table(readers, shares)

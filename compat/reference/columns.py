"""Convolution on any device: windows unrolled into columns, around one matrix product."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context, exact_kernel, kernel
from mindlayers.compat.reference.linear import matmul
from mindlayers.compat.reference.padding import pad
from mindlayers.compat.reference.pieces import runs
from mindlayers.compat.reference.windows import Sizes, Window

# The most elements that are unrolled at once, unless one output row needs more.
WORKSPACE = 1 << 26


@exact_kernel
def im2col(k: Context, x: Array, window: Window) -> Array:
    """(batch, channels, *size) as a contiguous (channels, *kernel, batch, *output size)."""
    size = window.output_size(x.shape[2:])
    if any(map(any, window.pads)):
        x = pad(k, x, ((0, 0), (0, 0), *window.pads), "constant", 0)
    sample, channel, *steps = x.strides
    taps = [step * dilation for step, dilation in zip(steps, window.dilation)]
    outputs = [step * stride for step, stride in zip(steps, window.stride)]
    shape = (x.shape[1], *window.kernel, len(x), *size)
    view = k.xp.lib.stride_tricks.as_strided(x, shape, (channel, *taps, sample, *outputs))
    return k.xp.ascontiguousarray(view)


@kernel
def col2im(k: Context, columns: Array, size: Sizes, window: Window) -> Array:
    """The transpose of `im2col`: sum columns into a (batch, channels, *size)."""
    rank = len(size)
    by_tap = columns.reshape(len(columns), math.prod(window.kernel), *columns.shape[rank + 1 :])
    x = k.xp.zeros((len(columns), by_tap.shape[2], *size), columns.dtype)
    for tap, (outputs, inputs) in enumerate(window.taps(size)):
        total = x[inputs]
        total += by_tap[:, tap][outputs]
    return x.swapaxes(0, 1)


def forward(k: Context, x: Array, weight: Array, window: Window, groups: int) -> Array:
    size = window.output_size(x.shape[2:])
    filters = _by_group(weight, len(weight), groups)
    pieces = list(_pieces(x.shape, window, WORKSPACE))
    y = None
    for outputs, inputs, part in pieces:
        columns = im2col(k, x[inputs], part)
        product = matmul(k, filters, _by_group(columns, x.shape[1] * _taps(window), groups))
        block = product.reshape(len(weight), *columns.shape[len(size) + 1 :]).swapaxes(0, 1)
        if len(pieces) == 1:
            return block
        if y is None:
            y = k.xp.empty((len(x), len(weight), *size), block.dtype)
        y[outputs] = block
    return y


def input_gradient(
    k: Context,
    gradient: Array,
    weight: Array,
    size: Sizes,
    window: Window,
    groups: int,
    workspace: int | None = None,
) -> Array:
    shape = (len(gradient), weight.shape[1] * groups, *size)
    filters = _by_group(weight, len(weight), groups).swapaxes(-1, -2)
    pieces = list(_pieces(shape, window, workspace or WORKSPACE))
    result = None
    for outputs, inputs, part in pieces:
        block = gradient[outputs].swapaxes(0, 1)
        columns = matmul(k, filters, _by_group(block, len(weight), groups))
        columns = columns.reshape(shape[1], *window.kernel, *block.shape[1:])
        summed = col2im(k, columns, (inputs[2].stop - inputs[2].start, *size[1:]), part)
        if len(pieces) == 1 and summed.shape == shape:
            return summed
        if result is None:
            result = k.xp.zeros(shape, k.xp.promote_types(summed.dtype, "float32"))
        total = result[inputs]
        total += summed
    return result


def weight_gradient(k: Context, gradient: Array, x: Array, window: Window, groups: int) -> Array:
    total = None
    for outputs, inputs, part in _pieces(x.shape, window, WORKSPACE):
        columns = _by_group(im2col(k, x[inputs], part), x.shape[1] * _taps(window), groups)
        block = _by_group(gradient[outputs].swapaxes(0, 1), gradient.shape[1], groups)
        term = matmul(k, block, columns.swapaxes(-1, -2))
        if total is None:
            total = term.astype(k.xp.promote_types(term.dtype, "float32"), copy=False)
        else:
            total += term
    assert total is not None
    return total.reshape(gradient.shape[1], x.shape[1] // groups, *window.kernel)


def _taps(window: Window) -> int:
    return math.prod(window.kernel)


def _by_group(array: Array, rows: int, groups: int) -> Array:
    """A matrix of `rows` rows, or one matrix for each group."""
    return array.reshape(rows, -1) if groups == 1 else array.reshape(groups, rows // groups, -1)


def _pieces(shape: Sizes, window: Window, workspace: int) -> Iterator[tuple[Any, Any, Window]]:
    """Indices of an output block and of the input block it reads, with their window."""
    height, *rest = window.output_size(shape[2:])
    per_row = shape[1] * _taps(window) * math.prod(rest)
    bands = runs(height, per_row, workspace)
    for samples, rows in itertools.product(runs(shape[0], height * per_row, workspace), bands):
        whole = rows == slice(0, height)
        read, part = (slice(0, shape[2]), window) if whole else window.band(rows, shape[2])
        yield (samples, slice(None), rows), (samples, slice(None), read), part

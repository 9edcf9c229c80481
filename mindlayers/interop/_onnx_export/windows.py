"""Rules for convolution and pooling."""

import math
from typing import Any

import numpy as np

from mindlayers._dtypes import FLOATS, INTEGERS
from mindlayers._ir.dims import Shape, count, known
from mindlayers._tree import leaves
from mindlayers.compat.reference.windows import Pads, Window
from mindlayers.interop._onnx_export.shaping import pad_node
from mindlayers.interop._onnx_export.wires import Rules, Wire, rules_for
from mindlayers.ops._adaptive_pooling import _adaptive_shape
from mindlayers.ops._convolution import conv_window, transposed_window
from mindlayers.ops._pooling import pool_window
from mindlayers.ops._windows import fit_window


def window_attributes(window: Window) -> dict[str, Any]:
    return {
        "kernel_shape": window.kernel,
        "strides": window.stride,
        "dilations": window.dilation,
        "pads": [pair[side] for side in (0, 1) for pair in window.pads],
    }


def unpadded(window: Window) -> Window:
    return window._replace(pads=((0, 0),) * len(window.pads))


def padded(x: Wire, pads: Pads, value: Any = 0) -> Wire:
    return pad_node(x, ((0, 0), (0, 0), *pads), value)


def _conv(x: Wire, weight: Wire, bias: Wire | None, *, groups: int, **settings: Any) -> Wire:
    window = conv_window(x.shape, weight.shape, **settings)
    if not known(*leaves(window.pads)):
        x, window = padded(x, window.pads), unpadded(window)
    return x.op("Conv", weight, bias, group=groups, **window_attributes(window))


def _conv_transpose(x: Wire, weight: Wire, bias: Wire | None, *, groups: int, **rest: Any) -> Any:
    window = transposed_window(weight.shape, **rest)
    if all(a >= 0 and -b < stride for (a, b), stride in zip(window.pads, window.stride)):
        extra = [max(-after, 0) for _, after in window.pads]
        attributes = window_attributes(
            window._replace(pads=tuple((a, max(b, 0)) for a, b in window.pads))
        )
        return x.op("ConvTranspose", weight, bias, group=groups, output_padding=extra, **attributes)
    whole = x.op("ConvTranspose", weight, group=groups, **window_attributes(unpadded(window)))
    y = padded(whole, tuple((-before, -after) for before, after in window.pads))
    return y + bias.trailed(x.ndim - 2) if bias else y


def _pool_windows(x: Wire, settings: dict[str, Any]) -> tuple[Window, Window]:
    """The window as given, and with the further padding that does what `ceil_mode` does.

    Runtimes and versions of ONNX disagree on the last window of `ceil_mode`.
    """
    given = fit_window(pool_window(x.ndim - 2, **settings), settings["padding"], x.shape[2:])
    if not given.ceil_mode:
        return given, given
    pads = tuple(
        (before, min(after + given.stride[axis] - 1, given.span(axis) - 1))
        for axis, (before, after) in enumerate(given.pads)
    )
    return given, given._replace(pads=pads, ceil_mode=False)


def _pads_itself(window: Window) -> bool:
    """Whether a pooling node accepts the padding."""
    return all(known(*pair) and max(pair) < size for pair, size in zip(window.pads, window.kernel))


def _max_pool_node(x: Wire, settings: dict[str, Any], outputs: int) -> tuple[Wire, Pads]:
    """The last output of MaxPool, and the padding that its input was given first."""
    _, window = _pool_windows(x, settings)
    added = unpadded(window).pads
    if not _pads_itself(window):
        lowest = np.iinfo(x.dtype).min if x.dtype in INTEGERS else -math.inf * (x.dtype in FLOATS)
        x = padded(x, window.pads, x.dtype != "bool" and lowest)
        added, window = window.pads, unpadded(window)
    return x.several("MaxPool", [x.dtype, "int64"][:outputs], **window_attributes(window))[
        -1
    ], added


def _positions(x: Wire) -> Wire:
    """The row-major number of each place in a channel."""
    return x.graph.count_to(count(x.shape[2:])).reshape((1, 1, *x.shape[2:]))


def _max_pool_indices(x: Wire, **settings: Any) -> Any:
    found, added = _max_pool_node(x, settings, 2)
    # ONNX counts through the whole batch, and through any padding that was added.
    found %= count(tuple(size + sum(pair) for size, pair in zip(x.shape[2:], added)))
    if all(pair == (0, 0) for pair in added):
        return found
    return padded(_positions(x), added).reshape([-1]).op("Gather", found)


def _avg_pool(x: Wire, *, count_include_pad: bool, divisor_override: Any, **settings: Any) -> Any:
    given, window = _pool_windows(x, settings)
    taps = math.prod(window.kernel)

    def means(values: Wire, counting_pads: bool = True) -> Wire:
        own = window
        if not _pads_itself(window):
            values, own = padded(values, window.pads), unpadded(window)
        return values.op(
            "AveragePool", count_include_pad=int(counting_pads), **window_attributes(own)
        )

    counts_pads = count_include_pad and any(pair != (0, 0) for pair in given.pads)
    if divisor_override is not None:
        return means(x) * taps / divisor_override
    if counts_pads and given.pads == window.pads:
        return means(x)
    if not counts_pads and _pads_itself(window) and max(window.dilation) == 1:
        return means(x, False)
    counted = padded(x.like(1).expand((1, 1, *x.shape[2:])), given.pads, counts_pads)
    counted = padded(counted, tuple((0, b - a) for (_, a), (_, b) in zip(given.pads, window.pads)))
    shares = counted.op("AveragePool", **window_attributes(unpadded(window)))
    return means(x) / shares.at_least(1 / taps)


def _adaptive_axes(x: Wire, output_size: Any) -> list[tuple[int, Any, Any]]:
    """Each axis that changes, with its length and its number of outputs, from the last."""
    sizes = enumerate(zip(x.shape, _adaptive_shape(x.shape, output_size)))
    return [(axis, length, outputs) for axis, (length, outputs) in sizes if length != outputs][::-1]


def _overlaps(x: Wire, length: Any, outputs: Any) -> tuple[Wire, Wire]:
    """The inputs of each output, padded by repeating the last, and a mask of the real ones."""
    numbers = x.graph.count_to(outputs).trailed(1)
    stops = ((numbers + 1) * length + (outputs - 1)) / outputs
    places = numbers * length / outputs + x.graph.count_to((length + outputs - 1) // outputs + 1)
    return places.at_most(stops - 1), places < stops


def _even_kernel(x: Wire, output_size: Any) -> Shape | None:
    pairs = list(zip(x.shape, _adaptive_shape(x.shape, output_size)))[2:]
    if len(pairs) <= 3 and all(known(n, outputs) and n % outputs == 0 for n, outputs in pairs):
        return tuple(length // outputs for length, outputs in pairs)
    return None


def _adaptive_pool(x: Wire, output_size: Any, kind: str, node: str) -> Wire:
    axes, rank = _adaptive_axes(x, output_size), x.ndim
    if all(outputs == 1 for _, _, outputs in axes):
        return x.reduce(kind, sorted(axis for axis, _, _ in axes))
    if kernel := _even_kernel(x, output_size):
        return x.op(node, kernel_shape=kernel, strides=kernel)
    for axis, length, outputs in axes:
        places, counted = _overlaps(x, length, outputs)
        x = x.op("Gather", places, axis=axis)
        if kind == "Max":
            x = x.reduce("Max", [axis + 1], False)
        else:
            counted = counted.trailed(rank - axis - 1)
            total = counted.where(x, 0).reduce("Sum", [axis + 1], False)
            x = total / counted.to(x.dtype).reduce("Sum", [1], False)
    return x


def _adaptive_max_pool_indices(x: Wire, *, output_size: Any) -> Wire:
    positions = _positions(x).expand(x.shape)
    for axis, length, outputs in _adaptive_axes(x, output_size):
        places, _ = _overlaps(x, length, outputs)
        x, positions = (values.op("Gather", places, axis=axis) for values in (x, positions))
        winners = x.op("ArgMax", dtype="int64", axis=axis + 1)
        x, positions = (
            values.op("GatherElements", winners, axis=axis + 1).squeeze(axis + 1)
            for values in (x, positions)
        )
    return positions


RULES: Rules = rules_for(
    {
        "conv": _conv,
        "conv_transpose": _conv_transpose,
        "max_pool": lambda x, **settings: _max_pool_node(x, settings, 1)[0],
        "max_pool_indices": _max_pool_indices,
        "avg_pool": _avg_pool,
        "adaptive_avg_pool": lambda x, output_size: _adaptive_pool(
            x, output_size, "Mean", "AveragePool"
        ),
        "adaptive_max_pool": lambda x, output_size: _adaptive_pool(
            x, output_size, "Max", "MaxPool"
        ),
        "adaptive_max_pool_indices": _adaptive_max_pool_indices,
    }
)

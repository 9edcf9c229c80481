"""Padding and cropping, ImgPadding's included."""

from typing import Any

import cupy
import numpy as np

from mindlayers._backends.cuda.launch import each_element, launch, steps
from mindlayers._backends.cuda.overrides.registry import overrides
from mindlayers._dtypes import Array
from mindlayers.compat.kernel import Context
from mindlayers.compat.reference import padding
from mindlayers.compat.reference.windows import Pads, Sizes

_MODES = ("constant", "reflect", "replicate", "circular", "symmetric", "mirror")  # as in the file
_LARGEST_RANK = 6


@overrides(padding.pad)
def pad(k: Context, x: Array, pads: Pads, mode: str, value: float) -> Array:
    axes = _axes(x.shape, pads, steps(x))
    if not x.size or x.itemsize > 8 or not 0 < len(axes) <= _LARGEST_RANK:
        return NotImplemented
    y = cupy.empty(tuple(n + before + after for n, (before, after) in zip(x.shape, pads)), x.dtype)
    constants = _constants(x.dtype, axes)
    fill = np.full((), value).astype(x.dtype).view(constants["Bits"])[()]
    arguments = x, y, sum(axes, ()), y.size, _MODES.index(mode), fill
    launch("padding.cu:pad", each_element(y.size), *arguments, **constants)
    return y


@overrides(padding.pad_backward)
def pad_backward(k: Context, gradient: Array, pads: Pads, mode: str) -> Array:
    shape = tuple(n - before - after for n, (before, after) in zip(gradient.shape, pads))
    axes = _axes(shape, pads, steps(gradient))
    if gradient.dtype.kind != "f" or not 0 < len(axes) <= _LARGEST_RANK:
        return NotImplemented
    result = cupy.empty(shape, gradient.dtype)
    arguments = gradient, result, sum(axes, ()), result.size, _MODES.index(mode)
    constants = _constants(gradient.dtype, axes)
    launch("padding.cu:pad_backward", each_element(result.size), *arguments, **constants)
    return result


def _axes(shape: Sizes, pads: Pads, strides: Sizes) -> list[Sizes]:
    """(inputs, outputs, before, step) for each axis, with unpadded neighbours merged."""
    axes: list[Sizes] = []
    plain = False
    for length, (before, after), step in zip(shape, pads, strides):
        merges = plain and not (before or after) and axes[-1][3] == length * step
        if merges:
            length *= axes.pop()[0]
        axes.append((length, length + before + after, before, step))
        plain = not (before or after)
    return axes


def _constants(dtype: np.dtype[Any], axes: list[Sizes]) -> dict[str, Any]:
    element = dtype if dtype.kind == "f" else np.dtype("float32")  # only gradients use it
    return {"T": element, "Bits": np.dtype(f"u{dtype.itemsize}"), "RANK": len(axes)}
